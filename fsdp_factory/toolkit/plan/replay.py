"""FSDP2's allocations, replayed over a trace's events.

It counts buffers, not bytes, so one replay serves every number of shards. It follows `FSDPParamGroup`, and
the tests compare it with real runs.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fsdp_factory.models.reduced_depth import ReducedDepth
from fsdp_factory.parallel.fsdp.units import ROOT, first_in_backward, prefetch_lists
from fsdp_factory.parallel.layout import Layout

from .storage import REPLICATED, Buffer
from .tracker import Event, Moment


class Replay:
    kinds: list[str]
    """The outline's units."""
    held: np.ndarray
    """[instant, kind, buffer]: how many are allocated, at each instant that could be the peak."""
    event_of: np.ndarray
    is_between_events: np.ndarray
    """Whether an instant is the trace's own peak after its event, or lies within the event."""
    gathers: Counter[str]
    reductions: Counter[str]

    def __init__(self, events: Sequence[Event], reduced: ReducedDepth, layout: Layout) -> None:
        self.kinds, self.gathers, self.reductions = [*layout.units, REPLICATED], Counter(), Counter()
        self._layout, self._plan = layout, layout.config.fsdp_plan
        self._kind = {name: reduced.kept_name(name) for _, name in events} | {n: n for n in self.kinds}
        self._row = {kind: row for row, kind in enumerate(self.kinds)}
        self._trains = {
            kind
            for kind, unit in layout.units.items()
            if any(reduced.model.get_parameter(name).requires_grad for name in unit.parameters)
        }
        called = dict.fromkeys(name for moment, name in events if moment is Moment.FORWARD)
        self._list_of = {name: names for names in prefetch_lists(called) for name in names}
        self._kept = first_in_backward(called, layout.head.output_layer)
        self._now = np.zeros((len(self.kinds), len(Buffer)), dtype=np.float64)
        self._instants: list[tuple[np.ndarray, int, bool]] = []
        self._arriving, self._unsharded, self._finished = set[str](), set[str](), list[str]()
        self._last_received: str | None = None
        self._last_reduced: str | None = None

        self._change(REPLICATED, Buffer.UNSHARDED, 1)
        for self._index, (moment, name) in enumerate(events):
            self._handle(moment, name)
            self._note(is_between_events=True)
        self._finish()
        held, event_of, is_between_events = map(np.array, zip(*self._instants, strict=True))
        self.held, self.event_of, self.is_between_events = held, event_of, is_between_events

    def _handle(self, moment: Moment, unit: str) -> None:
        match moment:
            case Moment.FORWARD:
                self._unshard(unit, in_forward=True)
                neighbours = self._list_of[unit]
                for ahead in neighbours[neighbours.index(unit) + 1 :][: self._plan.num_to_forward_prefetch]:
                    self._start_gather(ahead)
            case Moment.RECOMPUTE:
                self._unshard(unit, in_forward=True)
            case Moment.FORWARD_ENDS:
                self._finished.append(unit)
                if self._layout.units[self._kind[unit]].reshard_after_forward and unit not in self._kept:
                    self._reshard(unit)
                if unit == ROOT:
                    self._keep_received(None)
            case Moment.BACKWARD:
                self._unshard(unit, in_forward=False)
                for ahead in self._ahead_in_backward(unit):
                    self._start_gather(ahead)
            case Moment.BACKWARD_ENDS:
                self._reshard(unit)
                if self._kind[unit] in self._trains:
                    self._keep_reduce_input(unit)
            case Moment.GRADIENTS_COPIED if self._kind[unit] in self._trains:
                self._reduce(unit)

    def _ahead_in_backward(self, unit: str) -> list[str]:
        count, neighbours = self._plan.num_to_backward_prefetch, self._list_of[unit]
        if count > 1 and (before := neighbours[: neighbours.index(unit)]):
            return before[::-1][:count]
        return self._finished[: self._finished.index(unit)][-1:] if count else []

    def _start_gather(self, unit: str) -> None:
        if unit not in self._arriving and unit not in self._unsharded:
            self._arriving.add(unit)
            self.gathers[self._kind[unit]] += 1
            with self._briefly(unit, Buffer.CAST):
                self._change(unit, Buffer.RECEIVED, 1)

    def _unshard(self, unit: str, in_forward: bool) -> None:
        self._start_gather(unit)
        if unit in self._unsharded:
            return
        self._arriving.remove(unit)
        self._unsharded.add(unit)
        with self._briefly(unit, Buffer.REARRANGED):
            self._change(unit, Buffer.UNSHARDED, 1)
        if in_forward:
            self._keep_received(unit)
        else:
            self._change(unit, Buffer.RECEIVED, -1)

    def _reshard(self, unit: str) -> None:
        if unit in self._unsharded:
            self._unsharded.remove(unit)
            self._change(unit, Buffer.UNSHARDED, -1)

    def _keep_received(self, unit: str | None) -> None:
        """In forward, each gather's buffer lives until the next one has been copied out."""
        if self._last_received is not None:
            self._change(self._last_received, Buffer.RECEIVED, -1)
        self._last_received = unit

    def _keep_reduce_input(self, unit: str | None) -> None:
        if self._last_reduced is not None:
            self._change(self._last_reduced, Buffer.REDUCE_INPUT, -1)
        if unit is not None:
            self._change(unit, Buffer.REDUCE_INPUT, 1)
        self._last_reduced = unit

    def _reduce(self, unit: str) -> None:
        self.reductions[self._kind[unit]] += 1
        with self._briefly(unit, Buffer.REDUCE_SCRATCH):
            self._change(unit, Buffer.GRADIENT, 1)
        self._change(unit, Buffer.REDUCE_OUTPUT, 1)

    def _finish(self) -> None:
        self._keep_reduce_input(None)
        self._reduce(REPLICATED)
        self._note()

    @contextmanager
    def _briefly(self, unit: str, buffer: Buffer) -> Iterator[None]:
        self._change(unit, buffer, 1)
        yield
        self._note()
        self._change(unit, buffer, -1)

    def _change(self, unit: str, buffer: Buffer, count: int) -> None:
        self._now[self._row[self._kind[unit]], buffer] += count

    def _note(self, is_between_events: bool = False) -> None:
        self._instants.append((self._now.copy(), self._index, is_between_events))
