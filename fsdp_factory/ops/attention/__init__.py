"""Attention between one block of queries and one of keys: the seam below packing and context parallelism."""

from . import cpu, cuda, npu, plain
from .block import Band, Block, Kernel, Scoring, attend, gradient_of_sinks

__all__ = ["Band", "Block", "Kernel", "Scoring", "attend", "gradient_of_sinks", "kernel_for", "plain"]

FUSED: dict[str, list[Kernel]] = {
    "cpu": [cpu],
    "cuda": [cuda.Flash(), cuda.Banded(), cuda.Efficient()],
    "npu": [npu],
}
"""By device type, the fastest first."""


def kernel_for(block: Block) -> Kernel | None:
    """None for a band that no kernel takes whole. Any other block has a kernel."""
    kernels = (*FUSED.get(block.query.device.type, ()), plain)
    return next((kernel for kernel in kernels if kernel.accepts(block)), None)
