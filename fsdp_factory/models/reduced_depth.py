"""A deep model cut down to the blocks that differ, which is enough to plan it."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from fsdp_factory.config.patterns import ModulePattern
from .configuration import all_configs
from .copies import copy_model
from .structure import ancestors, enclosing, find_blocks, parameter_aliases

_INDEX = re.compile(r"(layer|block)_(idx|index|id|num|number)$")


class StandIn(nn.Module):
    """Takes a block's place and hands its input on, so that the other blocks keep their numbers."""

    def __init__(self, side_outputs: "_SideOutputs", is_last: bool) -> None:
        super().__init__()
        self.side_outputs, self.is_last = side_outputs, is_last
        self.like: list[nn.Module] = []  # in a list, so that it is no child

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.get("hidden_states", next(iter(kwargs.values())))
        others = self.side_outputs.others
        if self.is_last:
            self.side_outputs.others = None
        return hidden if others is None else (hidden, *others)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not vars(self).get("like"):
            return super().__getattr__(name)
        return getattr(self.like[0], name)  # models read a block's kind of attention from it


class _SideOutputs:
    """What a block returned beside its hidden states, for the stand-ins that follow it."""

    others: tuple[Any, ...] | None = None

    def keep(self, _: object, args: object, output: Any) -> None:
        self.others = None if isinstance(output, Tensor) else tuple(output[1:])


@dataclass(frozen=True)
class ReducedDepth:
    model: PreTrainedModel
    prototypes: Mapping[str, str] = field(default_factory=dict)
    """For each block that was left out, the kept one that is like it."""
    followers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For a kept block, those left out directly after it."""

    def kept_name(self, name: str) -> str:
        """What stands for a module or tensor of the whole model."""
        block = name if name in self.prototypes else enclosing(name, self.prototypes)
        return self.prototypes[block] + name.removeprefix(block) if block else name


def reduce_depth(model: PreTrainedModel, patterns: Iterable[str], last: int = 1) -> ReducedDepth:
    """Keeps two blocks of each kind and the `last` of each list. Blocks that `patterns` tell apart differ.

    The second stands for the others, since a list's first and last blocks may be treated specially.
    """
    prototypes: dict[str, str] = {}
    followers: dict[str, tuple[str, ...]] = {}
    kinds = _Kinds(model, patterns)
    for parent, members in groupby(find_blocks(model), key=lambda name: next(ancestors(name))):
        blocks = list(members)
        if not isinstance(model.get_submodule(parent), nn.ModuleList):
            continue
        seen: dict[Hashable, list[str]] = {}
        for block in blocks[:-last]:
            alike = seen.setdefault(kinds.of(block, len(blocks)), [])
            if len(alike) < 2:
                alike.append(kept := block)
            else:
                prototypes[block] = alike[1]
                followers[kept] = (*followers.get(kept, ()), block)
    return ReducedDepth(_cut(model, prototypes, followers), prototypes, followers)


def _cut(
    model: PreTrainedModel, prototypes: Mapping[str, str], followers: Mapping[str, tuple[str, ...]]
) -> PreTrainedModel:
    side_outputs = {kept: _SideOutputs() for kept in followers}
    stand_ins: dict[int, Any] = {
        id(model.get_submodule(name)): StandIn(side_outputs[kept], is_last=name == names[-1])
        for kept, names in followers.items()
        for name in names
    }
    cut = copy_model(model, stand_ins)
    for name, prototype in prototypes.items():
        cut.get_submodule(name).like.append(cut.get_submodule(prototype))
    for kept, own in side_outputs.items():
        cut.get_submodule(kept).register_forward_hook(own.keep)
    return cut


class _Kinds:
    def __init__(self, model: PreTrainedModel, patterns: Iterable[str]) -> None:
        names = [name for name, _ in model.named_modules() if name]
        self._model, self._matches = model, [set(ModulePattern(p).select(names)) for p in patterns]
        self._tied = {name for tied in parameter_aliases(model).values() if len(tied) > 1 for name in tied}
        self._settings = [value for config in all_configs(model.config) for value in vars(config).values()]
        self._follows_trainable: dict[str, bool] = {}
        seen = False
        for name, module in model.named_modules():
            self._follows_trainable[name] = seen
            seen = seen or any(parameter.requires_grad for parameter in module.parameters(recurse=False))

    def of(self, block: str, depth: int) -> Hashable:
        index = int(block.rpartition(".")[2])
        by_layer = [
            repr(value[index])
            for value in self._settings
            if isinstance(value, list | tuple) and index < depth == len(value)
            if list(value) != list(range(depth))  # the layers that have something, which is all
        ]
        # Backward stops at the first trainable parameter.
        return self._follows_trainable[block], *by_layer, *self._traits(block)

    def _traits(self, block: str) -> Iterator[object]:
        for path, module in self._model.get_submodule(block).named_modules(prefix=block):
            yield path.removeprefix(block), type(module), *(path in matched for matched in self._matches)
            for name, value in vars(module).items():
                if isinstance(value, int | str | float | None) and not _INDEX.search(name):
                    yield name, bool(value) if isinstance(value, float) else value
            for name, parameter in module.named_parameters(recurse=False):
                yield name, parameter.shape, parameter.dtype, parameter.requires_grad
                if f"{path}.{name}" in self._tied:
                    yield block
