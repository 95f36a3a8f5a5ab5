"""What planning finds, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..config.arguments import ParallelArguments
from .costs import Memory
from .hardware import Hardware
from .study import Choice


@dataclass(frozen=True, slots=True)
class Estimate:
    """One layout. Bytes are those of the busiest rank, in a steady step with AdamW."""

    peak_bytes: int
    fits: bool
    memory: Memory
    """The most that each kind ever takes."""
    at_peak: Memory
    """What each takes at the peak. If that is in AdamW's update, `optimizer` includes its temporaries."""
    sent_bytes: Mapping[str, int]
    """In a step, by axis."""
    step_seconds: float
    waiting_seconds: float
    """The part of a step in which a rank only waits for the others' data."""
    tokens_per_second: float
    """Of the whole cluster."""
    is_traced: bool
    """False if the activations were interpolated between those of other sizes."""
    choice: Choice = field(repr=False)
    given: Mapping[str, Any] = field(repr=False)

    @property
    def parallel(self) -> ParallelArguments:
        return ParallelArguments(**self.settings())

    def settings(self) -> dict[str, Any]:
        chosen = {name: value for name, value in self.choice._asdict().items() if value is not None}
        return chosen | dict(self.given)

    def as_dict(self) -> dict[str, Any]:
        return {
            "parallel": self.settings(),
            "peak_bytes": self.peak_bytes,
            "fits": self.fits,
            "memory": self.memory._asdict(),
            "at_peak": self.at_peak._asdict(),
            "sent_bytes": self.sent_bytes,
            "step_seconds": self.step_seconds,
            "waiting_seconds": self.waiting_seconds,
            "tokens_per_second": self.tokens_per_second,
            "is_traced": self.is_traced,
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
    """Those that fit, fastest first. Then the others, smallest first."""
    reason: str
    """Why the first layout is first."""
    smallest_cluster: int | None
    """If none fits, the ranks on which one would. None if one fits, or if no cluster would do."""
    notes: tuple[str, ...]
