"""How good a candidate is: at best, or with each of its shardings."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fsdp_factory.parallel.pipeline.resolve import STAGES_A_RANK
from .candidates import Candidate
from .choice import Choice
from .costs import Cost, traffic_of
from .stages import schedule_length
from .study import Study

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
    traces: int
    """How many there were. A later one may give a better guess."""

    @property
    def peak(self) -> int:
        return sum(self.cost.at_peak)

    @property
    def score(self) -> Score:
        return (False, self.handicap * self.cost.seconds / self.rows) if self.fits else (True, self.peak)


class Scorer:
    def __init__(self, study: Study, world: int, memory: int) -> None:
        self._study, self._world, self._memory, self._hardware = study, world, memory, study.hardware
        self.is_hopeless = study.least_bytes[1] / world > memory
        """Whether the update alone is too much for the devices."""
        self._gathering: dict[object, float] = {}
        """The least seconds that FSDP sends for in a micro-batch, by the storage of what was costed."""

    def bound(self, candidate: Candidate) -> Score:
        """Cheap, and hardly ever worse than the truth."""
        (choice, count), hardware = candidate, self._hardware
        (state, updating, unit), guess = self._study.least_bytes, self._study.traces.guess(choice)
        on_host = choice.cpu_offload * state / self._world
        peak = state / self._world - on_host + unit / max(choice.tp_size, choice.ep_size)
        peak = max(
            peak + guess.kept * min(count / choice.pp_size, 1), 0 if on_host else updating / self._world
        )
        if (
            peak > (1 + _DOUBT) * self._memory
            or on_host > hardware.host_memory
            or (self.is_hopeless and not on_host)
        ):
            return True, peak
        seconds = guess.seconds + hardware.exposed(self._gathering.get(_storage(choice), 0), guess.seconds)
        seconds += sum(own.seconds for own in traffic_of(guess.volumes, guess.calls, choice, hardware))
        stages = choice.pp_size * (STAGES_A_RANK if choice.pp_schedule == "interleaved" else 1)
        seconds *= schedule_length(1 / choice.pp_size, choice.pp_size, stages, count)
        return False, self._handicap(choice, count) * seconds / self._rows(candidate)

    def costed(self, candidate: Candidate, shardings: Iterable[Choice]) -> list[Found]:
        (choice, count), study, world = candidate, self._study, self._world
        step, is_traced = (
            study.step(choice, world, study.traces.guess(choice).trace(), count),
            choice in study.traces,
        )
        found, gathering, rows = [], [], self._rows(candidate)
        for own in shardings:
            parts = [study.part(own, world, step, kind) for kind in (False, True)[: 1 + (own.ep_size > 1)]]
            fits = self._fits(cost := step.cost(parts), 0)
            found.append(
                Found(own, count, rows, cost, fits, self._handicap(own, count), is_traced, len(study.traces))
            )
            if cost.memory.weights + cost.memory.gradients + cost.memory.optimizer <= self._memory:
                gathering.append(sum(each.seconds for part in parts for each in part.each_time))
        self._gathering[_storage(choice)] = min(gathering, default=0)
        return found

    def hoped(self, found: Sequence[Found], benefit: float) -> Score:
        """The best of them, if what was not traced gets that share of the benefit of the doubt."""
        return min(
            (own if own.is_traced else own._replace(fits=self._fits(own.cost, benefit))).score
            for own in found
        )

    def _fits(self, cost: Cost, benefit: float) -> bool:
        memory = (1 + benefit * _DOUBT) * self._memory
        return sum(cost.at_peak) <= memory and cost.on_host <= self._hardware.host_memory

    def _handicap(self, choice: Choice, micro_batches: int) -> float:
        return choice.handicap(self._world, self._hardware.devices_per_node, micro_batches)

    def _rows(self, candidate: Candidate) -> int:
        choice, count = candidate
        return choice.micro_batch * count * self._world // choice.ranks_per_batch


def _storage(choice: Choice) -> object:
    return choice.pp_size, choice.tp_size, choice.ep_size, choice.cpu_offload
