"""Seeing one task through: holding the ranks in step, and stopping them when one fails or the user asks.

A rank that waits in a collective cannot be called back. So ranks report before each call that all must make,
and wait there for the kernel. After an interrupt they are first told, at such a gate, to wind down: to stop
when the step has ended. If it does not end in time they are stopped at a gate, and last by a signal.
"""

import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

from fsdp_factory._base.errors import named
from .link import Link
from .messages import Collectives, Location, Progress, Release, Task


def disagreement(progress: Mapping[int, Progress]) -> str | None:
    """Why a further step could be wrong, or None if it will be exact."""
    if torn := [rank for rank, own in progress.items() if own.is_in_optimizer_step]:
        return f"{named(torn)} stopped inside optimizer.step(), with only some weights updated"
    for own in progress.values():
        for group, count in own.collectives.items():
            if count is None:
                return "this backend cannot tell whether a collective was left unanswered"
            if any(progress[member].collectives.get(group) != count for member in group[1]):
                return "some ranks began a collective that the others did not"
    seen: dict[object, object] = {}
    for own in progress.values():
        for key, value in own.facts.items():
            if seen.setdefault(key, value) != value:
                return f"the ranks now differ in {key[0]}"
    return None


def wait_in_vain(locations: Mapping[int, Location], parked: set[int]) -> bool:
    """Whether all but the `parked` ranks are in collectives, one of which a parked rank has not begun."""
    busy = [own for rank, own in locations.items() if rank not in parked]
    return all(own.is_in_collective for own in busy) and any(
        (count or 0) > (locations[member].collectives.get(group) or 0)
        for own in busy
        for group, count in own.collectives.items()
        for member in parked.intersection(group[1])
    )


_GRACE_SECONDS = 2
"""For a rank to reach a gate, or to fail by itself too, before it gets a signal."""
_PATIENCE_SECONDS = 3
"""For a rank to heed a signal."""
_MOST_INTERRUPTS = 4
"""Then the cell ends, though code on the ranks catches them all."""
_WATCH_SECONDS = 2
"""Between two looks for a deadlock."""


