"""Running a rank's actions. A stage that fails goes on sending word of it, so that no other waits in vain."""

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist

from fsdp_factory._base.compat.torch_internals import new_store_connection
from fsdp_factory.runtime.watchdog import is_loss_of_rank
from ..mesh import Mesh
from .messages import Links
from .schedule import Action, Work

_FAILED = "failed"
PEERS_SECONDS = 10.0
"""That a rank waits to see the other ranks of its stage fail too."""


class Executor:
    def __init__(self, mesh: Mesh, stages: int) -> None:
        self._mesh, self._stages, self._links = mesh, stages, Links(mesh)

    def run(self, actions: Iterable[Action], compute: Callable[[Work, Any], Any]) -> None:
        """`compute` gets the result of the pass before, if there is one. All ranks raise alike."""
        results: dict[Work | None, Any] = {}
        number, error, has_failed = next(_runs(dist.group.WORLD)), None, False
        for kind, work, peer in actions:
            if kind == "send":
                self._links.send(_FAILED if has_failed else results.pop(work), peer)
            elif kind == "receive":
                results[work] = self._links.receive(peer)
            elif has_failed or (has_failed := results.get(work.before(self._stages)) == _FAILED):
                results.clear()
            else:
                try:
                    results[work] = compute(work, results.pop(work.before(self._stages), None))
                except Exception as failure:
                    if is_loss_of_rank(failure) or not self._whole_stage_fails(number):
                        raise
                    error, has_failed = failure, True
        self._links.flush()
        with self._mesh.together():
            if error:
                raise error

    def from_last_rank(self, value: Any) -> Any:
        last = self._mesh.sizes.pp - 1
        if self._mesh.pp_rank != last:
            return self._links.receive(last)
        for peer in range(last):
            self._links.send(value, peer)
        self._links.flush()
        return value

    def _whole_stage_fails(self, number: int) -> bool:
        """If not, the others wait for this rank in a collective, and it must end at once, as without PP."""
        if (size := self._mesh.stage.size) == 1:
            return True
        store, key = new_store_connection(), f"fsdp-factory/failed/{number}/{self._mesh.pp_rank}"
        deadline, count = time.monotonic() + PEERS_SECONDS, store.add(key, 1)
        while count < size and time.monotonic() < deadline:
            time.sleep(0.02)
            count = store.add(key, 0)
        return count == size


@functools.lru_cache(maxsize=1)
def _runs(world: object) -> Iterator[int]:
    """All ranks count alike."""
    return itertools.count()
