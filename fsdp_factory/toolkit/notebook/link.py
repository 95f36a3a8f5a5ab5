"""The kernel's end of the pipes. Whatever comes in is filed, so waiting can stop and go on at any time."""

import contextlib
import signal
import time
from multiprocessing.connection import wait

from fsdp_factory.runtime.workers.launch import LocalRanks

from .messages import Answer, AtGate, Began, Displayed, Locate, Location, Task, WoundDown
from .output import Output

_TICK = 0.05
"""Seconds between two looks at what the ranks have printed."""


class Link:
    def __init__(self, size: int, device: str) -> None:
        self.local = LocalRanks(size, f"{__package__}.on_rank.main", device)
        self.output, self.ranks = Output(self.local), range(size)
        self.deaths: dict[int, str] = {}
        self.answers: dict[int, Answer] = {}
        self.at_gate: dict[int, AtGate] = {}
        self.wound_down: set[int] = set()
        self._began: set[int] = set()
        self._locations: dict[int, Location] = {}

    @property
    def busy(self) -> list[int]:
        return [rank for rank in self.ranks if rank not in self.answers and rank not in self.deaths]

    def begin(self, task: Task) -> None:
        self.answers, self.at_gate, self.wound_down, self._began = {}, {}, set(), set()
        self.output.show(task.shown)
        for rank in self.ranks:
            self.send(rank, task)

    def send(self, rank: int, message: object) -> None:
        with contextlib.suppress(OSError):  # reading will tell why
            self.local.pipes[rank].send(message)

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
        living = [rank for rank in self.ranks if rank not in self.deaths]
        wait([self.local.pipes[rank] for rank in living], timeout)
        sizes = self.output.sizes()  # first, so that no text overtakes a display
        for rank in living:
            if self._read_all(rank):
                self.output.pass_on(rank, sizes[rank])

    def _read_all(self, rank: int) -> bool:
        """False if more is waiting, so that a flood of displays does not shut out an interrupt."""
        pipe, deadline = self.local.pipes[rank], time.monotonic() + _TICK
        has_ended = self.local.processes[rank].poll() is not None  # its forks may keep the pipe open
        try:
            while pipe.poll():
                if time.monotonic() > deadline:
                    return False
                self._file(rank, pipe.recv())
        except (EOFError, OSError):
            has_ended = True
        if has_ended:
            self.deaths[rank] = self.local.cause_of_death(rank)
        return True

    def _file(self, rank: int, message: object) -> None:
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
