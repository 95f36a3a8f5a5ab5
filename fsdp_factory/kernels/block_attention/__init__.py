"""Attention between one block of queries and one of keys: the seam below packing and context parallelism."""

from . import cpu, cuda, plain
from .block import Block, Kernel, Scoring

__all__ = ["Block", "Kernel", "Scoring", "kernel_for"]

FUSED: dict[str, list[Kernel]] = {"cpu": [cpu], "cuda": [cuda.Flash(), cuda.Efficient()]}
"""By device type, the fastest first."""


def kernel_for(block: Block) -> Kernel:
    return next(
        kernel for kernel in (*FUSED.get(block.query.device.type, ()), plain) if kernel.accepts(block)
    )
