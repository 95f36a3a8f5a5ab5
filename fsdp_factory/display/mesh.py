"""The ranks, drawn once for each way of seeing them."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from ..config.sizes import Grid, Sizes
from ..markup import tag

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
            lengths = zip(axes, (grid.replicas, grid.shards, grid.ways), strict=True)
            yield tag("h3", f"{title}: " + " x ".join(f"{axis} {length}" for axis, length in lengths))
            yield _nodes(grid, axes, per_node)
    drawn = f" The first {_MOST_RANKS_DRAWN} ranks are drawn." if sizes.world > _MOST_RANKS_DRAWN else ""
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
