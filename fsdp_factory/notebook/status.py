"""The ranks at a glance."""

import contextlib
from dataclasses import dataclass
from typing import Literal

import psutil

from ..markup import Table, fragment, table, tag
from .session import Session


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
