"""The order of each rank's passes, and of its sends and receives. It needs no ranks.

torch's schedules have the same orders, but only along with stages whose shapes are fixed, and its interleaved
one takes only some numbers of micro-batches.

[Note: one order of transfers]
On NCCL and HCCL a send may block until its receive is posted, and holds up what its communicator does next.
So all ranks make their transfers in one order, that of a timeline in which every stage takes equally long.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Literal, NamedTuple


class Work(NamedTuple):
    """One pass of one stage. Rank r has the stages r, r + ranks, and so on."""

    is_backward: bool
    stage: int
    micro_batch: int

    def before(self, stages: int) -> "Work | None":
        """The pass whose result it needs."""
        if not self.is_backward:
            return self._replace(stage=self.stage - 1) if self.stage else None
        return (
            self._replace(stage=self.stage + 1)
            if self.stage + 1 < stages
            else self._replace(is_backward=False)
        )

    def next_stage(self, stages: int) -> int | None:
        """The one that needs its result."""
        stage = self.stage + (-1 if self.is_backward else 1)
        return stage if 0 <= stage < stages else None


class Action(NamedTuple):
    kind: Literal["run", "send", "receive"]
    work: Work
    """To run, or whose result travels."""
    peer: int = -1


def order_of_work(rank: int, ranks: int, stages: int, micro_batches: int) -> list[Work]:
    """1F1B, interleaved if a rank has several stages. Those take turns on `ranks` batches or more."""
    own, count = range(rank, stages, ranks), max(micro_batches // ranks, 1)
    size, longer = divmod(micro_batches, count)
    starts = [turn * size + min(turn, longer) for turn in range(count + 1)]
    rounds = list(map(range, starts, starts[1:]))
    forward, backward = (
        [Work(is_backward, stage, batch) for batches in rounds for stage in order for batch in batches]
        for is_backward, order in ((False, own), (True, own[::-1]))
    )
    later = ranks - 1 - rank
    warmup = min(later if len(own) == 1 else 2 * later + (len(own) - 1) * len(rounds[0]), len(forward))
    steady = chain.from_iterable(zip(forward[warmup:], backward, strict=False))
    return [*forward[:warmup], *steady, *backward[len(forward) - warmup :]]


def timeline(
    ranks: int,
    stages: int,
    micro_batches: int,
    duration: Callable[[Work], float] = lambda own: 1 + own.is_backward,
) -> dict[Work, tuple[float, float]]:
    """When each pass starts and ends, if transfers take no time."""
    queues = [deque(order_of_work(rank, ranks, stages, micro_batches)) for rank in range(ranks)]
    times, free = dict[Work, tuple[float, float]](), [0.0] * ranks
    while any(queues):
        done = len(times)
        for rank, queue in enumerate(queues):
            while queue and ((before := queue[0].before(stages)) is None or before in times):
                start = max(free[rank], times[before][1] if before else 0)
                free[rank] = start + duration(work := queue.popleft())
                times[work] = start, free[rank]
        assert len(times) > done, "the ranks wait for one another"
    return times


@functools.lru_cache(maxsize=16)
def actions_of(rank: int, ranks: int, stages: int, micro_batches: int) -> tuple[Action, ...]:
    timed = []
    for work, (start, end) in timeline(ranks, stages, micro_batches).items():
        if (source := work.stage % ranks) == rank:
            timed.append(((start, 1, work), Action("run", work)))
        if (stage := work.next_stage(stages)) is not None and rank in (source, target := stage % ranks):
            action = Action("send", work, target) if rank == source else Action("receive", work, source)
            timed.append(((end, 0, work), action))
    return tuple(action for _, action in sorted(timed))


def in_flight(
    rank: int, ranks: int, stages: int, micro_batches: int
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """For each pass, its stage, and how many other forward passes of each of the rank's stages are kept."""
    kept = [0] * (stages // ranks)
    for work in order_of_work(rank, ranks, stages, micro_batches):
        kept[work.stage // ranks] -= work.is_backward
        yield work.stage, tuple(kept)
        kept[work.stage // ranks] += not work.is_backward
