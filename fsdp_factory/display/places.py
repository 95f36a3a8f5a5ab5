"""Where each parameter is stored."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

from ..boxes import shape_of
from ..config.patterns import generalize
from ..markup import Table, table, tag
from ..parallel.layout import Layout

_MOST_LINES = 8


class Place(NamedTuple):
    """One parameter. It is split `ways` ways, and each slice is then sharded."""

    name: str
    shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    """On rank 0."""
    split_by: str | None
    split_dim: int | None
    ways: int
    shard_dim: int | None
    shards: int
    copies: int
    """How many ranks store each element, not counting key-value heads that several ways need."""


def place_of(name: str, kept_name: str, layout: Layout) -> Place:
    placement = layout.placements[kept_name]
    grid, split = placement.grid, placement.split
    ways = grid.ways if split else 1
    is_dealt = any(kept_name.startswith(f"{experts}.") for experts in layout.experts.grids)
    return Place(
        name,
        placement.shape,
        shape_of(placement.shard_box(0, 0)),
        split_by=("ep" if is_dealt else "tp") if split else None,
        split_dim=split.dim if split else None,
        ways=ways,
        shard_dim=placement.shard_dim if grid.shards > 1 else None,
        shards=grid.shards,
        copies=grid.world // (ways * grid.shards),
    )


def placement_table(places: Iterable[Place]) -> Table:
    rows = (
        (
            place.name,
            str(count),
            *(" x ".join(map(str, shape)) or "scalar" for shape in (place.shape, place.local_shape)),
            ", ".join(_cuts(place)),
        )
        for place, count in _grouped(places)
    )
    return [("parameter", "count", "shape", "on rank 0", "placement"), *rows]


def placement_pictures(places: tuple[Place, ...]) -> Element:
    pictures = [_picture(place) for place, _ in _grouped(places)]
    return table(placement_table(places), heading="rank 0's share", pictures=pictures)


def _grouped(places: Iterable[Place]) -> list[tuple[Place, int]]:
    """Parameters that differ only in their block's number share a row."""
    groups: dict[Place, list[Place]] = {}
    for place in places:
        groups.setdefault(place._replace(name=generalize([place.name])[0]), []).append(place)
    return [(general if len(same) > 1 else same[0], len(same)) for general, same in groups.items()]


def _picture(place: Place) -> Element:
    """The first dimension runs down, and all others across."""
    shares = [
        held / whole if whole else 1 for held, whole in zip(place.local_shape, place.shape, strict=True)
    ]
    down, across = math.prod(shares[:1]), math.prod(shares[1:])
    rows, columns = (share if share >= 1 / _MOST_LINES else 1 for share in (down, across))
    own = tag("div", kind="weights", style=f"width: {across:.1%}; height: {down:.1%}")
    return tag("div", own, kind="tensor", style=f"--down: {rows:.1%}; --across: {columns:.1%}")


def _cuts(place: Place) -> Iterator[str]:
    if place.split_by:
        yield f"{place.split_by} {place.ways} on dim {place.split_dim}"
    if place.shards > 1:
        yield f"{'ep_fsdp' if place.split_by == 'ep' else 'fsdp'} {place.shards} on dim {place.shard_dim}"
    if place.copies > 1:
        yield f"{place.copies} copies"
    elif not place.split_by and place.shards == 1:
        yield "whole"
