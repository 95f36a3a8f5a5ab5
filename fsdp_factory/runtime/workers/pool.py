"""Ranks on this machine that run functions for their parent."""

import contextlib
import pickle
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Self, TypeVar

import cloudpickle

from fsdp_factory._base.errors import PlanError

from .launch import LocalRanks

Result = TypeVar("Result")

_GRACE_SECONDS = 3
"""For the other ranks to fail too, once one has."""


@dataclass(frozen=True)
class Raised:
    """What a rank answers in place of a result."""

    trace: str
    refusal: tuple[str, ...] | None = None


class RankCrashed(Exception):
    pass


class RanksHang(Exception):
    pass


class WorkerPool:
    """After a crash or a hang, the next call starts new ones."""

    def __init__(self, size: int, device: str = "cpu", timeout: float = 600) -> None:
        self.size, self.device, self.timeout = size, device, timeout
        self._is_started = False

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> Self:
        """Returns at once, while the ranks are still importing."""
        if not self._is_started:
            self._ranks, self._is_started = LocalRanks(self.size, f"{__package__}.worker", self.device), True
        return self

    def run(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        """Each rank's result. A refusal by all ranks is raised as it is."""
        message = cloudpickle.dumps((function, args))
        self.start()
        try:
            answers = self._ask(message)
        except BaseException:
            self.close()
            raise
        raised = {rank: answer for rank, answer in answers.items() if isinstance(answer, Raised)}
        if not raised:
            return [answers[rank] for rank in range(self.size)]
        if len(raised) == self.size and all(answer.refusal for answer in raised.values()):
            raise PlanError(*raised[0].refusal or ())
        self.close()
        rank, first = next(iter(raised.items()))
        raise RankCrashed(f"on rank {rank}:\n{first.trace}")

    def close(self) -> None:
        if self._is_started:
            self._ranks.close()
        self._is_started = False

    def _ask(self, message: bytes) -> dict[int, Any]:
        """The answers in the order in which they came. After a failure, some may be missing."""
        for pipe in self._ranks.pipes:
            with contextlib.suppress(ConnectionError):  # reading will tell why
                pipe.send_bytes(message)
        answers: dict[int, Any] = {}
        deadline, has_failed = time.monotonic() + self.timeout, False
        while waiting := [pipe for rank, pipe in enumerate(self._ranks.pipes) if rank not in answers]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready and has_failed:
                break
            if not ready:
                raise RanksHang(self._stacks([self._ranks.pipes.index(pipe) for pipe in waiting]))
            for rank in (rank for rank, pipe in enumerate(self._ranks.pipes) if pipe in ready):
                answers[rank] = self._receive(rank)
                if isinstance(answers[rank], Raised) and not has_failed:
                    deadline, has_failed = time.monotonic() + _GRACE_SECONDS, True
        return answers

    def _receive(self, rank: int) -> Any:
        try:
            return pickle.loads(self._ranks.pipes[rank].recv_bytes())
        except (EOFError, ConnectionError):
            cause = self._ranks.cause_of_death(rank)
            last_words = self._log(rank).read_text(errors="replace")[-3000:]
            return Raised(f"{last_words}\n{cause}".strip())

    def _stacks(self, ranks: list[int]) -> str:
        read = {rank: self._log(rank).stat().st_size for rank in ranks}
        for rank in ranks:
            self._ranks.processes[rank].send_signal(signal.SIGUSR1)
        time.sleep(1)
        spans = (
            f"Rank {rank}: " + self._log(rank).read_bytes()[start:].decode(errors="replace")[:2500]
            for rank, start in read.items()
        )
        return "\n".join([f"no answer within {self.timeout:g} s.", *spans])

    def _log(self, rank: int) -> Path:
        return self._ranks.log(rank, "stderr")
