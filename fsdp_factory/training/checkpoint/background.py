"""One save at a time, on a host group of its own, whose collectives cannot cross those of training."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch
import torch.distributed as dist

from fsdp_factory._base import log
from fsdp_factory.runtime.process_groups import new_host_group
from fsdp_factory.runtime.watchdog import current_watchdog


class _SaveFuture(Future[None]):
    was_asked = False

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error, self.was_asked = super().exception(timeout), True
        return error


class BackgroundSaver:
    def __init__(self) -> None:
        watchdog = current_watchdog()
        self.group = new_host_group(watchdog.timeout)
        watchdog.cover([self.group])
        self._pending: _SaveFuture | None = None

    def start(self, work: Callable[[], None]) -> Future[None]:
        def run() -> None:
            try:
                work()
                outcome.set_result(None)
            except Exception as error:
                log.warning(f"An asynchronous checkpoint was not saved: {error}")  # the script may never ask
                outcome.set_exception(error)

        self._pending = outcome = _SaveFuture()
        outcome.set_running_or_notify_cancel()
        threading.Thread(target=run, name="checkpoint", daemon=False).start()
        return outcome

    def finish(self) -> None:
        """Waits for the last save. Raises its error on all ranks, unless all have been given it."""
        if pending := self._pending:
            unaware = torch.tensor(int(not pending.was_asked))
            error, self._pending = pending.exception(), None
            dist.all_reduce(unaware, group=self.group)
            if error and unaware:
                raise error


def background_saver() -> BackgroundSaver:
    """All ranks must ask together the first time."""
    return _saver_of(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _saver_of(world: object) -> BackgroundSaver:
    return BackgroundSaver()
