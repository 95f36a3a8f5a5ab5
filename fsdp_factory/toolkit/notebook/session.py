"""One set of processes from start to end: whether it can still be trusted, and what a failed cell shows."""

import contextlib
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from fsdp_factory._base.errors import named
from fsdp_factory._base.log import printable
from fsdp_factory.engine.ipython import GRADIENTS_DROPPED
from fsdp_factory.runtime.workers.pool import Failure
from .link import Link
from .messages import Quit, Task
from .turn import Turn, disagreement

_MOST_TRACES = 4
# What a rank raises only because another one failed: as `together` words it, and as gloo does.
_ECHO = re.compile(r": on rank \d+: |Connection (closed|reset) by peer|Broken pipe")


class RankError(RuntimeError):
    """Code failed on a rank, or the ranks cannot run it."""

    def __init__(self, message: str, ranks: Sequence[int] = (), needs_restart: bool = False) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)
        """Those on which it went wrong."""
        self.needs_restart = needs_restart

    def _render_traceback_(self) -> list[str]:
        """For IPython: the kernel's own frames would only hide the rank's."""
        return _lines(self)


def error_of(failures: Mapping[int, Failure], remarks: Sequence[str], needs_restart: bool) -> RankError:
    own = {rank: failure for rank, failure in failures.items() if not failure.is_interrupt}
    causes = {rank: failure for rank, failure in own.items() if not _ECHO.search(failure.summary)} or own
    return RankError("\n\n".join([*_traces(causes), *remarks]), sorted(causes), needs_restart)


def interrupt_of(failures: Mapping[int, Failure], remarks: Sequence[str]) -> KeyboardInterrupt:
    interrupt = KeyboardInterrupt("\n\n".join([*_traces(failures)[:1], *remarks]))
    vars(interrupt)["_render_traceback_"] = lambda: _lines(interrupt)
    return interrupt


def _traces(failures: Mapping[int, Failure]) -> list[str]:
    """Ranks that failed alike share one."""
    ranks_of: dict[str, list[int]] = {}
    for rank in sorted(failures):
        ranks_of.setdefault(failures[rank].trace, []).append(rank)
    return [
        f"on {named(ranks)}:\n{trace.rstrip() if index < _MOST_TRACES else failures[ranks[0]].summary}"
        for index, (trace, ranks) in enumerate(ranks_of.items())
    ]


def _lines(error: BaseException) -> list[str]:
    first, *rest = map(printable, str(error).expandtabs().split("\n"))
    return [f"\x1b[31m{type(error).__name__}\x1b[0m: {first}", *rest]


_RESTART = "Restart the ranks with %ranks restart, or Ranks.restart(). They lose their variables."
_IN_STEP = "The ranks are in step, and keep their variables."
_SECONDS_TO_EXIT = 30
"""An asynchronous checkpoint may still be on its way."""


class Session:
    def __init__(self, size: int, device: str | None) -> None:
        self.link = link = Link(size, device or "")
        self._problem: str | None = None
        """Why no task will ever run again."""
        self._unsettled: Turn | None = None
        """The last one, if some rank had not answered."""
        try:
            link.begin(Task("join"))
            while link.busy and not link.failures():
                link.receive()
            if failures := link.failures():
                raise error_of(failures, ["The ranks did not start."], needs_restart=False)
        except BaseException:
            link.local.close()
            raise
        self.devices = [link.answers[rank].value for rank in link.ranks]

    def perform(self, task: Task) -> list[Any]:
        """Each rank's value."""
        if problem := self.problem():
            raise RankError(problem, needs_restart=True)
        link, turn = self.link, Turn(self.link)
        if task.kind in ("cell", "call"):
            link.output.begin_cell()
        self._problem = f"The kernel lost track of the ranks. {_RESTART}"
        turn.run(task)
        self._problem = None
        failures, answers = link.failures(), link.answers
        remarks = self._settle(turn) if failures or link.busy or turn.was_heeded else []
        needs_restart = bool(self._problem or self._unsettled)
        has_error = any(not failure.is_interrupt for failure in failures.values())
        if has_error or (needs_restart and not turn.interrupts):
            raise error_of(failures, remarks, needs_restart)
        if failures or needs_restart:
            raise interrupt_of(failures, remarks)
        if turn.interrupts and not turn.was_heeded:
            raise interrupt_of({}, ["the ranks had already finished."])
        if remarks not in ([], [_IN_STEP]):  # the cell caught an interrupt
            print(*remarks, file=sys.stderr)
        return [answers[rank].value for rank in link.ranks]

    def problem(self) -> str | None:
        """Why no task can run now."""
        if self._unsettled and not self._problem:
            self._unsettled.resume()
            remarks = self._settle(self._unsettled)
            if not (self._problem or self._unsettled):
                print("The last cell has ended.", *remarks)
        if not self._problem:
            self.link.receive(timeout=0)
            if self.link.deaths:
                self._end_after_death()
        return self._problem or (self._still_busy() if self._unsettled else None)

    def stop(self) -> None:
        link, deadline = self.link, time.monotonic() + _SECONDS_TO_EXIT
        self._problem = "The ranks were stopped. Start them again with %ranks restart, or Ranks.restart()."
        try:
            if link.local.close.alive and not (link.busy or link.deaths):
                for rank in link.ranks:
                    link.send(rank, Quit())
                for process in link.local.processes:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(max(deadline - time.monotonic(), 0))
        finally:
            link.local.close()

    def _settle(self, turn: Turn) -> list[str]:
        """After a task that was cut short, makes the next step exact or forbids it. Returns what to say."""
        link, self._unsettled = self.link, None
        if link.deaths:
            self._end_after_death()
            return [f"Any other ranks were ended too. {_RESTART}"]
        if link.busy and not turn.broken:
            self._unsettled = turn
            return [*self._places(), self._still_busy()]
        progress = {rank: answer.progress for rank, answer in link.answers.items() if answer.progress}
        if reason := turn.broken or disagreement(progress):
            self._problem = f"The ranks are out of step: {reason}. {_RESTART}"
            return [*self._places(), self._problem]
        unfinished = set().union(*(own.with_changed_gradients for own in progress.values()))
        if unfinished and any(self.perform(Task("clean_up", unfinished))):
            return [f"{_IN_STEP} {GRADIENTS_DROPPED}"]
        return [_IN_STEP]

    def _end_after_death(self) -> None:
        """The others are of no use any more, and hold their devices."""
        rank, cause = next(iter(self.link.deaths.items()))
        self._problem = f"Rank {rank} is gone, so any others were ended. {cause} {_RESTART}"
        for process in self.link.local.processes:
            process.kill()
            process.wait()

    def _still_busy(self) -> str:
        return (
            "The last cell has not ended on every rank. One that only computes will stop, and cells can then "
            f"run again. One that waits in a collective never will. {_RESTART}"
        )

    def _places(self) -> list[str]:
        busy, ranks_at = self.link.busy, dict[str, list[int]]()
        locations = self.link.locate() if busy else {}
        for rank in busy:
            frames = locations[rank].frames if rank in locations else "  in native code that holds the GIL"
            ranks_at.setdefault(frames, []).append(rank)
        return [f"Still running on {named(ranks)}:\n{frames}" for frames, ranks in ranks_at.items()]
