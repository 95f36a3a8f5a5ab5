"""The watchdog: a thread on each rank that notices when the job stands still, and says who is missing.

Ranks that make progress send nothing. The backend ends a wait at the timeout, and the watchdog ends those
that it does not: HCCL's, gloo's sends, and the making of a communicator. `on_all_ranks` marks the calls.
"""

import atexit
import functools
import math
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ParamSpec, Protocol, TypeVar

import torch.distributed as dist

from fsdp_factory._base import log
from fsdp_factory._base.compat.torch_internals import collectives_issued, timeout_of
from fsdp_factory._base.scoped import overridden
from . import hccl
from .stragglers import RankReport, StragglerQuery, Verdict
from .tracebacks import lines_of

_LOST_RANK = re.compile("gloo/transport|pair closure|^Wait timeout")
"""gloo, and a store in a file, raise plain RuntimeErrors."""
_STORE_LOST = "The job is held up: its store, which is on the first host, does not answer."
_ANSWER_SECONDS = 2
_GRACE_SECONDS = 3
"""For the backend's own error, which a script can catch. A store in a file raises it a second late."""
_RECENT_SECONDS = 30
"""A rank that fails this soon after a verdict has the same cause, and those who failed first are gone."""


@dataclass
class _Process:
    call: str | None = None
    calls_made: int = 0
    thread: int | None = None
    """The one that made the last call."""
    watchdog: "Watchdog | None" = None


_process = _Process()


def current_watchdog() -> "Watchdog":
    if _process.watchdog is None or _process.watchdog.world is not dist.group.WORLD:
        _process.watchdog = Watchdog()
    return _process.watchdog


@contextmanager
def inside(call: str) -> Iterator[None]:
    """Around a call that all ranks make. If a rank is lost in it, the error says which."""
    if _process.call:
        yield
        return
    _process.call, _process.thread = call, threading.get_ident()
    _process.calls_made += 1
    try:
        yield
    except RuntimeError as error:
        if is_loss_of_rank(error) and _process.watchdog and (cause := _process.watchdog.explain()):
            raise dist.DistBackendError(cause) from error
        raise
    finally:
        _process.call = None


