"""What one cell has done to the models, which says what is left of them if it fails."""

import weakref
from typing import Any

from torch.distributed.tensor import DTensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._compat.torch_internals import writes_to
from ..devices.lockstep import gate
from ..parallel.shards import local
from ..resume.run import Run
from .freeing import living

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
