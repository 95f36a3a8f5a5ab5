"""Finding the ranks that others wait for, through the job's store, which works while collectives do not."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from fsdp_factory._base.compat.torch_internals import new_store_connection
from fsdp_factory._base.errors import named

_PLACES_SHOWN = 4


class RankReport(NamedTuple):
    host: str
    call: str | None
    """The call of ours that the rank is in, if any."""
    lines: Sequence[str]
    """Of its stack, the outer first."""
    collectives: Mapping[str, int]
    """How many it has begun, by group."""
    is_overdue: bool
    """Whether it has stood still for long, or has lost a rank."""


class Verdict(NamedTuple):
    text: str = ""
    """Empty if nobody waits in vain."""
    waiting: Collection[int] = ()


def judge(reports: Mapping[int, RankReport], world_size: int) -> Verdict:
    silent = set(range(world_size)) - reports.keys()
    waiting, late = _by_collectives(reports)
    if silent:  # whoever is in a call may be waiting for one of them
        waiting |= {rank for rank, own in reports.items() if own.call}
    elif not waiting:
        waiting, late = _by_calls(reports)
    if not (silent or late) or not any(reports[rank].is_overdue for rank in waiting):
        return Verdict()
    # Those who are late only because they wait themselves are not the cause, unless they form a circle.
    missing = late - waiting or (set() if silent else late)
    witnesses = waiting - missing or waiting
    call, line = Counter((reports[r].call, reports[r].lines[0]) for r in witnesses).most_common(1)[0][0]
    lines = [f"The job is held up: {_is(silent | missing)} missing from {call or 'a collective'}."]
    if silent:
        lines.append(f"No answer from {named(silent)}: dead, frozen, cut off, or not yet in create.")
    if call and any(reports[rank].call not in (None, call) for rank in missing):
        lines.append("They wait in different calls, so either side may have left one out.")
    lines += _places({rank: reports[rank] for rank in missing})
    if waiting - missing:
        lines.append(f"Meanwhile {_is(witnesses)} waiting at {line}.")
    return Verdict("\n  ".join(lines), sorted(waiting))


def _by_collectives(reports: Mapping[int, RankReport]) -> tuple[set[int], set[int]]:
    """A rank that has begun more of a group's collectives than another member waits for that one."""
    counts: dict[str, dict[int, int]] = defaultdict(dict)
    for rank, own in reports.items():
        for group, count in own.collectives.items():
            counts[group][rank] = count
    waiting, late = set[int](), set[int]()
    for members in counts.values():
        least = min(members.values())
        if ahead := {rank for rank, count in members.items() if count > least}:
            waiting |= ahead
            late |= members.keys() - ahead
    return waiting, late


def _by_calls(reports: Mapping[int, RankReport]) -> tuple[set[int], set[int]]:
    """For what is not counted, such as making a group, and for ranks that began different collectives."""
    calls = Counter(own.call for own in reports.values() if own.call)
    waiting = {rank for rank, own in reports.items() if calls and own.call == calls.most_common(1)[0][0]}
    return waiting, reports.keys() - waiting


def _places(reports: Mapping[int, RankReport]) -> list[str]:
    ranks_at = defaultdict(list)
    for rank, own in sorted(reports.items()):
        ranks_at[own.host, own.call, ", inside ".join(own.lines)].append(rank)
    return [
        f"On {host}, {_is(ranks)} {f'in {call}, ' if call else ''}at {line}."
        for (host, call, line), ranks in list(ranks_at.items())[:_PLACES_SHOWN]
    ]


def _is(ranks: Collection[int]) -> str:
    return f"{named(ranks)} {'are' if len(ranks) > 1 else 'is'}"


class StragglerQuery:
    """Any rank may start one. The first to come collects the answers, and all get its verdict."""

    def __init__(self) -> None:
        # A connection of its own, since the training thread may be blocked on the shared one.
        self._store = dist.PrefixStore("fsdp-factory/stragglers", new_store_connection())
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        self._number = self._store.add("held", 0)  # a store can outlive a restart

    def has_begun(self) -> bool:
        """Writes nothing, since a store in a file grows with each write."""
        return self._store.check([f"{self._number}/present"])

    def answer(self, own: RankReport, seconds: float) -> tuple[Verdict, bool]:
        """Ranks have `seconds` to answer. Also returns whether this one collected the answers."""
        number, self._number = self._number, self._number + 1
        self._store.set(f"{number}/{self._rank}", json.dumps(own))
        if is_first := self._store.add(f"{number}/present", 1) == 1:
            self._store.add("held", 1)
            verdict = judge(self._answers(number, seconds), self._world_size)
            self._store.set(f"{number}/verdict", json.dumps(verdict))
        self._store.wait([f"{number}/verdict"], timedelta(seconds=10 * seconds))
        return Verdict(*json.loads(self._store.get(f"{number}/verdict"))), is_first

    def _answers(self, number: int, seconds: float) -> dict[int, RankReport]:
        keys = {rank: f"{number}/{rank}" for rank in range(self._world_size)}
        deadline = time.monotonic() + seconds
        while not self._store.check(list(keys.values())) and time.monotonic() < deadline:
            time.sleep(seconds / 30)
        present = (rank for rank, key in keys.items() if self._store.check([key]))
        return {rank: RankReport(*json.loads(self._store.get(keys[rank]))) for rank in present}
