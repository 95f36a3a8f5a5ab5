"""What a probe found: from each rank's facts to the cluster's report, as a file and for a terminal."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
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


@dataclass(frozen=True)
class RankFacts:
    node: str
    device_type: Any
    device_name: str
    free_memory: int
    """On the CPU, that of the whole host."""
    versions: dict[str, str]
    hccl_timeout: int | None
    problems: list[str]
    settings: dict[str, str] = field(default_factory=dict)


def ranks_by_node(everyones: Sequence[RankFacts]) -> list[list[int]]:
    return list(_ranks_by_value(facts.node for facts in everyones).values())


def combine(everyones: Sequence[RankFacts], rank: int) -> ClusterReport:
    first, nodes = everyones[0], ranks_by_node(everyones)
    neighbours = {member: len(ranks) for ranks in nodes for member in ranks}
    return ClusterReport(
        world_size=len(everyones),
        nodes=len(nodes),
        devices_per_node=min(map(len, nodes)),
        node_rank=next(index for index, ranks in enumerate(nodes) if rank in ranks),
        device_type=first.device_type,
        device_name=first.device_name,
        free_memory=min(
            facts.free_memory // (neighbours[member] if facts.device_type == "cpu" else 1)
            for member, facts in enumerate(everyones)
        ),
        versions=first.versions,
        hccl_timeout=first.hccl_timeout,
        settings=first.settings,
        disagreements=_disagreements(
            [
                {
                    "device_name": facts.device_name,
                    "devices_per_node": str(neighbours[member]),
                    "hccl_timeout": str(facts.hccl_timeout),
                    **facts.versions,
                    **facts.settings,
                }
                for member, facts in enumerate(everyones)
            ]
        ),
        problems=_problems(everyones),
    )


def name_ranks(ranks: Sequence[int]) -> str:
    """Such as "ranks 0-7, 16", of ranks in rising order."""
    members = set(ranks)
    starts = [rank for rank in ranks if rank - 1 not in members]
    ends = [rank for rank in ranks if rank + 1 not in members]
    runs = (str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(runs)}"


def _disagreements(everyones: Sequence[dict[str, str]]) -> dict[str, dict[str, list[int]]]:
    names = dict.fromkeys(name for facts in everyones for name in facts)
    held = {name: _ranks_by_value(facts.get(name, "not installed") for facts in everyones) for name in names}
    return {name: values for name, values in held.items() if len(values) > 1}


def _problems(everyones: Sequence[RankFacts]) -> list[str]:
    sufferers = defaultdict(list)
    for rank, facts in enumerate(everyones):
        for problem in facts.problems:
            sufferers[problem].append(rank)
    return [
        problem if len(ranks) == len(everyones) else f"on {name_ranks(ranks)}: {problem}"
        for problem, ranks in sufferers.items()
    ]


def _ranks_by_value(values: Iterable[str]) -> dict[str, list[int]]:
    ranks: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(value, []).append(rank)
    return ranks


Row = tuple[str, str]


def describe(report: ClusterReport) -> str:
    return _table(_rows(report))


def describe_host(versions: Mapping[str, str], problems: Iterable[str]) -> str:
    """What can be said without torch."""
    return _table([*versions.items(), *(("problem", problem) for problem in problems)])


def _rows(report: ClusterReport) -> Iterator[Row]:
    yield "ranks", f"{report.world_size}: {report.nodes} node(s) x {report.devices_per_node} device(s)"
    yield "device", f"{report.device_type}, {report.device_name}"
    yield "free memory", f"{report.free_memory / 2**30:,.1f} GiB on the rank that has least"
    yield from report.versions.items()
    if report.hccl_timeout is not None:
        yield "HCCL timeout", f"{report.hccl_timeout} s"
    yield from (("setting", f"{name}: {value}") for name, value in report.settings.items())
    if report.figures:
        yield from _figures(report.figures)
    if report.census:
        yield from _census(report.census)
    for name, values in report.disagreements.items():
        held = "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in values.items())
        yield "ranks differ", f"{name}: {held}"
    yield from (("problem", problem) for problem in report.problems)
    if not report.problems and not report.disagreements:
        yield "problems", "none found"


def _figures(figures: Figures) -> Iterator[Row]:
    speeds = (f"{name} {_scaled(flops, 'FLOP/s')}" for name, flops in figures.matmul_flops.items())
    yield "matrix speed", ", ".join(speeds)
    yield "memory speed", _scaled(figures.memory_bandwidth, "B/s")
    links = {"inside a node": figures.intra_node_bandwidth, "between nodes": figures.inter_node_bandwidth}
    for where, bandwidth in links.items():
        if bandwidth:
            yield "all-gather", f"{_scaled(bandwidth, 'B/s')} from each rank, {where}"
    if figures.latency:
        yield "latency", f"{figures.latency * 1e6:,.0f} us"


def _census(census: Census) -> Iterator[Row]:
    yield "model", f"{census.model}, {census.parameters:,} parameters, {census.trainable:,} trainable"
    kinds: Counter[str] = Counter()
    copies: Counter[str] = Counter()
    for name, count in census.modules.items():
        kind = _without_indices(name) or "(root)"
        kinds[kind] += count
        copies[kind] += 1
    width = len(f"{census.parameters:,}")
    for kind, count in kinds.items():
        yield "", f"{count:>{width},}  {kind}" + f" ({copies[kind]})" * (copies[kind] > 1)
    for ties in dict.fromkeys(
        _without_indices(f"{name} is {first}") for name, first in census.shared.items()
    ):
        yield "shared", ties


def _without_indices(name: str) -> str:
    return re.sub(r"(?<![^. ])[0-9]+(?![^. ])", "*", name)


def _scaled(value: float, unit: str) -> str:
    prefix, scale = next((p, s) for p, s in (("T", 1e12), ("G", 1e9), ("M", 1e6)) if value >= s or p == "M")
    return f"{value / scale:,.1f} {prefix}{unit}"


def _table(rows: Iterable[Row]) -> str:
    return "\n".join(f"{label:<14}{text}" for label, text in rows)
