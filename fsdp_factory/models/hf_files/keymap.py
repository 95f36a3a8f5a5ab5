"""How a model's tensors correspond to a checkpoint's, and reading a rank's chunks by that map."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.boxes import Box, full_box, overlap, relative, shape_of, with_span
from fsdp_factory._base.compat.hf_conversion import Join, KeyConversion, Routes, route_keys, usual_form
from fsdp_factory._base.errors import PlanError, Problems, abridge
from fsdp_factory.runtime.device import prefer_huge_pages
from .files import Stored

_LAST_INDEX = re.compile(r"(.*\.)([0-9]+)(\..*)")


@dataclass(frozen=True)
class StoredPart:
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
    parts: tuple[StoredPart, ...]

    @classmethod
    def single(cls, key: str, shape: Sequence[int]) -> "Assembly":
        return cls(tuple(shape), (StoredPart(key, full_box(shape), tuple(range(len(shape)))),))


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
        StoredPart(p.key, (*p.box[:dim], slice(0, 1), *p.box[dim:]), tuple(d + (d >= dim) for d in p.dims))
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
            parts.append(StoredPart(part.key, moved, part.dims))
        offset += item.shape[dim]
    return Assembly((*first.shape[:dim], offset, *first.shape[dim + 1 :]), tuple(parts))


@dataclass(frozen=True)
class Computed:
    """Model tensors that come from a conversion which has to see full tensors."""

    conversion: KeyConversion
    shapes: dict[str, tuple[int, ...]]


@dataclass
class KeyMap:
    routes: Routes
    dtypes: dict[str, torch.dtype]
    """By checkpoint key."""
    main_dtype: torch.dtype
    """The floating-point dtype of most of the checkpoint."""
    assembled: dict[str, Assembly] = field(default_factory=dict)
    computed: list[Computed] = field(default_factory=list)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape in which the checkpoint provides each model tensor that it has."""
        shapes = {name: assembly.shape for name, assembly in self.assembled.items()}
        return shapes | {name: shape for group in self.computed for name, shape in group.shapes.items()}

    def keys_of(self, name: str) -> list[str]:
        if name in self.assembled:
            return [part.key for part in self.assembled[name].parts]
        return next(group.conversion.keys for group in self.computed if name in group.shapes)


def map_keys(model: PreTrainedModel, stored: Mapping[str, Stored]) -> KeyMap:
    """Reads no data."""
    routes = route_keys(model, stored)
    keymap = KeyMap(routes, {key: tensor.dtype for key, tensor in stored.items()}, _main_dtype(stored))
    shapes = {key: tensor.shape for key, tensor in stored.items()}
    for name, key in routes.renamed.items():
        keymap.assembled[name] = Assembly.single(key, shapes[key])
    state, problems = routes.model.tensors, Problems()
    for name, conversion in routes.conversions.items():
        with problems.collect():
            if joins := conversion.joins():
                keymap.assembled[name] = assemble(conversion.key_lists, joins, shapes, state[name].shape)
            else:
                keymap.computed.append(Computed(conversion, _dry_run(conversion, stored)))
    problems.raise_if_any()
    return keymap


def default_keymap(model: PreTrainedModel, names: Collection[str]) -> KeyMap:
    """For weights that came from no checkpoint: the keys that transformers itself would write."""
    state = {name: tensor.to("meta") for name, tensor in model.state_dict().items() if name in names}
    return map_keys(model, usual_form(model, state))


def on_meta(stored: Stored) -> Tensor:
    return torch.empty(stored.shape, dtype=stored.dtype, device="meta")


def _dry_run(conversion: KeyConversion, stored: Mapping[str, Stored]) -> dict[str, tuple[int, ...]]:
    try:
        results = conversion.run({key: on_meta(stored[key]) for key in conversion.keys})
    except (RuntimeError, ValueError) as error:
        raise PlanError(
            f"{abridge(conversion.keys)} cannot be converted to {conversion.first_target}; "
            f"a tensor is missing or misshapen ({error})."
        ) from error
    return {name: tuple(tensor.shape) for name, tensor in results.items()}


def _main_dtype(stored: Mapping[str, Stored]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in stored.values():
        if tensor.dtype.is_floating_point:
            sizes[tensor.dtype] += tensor.shape.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


Destination = Iterable[tuple[Box, Tensor]]
"""The regions of one full tensor that a rank holds, each with the memory that holds it.

Each must be filled before the next is asked for, since a quantized weight lends them only for that long.
"""


@torch.no_grad()
def read_into(
    destinations: Mapping[str, Destination],
    keymap: KeyMap,
    stored: Mapping[str, Stored],
) -> None:
    sizes = {
        name: getattr(chunks, "nbytes", 0) or sum(held.nbytes for _, held in chunks)
        for name, chunks in destinations.items()
    }
    with log.progress("Loading weights", sum(sizes.values())) as bar:
        for name, assembly in keymap.assembled.items():
            if name in destinations:
                _read_parts(destinations[name], assembly, stored)
                bar.update(sizes[name])
        for group in keymap.computed:
            if not any(sizes.get(name) for name in group.shapes):  # as those of another stage
                continue
            for name, tensor in _computed(group, stored).items():
                if name in destinations:
                    copy_chunks(destinations[name], tensor)
                    bar.update(sizes[name])


@torch.no_grad()
def read_tensor(destination: Destination, name: str, keymap: KeyMap, stored: Mapping[str, Stored]) -> None:
    if name in keymap.assembled:
        _read_parts(destination, keymap.assembled[name], stored)
    else:
        group = next(group for group in keymap.computed if name in group.shapes)
        copy_chunks(destination, _computed(group, stored)[name])


def _computed(group: Computed, stored: Mapping[str, Stored]) -> dict[str, Tensor]:
    return group.conversion.run(
        {key: stored[key][full_box(stored[key].shape)] for key in group.conversion.keys}
    )


@torch.no_grad()
def copy_chunks(destination: Destination, tensor: Stored) -> None:
    for box, held in destination:
        held.copy_(tensor[box])


def _read_parts(destination: Destination, assembly: Assembly, stored: Mapping[str, Stored]) -> None:
    for box, held in destination:
        prefer_huge_pages(held)
        for part in assembly.parts:
            if (common := overlap(box, part.box)) is not None:
                target = held[relative(common, box)]
                source = stored[part.key][part.narrow(relative(common, part.box))]
                # Moved before it is cast, or the host would widen it in one thread, and send twice as much.
                target.copy_(source.reshape(target.shape).to(target.device))
