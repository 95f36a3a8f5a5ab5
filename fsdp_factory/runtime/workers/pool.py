"""Sending ranks a task, and collecting each one's result, error or stack. It imports no torch."""

import contextlib
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any, Self, TypeVar

import cloudpickle

from fsdp_factory._base.errors import PlanError
from .launch import LocalRanks

Result = TypeVar("Result")

_READING_SECONDS = 0.05


@dataclass(frozen=True)
class Failure:
    summary: str
    trace: str
    kind: type[BaseException] = Exception
    problems: tuple[str, ...] = ()
    """Those of a `PlanError`, or any other error's message."""

    @property
    def is_interrupt(self) -> bool:
        return self.kind is KeyboardInterrupt


@dataclass(frozen=True)
class Answer:
    value: Any = None
    failure: Failure | None = None
    progress: Any = None
    """What a notebook's rank says of how far it came."""


class RankCrashed(Exception):
    pass


class RanksHang(Exception):
    pass


class WorkerPool:
    """After a crash or a hang, the next call of `run` starts new ranks.

    Whatever comes in is filed, so waiting can stop and go on at any time. A subclass may `launch` other
    processes, and `file` further kinds of message.
    """

    grace_seconds: float = 3
    """For the other ranks to fail too, once one has."""

    def __init__(self, size: int, device: str = "cpu", timeout: float = 600) -> None:
        self.size, self.device, self.timeout, self.ranks = size, device, timeout, range(size)
        self.answers: dict[int, Answer] = {}
        self.deaths: dict[int, str] = {}
        self.is_started = False

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def launch(self) -> LocalRanks:
        return LocalRanks(self.size, f"{__package__}.worker", self.device)

    def start(self) -> Self:
        """Returns at once, while the ranks are still importing."""
        if not self.is_started:
            self.local, self.deaths, self.is_started = self.launch(), {}, True
        return self

    def close(self) -> None:
        if self.is_started:
            self.local.close()
        self.is_started = False

    def run(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        """Each rank's result. A refusal by all ranks is raised as it is."""
        self.begin(cloudpickle.dumps((function, args, {})))
        if not (failures := self.wait()):
            return [self.answers[rank].value for rank in self.ranks]
        if len(failures) == self.size and all(issubclass(own.kind, PlanError) for own in failures.values()):
            raise PlanError(*failures[0].problems)
        self.close()
        rank, first = next(iter(failures.items()))
        raise RankCrashed(f"on rank {rank}:\n{first.trace}")

    @property
    def busy(self) -> list[int]:
        return [rank for rank in self.ranks if rank not in self.answers and rank not in self.deaths]

    def begin(self, task: object) -> None:
        self.start().answers = {}
        for rank in self.ranks:
            self.send(rank, task)

    def send(self, rank: int, message: object) -> None:
        with contextlib.suppress(OSError):  # reading will tell why
            self.local.pipes[rank].send(message)

    def wait(self) -> dict[int, Failure]:
        """Returns the failures in the order in which they came. After one, other ranks may still be busy."""
        deadline = time.monotonic() + self.timeout
        try:
            while self.busy and (left := deadline - time.monotonic()) > 0:
                self.receive(min(left, 1))
                if self.failures():
                    deadline = min(deadline, time.monotonic() + self.grace_seconds)
            if self.busy and not self.failures():
                raise RanksHang(self._stacks())
        except BaseException:
            self.close()
            raise
        return self.failures()

    def failures(self) -> dict[int, Failure]:
        if not self.deaths:
            return {rank: answer.failure for rank, answer in self.answers.items() if answer.failure}
        return {  # the others' errors would only echo these
            rank: Failure(cause, f"{self.last_words(rank)}\n{cause}".strip())
            for rank, cause in self.deaths.items()
        }

    def last_words(self, rank: int) -> str:
        return self.local.log(rank, "stderr").read_text(errors="replace")[-3000:]

    def receive(self, timeout: float) -> None:
        for rank in self.await_messages(timeout):
            self.read(rank)

    def await_messages(self, timeout: float) -> list[int]:
        """Returns the living ranks."""
        living = [rank for rank in self.ranks if rank not in self.deaths]
        wait([self.local.pipes[rank] for rank in living], timeout)
        return living

    def read(self, rank: int) -> bool:
        """False if more is waiting, so that a flood of messages does not shut out an interrupt."""
        pipe, deadline = self.local.pipes[rank], time.monotonic() + _READING_SECONDS
        has_ended = self.local.processes[rank].poll() is not None  # its forks may keep the pipe open
        try:
            while pipe.poll():
                if time.monotonic() > deadline:
                    return False
                self.file(rank, pipe.recv())
        except (EOFError, OSError):
            has_ended = True
        if has_ended:
            self.deaths[rank] = self.local.cause_of_death(rank)
        return True

    def file(self, rank: int, message: Any) -> None:
        self.answers[rank] = message

    def _stacks(self) -> str:
        read = {rank: self.local.log(rank, "stderr").stat().st_size for rank in self.busy}
        for rank in read:
            self.local.processes[rank].send_signal(signal.SIGUSR1)
        time.sleep(1)
        stacks = (
            f"Rank {rank}: "
            + self.local.log(rank, "stderr").read_bytes()[start:].decode(errors="replace")[:2500]
            for rank, start in read.items()
        )
        return "\n".join([f"no answer within {self.timeout:g} s.", *stacks])
