"""Timing work on a device."""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

_ROUND_SECONDS = 0.03
_ROUNDS = 3
_TILE = 128


def matmul_flops(device: torch.device, dtype: torch.dtype, size: int = 2**26) -> float:
    """The best rate of square matmuls, whose matrices have at most `size` bytes."""
    # Constants would flatter a device that is bound by power. The user's random state is left alone.
    tile = torch.randn(_TILE, _TILE, generator=torch.Generator(), device="cpu").to(device, dtype)
    side, best = _TILE, 0.0
    while True:  # grows, since a processor without bf16 units takes minutes over a large matmul
        matrix = tile.repeat(side // _TILE, side // _TILE)
        matmul = partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix))
        seconds = min(_time(matmul, 1, device) for _ in range(_ROUNDS))
        is_last = 4 * matrix.nbytes > size or seconds > _ROUND_SECONDS
        if is_last and seconds < _ROUND_SECONDS:  # one call would mostly time the launch and the wait
            seconds = seconds_each(matmul, device)
        best = max(best, 2 * side**3 / seconds)
        if is_last:
            return best
        side *= 2


def seconds_each(work: Callable[[], object], device: torch.device, collective: bool = False) -> float:
    """The best of a few rounds, since noise only ever slows one."""
    _time(work, 1, device)  # pays for first touches, kernel choice and connections
    once = _time(work, 1, device)
    if collective:  # every rank must make the same number of calls
        longest = torch.tensor([once], dtype=torch.float32, device=device)
        dist.all_reduce(longest, dist.ReduceOp.MAX, group=dist.group.WORLD)
        once = longest.item()
    calls = min(max(int(_ROUND_SECONDS / once), 1), 200)
    return min(_time(work, calls, device) for _ in range(_ROUNDS)) / calls


def _time(work: Callable[[], object], calls: int, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return max(time.perf_counter() - start, 1e-9)
