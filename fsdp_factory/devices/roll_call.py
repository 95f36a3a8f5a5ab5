"""Asking all ranks where they are, through the job's store, which works while collectives do not."""

import json
import time
from datetime import timedelta

import torch.distributed as dist

from .._compat.torch_internals import new_store_connection
from .absence import Sighting, Verdict, judge


class RollCall:
    """Any rank may start one. The first to come collects the answers, and all get its verdict."""

    def __init__(self) -> None:
        # A connection of its own, since the training thread may be blocked on the shared one.
        self._store = dist.PrefixStore("fsdp-factory/roll-call", new_store_connection())
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        self._number = self._store.add("held", 0)  # a store can outlive a restart

    def has_begun(self) -> bool:
        """Writes nothing, since a store in a file grows with each write."""
        return self._store.check([f"{self._number}/present"])

    def attend(self, own: Sighting, seconds: float) -> tuple[Verdict, bool]:
        """Ranks have `seconds` to answer. Also returns whether this one collected the answers."""
        number, self._number = self._number, self._number + 1
        self._store.set(f"{number}/{self._rank}", json.dumps(own))
        if is_first := self._store.add(f"{number}/present", 1) == 1:
            self._store.add("held", 1)
            verdict = judge(self._answers(number, seconds), self._world_size)
            self._store.set(f"{number}/verdict", json.dumps(verdict))
        self._store.wait([f"{number}/verdict"], timedelta(seconds=10 * seconds))
        return Verdict(*json.loads(self._store.get(f"{number}/verdict"))), is_first

    def _answers(self, number: int, seconds: float) -> dict[int, Sighting]:
        keys = {rank: f"{number}/{rank}" for rank in range(self._world_size)}
        deadline = time.monotonic() + seconds
        while not self._store.check(list(keys.values())) and time.monotonic() < deadline:
            time.sleep(seconds / 30)
        present = (rank for rank, key in keys.items() if self._store.check([key]))
        return {rank: Sighting(*json.loads(self._store.get(keys[rank]))) for rank in present}
