"""The best candidates, and the smallest cluster on which one fits.

There are too many to trace. So each waits in a queue under the best score that it might have, and the first
is looked at more closely each time: a bound from a guessed trace, then its cost with each sharding, then a
trace of its own. The limits count work and not seconds, so that a search can be repeated.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fsdp_factory._base.errors import PlanError
from .candidates import Candidate, Candidates
from .choice import Choice
from .costs import Cost, traffic_of
from .stages import schedule_length
from .study import Study, Untraceable

LEADERS = 10
"""Layouts of different outlines that are traced, as far as the limit allows."""
_MOST_OPERATORS = 150_000
"""In all traces. The search for the first layout may take twice as many, and more while none fits."""
_MOST_LISTED = 1500
"""Candidates that are costed, unless the first layout takes more."""
_DOUBT = 0.1
"""By how much a guess may overstate the peak."""

Score = tuple[bool, float]
"""Whether it does not fit; and then its peak, or else its weighted seconds for a row."""


class Found(NamedTuple):
    choice: Choice
    micro_batches: int
    rows: int
    """In a step, over all ranks."""
    cost: Cost
    fits: bool
    handicap: float
    is_traced: bool

    @property
    def peak(self) -> int:
        return sum(self.cost.at_peak)

    @property
    def score(self) -> Score:
        return (False, self.handicap * self.cost.seconds / self.rows) if self.fits else (True, self.peak)


class _Entry(NamedTuple):
    score: Score
    number: int
    is_costed: bool
    traces: int
    """How many there were when it was scored. A later one may give a better guess."""


class _Queue:
    """Has each candidate once, under its latest score."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._latest, self._heap = {entry.number: entry for entry in entries}, entries
        heapq.heapify(self._heap)

    def put(self, entry: _Entry) -> None:
        self._latest[entry.number] = entry
        heapq.heappush(self._heap, entry)

    def __iter__(self) -> Iterator[_Entry]:
        while self._heap:
            if self._latest[(entry := heapq.heappop(self._heap)).number] is entry:
                yield entry


