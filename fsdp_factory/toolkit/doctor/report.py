"""What a probe found, and its file format."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from fsdp_factory._base.errors import PlanError, abridge, shorten
from fsdp_factory.config import limits
from fsdp_factory.config.reading import parse_json, read_small
from fsdp_factory.models.census import Census
from .host import write_private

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


FORMAT = "fsdp-factory cluster report"
VERSION = 1
MAX_BYTES = limits.SETTINGS_BYTES

Count = Annotated[int, Field(gt=0)]
Whole = Annotated[int, Field(ge=0)]


@dataclass(frozen=True)
class ClusterReport:
    """The same on all ranks but for `node_rank`. Names and versions are those of rank 0."""

    world_size: Count
    nodes: Count
    devices_per_node: Count
    """Ranks on a node; the fewest, if nodes differ."""
    device_type: Literal["cpu", "cuda", "npu"]
    device_name: str
    free_memory: Whole
    """Bytes, on the rank that has least. CPU ranks share what their host has available."""
    figures: Figures | None = None
    """Those of the slowest rank. None if nothing was measured."""
    node_rank: Whole = 0
    versions: dict[str, str] = field(default_factory=dict)
    hccl_timeout: Whole | None = None
    """Seconds that HCCL waits in a collective. None on other devices."""
    disagreements: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    """For each fact on which ranks differ, its values and the ranks that have them."""
    problems: list[str] = field(default_factory=list)
    census: Census | None = None
    settings: dict[str, str] = field(default_factory=dict)
    """On an NPU, the environment variables that bear on speed and memory."""

    def to_json(self) -> str:
        return as_json(asdict(self))

    def write(self, path: str | os.PathLike[str]) -> None:
        """Writes from this process: atomically, for the owner alone, and never through a link."""
        write_private(Path(path).expanduser(), self.to_json() + "\n")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "ClusterReport":
        remedy = "`fsdp-factory doctor --out FILE` writes one."
        try:
            content = read_small(Path(path).expanduser(), MAX_BYTES)
        except OSError as error:
            raise PlanError(f"the cluster report {path} cannot be read: {error.strerror}. {remedy}") from None
        try:
            stored = parse_json(content)
        except ValueError as error:
            raise PlanError(f"{path} is not JSON ({error}), so not a cluster report. {remedy}") from None
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise PlanError(f"{path} is not a cluster report. {remedy}")
        if type(version := stored.get("version")) is not int or version != VERSION:
            raise PlanError(
                f"{path} has format version {version!r:.20}, and this release reads version {VERSION}. "
                "Upgrade fsdp-factory, or write the report again with this release."
            )
        if stored.get("torch_imports") is False:
            raise PlanError(f"{path} describes no cluster: torch could not be imported where it was written.")
        try:
            return TypeAdapter(cls).validate_json(content, strict=True)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise PlanError(
                f"the cluster report {path} is damaged: {abridge(map(shorten, faults))}."
            ) from None


def as_json(fields: dict[str, Any]) -> str:
    return json.dumps({"format": FORMAT, "version": VERSION, **fields}, indent=2)
