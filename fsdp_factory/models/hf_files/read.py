"""Copying from a checkpoint into the pieces of tensors that a rank holds."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fsdp_factory._base import log
from fsdp_factory._base.boxes import Box, full_box, overlap, relative
from fsdp_factory.runtime.host_memory import prefer_huge_pages

from .files import Stored
from .keymap import Assembly, KeyMap

Destination = Sequence[tuple[Box, Tensor]]
"""The regions of one whole tensor that a rank holds, each with the memory that holds it."""


@torch.no_grad()
def read_into(
    destinations: Mapping[str, Destination],
    keymap: KeyMap,
    stored: Mapping[str, Stored],
) -> None:
    sizes = {name: sum(held.nbytes for _, held in chunks) for name, chunks in destinations.items()}
    with log.progress("Loading weights", sum(sizes.values())) as bar:
        for name, assembly in keymap.assembled.items():
            if name in destinations:
                _read_parts(destinations[name], assembly, stored)
                bar.update(sizes[name])
        for group in keymap.computed:
            inputs = {key: stored[key][full_box(stored[key].shape)] for key in group.conversion.keys}
            for name, tensor in group.conversion.run(inputs).items():
                if name in destinations:
                    copy_chunks(destinations[name], tensor)
                    bar.update(sizes[name])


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
                target.copy_(source.reshape(target.shape))
