"""Running a TP region on all its heads and features, for a call in which a module inside it has a hook.

The weights stay split. Colwise layers all-gather their outputs, and the rowwise layer takes its own inputs.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base.chain import Forward, chain
from fsdp_factory._base.compat.torch_internals import put
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.structure import tensor_at
from ..collectives import Group
from ..forward_context import current_context
from ..placement import Split, chunk_ranges
from ..rng import LocalRNG
from .regions import Region, local_attributes


def with_factors(model: nn.Module, adapters: Mapping[str, Any], name: str, factor: str) -> list[nn.Module]:
    """A layer, and those factors of its adapter that are split as it is."""
    return [
        model.get_submodule(name),
        *(getattr(adapters[name], factor).values() if name in adapters else ()),
    ]


class FullRegion:
    """Is built before the region is split. It changes no module until it is first needed."""

    def __init__(
        self, model: nn.Module, region: Region, group: Group, rng: LocalRNG, adapters: Mapping[str, Any]
    ) -> None:
        self._group, self._rng, self._was_full = group, rng, False
        around = model.get_submodule(region.module)
        wrappers = (adapters[name] for name in region.layers if name in adapters)
        self._inside = {inner for own in (around, *wrappers) for inner in own.modules()} - {around}
        self._steps: dict[nn.Module, list[Forward]] = defaultdict(list)
        for module, name, _ in local_attributes(model, region, group.rank, group.size):
            self._steps[module].append(functools.partial(_with_attribute, module, name, vars(module)[name]))
        for path, split in region.per_head.items():
            owner, _, name = path.rpartition(".")
            module = model.get_submodule(owner)
            self._steps[module].append(functools.partial(self._with_all_heads, module, name, split))
        for name, outputs in region.colwise.items():
            for layer in with_factors(model, adapters, name, "lora_B"):
                self._steps[layer].append(functools.partial(self._colwise, outputs))
        for layer in with_factors(model, adapters, region.rowwise, "lora_A"):
            self._steps[layer].append(self._rowwise)

    def follow(self, hooked: frozenset[nn.Module]) -> None:
        """Before each call of the model."""
        self._was_full = not hooked.isdisjoint(self._inside)
        while self._was_full and self._steps:
            module, steps = self._steps.popitem()
            chain(module).wrap("tp.full_region", self._run, steps)

    def _run(self, steps: list[Forward], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self._is_full:
            for step in steps:
                forward = functools.partial(step, forward)
        return forward(*args, **kwargs)

    @property
    def _is_full(self) -> bool:
        context = current_context()  # there is none under someone else's checkpointing
        return not context.hooked.isdisjoint(self._inside) if context.is_of_a_call else self._was_full

    def _colwise(self, split: Split | None, forward: Forward, inputs: Tensor) -> Tensor:
        self._rng.leave()  # what follows is the same on all ranks, and so are its dropout masks
        return self._group.all_gather_split(forward(inputs), split, -1) if split else forward(inputs)

    def _rowwise(self, forward: Forward, inputs: Tensor) -> Tensor:
        own = chunk_ranges(inputs.shape[-1], self._group.size)[self._group.rank]
        return forward(inputs[..., own.start : own.stop].contiguous())

    def _with_all_heads(
        self, module: nn.Module, name: str, split: Split, forward: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        put(module, name, self._group.all_gather_split(own := tensor_at(module, name), split))
        try:
            return forward(*args, **kwargs)
        finally:
            put(module, name, own)


def _with_attribute(
    module: nn.Module, name: str, value: object, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    with overridden(module, name, value):
        return forward(*args, **kwargs)
