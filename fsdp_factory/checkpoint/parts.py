"""Where each checkpoint tensor lies inside a model tensor that is stacked or concatenated from several."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .._compat.hf_conversion import Join
from ..boxes import Box, shape_of, whole, with_span
from ..errors import PlanError, abridge

_LAST_INDEX = re.compile(r"(.*\.)([0-9]+)(\..*)")


@dataclass(frozen=True)
class Part:
    key: str
    box: Box
    """Its place in the model tensor."""
    dims: tuple[int, ...]
    """The dimensions of the model tensor that it has too. In the others it is one entry thick."""

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.narrow(self.box))

    def narrow(self, box: Box) -> Box:
        return tuple(box[dim] for dim in self.dims)


@dataclass(frozen=True)
class Assembly:
    shape: tuple[int, ...]
    parts: tuple[Part, ...]

    @classmethod
    def single(cls, key: str, shape: Sequence[int]) -> "Assembly":
        return cls(tuple(shape), (Part(key, whole(shape), tuple(range(len(shape)))),))


def assemble(
    key_lists: list[list[str]],
    joins: list[Join],
    shapes: Mapping[str, Sequence[int]],
    expected: Sequence[int],
) -> Assembly:
    """Carries out the joins on shapes alone: each list is stacked by itself, and `cat` joins all lists."""
    lists = [[Assembly.single(key, shapes[key]) for key in keys] for keys in key_lists]
    for kind, dim in joins:
        if kind == "stack":
            for keys in key_lists:
                _check_numbering(keys, expected[dim])
            lists = [[_concatenate([_unsqueeze(item, dim) for item in items], dim)] for items in lists]
        else:
            lists = [[_concatenate([item for items in lists for item in items], dim)]]
    return lists[0][0]


def _check_numbering(keys: list[str], count: int) -> None:
    if numbered := _LAST_INDEX.fullmatch(keys[0]):
        wanted = (f"{numbered[1]}{index}{numbered[3]}" for index in range(count))
        present = set(keys)
        if missing := [key for key in wanted if key not in present]:
            raise PlanError(f"the checkpoint is missing {abridge(missing)}. Copy or download it again.")


def _unsqueeze(item: Assembly, dim: int) -> Assembly:
    dim %= len(item.shape) + 1
    parts = (
        Part(p.key, (*p.box[:dim], slice(0, 1), *p.box[dim:]), tuple(d + (d >= dim) for d in p.dims))
        for p in item.parts
    )
    return Assembly((*item.shape[:dim], 1, *item.shape[dim:]), tuple(parts))


def _concatenate(items: list[Assembly], dim: int) -> Assembly:
    first = items[0]
    dim %= len(first.shape)
    parts, offset = [], 0
    for item in items:
        if item.shape[:dim] + item.shape[dim + 1 :] != first.shape[:dim] + first.shape[dim + 1 :]:
            odd, usual = item.parts[0], first.parts[0]
            raise PlanError(
                f"{odd.key} of shape {list(odd.shape)} cannot be joined with {usual.key} of shape "
                f"{list(usual.shape)}: one of them is misshapen."
            )
        for part in item.parts:
            span = part.box[dim]
            moved = with_span(part.box, dim, span.start + offset, span.stop + offset)
            parts.append(Part(part.key, moved, part.dims))
        offset += item.shape[dim]
    return Assembly((*first.shape[:dim], offset, *first.shape[dim + 1 :]), tuple(parts))
