"""Hooks around the cells of an IPython shell, which clean up after one that ends in the middle of a step."""

import signal
import threading
import weakref
from typing import Any

from torch.distributed.tensor import DTensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fsdp_factory._base import log
from fsdp_factory._base.compat.torch_internals import writes_to
from fsdp_factory.parallel.fsdp.shards import local
from fsdp_factory.runtime.watchdog import gate
from fsdp_factory.training.checkpoint.record import Run
from . import GRADIENTS_DROPPED, current_shell
from .freeing import Names, collect_if_worthwhile, living

Progress = dict[tuple[Any, ...], object]
"""Each key begins with words for the user."""


class Training:
    """Holds no model or tensor alive."""

    def __init__(self) -> None:
        self._optimizers: list[weakref.ref[Optimizer]] = []
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        self.before_cell()

    def before_cell(self) -> None:
        self._steps, self.is_in_step = 0, False
        self._optimizers.clear()
        self._gradients = {number: _gradients(run) for number, run in living().items()}
        self._applied = self._gradients
        self._writes = {number: _writes(run) for number, run in living().items()}

    def progress(self) -> Progress:
        """What must be equal on all ranks, or else they no longer train one model."""
        facts: Progress = {("the number of optimizer steps",): self._steps}
        for number, run in living().items():
            facts["the updates of the weights", number] = _writes(run) - self._writes.get(number, 0)
            facts["the loss scale", number] = run.scaler and run.scaler.scale
        for number, ref in enumerate(self._optimizers):
            if optimizer := ref():
                facts["the learning rate", number] = [float(g.get("lr") or 0) for g in optimizer.param_groups]
        return facts

    def with_changed_gradients(self) -> set[int]:
        before = self._gradients
        return {n for n, run in living().items() if not _same(_gradients(run), before.get(n, []))}

    def is_between_steps(self) -> bool:
        """Whether no gradient of this cell still waits for an optimizer."""
        marks = ((_gradients(run), self._applied.get(number, [])) for number, run in living().items())
        return all(not now or _same(now, applied) for now, applied in marks)

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if _is_sharded(optimizer):
            gate("optimizer.step")
            self.is_in_step = True
            if weakref.ref(optimizer) not in self._optimizers:
                self._optimizers.append(weakref.ref(optimizer))

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if _is_sharded(optimizer):
            self._steps, self.is_in_step = self._steps + 1, False
            self._applied = {number: _gradients(run) for number, run in living().items()}


def clean_up(unfinished: set[int]) -> bool:
    """Drops these models' gradients, which the next step would add to. Returns whether there were any."""
    had_some = False
    for number, run in living().items():
        if number in unfinished:
            had_some |= run.sharded.drop_gradients()
        run.sharded.settle()
    return had_some


_Marks = list[tuple[weakref.ref[Any], int]]


def _gradients(run: Run) -> _Marks:
    gradients = (parameter.grad for parameter in run.shards.parameters.values())
    return [(weakref.ref(grad), writes_to(local(grad))) for grad in gradients if grad is not None]


def _same(now: _Marks, before: _Marks) -> bool:
    return len(now) == len(before) and all(
        a() is b() and m == n for (a, m), (b, n) in zip(now, before, strict=True)
    )


def _writes(run: Run) -> int:
    return sum(map(writes_to, run.shards.parameters.values()))


def _is_sharded(optimizer: Optimizer) -> bool:
    return any(isinstance(weight, DTensor) for group in optimizer.param_groups for weight in group["params"])


_ATTRIBUTE = "_fsdp_factory_watch"


class CellHooks:
    """With `is_alone` false, someone who knows how all ranks fared cleans up after a failed cell."""

    def __init__(self, shell: Any, is_alone: bool = True) -> None:
        self.names, self.training, self._is_alone = Names(shell), Training(), is_alone
        setattr(shell, _ATTRIBUTE, self)
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)
        self._usual_handler: Any = None
        self._before_cell()

    def _before_cell(self, info: Any = None) -> None:
        self.names.before_cell()
        self._was_interrupted = False
        if self._is_alone:
            self.training.before_cell()
            self._note_interrupts()

    def _note_interrupts(self) -> None:
        """A cell that catches one does not fail, but its step is as unfinished."""
        usual = signal.getsignal(signal.SIGINT)
        if (
            callable(usual)
            and usual != self._on_signal
            and threading.current_thread() is threading.main_thread()
        ):
            self._usual_handler = signal.signal(signal.SIGINT, self._on_signal)

    def _on_signal(self, *args: Any) -> None:
        self._was_interrupted = True
        self._usual_handler(*args)

    def _after_cell(self, result: Any) -> None:
        has_failed = result is None or not result.success
        if signal.getsignal(signal.SIGINT) == self._on_signal:
            signal.signal(signal.SIGINT, self._usual_handler)
        if self._is_alone and (has_failed or self._was_interrupted):
            self._clean_up()
        self.names.release(keep_error=has_failed)

    def _clean_up(self) -> None:
        if self.training.is_in_step:
            log.warning(
                "The cell ended inside optimizer.step(), so only some weights may be updated. "
                "Restart from a checkpoint, or create the model and the optimizer again."
            )
        if clean_up(self.training.with_changed_gradients()):
            log.warning(GRADIENTS_DROPPED)


def watch_cells() -> None:
    """Does nothing in a script."""
    if (shell := current_shell()) and not hasattr(shell, _ATTRIBUTE):
        CellHooks(shell)


def make_room() -> None:
    """Before a model is built, frees those that were dropped."""
    if hooks := getattr(current_shell(), _ATTRIBUTE, None):
        hooks.names.release()
    collect_if_worthwhile()
