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
from .candidates import Candidate, Candidates, leanest
from .choice import Choice
from .scoring import Found, Score, Scorer
from .study import Study
from .trace import Untraceable

LEADERS = 10
"""Layouts of different outlines that are traced, as far as the limit allows."""
_MOST_OPERATORS = 150_000
"""In all traces. The search for the first layout may take twice as many, and more while none fits."""
_MOST_LISTED = 1500
"""Candidates that are costed, unless the first layout takes more."""


class _Entry(NamedTuple):
    score: Score
    number: int
    traces: int = 0
    """How many there were when it was costed, since a later one may give a better guess. 0 for a bound."""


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
        self.candidates, self._scorer = Candidates(study, world, given), Scorer(study, world, memory)
        self._study, self._world, self._traces = study, world, study.traces
        self._may_offload = study.hardware.is_accelerator and "cpu_offload" not in given

    def run(self) -> list[Found]:
        """Best first. Those that do not fit follow, smallest first. The very first is traced."""
        candidates = self.candidates.all()
        if len(candidates) > _MOST_LISTED and self._scorer.is_hopeless:
            found = self._best(leanest(candidates), LEADERS)  # the others would only need more
        else:
            found = self._best(candidates, LEADERS)
        if not found:
            raise next(reversed(self.candidates.refusals.values()))
        if self._may_offload and not found[0].fits:  # it is slower than anything that fits without it
            others = self._best(
                [Candidate(own._replace(cpu_offload=True), count) for own, count in candidates]
            )
            return others + found if others and others[0].fits else found
        return found

    def fitting(self) -> Choice | None:
        found = self._best(leanest(self.candidates.all()))
        return found[0].choice if found and found[0].fits else None

    def _best(self, candidates: Sequence[Candidate], leaders: int = 0) -> list[Found]:
        """With no `leaders` it ends at the first traced layout that fits, or once none can."""
        traces, scorer, begun = self._traces, self._scorer, self._traces.operators
        candidates = self._with_first_traces(candidates)
        queue = _Queue([_Entry(scorer.bound(own), number) for number, own in enumerate(candidates)])
        families, found = defaultdict[object, list[int]](list), dict[int, list[Found]]()
        for number, (choice, _) in enumerate(candidates):
            families[_family(choice)].append(number)
        placed = set[object]()  # the outlines whose best layout is known
        verdicts = set[bool]()  # whether traced layouts fit

        for score, number, known in queue:
            choice, is_over = (candidate := candidates[number]).choice, score[0]
            spent, listed = (traces.operators - begun) / _MOST_OPERATORS, len(found) / _MOST_LISTED
            if placed:
                goes_on = len(placed) < leaders and spent < 1 and listed < 2 and not is_over
            else:
                goes_on = (spent < 0.5 or not verdicts) if is_over else (spent < 2 or True not in verdicts)
            if (placed and listed >= 1 and not goes_on) if leaders else (True in verdicts or is_over):
                break
            try:
                if not known and (bound := scorer.bound(candidate)) > score:
                    queue.put(_Entry(bound, number))
                elif known < len(traces):
                    if known or not is_over or listed < 1 or not verdicts:
                        found[number] = own = scorer.costed(candidate, self.candidates.shardings(choice))
                        verdicts |= {each.fits for each in own if each.is_traced}
                        # A guess gets less benefit of the doubt as the traces run out.
                        queue.put(_Entry(scorer.hoped(own, max(1 - spent, -1)), number, len(traces)))
                elif goes_on and choice not in traces and choice.outline not in placed:
                    self._study.trace(choice, self._world)
                    # The guesses for those like it, and for plainer ones, may have been too gloomy.
                    for other in itertools.chain(*map(families.__getitem__, _relatives(choice))):
                        queue.put(_Entry(scorer.bound(candidates[other]), other))
                    queue.put(_Entry((False, 0), number, known))  # it is costed next
                else:
                    placed.add(choice.outline)
            except PlanError as refusal:
                self._leave_out(choice, refusal)
                found.pop(number, None)

        for number in [number for number, own in found.items() if own[0].traces < len(traces)]:
            found[number] = scorer.costed(
                candidates[number], self.candidates.shardings(candidates[number].choice)
            )
        ranked = sorted(itertools.chain.from_iterable(found.values()), key=lambda own: own.score)
        first = next((own for own in ranked if own.is_traced), None)
        return [first, *(own for own in ranked if own is not first)] if first else []

    def _with_first_traces(self, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
        """Guesses need the plainest layout's trace, and one with EP, whose experts are units of their own."""
        plainest = candidates[0].choice
        if not self._traces.has_units_of(plainest):  # where it fails, so would the others
            self._study.trace(plainest, self._world)
        with_ep = [own for own, _ in candidates if own.ep_size > 1]
        if with_ep and not self._traces.has_units_of(with_ep[0]):
            node = self._study.hardware.devices_per_node
            choice = min(with_ep, key=lambda own: (own.ranks_per_batch, abs(own.ep_size - node)))
            try:
                self._study.trace(choice, self._world)
            except PlanError as refusal:
                self._leave_out(choice, refusal)
                return [own for own in candidates if own.choice.ep_size == 1]
        return candidates

    def _leave_out(self, choice: Choice, refusal: PlanError) -> None:
        if isinstance(refusal, Untraceable) and self._study.reduced.prototypes:
            raise refusal  # the whole model may do better
        self.candidates.refusals.setdefault(str(choice), refusal)


def _family(choice: Choice) -> object:
    return choice.tp_size, choice.cp_size, choice.ep_size, choice.recompute, choice.recompute_policy


def _relatives(choice: Choice) -> list[object]:
    sizes = itertools.product((choice.tp_size, 1), (choice.cp_size, 1))
    return list(dict.fromkeys(_family(choice._replace(tp_size=tp, cp_size=cp)) for tp, cp in sizes))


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
