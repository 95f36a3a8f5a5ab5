"""Where one step's time goes."""

import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch.autograd import DeviceType

from .results import Row

_KERNELS_SHOWN = 30


def profile(step: Callable[[], object], device: torch.device, trace: Path) -> Row:
    """Writes a trace. Returns the costliest kernels, or the host's operators where there is no GPU."""
    is_cuda = device.type == "cuda"
    kinds = [torch.profiler.ProfilerActivity.CPU, *[torch.profiler.ProfilerActivity.CUDA] * is_cuda]
    with torch.profiler.profile(activities=kinds) as profiler:
        start = time.perf_counter()
        step()
        torch.get_device_module(device).synchronize()
        seconds = time.perf_counter() - start
    profiler.export_chrome_trace(str(trace))
    microseconds, launches = Counter[str](), 0
    for event in profiler.events():
        if (
            event.device_type == (DeviceType.CUDA if is_cuda else DeviceType.CPU)
            and not event.is_user_annotation
        ):
            microseconds[event.name[:120]] += (
                event.time_range.elapsed_us() if is_cuda else event.self_cpu_time_total
            )
            launches += 1
    return {
        "busy_share": microseconds.total() / 1e6 / seconds,
        "launches": launches,
        "costliest_ms": {name: round(own / 1e3, 2) for name, own in microseconds.most_common(_KERNELS_SHOWN)},
        "waits": _waits(step) if is_cuda else None,
    }


def _waits(step: Callable[[], object]) -> dict[str, int]:
    """Of the host for the GPU, by line."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        step()
        torch.cuda.set_sync_debug_mode("default")
    places = (
        f"{Path(own.filename).name}:{own.lineno}" for own in caught if "synchronizing" in str(own.message)
    )
    return dict(Counter(places))
