"""The speeds that a step's time is estimated from."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]  # checked when a report is read


@dataclass(frozen=True)
class Figures:
    matmul_flops: dict[str, Positive]
    """FLOP/s of one rank, by dtype name: "fp32", "bf16"."""
    memory_bandwidth: Positive
    """Bytes per second that an elementwise op reads and writes."""
    intra_node_bandwidth: Positive | None
    """Bytes per second that one rank sends in an all-gather inside its node. None with one rank a node."""
    inter_node_bandwidth: Positive | None
    """The same between nodes, while all ranks of a node send. None with one node."""
    latency: Positive | None
    """Seconds of a tiny collective over all ranks. None with one rank."""
