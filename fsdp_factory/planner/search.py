"""Every layout that the arguments leave open, best first, and the smallest cluster on which one fits."""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.plans import ParallelEngineConfig
from fsdp_factory.config.sizes import Sizes, divisors, resolve_sizes
from fsdp_factory.models.custom_experts import count_experts, find_custom_experts
from .costs import Cost, PipelinedStep, Step, UnitCosts
from .study import Choice, Study, Untraceable
from .trace import Trace

_MOST_TP, _MOST_CP, _MOST_PP = 16, 64, 16
"""Larger sizes are planned only when they are given."""
_MOST_TRACES = 24
"""Beyond this many, the traces of middle sizes are interpolated."""
_TRACED_LEADERS = 10
_SPLITS = ("tp_size", "cp_size", "ep_size")


class Found(NamedTuple):
    choice: Choice
    cost: Cost
    peak: int
    batches: int
    """How many different ones the ranks work on."""
    is_traced: bool


def search(
    study: Study, world: int, given: Mapping[str, Any], memory: int, only_leanest: bool = False
) -> tuple[list[Found], dict[str, PlanError]]:
    """Also returns why sizes were left out. More stages than micro-batches are planned only if given."""
    most = min(_MOST_PP, study.micro_batches)
    sizes = [given["pp_size"]] if "pp_size" in given else [n for n in divisors(world) if n <= most]
    others = {field: value for field, value in given.items() if field != "pp_size"}
    found, refusals, failures = list[Found](), dict[str, PlanError](), list[PlanError]()
    for size in sizes:
        try:
            resolve_sizes(world, ParallelEngineConfig(pipeline_parallel_size=size))
            found += (own := _Search(study, world // size, size, others, memory)).run(only_leanest)
            refusals = own.refusals | refusals
        except Untraceable:
            raise
        except PlanError as refusal:
            failures.append(refusals.setdefault(f"pp_size={size}", refusal))
    if not found:
        raise failures[0]
    return sorted(found, key=functools.partial(_rank, memory)), refusals


def _rank(memory: int, found: Found) -> tuple[float, ...]:
    if found.peak > memory:
        return 1, found.peak, found.cost.seconds / found.batches
    return 0, found.cost.seconds / found.batches, found.peak


class _Search:
    """For one `pp_size`. Its `world` is the ranks of a stage."""

    def __init__(self, study: Study, world: int, pp_size: int, given: Mapping[str, Any], memory: int) -> None:
        self._study, self._world, self._pp_size, self._given = study, world, pp_size, given
        self._rank, self.refusals = functools.partial(_rank, memory), dict[str, PlanError]()
        if pp_size > 1:
            study.staged(pp_size, bool(given.get("recompute")))
        self._options = self._accepted_options()
        self._choices = dict.fromkeys(self._computed_choices())

    def run(self, only_leanest: bool = False) -> list[Found]:
        """`only_leanest` leaves out replicas, which save no memory but that of padding."""
        is_exact = len(self._choices) <= _MOST_TRACES
        found = {choice: self._shardings(choice, is_exact, only_leanest) for choice in self._choices}
        while layouts := [layout for own in found.values() for layout in own]:
            leaders = heapq.nsmallest(1 if only_leanest else _TRACED_LEADERS, layouts, key=self._rank)
            if not (guessed := [layout.choice.as_computed() for layout in leaders if not layout.is_traced]):
                return layouts
            found[guessed[0]] = self._shardings(guessed[0], True, only_leanest)
        raise self.refusals.get(_described(next(iter(found)))) or next(reversed(self.refusals.values()))

    def _values(self, field: str, open_values: list[Any]) -> list[Any]:
        return [self._given[field]] if field in self._given else open_values

    def _accepted_options(self) -> dict[str, list[Any]]:
        """Tries each value beside the first accepted ones of the other fields."""
        study, sizes = self._study, divisors(self._world)
        experts = list(count_experts(study.reduced.model, find_custom_experts(study.reduced.model)).values())
        most_cp = min(_MOST_CP, study.tokens)
        candidates: dict[str, list[Any]] = {
            "tp_size": [n for n in sizes if n <= max(_MOST_TP, study.hardware.devices_per_node)],
            "cp_size": [n for n in sizes if n <= most_cp],
            "ep_size": divisors(math.gcd(self._world, *experts)) if experts else [1],
            "recompute": [False, True],
        }
        base, options = Choice(**self._given), dict[str, list[Any]]()
        for field, values in candidates.items():
            values = self._values(field, values)
            if field == "ep_size" and "ep_size" not in self._given and (base.ep_fsdp_size or 1) > 1:
                values = values[1:] or values
            accepted = [v for v in values if self._accepts(base._replace(**{field: v}), f"{field}={v}")]
            if not accepted:
                raise self.refusals[f"{field}={values[0]}"]
            options[field], base = accepted, base._replace(**{field: accepted[0]})
        return options

    def _accepts(self, choice: Choice, what: str) -> bool:
        try:
            self._study.layout(choice, self._world)
        except PlanError as refusal:
            self.refusals.setdefault(what, refusal)
            return False
        return True

    def _computed_choices(self) -> Iterator[Choice]:
        for values in itertools.product(*self._options.values()):
            choice = Choice(**dict(zip(self._options, values, strict=True)))
            if self._sizes(choice):
                yield choice

    def _sizes(self, choice: Choice) -> Sizes | None:
        try:
            return resolve_sizes(self._world, self._study.config(choice))
        except PlanError:
            return None

    def _shardings(self, choice: Choice, is_exact: bool, only_leanest: bool) -> list[Found]:
        """The layouts that compute as `choice` does."""
        study, world = self._study, self._world
        # Dense parameters are stored alike for any ep_size above 1, and experts for any tp_size.
        dense = Choice(tp_size=choice.tp_size, ep_size=self._alike("ep_size", choice)[0].ep_size)
        experts = Choice(tp_size=self._options["tp_size"][0], ep_size=choice.ep_size)
        try:
            trace = (
                study.trace(choice, world) if is_exact or study.has_traced(choice) else self._between(choice)
            )
            replay = study.replay(trace, study.layout(dense, world))
        except PlanError as refusal:
            # Where the least split layout fails, so would the others, if on another rank than the one traced.
            is_first = choice == next(iter(self._choices))
            if isinstance(refusal, Untraceable) and (is_first or study.reduced.prototypes):
                raise
            self.refusals.setdefault(_described(choice), refusal)
            return []

        def parts(
            base: Choice, field: str, degree: int
        ) -> Iterator[tuple[int | None, tuple[UnitCosts, ...]]]:
            for size in self._values(field, divisors(world // degree)[-1 if only_leanest else 0 :]):
                if self._accepts(sharded := base._replace(**{field: size}), _described(sharded)):
                    yield size, (study.part(sharded, world, replay, field == "ep_fsdp_size"),)

        sizes = resolve_sizes(world, study.config(choice))
        step = Step(trace, replay, sizes, study.hardware, study.micro_batches)
        if self._pp_size > 1:
            staged, layout = study.staged(self._pp_size, choice.recompute), study.layout(choice, world)
            pipeline = (staged.layout, study.shares(staged, layout), study.hidden_bytes(layout))
            step = PipelinedStep(trace, replay, sizes, study.hardware, study.micro_batches, *pipeline)
        found = []
        for (fsdp, own), (ep_fsdp, distributed) in itertools.product(
            parts(dense, "fsdp_size", choice.tp_size),
            parts(experts, "ep_fsdp_size", choice.ep_size) if choice.ep_size > 1 else [(None, ())],
        ):
            cost = step.cost((*own, *distributed))
            full = choice._replace(fsdp_size=fsdp, ep_fsdp_size=ep_fsdp, pp_size=self._pp_size)
            found.append(Found(full, cost, sum(cost.at_peak), sizes.dp, study.has_traced(choice)))
        return found

    def _alike(self, field: str, choice: Choice) -> list[Choice]:
        """With each size of one field that runs the same code: a size of 1 runs other code than the rest."""
        sizes = (size for size in self._options[field] if (size > 1) == (getattr(choice, field) > 1))
        return [other for size in sizes if (other := choice._replace(**{field: size})) in self._choices]

    def _between(self, choice: Choice) -> Trace:
        """What a rank holds and computes is about linear in 1 / size, for each of the sizes."""
        for field in _SPLITS:
            alike = self._alike(field, choice)
            if choice in alike[1:-1]:
                low, high = self._between(alike[0]), self._between(alike[-1])
                least, own, largest = (1 / getattr(c, field) for c in (alike[0], choice, alike[-1]))
                if low.events == high.events:
                    return low.towards(high, (least - own) / (least - largest))
        return self._study.trace(choice, self._world)


def _described(choice: Choice) -> str:
    return (
        ", ".join(f"{f}={v}" for f, v in choice._asdict().items() if v != Choice._field_defaults[f])
        or "FSDP alone"
    )


MOST_RANKS = 16384
_MOST_STEPS = 16
"""Up to this many sizes are tried in turn. More are bisected, which can miss a size that divides well."""


def smallest_cluster(
    study: Study, world: int, given: Mapping[str, Any], memory: int
) -> tuple[int, Choice] | None:
    """Larger than `world`, on which none fits, and of whole nodes unless one node is enough."""

    def fitting(ranks: int) -> Choice | None:
        try:
            best = search(study, ranks, given, memory, only_leanest=True)[0][0]
        except PlanError:
            return None
        return best.choice if best.peak <= memory else None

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