class Search:
    def __init__(self, study: Study, world: int, given: Mapping[str, Any], memory: int) -> None:
        self._study, self._world, self._memory, self._traces = study, world, memory, study.traces
        self._may_offload = study.hardware.is_accelerator and "cpu_offload" not in given
        self.candidates = Candidates(study, world, given)

    def run(self) -> list[Found]:
        """Best first. Those that do not fit follow, smallest first. The very first is traced."""
        found = self._best(candidates := self.candidates.all(), LEADERS)
        if self._may_offload and not found[0].fits:  # it is slower than anything that fits without it
            offloaded = self._best(
                [own._replace(choice=own.choice._replace(cpu_offload=True)) for own in candidates]
            )
            return offloaded + found if offloaded and offloaded[0].fits else found
        return found

    def fitting(self) -> Choice | None:
        found = self._best(self.candidates.all())
        return found[0].choice if found and found[0].fits else None

    def _best(self, candidates: Sequence[Candidate], leaders: int = 0) -> list[Found]:
        """With no `leaders` it ends at the first traced layout that fits, or once none can."""
        traces, found, outlines, has_fit = self._traces, dict[int, list[Found]](), set[object](), False
        self._trace_its_units(candidates[0].choice)  # where the least split layout fails, so would the others
        begun, alike = traces.operators, defaultdict[object, list[int]](list)
        for index, (choice, _) in enumerate(candidates):
            alike[_family(choice)].append(index)

        def bounded(index: int) -> _Entry:
            return _Entry(self._bound(candidates[index]), index, False, len(traces))

        for (is_over, _), index, is_costed, known in (
            queue := _Queue(list(map(bounded, range(len(candidates)))))
        ):
            choice, spent = candidates[index].choice, (traces.operators - begun) / _MOST_OPERATORS
            is_full = len(found) >= _MOST_LISTED
            if outlines and is_full if leaders else has_fit or is_over:
                break
            try:
                if not is_costed and known < len(traces):
                    queue.put(bounded(index))
                elif is_costed and known == len(traces):
                    is_rival = not is_over and choice.outline not in outlines and len(outlines) < leaders
                    if choice not in traces and (
                        is_rival and spent < 1 if outlines else spent < 2 or not has_fit
                    ):
                        self._study.trace(choice, self._world)
                        for other in alike[_family(choice)]:  # their guesses may have been too gloomy
                            queue.put(bounded(other))
                    elif choice in traces or has_fit:
                        outlines.add(choice.outline)
                elif is_costed or not (is_over and is_full):
                    self._trace_its_units(choice)
                    found[index] = own = self._costed(candidates[index])
                    has_fit = has_fit or any(each.fits and each.is_traced for each in own)
                    # A guess gets less benefit of the doubt as the traces run out.
                    score = min(self._hoped(each, _DOUBT * max(1 - spent, -1)) for each in own)
                    queue.put(_Entry(score, index, True, len(traces)))
            except PlanError as refusal:
                if isinstance(refusal, Untraceable) and self._study.reduced.prototypes:
                    raise
                self.candidates.refusals.setdefault(str(choice), refusal)
                found.pop(index, None)
        ranked = sorted(itertools.chain.from_iterable(found.values()), key=lambda own: own.score)
        if first := next((own for own in ranked if own.is_traced), None):
            return [first, *(own for own in ranked if own is not first)]
        if leaders:
            raise next(reversed(self.candidates.refusals.values()))
        return []

    def _trace_its_units(self, choice: Choice) -> None:
        if not self._traces.has_units_of(choice):
            (rows, _), *_ = self.candidates.work.splits(self._world // choice.ranks_per_batch)
            self._study.trace(choice._replace(micro_batch=rows), self._world)

    def _bound(self, candidate: Candidate) -> Score:
        (choice, count), study, guess = candidate, self._study, self._traces.guess(candidate.choice)
        state, unit = study.least_bytes
        peak = unit / max(choice.tp_size, choice.ep_size) + guess.kept * min(count / choice.pp_size, 1)
        peak += 0 if choice.cpu_offload else state / self._world
        if peak > (1 + _DOUBT) * self._memory or (
            choice.cpu_offload and state / self._world > study.hardware.host_memory
        ):
            return True, peak
        seconds = guess.seconds + sum(
            own.seconds for own in traffic_of(guess.volumes, guess.calls, choice, study.hardware)
        )
        ranks = choice.pp_size
        length = schedule_length(1 / ranks, ranks, ranks * (1 + (choice.pp_schedule == "interleaved")), count)
        return False, self._handicap(choice, count) * seconds * length / self._rows(candidate)

    def _costed(self, candidate: Candidate) -> list[Found]:
        (choice, count), study, world = candidate, self._study, self._world
        step, found = study.step(choice, world, self._traces.guess(choice).trace(), count), []
        for own in self.candidates.shardings(choice):
            cost = step.cost(
                [study.part(own, world, step, kind) for kind in (False, True)[: 1 + (own.ep_size > 1)]]
            )
            fits, is_traced = self._fits(cost, self._memory), choice in self._traces
            found.append(
                Found(own, count, self._rows(candidate), cost, fits, self._handicap(own, count), is_traced)
            )
        return found

    def _hoped(self, found: Found, doubt: float) -> Score:
        may_fit = self._fits(found.cost, (1 + doubt) * self._memory)
        return (found if found.is_traced else found._replace(fits=may_fit)).score

    def _fits(self, cost: Cost, memory: float) -> bool:
        return sum(cost.at_peak) <= memory and cost.on_host <= self._study.hardware.host_memory

    def _handicap(self, choice: Choice, micro_batches: int) -> float:
        return choice.handicap(self._world, self._study.hardware.devices_per_node, micro_batches)

    def _rows(self, candidate: Candidate) -> int:
        return (
            candidate.choice.micro_batch
            * candidate.micro_batches
            * self._world
            // candidate.choice.ranks_per_batch
        )


def _family(choice: Choice) -> object:
    return choice.tp_size, choice.cp_size, choice.ep_size, choice.recompute, choice.recompute_policy


MOST_RANKS = 16384
_MOST_STEPS = 8
"""Up to this many sizes are tried in turn. More are bisected, which can miss a size that divides well."""


def smallest_cluster(
    study: Study, world: int, given: Mapping[str, Any], memory: int
) -> tuple[int, Choice] | None:
    """Larger than `world`, on which none fits, and of whole nodes unless one node is enough."""

    def fitting(ranks: int) -> Choice | None:
        study.report(f"trying {ranks:,} ranks")
        try:
            return Search(study, ranks, given, memory).fitting()
        except PlanError:
            return None

    low, high = world, 2 * world
    while not (best := fitting(high)):
        if high >= MOST_RANKS:
            return None
        low, high = high, 2 * high
    per_node = study.hardware.devices_per_node
    step = math.lcm(*(given.get(field, 1) for field in ("fsdp_size", "tp_size", "cp_size", "ep_size")))
    step *= given.get("pp_size", 1)
    sizes = [
        n for n in range(low + 1, high + per_node) if n % step == 0 and (n < per_node or n % per_node == 0)
    ]
    while len(sizes) > _MOST_STEPS:
        middle = len(sizes) // 2
        if found := fitting(sizes[middle]):
            high, best, sizes = sizes[middle], found, sizes[:middle]
        else:
            sizes = sizes[middle + 1 :]
    return next(((n, found) for n in sizes if (found := fitting(n))), (high, best))
