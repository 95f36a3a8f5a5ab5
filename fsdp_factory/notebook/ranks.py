"""The handle on ranks that stay between cells."""

import contextlib
import io
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from typing import Any, Literal, Self

import cloudpickle
import psutil

from ..devices.kinds import BACKENDS
from ..errors import PlanError
from .messages import RANK_VARIABLE, Task, TaskKind
from .report import RankError
from .session import Session
from .status import Status, status_of

Shown = int | Iterable[int] | Literal["all"]

_LEAST_BYTES_A_RANK = 300 * 2**20


class Ranks:
    """Starts `size` processes on this machine, in one process group, and waits until they are ready.

    They use the accelerator if there is one, unless `device` says otherwise, and end with this process.
    """

    def __init__(self, size: int, device: str | None = None) -> None:
        _check(size, device)
        self.size, self._device, self._lock = size, device, threading.Lock()
        self._session = Session(size, device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return repr(self.status())

    def _repr_html_(self) -> str:
        return self.status()._repr_html_()

    def run(self, code: str, show: Shown = 0) -> None:
        """Runs a cell on all ranks, and passes on what the ranks in `show` print and display."""
        if not isinstance(code, str):
            raise PlanError(
                f"run takes code as a string, not a {type(code).__name__}. For a function, use call."
            )
        self._perform("cell", code, show)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Each rank's result."""
        return [_unpacked(*value) for value in self._perform("call", _packed((function, args, kwargs)))]

    def push(self, /, **values: Any) -> None:
        """Gives every rank a copy of each value, under its name."""
        self._perform("push", _packed({_checked(name): value for name, value in values.items()}))

    def pull(self, name: str) -> Any:
        """Rank 0's value. Tensors in it arrive on the CPU, and sharded ones whole."""
        return _unpacked(*self._perform("pull", _checked(name))[0])

    def output(self, rank: int) -> str:
        """What a rank printed in the last cell or call: its standard output, then its standard error."""
        (rank,) = self._chosen([rank])
        if not self._session.link.local.close.alive:
            raise RankError("the ranks were stopped, and their output is gone.")
        return self._session.link.output.of_last_cell(rank)

    def status(self) -> Status:
        with self._alone():
            return status_of(self._session)

    def restart(self) -> None:
        """Fresh processes, without variables."""
        with self._alone():
            self._session.stop()
            self._session = Session(self.size, self._device)

    def stop(self) -> None:
        with self._alone():
            self._session.stop()

    def _perform(self, kind: TaskKind, argument: Any, show: Shown = 0) -> list[Any]:
        with self._alone():
            return self._session.perform(Task(kind, argument, self._chosen(show)))

    def _chosen(self, show: Shown) -> frozenset[int]:
        ranks = range(self.size) if show == "all" else list(show) if isinstance(show, Iterable) else [show]
        if wrong := [rank for rank in ranks if rank not in range(self.size)]:
            raise PlanError(f"there is no rank {wrong[0]!r}. The ranks are 0 to {self.size - 1}.")
        return frozenset(map(int, ranks))

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise RankError("the ranks are running another thread's code. Wait until that has ended.")
        try:
            yield
        finally:
            self._lock.release()


def _check(size: int, device: str | None) -> None:
    if RANK_VARIABLE in os.environ or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise PlanError("this process is a rank itself. Start ranks from a plain kernel or script.")
    if not find_spec("IPython"):
        raise PlanError("ranks run their cells with IPython. Install the extra [notebook].")
    if not isinstance(size, int) or size < 1:
        raise PlanError(f"size={size!r}: the number of ranks must be a whole number of at least 1.")
    if size > (most := psutil.virtual_memory().total // _LEAST_BYTES_A_RANK):
        raise PlanError(
            f"size={size}: this machine's memory holds at most {most} ranks, even without a model."
        )
    if device not in (None, *BACKENDS):
        raise PlanError(f"device={device!r}: choose from {', '.join(BACKENDS)}.")


def _checked(name: str) -> str:
    if not (isinstance(name, str) and name.isidentifier()):
        raise PlanError(f"{name!r} is not the name of a variable. Assign the value to one first.")
    return name


def _packed(value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise PlanError(f"this cannot be sent to the ranks: {error}. Build it there instead.") from error


def _unpacked(tensors: bytes, rest: bytes) -> Any:
    """The counterpart of `on_rank.values.pack`."""
    loaded = pickle.loads(tensors)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return loaded[index]

    return Unpickler(io.BytesIO(rest)).load()