class Turn:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.was_signalled = self.was_heeded = False
        self.broken: str | None = None
        """Why the ranks cannot go on, if that was seen before all had answered."""
        self._to_stop: set[int] = set()
        self.interrupts = self._interrupts_handled = 0
        self._has_failed = False
        self._winding_down: Literal["wanted", "ordered"] | None = None
        self._signal_at = self._give_up_at = math.inf
        self._last_gate: float | None = None
        self._longest_step = 0.0
        self._watch_at = time.monotonic() + _WATCH_SECONDS
        self._last_seen: dict[int, Collectives] | None = None

    def run(self, task: Task) -> None:
        """Returns when all have answered, one has died, or waiting is of no more use."""
        with self._counting_interrupts():
            self._link.begin(task)
            self._wait(lambda: time.monotonic() > self._give_up_at or self.interrupts >= _MOST_INTERRUPTS)

    def resume(self) -> None:
        """Gives ranks that had not answered another moment."""
        deadline = time.monotonic() + 0.5
        with self._counting_interrupts():
            self._wait(lambda: time.monotonic() > deadline)

    def _wait(self, is_over: Callable[[], bool]) -> None:
        link = self._link
        while link.busy and not (link.deaths or self.broken or is_over()):
            link.receive()
            self._stop_if_asked()
            self._keep_gate()
            self._signal_if_due()
            self._watch_for_deadlock()
        link.output.finish()

    @contextmanager
    def _counting_interrupts(self) -> Iterator[None]:
        """A KeyboardInterrupt could strike in the middle of a message."""

        def count(*_: object) -> None:
            self.interrupts += 1

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        usual = signal.signal(signal.SIGINT, count)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)

    def _stop_if_asked(self) -> None:
        link, now = self._link, time.monotonic()
        if link.wound_down:
            self._to_stop, self.was_heeded = self._to_stop - link.wound_down, True
            link.wound_down.clear()
        failures = (answer.failure for answer in link.answers.values())
        if not self._has_failed and any(failure and not failure.is_interrupt for failure in failures):
            self._has_failed, self._to_stop, self._winding_down = True, set(link.busy), None
            self._signal_at = min(self._signal_at, now + _GRACE_SECONDS)
        if self._interrupts_handled < self.interrupts:
            self._interrupts_handled = self.interrupts
            self._to_stop, self._signal_at, self._winding_down = set(link.busy), now, None
            if self.interrupts == 1 and self._last_gate is not None and not self._has_failed:
                self._winding_down = "wanted"
                self._signal_at += self._time_for_a_step(now - self._last_gate)
                print(
                    "Stopping between two steps. Interrupt again to stop at once.",
                    file=sys.stderr,
                    flush=True,
                )

    def _time_for_a_step(self, since_gate: float) -> float:
        """Before the first step has ended, its length is unknown."""
        return _GRACE_SECONDS + max(2 * self._longest_step - since_gate, _PATIENCE_SECONDS)

    def _keep_gate(self) -> None:
        link, waiting = self._link, self._link.at_gate
        for rank in list(waiting):
            is_to_stop = rank in self._to_stop and (link.answers or not self._winding_down)
            if is_to_stop or any(answer.failure for answer in link.answers.values()):
                self._to_stop.discard(rank)
                self.was_heeded = True
                self._release(rank, KeyboardInterrupt())
            elif link.answers:
                self._refuse(rank, f"{named(link.answers)} finished without doing so")
        if len(waiting) < len(link.ranks):
            return
        calls = {rank: arrival.call for rank, arrival in waiting.items()}
        progress = {rank: arrival.progress for rank, arrival in waiting.items() if arrival.progress}
        if len(progress) == len(link.ranks) and (reason := disagreement(progress)):
            self.broken = reason
            return
        wind_down = self._winding_down == "wanted"
        self._winding_down = self._winding_down and "ordered"
        for rank, call in calls.items():
            if other := next(((n, own) for n, own in calls.items() if own != call), None):
                self._refuse(rank, f"rank {other[0]} calls {other[1]}")
            else:
                self._release(rank, wind_down=wind_down)
        now = time.monotonic()
        self._longest_step = max(self._longest_step, now - (self._last_gate or now))
        self._last_gate, self._give_up_at = now, math.inf

    def _refuse(self, rank: int, but: str) -> None:
        call = self._link.at_gate[rank].call
        self._release(
            rank, RuntimeError(f"rank {rank} calls {call}, but {but}. All ranks must call it together.")
        )

    def _release(self, rank: int, error: BaseException | None = None, wind_down: bool = False) -> None:
        self._link.send(rank, Release(self._link.at_gate.pop(rank).ticket, error, wind_down))

    def _signal_if_due(self) -> None:
        if (now := time.monotonic()) < self._signal_at:
            return
        was_ordered, self._winding_down = self._winding_down == "ordered", None
        if was_ordered and self._last_gate and now - self._last_gate < self._longest_step + _GRACE_SECONDS:
            self._signal_at = now + self._time_for_a_step(now - self._last_gate)  # they still come by gates
            return
        if signalled := {
            rank for rank in self._link.busy if rank in self._to_stop and self._link.interrupt(rank)
        }:
            self._to_stop -= signalled
            self.was_signalled = self.was_heeded = True
            self._give_up_at = now + _PATIENCE_SECONDS

    def _watch_for_deadlock(self) -> None:
        link = self._link
        parked = link.answers.keys() | link.at_gate.keys()
        if time.monotonic() < self._watch_at or len(parked) in (0, len(link.ranks)):
            return
        locations, before = link.locate(), self._last_seen
        is_stuck = len(locations) == len(link.ranks) and wait_in_vain(locations, parked)
        self._last_seen = {rank: own.collectives for rank, own in locations.items()} if is_stuck else None
        self._watch_at = time.monotonic() + _WATCH_SECONDS
        if is_stuck and self._last_seen == before:
            self.broken = f"{named(parked)} did not join a collective that the others wait in"
