"""Freeing the models that nothing uses any more.

A sharded model and its hooks refer to one another, so only the garbage collector can free it. That goes by
the number of new objects, not by their bytes, and may never come.
"""

import gc
import itertools
from weakref import WeakValueDictionary

import torch

from ..devices.host_memory import return_free_memory
from ..parallel.shards import local
from ..resume.run import Run

_WORTH_COLLECTING = 16 * 2**20
"""Bytes of weights. A collection takes longer than building a smaller model does."""

_runs: WeakValueDictionary[int, Run] = WeakValueDictionary()
_numbers = itertools.count()


def track(run: Run) -> None:
    _runs[next(_numbers)] = run


def living() -> dict[int, Run]:
    """The models that are still in memory, numbered alike on all ranks."""
    return dict(_runs)


def collect_if_worthwhile() -> None:
    held = sum(local(weight).nbytes for run in _runs.values() for weight in run.shards.parameters.values())
    if held >= _WORTH_COLLECTING:
        collect()


def collect() -> None:
    """Gives the memory back to the system too, for other processes such as a notebook's ranks."""
    gc.collect()
    return_free_memory()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
