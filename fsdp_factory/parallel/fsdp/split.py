"""A gathered weight that TP or EP splits is one rank's part. Only the code that expects that may see it."""

import functools
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fsdp_factory._base.chain import Forward, chain
from fsdp_factory._base.compat.torch_internals import is_in_backward, put, show_gathered
from fsdp_factory.models.structure import has_transformers_forward, parameter_aliases, tensor_at
from ..forward_context import current_context
from ..layout import Layout
from .shards import Shards
from .units import ROOT


class SplitParameters:
    """Elsewhere in a call, as in a subclass's penalty or a hook, the modules hold the stored parameters."""

    def __init__(self, model: PreTrainedModel, layout: Layout, shards: Shards) -> None:
        self._model, aliases = model, parameter_aliases(model)
        self._is_subclass = not has_transformers_forward(model)
        self._units = [model.get_submodule(name) for name in layout.units if name != ROOT]
        for unit in self._units:  # they may stay gathered
            unit.register_forward_pre_hook(functools.partial(_show, True), prepend=True)
            unit.register_forward_hook(functools.partial(_show, False))
        split = (name for name in layout.units[ROOT].parameters if layout.placements[name].split)
        self._stored = {alias: shards.parameters[name] for name in split for alias in aliases[name]}
        self._hidden: dict[str, Any] = {}
        """The root's own, such as the embedding's, as they were gathered."""
        for owner in dict.fromkeys(name.rpartition(".")[0] for name in self._stored):
            names = [name for name in self._stored if name.rpartition(".")[0] == owner]
            module = model.get_submodule(owner)
            module.register_forward_pre_hook(functools.partial(self._swap, names, True), prepend=True)
            module.register_forward_hook(functools.partial(self._swap, names, False))
        chain(model).wrap("tp.stored", self._run)

    def _run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        # transformers' own code reads such a weight only for its dtype, and must get that of the computation.
        if not (self._is_subclass or current_context().hooked):
            return forward(*args, **kwargs)
        for unit in self._units:
            _show(False, unit)
        self._hidden = {name: tensor_at(self._model, name) for name in self._stored}
        self._swap(list(self._stored), False)
        try:
            return forward(*args, **kwargs)
        finally:
            self._swap(list(self._stored), True)
            self._hidden = {}

    def _swap(self, names: list[str], is_gathered: bool, *_: Any) -> None:
        for name in names if self._hidden else ():
            put(self._model, name, (self._hidden if is_gathered else self._stored)[name])


def _show(is_gathered: bool, unit: nn.Module, *_: Any) -> None:
    if not is_in_backward():
        show_gathered(unit, is_gathered)
