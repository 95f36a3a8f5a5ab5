"""The layouts that the arguments leave open, and that `create` would accept."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.sizes import divisors, resolve_sizes
from fsdp_factory.models.custom_experts import count_experts, find_custom_experts
from .choice import Choice
from .study import Study

_MOST_TP, _MOST_CP, _MOST_PP = 8, 64, 16
"""Larger sizes are planned only when they are given, or for TP, when a node has more devices."""

Settings = dict[str, Any]


class Candidate(NamedTuple):
    choice: Choice
    """Its sharding is still open."""
    micro_batches: int


def leanest(candidates: Iterable[Candidate]) -> list[Candidate]:
    """For each set of sizes, the one that needs least memory."""

    def thrift(candidate: Candidate) -> tuple[int, ...]:
        own = candidate.choice
        is_full = own.recompute and own.recompute_policy == "full"
        return is_full, own.recompute, own.activation_offload, own.sequence_parallel, -own.micro_batch

    by_sizes = defaultdict[object, list[Candidate]](list)
    for candidate in candidates:
        by_sizes[candidate.choice._replace(recompute=False).outline].append(candidate)
    return [max(own, key=thrift) for own in by_sizes.values()]


class Candidates:
    def __init__(self, study: Study, world: int, given: Mapping[str, Any]) -> None:
        resolve_sizes(world, study.config(Choice(**given)))
        self._study, self._world, self._given = study, world, given
        splits = math.prod(given.get(name, 1) for name in ("tp_size", "cp_size", "pp_size"))
        self.work = study.work.on(world // splits)
        self.refusals: dict[str, PlanError] = {}
        """Why values were left out."""

    def all(self) -> list[Candidate]:
        """The plainest first."""
        if found := list(self._combinations()):
            return found
        step = self.work.step
        named = (f"{name}={own}" for name in ("micro_batch", "micro_batches") if (own := getattr(step, name)))
        least = self._world * (step.micro_batch or 1) * (step.micro_batches or 1)
        fix = f"batch_size={least}" if step.micro_batch and step.micro_batches else f"a multiple of {least}"
        raise PlanError(
            f"{' with '.join([f'batch_size={step.batch_size}', *named])} cannot be dealt evenly to the data "
            f"ranks of any layout on {self._world} ranks. Use {fix}."
        )

    def shardings(self, choice: Choice) -> Iterator[Choice]:
        """Over all ranks, or within a node. The sizes between would save no time."""

        def sizes(field: str, degree: int) -> list[Any]:
            ranks = self._world // choice.pp_size // degree
            in_a_node = divisors(ranks, max(self._study.hardware.devices_per_node // degree, 1))
            return self._values(field, list(dict.fromkeys([ranks, *in_a_node])))

        of_experts = sizes("ep_fsdp_size", choice.ep_size) if choice.ep_size > 1 else [None]
        for fsdp, ep_fsdp in itertools.product(sizes("fsdp_size", choice.tp_size), of_experts):
            yield choice._replace(fsdp_size=fsdp, ep_fsdp_size=ep_fsdp)

    def _combinations(self) -> Iterator[Candidate]:
        *axes, recomputations = map(self._accepted, self._axes())
        splits = {n: self.work.splits(self._world // n) for n in divisors(self._world)}
        for settings in itertools.product(*axes):
            fields = {name: value for own in settings for name, value in own.items()}
            choice = Choice(**fields, cpu_offload=self._given.get("cpu_offload", False))
            for rows, count in splits[choice.ranks_per_batch] if self._divides(choice) else ():
                if count >= choice.pp_size or "pp_size" in self._given:
                    yield from (
                        Candidate(choice._replace(**own, micro_batch=rows), count) for own in recomputations
                    )

    def _divides(self, choice: Choice) -> bool:
        ranks, given = self._world // choice.pp_size, self._given
        experts = choice.ep_size * (given.get("ep_fsdp_size", 1) if choice.ep_size > 1 else 1)
        spans = (choice.tp_size * choice.cp_size, choice.tp_size * given.get("fsdp_size", 1), experts)
        return all(ranks % span == 0 for span in spans)

    def _axes(self) -> list[list[Settings]]:
        study, world, hardware = self._study, self._world, self._study.hardware
        experts = list(count_experts(study.reduced.model, find_custom_experts(study.reduced.model)).values())
        eps = divisors(math.gcd(world, *experts)) if experts else [1]
        pps = divisors(world, min(_MOST_PP, self.work.step.micro_batches or _MOST_PP))
        tps = divisors(world, max(_MOST_TP, hardware.devices_per_node))
        cps = divisors(world, min(_MOST_CP, self.work.tokens(1)))
        # What only has a meaning above 1 asks for a size above 1.
        eps = eps[self._given.get("ep_fsdp_size", 1) > 1 :] or eps
        pps = pps[study.plan.pp_plan.cuts is not None :] or pps
        policies, offloads = ["full", "selective"], [False, True][: 1 + hardware.is_accelerator]
        return [
            self._settings("pp_size", pps, pp_schedule=["1f1b", "interleaved"]),
            self._settings("tp_size", tps, sequence_parallel=[False, True]),
            self._settings("cp_size", cps, cp_type=["ulysses", "ring", "kvallgather"]),
            self._settings("ep_size", eps),
            self._settings(
                "recompute", [False, True], recompute_policy=policies, activation_offload=offloads
            ),
        ]

    def _settings(self, field: str, values: Sequence[Any], **variants: Sequence[Any]) -> list[Settings]:
        """Variants are tried only where the field is on."""
        found = []
        for value in self._values(field, values):
            is_on = value != Choice._field_defaults[field]
            kinds = (self._values(name, own if is_on else own[:1]) for name, own in variants.items())
            found += [
                {field: value} | dict(zip(variants, own, strict=True)) for own in itertools.product(*kinds)
            ]
        return found

    def _values(self, field: str, open_values: Sequence[Any]) -> list[Any]:
        return [self._given[field]] if field in self._given else list(open_values)

    def _accepted(self, axis: list[Settings]) -> list[Settings]:
        """Each is tried by itself. Where a size is refused, so are its variants."""
        accepted = list[Settings]()
        for _, (plain, *variants) in itertools.groupby(axis, lambda own: next(iter(own.values()))):
            if self._accepts(plain, "{}={}".format(*next(iter(plain.items())))):
                accepted.append(plain)
                for own in variants:
                    name = next(name for name in own if own[name] != plain[name])
                    accepted += [own] * self._accepts(own, f"{name}={own[name]}")
        if not accepted:
            raise next(reversed(self.refusals.values()))
        return accepted

    def _accepts(self, settings: Settings, what: str) -> bool:
        choice = Choice(**settings)
        self._study.report(f"checking {choice}")
        try:
            if choice.pp_size > 1:
                self._study.staged(choice)
            else:
                self._study.layout(choice, self._world)
        except PlanError as refusal:
            self.refusals.setdefault(what, refusal)
            return False
        return True
