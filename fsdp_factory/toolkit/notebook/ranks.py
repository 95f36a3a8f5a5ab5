"""The handle on ranks that stay between cells."""

import contextlib
import io
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal, Self

import cloudpickle
import psutil

from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.markup import Table, fragment, table, tag
from fsdp_factory.runtime.backends import BACKENDS
from .messages import RANK_VARIABLE, Task, TaskKind
from .session import RankError, Session


@dataclass(frozen=True)
class RankStatus:
    rank: int
    pid: int
    device: str
    state: Literal["idle", "busy", "ended"]
    host_bytes: int | None
    accelerator_bytes: int | None


@dataclass(frozen=True, repr=False)
class Status:
    ranks: tuple[RankStatus, ...]
    problem: str | None
    """Why no cell can run, and what to do."""

    def __repr__(self) -> str:
        lines = ["{:<6}{:<9}{:<8}{:<7}{:<13}{}".format(*row).rstrip() for row in self._table()]
        return "\n".join([*lines, *filter(None, [self.problem])])

    def _repr_html_(self) -> str:
        return fragment(
            table(self._table()), *([tag("p", self.problem, kind="reason none")] if self.problem else [])
        )

    def _table(self) -> Table:
        def size(count: int | None) -> str:
            return "" if count is None else f"{count / 2**20:,.0f} MiB"

        rows = (
            (
                str(own.rank),
                str(own.pid),
                own.device,
                own.state,
                size(own.host_bytes),
                size(own.accelerator_bytes),
            )
            for own in self.ranks
        )
        on_device = "device memory" * any(own.accelerator_bytes is not None for own in self.ranks)
        return [("rank", "process", "device", "state", "host memory", on_device), *rows]


def status_of(session: Session) -> Status:
    link, devices, problem = session.link, session.devices, session.problem()
    locations = link.locate() if link.local.close.alive else {}

    def of(rank: int) -> RankStatus:
        process = link.local.processes[rank]
        if process.poll() is None:
            with contextlib.suppress(psutil.Error):
                held = psutil.Process(process.pid).memory_info().rss
                on_device = locations[rank].accelerator_bytes if rank in locations else None
                return RankStatus(
                    rank, process.pid, devices[rank], "busy" if rank in link.busy else "idle", held, on_device
                )
        return RankStatus(rank, process.pid, devices[rank], "ended", None, None)

    return Status(tuple(map(of, link.ranks)), problem)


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

    class WithTensors(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return loaded[index]

    return WithTensors(io.BytesIO(rest)).load()
