"""The kernel's end of the pipes: the worker pool, with the ranks' interrupts, text and displays."""

import codecs
import signal
import sys
import time
from typing import Any

from fsdp_factory.engine.ipython import current_shell
from fsdp_factory.runtime.workers.launch import STREAMS, LocalRanks, Stream
from fsdp_factory.runtime.workers.pool import Answer, WorkerPool
from .messages import AtGate, Began, Displayed, Locate, Location, WoundDown

_LAST_WORDS = 3000


class Output:
    def __init__(self, local: LocalRanks) -> None:
        ranks = range(len(local.processes))
        self._logs = {(rank, stream): _Log(local, rank, stream) for rank in ranks for stream in STREAMS}
        self._shown: frozenset[int] = frozenset()

    def show(self, ranks: frozenset[int]) -> None:
        self._shown = ranks
        for (rank, _), log in self._logs.items():
            log.label = "" if ranks == {0} else f"[rank {rank}] "

    def begin_cell(self) -> None:
        for log in self._logs.values():
            log.start = log.path.stat().st_size

    def sizes(self) -> dict[int, dict[Stream, int]]:
        ranks = {rank for rank, _ in self._logs}
        return {rank: {s: self._logs[rank, s].path.stat().st_size for s in STREAMS} for rank in ranks}

    def pass_on(self, rank: int, written: dict[Stream, int], is_last: bool = False) -> None:
        for stream, stop in written.items():
            self._logs[rank, stream].pass_on(stop, rank in self._shown, is_last)

    def finish(self) -> None:
        for rank, written in self.sizes().items():
            self.pass_on(rank, written, is_last=True)

    def display(self, rank: int, message: Displayed) -> None:
        self.pass_on(rank, message.written)
        shell = current_shell()
        is_new = message.method == "publish" and not message.arguments["update"]
        if is_new and self._shown != {0}:
            print(f"[rank {rank}]", flush=True)
        if shell:
            getattr(shell.display_pub, message.method)(**message.arguments)
        elif is_new:
            print(message.arguments["data"].get("text/plain", ""))

    def of_last_cell(self, rank: int) -> str:
        return "".join(self._logs[rank, stream].of_last_cell() for stream in STREAMS)

    def last_words(self, rank: int) -> str:
        """Those that the cell has not shown."""
        return "" if rank in self._shown else self._logs[rank, "stderr"].of_last_cell()[-_LAST_WORDS:].strip()


class _Log:
    def __init__(self, local: LocalRanks, rank: int, stream: Stream) -> None:
        self.path, self.start, self.label = local.log(rank, stream), 0, ""
        self._stream, self._passed, self._unfinished_line = stream, 0, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def pass_on(self, stop: int, is_shown: bool, is_last: bool) -> None:
        if self.path.stat().st_size < self._passed:  # `> /dev/stdout` empties it
            self.start = self._passed = 0
        start, self._passed = self._passed, max(self._passed, stop)
        text = self._decoder.decode(self._read(start, stop - start)) if is_shown and stop > start else ""
        if text := self._labelled(text, is_last) if self.label else text:
            print(text, end="", file=getattr(sys, self._stream), flush=True)

    def of_last_cell(self) -> str:
        return self._read(self.start, -1).decode(errors="replace")

    def _labelled(self, text: str, is_last: bool) -> str:
        """Whole lines only, and of a progress bar its last state, since ranks would overwrite each other."""
        *lines, self._unfinished_line = (self._unfinished_line + text).split("\n")
        if is_last and self._unfinished_line:
            lines, self._unfinished_line = [*lines, self._unfinished_line], ""
        return "".join(self.label + line.rstrip("\r").rpartition("\r")[2] + "\n" for line in lines)

    def _read(self, start: int, count: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(count)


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
