"""Tables and pictures of a layout, for the engine and the planner. They need no collective."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from torch import nn

from fsdp_factory._base.boxes import shape_of
from fsdp_factory._base.markup import Table, bar, fragment, table, tag
from fsdp_factory.config.patterns import generalize
from fsdp_factory.config.sizes import Grid, Sizes
from fsdp_factory.parallel.layout import Layout
from .summary import Summary


def size(count: float) -> str:
    power = min(4, max(0, int(count).bit_length() - 1) // 10)
    return f"{count / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{count:.0f} B"


def legend(kinds: Iterable[str], remark: str) -> Element:
    keys = (tag("span", tag("i", kind=kind), tag("span", kind)) for kind in kinds)
    return tag("div", *keys, tag("span", remark, kind="faint"), kind="legend")


def bars(rows: Sequence[Mapping[str, int]], limit: int | None = None) -> list[Element]:
    """All to one scale."""
    longest = max(limit or 1, *(sum(row.values()) for row in rows))
    return [
        bar(
            *((kind, count / longest, f"{kind}: {size(count)}") for kind, count in row.items()),
            limit=limit and limit / longest,
        )
        for row in rows
    ]


_MOST_RANKS_DRAWN = 64
_GOLDEN_ANGLE = 137.5
"""Hues this far apart tell neighbours apart, however many there are."""


def meshes(sizes: Sizes, per_node: int) -> Iterator[Element]:
    views = [
        ("Weights", ("replica", "fsdp", "tp"), sizes.dense),
        ("Experts", ("ep_replica", "ep_fsdp", "ep"), sizes.experts),
        ("Batches", ("dp", "cp", "tp"), Grid(sizes.dp, sizes.cp, sizes.tp)),
    ]
    for title, axes, grid in views:
        if grid:
            lengths = zip(axes, (grid.replicas, grid.shards, grid.degree), strict=True)
            yield tag("h3", f"{title}: " + " x ".join(f"{axis} {length}" for axis, length in lengths))
            yield _nodes(grid, axes, per_node)
    drawn = (
        f" The first {_MOST_RANKS_DRAWN} ranks are drawn." if sizes.dense.world > _MOST_RANKS_DRAWN else ""
    )
    drawn += f" Each of the {sizes.pp} runs of {sizes.dense.world} rank(s) is so, with other layers." * (
        sizes.pp > 1
    )
    yield tag(
        "p",
        "A frame is a node. Each rank has its place on the three axes under it, and those of one colour "
        f"share a copy of the weights, or a batch.{drawn}",
        kind="faint",
    )


def _nodes(grid: Grid, axes: Sequence[str], per_node: int) -> Element:
    def cell(rank: int) -> Element:
        place = grid.coordinates(rank)
        return tag(
            "div",
            tag("b", str(rank)),
            tag("span", "·".join(map(str, place))),
            kind="rank",
            style=f"--hue: {(210 + place[0] * _GOLDEN_ANGLE) % 360:.0f}",
            title=", ".join(f"{axis} {index}" for axis, index in zip(axes, place, strict=True)),
        )

    ranks = range(min(grid.world, _MOST_RANKS_DRAWN))
    nodes = (tag("div", *map(cell, ranks[first:][:per_node]), kind="node") for first in ranks[::per_node])
    return tag("div", *nodes, kind="nodes")


_MOST_LINES = 8


class Place(NamedTuple):
    """One parameter. TP or EP splits it, and FSDP shards each part."""

    name: str
    shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    """On rank 0."""
    split_by: str | None
    split_dim: int | None
    ways: int
    """The TP or EP degree, under its name in a plan's JSON."""
    shard_dim: int | None
    shards: int
    copies: int
    """How many ranks store each element, not counting key-value heads that several ranks need."""


def place_of(name: str, kept_name: str, layout: Layout) -> Place:
    placement = layout.placements[kept_name]
    grid, split = placement.grid, placement.split
    degree = grid.degree if split else 1
    is_distributed = any(kept_name.startswith(f"{experts}.") for experts in layout.experts.grids)
    return Place(
        name,
        placement.shape,
        shape_of(placement.shard_box(0, 0)) if placement.is_on(0) else (0,) * len(placement.shape),
        split_by=("ep" if is_distributed else "tp") if split else None,
        split_dim=split.dim if split else None,
        ways=degree,
        shard_dim=placement.shard_dim if grid.shards > 1 else None,
        shards=grid.shards,
        copies=grid.world // (degree * grid.shards),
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
    shares = [held / full if full else 1 for held, full in zip(place.local_shape, place.shape, strict=True)]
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


_MOST_RANKS_LISTED = 8


def engine_page(summary: Summary, layout: Layout, parameters: Mapping[str, nn.Parameter]) -> str:
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", layout.sizes.world))
    return fragment(
        tag("h1", summary.title),
        table([(), *summary.rows], "prose labelled"),
        tag("h2", "Mesh"),
        *meshes(layout.sizes, per_node),
        tag("h2", "Memory"),
        *_memory(layout, parameters),
        tag("h2", "Parameters"),
        placement_pictures(tuple(place_of(name, name, layout) for name in parameters)),
    )


def _memory(layout: Layout, parameters: Mapping[str, nn.Parameter]) -> Iterator[Element]:
    ranks = [_stored(layout, parameters, rank) for rank in range(min(layout.sizes.world, _MOST_RANKS_LISTED))]
    rows = ((str(rank), *map(size, own.values()), size(sum(own.values()))) for rank, own in enumerate(ranks))
    yield legend(ranks[0], "Stored in training with AdamW. For a step's peak, see plan().")
    yield table([("rank", *ranks[0], "together"), *rows], pictures=bars(ranks))


def _stored(layout: Layout, parameters: Mapping[str, nn.Parameter], rank: int) -> dict[str, int]:
    weights = trainable = 0
    for name, parameter in parameters.items():
        chunks = layout.stored(name).chunks(rank)
        held = sum(math.prod(shape_of(chunk.in_local)) for chunk in chunks) * parameter.element_size()
        weights, trainable = weights + held, trainable + held * parameter.requires_grad
    return {"weights": weights, "gradients": trainable, "optimizer": 2 * trainable}
