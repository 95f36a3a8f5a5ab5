"""An engine in a notebook. It needs no collective, so one rank may show it alone."""

import math
import os
from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element

from torch import nn

from fsdp_factory._base.boxes import shape_of
from fsdp_factory._base.markup import fragment, table, tag
from fsdp_factory.parallel.layout import Layout

from ..summary import Summary
from .pictures import bars, legend, meshes, place_of, placement_pictures, size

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
        chunks = layout.placements[name].chunks(rank)
        held = sum(math.prod(shape_of(chunk.in_local)) for chunk in chunks) * parameter.element_size()
        weights, trainable = weights + held, trainable + held * parameter.requires_grad
    return {"weights": weights, "gradients": trainable, "optimizer": 2 * trainable}
