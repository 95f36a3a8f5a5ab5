"""What a traced step holds, computes and sends, between the moments at which FSDP acts."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

AXES = ("tp", "cp", "ep")
"""Those on which the model's own passes send. What FSDP sends is worked out apart."""


class Use(IntEnum):
    ACTIVATIONS = 0
    LOSS = 1
    WHOLE_GRADIENTS = 2
    """Of a unit, until FSDP has reduced them."""


class Moment(Enum):
    START = auto()
    BLOCK = auto()
    FORWARD = auto()
    FORWARD_ENDS = auto()
    BLOCK_BACKWARD = auto()
    BACKWARD = auto()
    RECOMPUTE = auto()
    BACKWARD_ENDS = auto()
    GRADIENTS_COPIED = auto()


class Event(NamedTuple):
    moment: Moment
    module: str


@dataclass
class Segment:
    """From one event to the next. Bytes are by `Use`, and counted from the segment's start."""

    event: Event
    change: list[int] = field(default_factory=lambda: [0] * len(Use))
    peak: list[int] = field(default_factory=lambda: [0] * len(Use))
    seconds: float = 0.0
    volumes: list[float] = field(default_factory=lambda: [0.0] * len(AXES))
    """By axis. Of its volume, each of n peers sends (n - 1) / n."""
    calls: list[int] = field(default_factory=lambda: [0] * len(AXES))


class Ledger:
    def __init__(self) -> None:
        self.segments = [Segment(Event(Moment.START, ""))]
        self.use = Use.ACTIVATIONS
        """What new tensors count as."""

    def mark(self, moment: Moment, module: str) -> None:
        self.segments.append(Segment(Event(moment, module)))

    def add(self, use: Use, size: int) -> None:
        segment = self.segments[-1]
        segment.change[use] += size
        if size > 0 and sum(segment.change) > sum(segment.peak):
            segment.peak = segment.change.copy()

    def work(self, seconds: float) -> None:
        self.segments[-1].seconds += seconds

    def send(self, axis: str, volume: float) -> None:
        segment, index = self.segments[-1], AXES.index(axis)
        segment.volumes[index] += volume
        segment.calls[index] += 1


class Booking:
    """Counts a storage for as long as something refers to it. With no ledger, it is counted elsewhere."""

    __slots__ = ("_ledger", "_use", "size")

    def __init__(self, ledger: Ledger | None, size: int) -> None:
        self._ledger, self.size = ledger, size
        if ledger:
            self._use = ledger.use
            ledger.add(self._use, size)

    def move(self, use: Use) -> None:
        if self._ledger:
            self._ledger.add(self._use, -self.size)
            self._ledger.add(use, self.size)
            self._use = use

    def __del__(self) -> None:
        if self._ledger:
            self._ledger.add(self._use, -self.size)