def is_loss_of_rank(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or bool(_LOST_RANK.search(str(error)))


class Watchdog:
    def __init__(self) -> None:
        self.world: Any = dist.group.WORLD
        self.timeout = timeout_of(self.world)
        self._hccl_timeout = hccl.exec_timeout() if "hccl" in dist.get_backend_config() else 0
        self._ends_waits = True
        self._groups: set[Any] = {self.world}
        self._uneven: set[str] = set()
        """The groups whose counts show progress, but not who is late."""
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        self._verdict, self._verdict_time = Verdict(), 0.0
        self._wake, self._stopped = threading.Event(), False
        self._explanation: Future[str] | None = None
        self._thread = threading.Thread(target=self._run, name="fsdp-factory watch", daemon=True)
        if self._world_size > 1:
            with suppress(RuntimeError):  # a store of the user's own may have no `clone`
                self._query = StragglerQuery()
                self._thread.start()
                atexit.register(self._stop)

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        self.cover(list(self._groups))

    def cover(self, groups: Iterable[dist.ProcessGroup], counts_alike: bool = True) -> None:
        """torch gives a new group the backend's default timeout, whatever the world's is."""
        for group in groups:
            self._groups.add(group)
            if not counts_alike:
                self._uneven.add(group.group_name)
            with suppress(RuntimeError):  # not every backend can
                group.set_timeout(self.timeout)

    def ending_no_wait(self) -> AbstractContextManager[None]:
        """It still says who is missing."""
        return overridden(self, "_ends_waits", False)

    def explain(self) -> str:
        """Why this rank has lost another, if that can be found out."""
        is_recent = self._verdict.text and time.monotonic() - self._verdict_time < _RECENT_SECONDS
        if is_recent or not self._thread.is_alive():
            return self._verdict.text
        self._explanation = explanation = Future[str]()
        self._wake.set()
        try:
            return explanation.result(2 * (_ANSWER_SECONDS + self._tick))
        except TimeoutError:
            return _STORE_LOST

    @property
    def _limit(self) -> float:
        """Seconds after which a wait is ended. HCCL has a limit of its own, on the device."""
        return min(self.timeout.total_seconds(), self._hccl_timeout or math.inf)

    @property
    def _tick(self) -> float:
        """Seconds between two looks. The store gets at most 2,000 a second."""
        return max(min(self._limit / 20, 1.0), self._world_size / 2000)

    def _run(self) -> None:
        try:
            self._watch()
        except RuntimeError:
            self._settle(Verdict(_STORE_LOST))

    def _watch(self) -> None:
        progress, since, last_asked = None, 0.0, 0.0
        while not self._stopped and dist.group.WORLD is self.world:
            if (now := (_process.calls_made, _collectives())) != progress:
                progress, since, last_asked = now, time.monotonic(), 0.0
            still, limit = time.monotonic() - since, self._limit
            overdue, over = limit / 2, limit + _GRACE_SECONDS
            # Ranks see the job stop up to a tick apart. The first waits, so that one query serves all.
            is_due = any(last_asked < mark < still - 2 * self._tick for mark in (overdue, over))
            if is_due or self._explanation or self._query.has_begun():
                last_asked = still
                with suppress(dist.DistStoreError):  # the rank that took the answers is gone as well
                    self._answer(
                        is_overdue=still > overdue, is_past_timeout=still > over and self._ends_waits
                    )
            self._wake.wait(self._tick)
            self._wake.clear()

    def _answer(self, is_overdue: bool, is_past_timeout: bool) -> None:
        call, calls_made, has_failed = _process.call, _process.calls_made, bool(self._explanation)
        lines, collectives = lines_of(_process.thread), _collectives()
        even = {name: count for name, count in collectives.items() if name not in self._uneven}
        own = RankReport(socket.gethostname(), call, lines, even, is_overdue or has_failed)
        verdict, is_first = self._query.answer(own, _ANSWER_SECONDS + self._tick)
        is_stuck = call and (call, calls_made, collectives) == (
            _process.call,
            _process.calls_made,
            _collectives(),
        )
        if is_stuck and is_past_timeout and self._rank in verdict.waiting and not self._explanation:
            limit = timedelta(seconds=self._limit)
            log.alarm(f"{verdict.text}\n  Rank {self._rank} ends, since the timeout of {limit} is over.")
            os._exit(1)
        if verdict.text and is_first and not has_failed:
            log.alarm(verdict.text)
        self._settle(verdict)

    def _settle(self, verdict: Verdict) -> None:
        self._verdict, self._verdict_time = verdict, time.monotonic()
        if explanation := self._explanation:
            self._explanation = None
            explanation.set_result(verdict.text)

    def _stop(self) -> None:
        """A thread that comes back from the store after the interpreter is gone aborts the process."""
        self._stopped = True
        self._wake.set()
        self._thread.join(2 * _ANSWER_SECONDS)


def _collectives() -> dict[str, int]:
    with suppress(KeyError, ValueError):  # the training thread is making or destroying one
        return {name: count for (name, _), count in collectives_issued().items() if count is not None}
    return {}


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Supervisor(Protocol):
    """Either method may raise."""

    def at_gate(self, call: str) -> None:
        """All ranks must now make this call."""

    def before_batch(self) -> None:
        """A data loader is about to move on, perhaps on this rank alone."""


supervisor: ContextVar[Supervisor | None] = ContextVar("supervisor", default=None)
"""A script has none."""


def gate(call: str) -> None:
    if own := supervisor.get():
        own.at_gate(call)


def before_batch() -> None:
    if own := supervisor.get():
        own.before_batch()


def on_all_ranks(call: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Puts a gate before a function, and none inside it. A report of a missing rank names the `call`."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def gated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            gate(call)
            own = supervisor.get()
            try:
                supervisor.set(None)
                with inside(call):
                    return function(*args, **kwargs)
            finally:
                supervisor.set(own)

        return gated

    return decorate
