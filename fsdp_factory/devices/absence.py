"""From what each rank says of itself, which of them the others are waiting for."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..errors import abridge

_PLACES_SHOWN = 4


class Sighting(NamedTuple):
    host: str
    call: str | None
    """The call of ours that the rank is in, if any."""
    lines: Sequence[str]
    """Of its stack, the outer first."""
    collectives: Mapping[str, int]
    """How many it has begun, by group."""
    is_overdue: bool
    """Whether it has stood still for long, or has lost a peer."""


class Verdict(NamedTuple):
    text: str = ""
    """Empty if nobody waits in vain."""
    waiting: Collection[int] = ()


def named(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    return f"rank{'s' * (len(numbers) > 1)} {abridge(map(str, numbers), limit=8)}"


def judge(sightings: Mapping[int, Sighting], world_size: int) -> Verdict:
    silent = set(range(world_size)) - sightings.keys()
    waiting, late = _by_collectives(sightings)
    if silent:  # whoever is in a call may be waiting for one of them
        waiting |= {rank for rank, own in sightings.items() if own.call}
    elif not waiting:
        waiting, late = _by_calls(sightings)
    if not (silent or late) or not any(sightings[rank].is_overdue for rank in waiting):
        return Verdict()
    # Those who are late only because they wait themselves are not the cause, unless they form a circle.
    missing = late - waiting or (set() if silent else late)
    witnesses = waiting - missing or waiting
    call, line = Counter((sightings[r].call, sightings[r].lines[0]) for r in witnesses).most_common(1)[0][0]
    lines = [f"The job is held up: {_is(silent | missing)} missing from {call or 'a collective'}."]
    if silent:
        lines.append(f"No answer from {named(silent)}: dead, frozen, cut off, or not yet in create.")
    if call and any(sightings[rank].call not in (None, call) for rank in missing):
        lines.append("They wait in different calls, so either side may have left one out.")
    lines += _places({rank: sightings[rank] for rank in missing})
    if waiting - missing:
        lines.append(f"Meanwhile {_is(witnesses)} waiting at {line}.")
    return Verdict("\n  ".join(lines), sorted(waiting))


def _by_collectives(sightings: Mapping[int, Sighting]) -> tuple[set[int], set[int]]:
    """A rank that has begun more of a group's collectives than another member waits for that one."""
    counts: dict[str, dict[int, int]] = defaultdict(dict)
    for rank, own in sightings.items():
        for group, count in own.collectives.items():
            counts[group][rank] = count
    waiting, late = set[int](), set[int]()
    for members in counts.values():
        least = min(members.values())
        if ahead := {rank for rank, count in members.items() if count > least}:
            waiting |= ahead
            late |= members.keys() - ahead
    return waiting, late


def _by_calls(sightings: Mapping[int, Sighting]) -> tuple[set[int], set[int]]:
    """For what is not counted, such as making a group, and for ranks that began different collectives."""
    calls = Counter(own.call for own in sightings.values() if own.call)
    waiting = {rank for rank, own in sightings.items() if calls and own.call == calls.most_common(1)[0][0]}
    return waiting, sightings.keys() - waiting


def _places(sightings: Mapping[int, Sighting]) -> list[str]:
    ranks_at = defaultdict(list)
    for rank, own in sorted(sightings.items()):
        ranks_at[own.host, own.call, ", inside ".join(own.lines)].append(rank)
    return [
        f"On {host}, {_is(ranks)} {f'in {call}, ' if call else ''}at {line}."
        for (host, call, line), ranks in list(ranks_at.items())[:_PLACES_SHOWN]
    ]


def _is(ranks: Collection[int]) -> str:
    return f"{named(ranks)} {'are' if len(ranks) > 1 else 'is'}"
