"""Letting go of what a cell took the last name from."""

import contextlib
import sys
import weakref
from typing import Any

from torch import nn
from torch.optim import Optimizer

from . import freeing

_LAST_ERROR = ("last_exc", "last_type", "last_value", "last_traceback")


class Names:
    """The shell itself holds on to whatever it has displayed, and to the frames of the last error."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._before: list[weakref.ref[Any]] = []

    def before_cell(self) -> None:
        self._before = [weakref.ref(value) for value in self._holders()]

    def release(self, keep_error: bool = False) -> None:
        named = {id(value) for value in self._holders()}
        # Only identities, since a local variable would keep its object alive through the collection.
        lost = {id(ref()) for ref in self._before if ref() is not None} - named
        if not lost:
            return
        self._before = [ref for ref in self._before if id(ref()) in named]
        self._forget_outputs(lost)
        if not keep_error:
            self._forget_error()
        freeing.collect()

    def _holders(self) -> list[Any]:
        """Models, optimizers, and what has a model as its `model`, as engines and trainers do."""
        hidden = self._shell.user_ns_hidden
        values = (
            value for name, value in list(self._shell.user_ns.items()) if name not in hidden or name[0] != "_"
        )
        return [value for value in values if type(value).__weakrefoffset__ and _holds_weights(value)]

    def _forget_outputs(self, lost: set[int]) -> None:
        shell = self._shell
        for cache in (shell.user_ns, shell.user_ns_hidden, shell.history_manager.output_hist):
            for key in [key for key, value in cache.items() if id(value) in lost]:
                del cache[key]
        if shell.last_execution_result and id(shell.last_execution_result.result) in lost:
            shell.last_execution_result.result = None
        for name in ("_", "__", "___"):
            if id(getattr(shell.displayhook, name)) in lost:
                setattr(shell.displayhook, name, None)

    def _forget_error(self) -> None:
        for name in _LAST_ERROR:
            vars(sys).pop(name, None)
        self._shell.InteractiveTB.tb = None


def _holds_weights(value: object) -> bool:
    if issubclass(type(value), nn.Module | Optimizer):
        return True
    with contextlib.suppress(AttributeError):  # past any `__getattr__`, which may do anything
        return issubclass(type(object.__getattribute__(value, "__dict__").get("model")), nn.Module)
    return False
