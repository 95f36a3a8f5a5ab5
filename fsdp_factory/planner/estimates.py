"""What planning finds, as plain data."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from fsdp_factory.config.arguments import AutoArguments, ParallelArguments
from fsdp_factory.config.patterns import ModulePattern
from fsdp_factory.engine.display import Place, place_of
from fsdp_factory.models.adapters.wrappers import bare
from fsdp_factory.models.reduced_depth import ReducedDepth
from fsdp_factory.parallel.layout import Layout
from fsdp_factory.parallel.selection import as_patterns, select
from .choice import Choice
from .costs import Memory
from .hardware import Hardware


class PatternMatch(NamedTuple):
    field: str
    pattern: str
    modules: tuple[str, ...]


class Details(NamedTuple):
    matches: tuple[PatternMatch, ...]
    placements: tuple[Place, ...]


def details_of(
    model: PreTrainedModel, reduced: ReducedDepth, layout: Layout, given: ParallelArguments
) -> Details:
    with bare(model), bare(reduced.model):
        matches = tuple(_matches(model, reduced, layout, given))
    places = (place_of(name, reduced.kept_name(name), layout) for name, _ in model.named_parameters())
    return Details(matches, tuple(places))


def _matches(
    model: PreTrainedModel, reduced: ReducedDepth, layout: Layout, given: ParallelArguments
) -> Iterator[PatternMatch]:
    plan, is_split = layout.config, layout.sizes.tp > 1
    resolved: dict[str, Iterable[str] | None] = {
        "fsdp_modules": plan.fsdp_plan.apply_modules,
        "ignored_modules": plan.fsdp_plan.ignored_modules,
        "recompute_modules": plan.recompute_plan if plan.recompute else (),
        "tp_colwise": plan.tp_plan.colwise_parallel if is_split else (),
        "tp_rowwise": plan.tp_plan.rowwise_parallel if is_split else (),
        "tp, gathered": plan.tp_plan.gathered_parallel if is_split else (),
        "ep_modules": plan.ep_plan.apply_modules if layout.sizes.experts else (),
        "ep_fsdp_modules": plan.ep_plan.apply_efsdp_modules if layout.sizes.experts else (),
        "quant_apply_modules": plan.quantization_plan.apply_modules if layout.fp8.scheme else (),
    }
    kept_names = {name: reduced.kept_name(name) for name, _ in model.named_modules() if name}
    for name, patterns in resolved.items():
        if not patterns:
            continue
        if (
            own := getattr(given, name, None)
        ) is None:  # those that were found name the reduced-depth model's blocks
            kept = {name for pattern in patterns for name in select(reduced.model, pattern)}
            own = as_patterns(model, [name for name in kept_names if kept_names[name] in kept])
        yield from (
            PatternMatch(name, pattern, tuple(ModulePattern(pattern).select(kept_names))) for pattern in own
        )


@dataclass(frozen=True, slots=True)
class Estimate:
    """One layout. Bytes are those of the busiest rank, in a steady step."""

    micro_batch: int
    """The rows of one, on each data rank."""
    micro_batches: int
    peak_bytes: int
    host_bytes: int
    """What offloading keeps there."""
    fits: bool
    memory: Memory
    """The most that each kind ever takes."""
    at_peak: Memory
    """What each takes at the peak. If that is in the update, `optimizer` includes its temporaries."""
    sent_bytes: Mapping[str, int]
    """In a step, by axis."""
    step_seconds: float
    waiting_seconds: float
    """The part of a step in which a rank only waits for the others' data."""
    tokens_per_second: float
    """Of the whole cluster."""
    is_traced: bool
    """False if the activations were estimated from those of another layout."""
    stage_peaks: tuple[int, ...]
    """Under PP, the peak of a rank at each of its indices."""
    idle_share: float
    """Under PP, the bubble: the share of the schedule in which the average rank has no work."""
    choice: Choice = field(repr=False)
    given: Mapping[str, Any] = field(repr=False)
    step: AutoArguments = field(repr=False)

    @property
    def parallel(self) -> ParallelArguments:
        return ParallelArguments(**self.settings())

    def settings(self) -> dict[str, Any]:
        """For a `batch_size`, they leave nothing open to `auto`, which says how a step is dealt."""
        if not (self.step.batch_size and self.step.seq_len):
            return self.choice.settings() | dict(self.given)
        step = self.step.model_dump(exclude_defaults=True, exclude={"memory"}) | {
            "micro_batch": self.micro_batch
        }
        return self.choice.settings(with_defaults=True) | dict(self.given) | {"auto": step}

    def as_dict(self) -> dict[str, Any]:
        return {
            "parallel": self.settings(),
            "micro_batch": self.micro_batch,
            "micro_batches": self.micro_batches,
            "peak_bytes": self.peak_bytes,
            "host_bytes": self.host_bytes,
            "fits": self.fits,
            "memory": self.memory._asdict(),
            "at_peak": self.at_peak._asdict(),
            "sent_bytes": self.sent_bytes,
            "step_seconds": self.step_seconds,
            "waiting_seconds": self.waiting_seconds,
            "tokens_per_second": self.tokens_per_second,
            "is_traced": self.is_traced,
            "stage_peaks": self.stage_peaks,
            "idle_share": self.idle_share,
        }


@dataclass(frozen=True)
class Findings:
    model: str
    parameters: int
    world_size: int
    memory: int
    """Bytes that a rank's tensors may take."""
    hardware: Hardware = field(repr=False)
    work: str
    """The batches and the dtype, in words."""
    layouts: tuple[Estimate, ...] = field(repr=False)
    """Those that fit, best first. Then the others, smallest first."""
    reason: str
    """Why the first layout is first."""
    smallest_cluster: int | None
    """If none fits, the ranks on which one would. None if one fits, or if no cluster would do."""
    notes: tuple[str, ...]
