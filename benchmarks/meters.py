"""Time and memory, as the workers read them."""

import ctypes
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


class PeakMemory:
    """Growth since construction: of the allocator on an accelerator, else of private memory (RssAnon).

    Mapped weight files are not private: the page cache holds them once for all ranks.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._base = self._peak = _status("RssAnon")
        self._is_read = False
        if device.type == "cpu":
            threading.Thread(target=self._sample, daemon=True).start()

    def bytes(self) -> int:
        self._is_read = True
        if self._device.type != "cpu":
            return torch.accelerator.max_memory_allocated()
        return max(self._peak, _status("RssAnon")) - self._base

    def _sample(self) -> None:
        while not self._is_read:
            self._peak = max(self._peak, _status("RssAnon"))
            time.sleep(0.004)


class HighWater:
    """The same for work that maps no files, from the kernel's own peak, which misses no short one."""

    def __init__(self, device: torch.device) -> None:
        self._is_host = device.type == "cpu"
        if self._is_host:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        else:
            torch.accelerator.reset_peak_memory_stats()
        self._base = self._peak()

    def bytes(self) -> int:
        return self._peak() - self._base

    def _peak(self) -> int:
        return _status("VmHWM") if self._is_host else torch.accelerator.max_memory_allocated()


def timed(work: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    dist.barrier()
    start = time.perf_counter()
    result = work()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    dist.barrier()
    return result, time.perf_counter() - start


def _status(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024
