"""Freeing the models that nothing uses any more, such as one whose last name a cell has taken.

A sharded model and its hooks refer to one another, so only the garbage collector can free it. That goes by
the number of new objects, not by their bytes, and may never come.
"""

import contextlib
import gc
import itertools
import sys
import weakref
from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fsdp_factory.parallel.fsdp.shards import local
from fsdp_factory.runtime.device import return_free_memory
from fsdp_factory.training.checkpoint.record import Run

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


_LAST_ERROR = ("last_exc", "last_type", "last_value", "last_traceback")
_MOST_ITEMS = 16
"""Of a container that are looked at, so that a dataset in a list costs a cell nothing."""


class Names:
    """The shell itself holds on to whatever it has displayed, and to the frames of the last error."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._before: list[weakref.ref[Any]] = []
        self._orphans: list[weakref.ref[Any]] = []
        """They lost their names, but something else still held them, such as a loss or a scheduler."""

    def before_cell(self) -> None:
        self._before = [weakref.ref(value) for value in self._holders()]

    def release(self, keep_error: bool = False) -> None:
        # It goes by identities, since a local variable would keep its object alive through the collection.
        named = {id(value) for value in self._holders()}
        lost = [ref for ref in self._before if id(ref()) not in named]
        self._before = [ref for ref in self._before if id(ref()) in named]
        candidates = (*self._orphans, *lost)
        self._orphans = [ref for ref in candidates if _has_weights(ref()) and id(ref()) not in named]
        if lost and self._orphans:
            self._forget_outputs({id(ref()) for ref in self._orphans})
            if not keep_error:
                self._forget_error()
            collect()

    def _holders(self) -> list[Any]:
        hidden, variables = self._shell.user_ns_hidden, list(self._shell.user_ns.items())
        own = (value for name, value in variables if name not in hidden or hidden[name] is not value)
        parts = (part for value in own for part in _parts(value) if type(part).__weakrefoffset__)
        return [part for part in parts if _has_weights(part) or _has_graph(part)]

    def _forget_outputs(self, orphans: set[int]) -> None:
        def holds(value: object) -> bool:
            return any(id(part) in orphans or _has_graph(part) for part in _parts(value))

        shell = self._shell
        for key in [key for key, value in shell.user_ns_hidden.items() if key[0] == "_" and holds(value)]:
            if key != "_oh" and shell.user_ns.get(key) is shell.user_ns_hidden.pop(key):
                shell.user_ns.pop(key)
        outputs = shell.history_manager.output_hist
        for number in [number for number, value in outputs.items() if holds(value)]:
            del outputs[number]
        last = [(shell.last_execution_result, "result"), *((shell.displayhook, "_" * n) for n in (1, 2, 3))]
        for owner, name in last:
            if holds(getattr(owner, name, None)):
                setattr(owner, name, None)

    def _forget_error(self) -> None:
        for name in _LAST_ERROR:
            vars(sys).pop(name, None)
        self._shell.InteractiveTB.tb = None


def _parts(value: Any) -> Iterable[object]:
    """The value, and what it directly contains, as a model's output does its loss."""
    if issubclass(type(value), dict):
        return (value, *itertools.islice(dict.values(value), _MOST_ITEMS))
    return (value, *value[:_MOST_ITEMS]) if type(value) in (list, tuple) else (value,)


def _has_weights(value: object) -> bool:
    """Models and optimizers, and what has one as engines, trainers and schedulers do."""
    attributes: dict[str, object] = {}
    with contextlib.suppress(AttributeError):  # past any `__getattr__`, which may do anything
        attributes = object.__getattribute__(value, "__dict__")
    candidates = (value, attributes.get("model"), attributes.get("optimizer"))
    return any(issubclass(type(candidate), nn.Module | Optimizer) for candidate in candidates)


def _has_graph(value: Any) -> bool:
    return issubclass(type(value), Tensor) and value.grad_fn is not None
