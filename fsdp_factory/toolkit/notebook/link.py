"""The kernel's end of the pipes: the worker pool, with a notebook's interrupts and displays."""

import signal
import time
from typing import Any

from fsdp_factory.runtime.workers.launch import LocalRanks
from fsdp_factory.runtime.workers.pool import Answer, WorkerPool

from .messages import AtGate, Began, Displayed, Locate, Location, WoundDown
from .output import Output

_TICK = 0.05
"""Seconds between two looks at what the ranks have printed."""


class Link(WorkerPool):
    def __init__(self, size: int, device: str) -> None:
        super().__init__(size, device)
        self.output = Output(self.start().local)
        self.at_gate: dict[int, AtGate] = {}
        self.wound_down: set[int] = set()
        self._began: set[int] = set()
        self._locations: dict[int, Location] = {}

    def launch(self) -> LocalRanks:
        return LocalRanks(self.size, f"{__package__}.on_rank.main", self.device)

    def begin(self, task: Any) -> None:
        self.at_gate, self.wound_down, self._began = {}, set(), set()
        self.output.show(task.shown)
        super().begin(task)

    def last_words(self, rank: int) -> str:
        return self.output.last_words(rank)

    def interrupt(self, rank: int) -> bool:
        """False if it is too early."""
        if rank in self._began:
            self.local.processes[rank].send_signal(signal.SIGINT)
        return rank in self._began

    def locate(self, timeout: float = 1) -> dict[int, Location]:
        """A rank that holds the GIL does not answer."""
        self._locations, deadline = {}, time.monotonic() + timeout
        for rank in self.ranks:
            self.send(rank, Locate())
        while (
            len(self._locations.keys() | self.deaths.keys()) < len(self.ranks) and time.monotonic() < deadline
        ):
            self.receive()
        return self._locations

    def receive(self, timeout: float = _TICK) -> None:
        living = self.await_messages(timeout)
        sizes = self.output.sizes()  # first, so that no text overtakes a display
        for rank in living:
            if self.read(rank):
                self.output.pass_on(rank, sizes[rank])

    def file(self, rank: int, message: Any) -> None:
        match message:
            case Began():
                self._began.add(rank)
            case WoundDown():
                self.wound_down.add(rank)
            case AtGate():
                self.at_gate[rank] = message
            case Displayed():
                self.output.display(rank, message)
            case Location():
                self._locations[rank] = message
            case Answer():
                self.answers[rank] = message
                self.at_gate.pop(rank, None)
