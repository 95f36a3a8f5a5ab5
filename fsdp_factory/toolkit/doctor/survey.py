"""From what each rank says of itself to what holds for the cluster."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .report import ClusterReport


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
