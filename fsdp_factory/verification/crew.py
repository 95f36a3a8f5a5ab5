"""Ranks on this machine that run functions for their parent, and never outlive it."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Self, TypeVar

import cloudpickle

from ..errors import PlanError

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


class Crew:
    """Fresh processes, never forks. After a crash or a hang, the next call starts new ones."""

    def __init__(self, size: int, device: str = "cpu", timeout: float = 600) -> None:
        self.size, self.device, self.timeout = size, device, timeout
        self._processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> Self:
        """Returns at once, while the ranks are still importing."""
        if not self._processes:
            self._folder = tempfile.TemporaryDirectory(prefix="fsdp-factory-ranks-")
            for rank in range(self.size):
                self._start(rank)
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
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.communicate()
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []

    def _start(self, rank: int) -> None:
        ours, theirs = Pipe()
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": self.size, "LOCAL_WORLD_SIZE": self.size}
        place["OMP_NUM_THREADS"] = max((os.cpu_count() or 1) // self.size, 1)
        environment = {**os.environ, **{name: str(value) for name, value in place.items()}}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        command = [sys.executable, "-P", "-m", f"{__package__}.rank", str(theirs.fileno()), self._folder.name]
        with theirs, self._log(rank).open("wb") as log:
            process = subprocess.Popen(
                [*command, self.device],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,  # a rank ends when this closes
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)
        self._pipes.append(ours)

    def _ask(self, message: bytes) -> dict[int, Any]:
        """The answers in the order in which they came. After a failure, some may be missing."""
        for pipe in self._pipes:
            with contextlib.suppress(ConnectionError):  # reading will tell why
                pipe.send_bytes(message)
        answers: dict[int, Any] = {}
        deadline, has_failed = time.monotonic() + self.timeout, False
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in answers]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready and has_failed:
                break
            if not ready:
                raise RanksHang(self._stacks([self._pipes.index(pipe) for pipe in waiting]))
            for rank in (rank for rank, pipe in enumerate(self._pipes) if pipe in ready):
                answers[rank] = self._receive(rank)
                if isinstance(answers[rank], Raised) and not has_failed:
                    deadline, has_failed = time.monotonic() + _GRACE_SECONDS, True
        return answers

    def _receive(self, rank: int) -> Any:
        try:
            return pickle.loads(self._pipes[rank].recv_bytes())
        except (EOFError, ConnectionError):
            status = self._processes[rank].wait()
            hint = " It may have run out of memory." if status == -signal.SIGKILL else ""
            last_words = self._log(rank).read_text(errors="replace")[-3000:]
            return Raised(f"{last_words}\nThe process ended with status {status}.{hint}".strip())

    def _stacks(self, ranks: list[int]) -> str:
        read = {rank: self._log(rank).stat().st_size for rank in ranks}
        for rank in ranks:
            self._processes[rank].send_signal(signal.SIGUSR1)
        time.sleep(1)
        stacks = (
            f"Rank {rank}: " + self._log(rank).read_bytes()[start:].decode(errors="replace")[:2500]
            for rank, start in read.items()
        )
        return "\n".join([f"no answer within {self.timeout:g} s.", *stacks])

    def _log(self, rank: int) -> Path:
        return Path(self._folder.name, f"rank-{rank}.log")
