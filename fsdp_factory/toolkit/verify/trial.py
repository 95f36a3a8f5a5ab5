"""One layout's trial: each stage on the ranks beside one process, until the first that departs."""

import functools
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from fsdp_factory._base.compat.hf_models import never_saved
from fsdp_factory._base.errors import PlanError, abridge
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.models.classes import registered_class
from fsdp_factory.models.structure import ancestors, tensor_at
from fsdp_factory.runtime.workers.pool import RankCrashed, RanksHang, WorkerPool
from . import on_ranks
from .batches import Inputs, MakeBatch, Round
from .model_under_test import ModelUnderTest
from .on_ranks import record_outputs
from .reference import Errors, Reference, step_errors
from .result import Check, Verification

TOLERANCE = 1e-4
"""fp32 rounding, with sums taken in another order."""
_MARGIN, _MOST_ROUNDING = 10, 5e-3
_SPARE_DRAWS = 2
_LOADED = 1e-6
"""Weights are copied, but a buffer may be computed anew."""


class _Departure(Exception):
    def __init__(self, module: str, cause: str) -> None:
        self.module, self.cause = module, cause


class _Unclear(Exception):
    pass


class Trial:
    def __init__(
        self,
        pool: WorkerPool,
        subject: ModelUnderTest,
        folder: Path,
        make_batch: MakeBatch | None = None,
        tolerance: float = TOLERANCE,
    ) -> None:
        self._pool, self._subject, self._folder, self._tolerance = pool, subject, folder, tolerance
        self._reference = Reference(subject.plain())
        self._inputs = Inputs(self._reference.model.eval(), make_batch)
        self._reference.outer.train()

    def run(
        self,
        args: Arguments,
        layout: dict[str, int],
        setup: Callable[[], object] | None,
        only: str = "",
    ) -> Verification:
        """Raises the ranks' `PlanError` if they refuse the layout. `only` picks steps by their names."""
        self._rounds = functools.partial(self._inputs.rounds, layout["dp"], args.optimization.share_prefixes)
        model = self._reference.model
        size = sum(parameter.numel() for parameter in model.parameters())
        result = self._result = Verification(
            args.model.model_name_or_path, type(model).__name__, size, layout
        )
        result.notes += [*self._subject.notes, *self._inputs.notes]
        try:
            rounds = list(self._rounds())
            self._choose_mode(rounds[0])
            self._load(args._replace(model=self._subject.args), setup)
            for step in rounds:
                if step.name.startswith(only):
                    self._backward_until_clear(step)
            if not only:
                self._export(self._step())
        except _Departure as departure:
            result.status, result.module, result.cause = "departs", departure.module, departure.cause
        except _Unclear as error:
            result.status, result.cause = "unclear", str(error)
        except RankCrashed as error:
            result.status, result.cause = "crashed", f"in {self._stage}, {error}"
        except RanksHang as error:
            result.status, result.cause = "hangs", f"in {self._stage}: {error}"
        return result

    def _load(self, args: Arguments, setup: Callable[[], object] | None) -> None:
        self._stage = "create"
        names = filter(None, (args.model.model_id, self._reference.model.config.model_type))
        classes = {name: cls for name in names if (cls := registered_class(name))}
        self._result.notes += self._pool.run(
            on_ranks.create, args, classes, setup, self._reference.outer.training
        )[0]
        errors = self._pool.run(on_ranks.compare_state, self._written(self._reference.state()))
        if departed := self._check("weights and buffers", errors, _LOADED):
            raise _Departure(_owner(departed[0]), f"Not as loaded in one process: {abridge(departed)}.")

    def _choose_mode(self, step: Round) -> None:
        if self._reference.is_repeatable(step.batches[0][0]):
            return
        self._reference.outer.eval()
        if not self._reference.is_repeatable(step.batches[0][0]):
            raise PlanError("the model gives two losses for one batch, so there is nothing to compare with.")
        self._result.notes.append("In eval mode: in train mode, the model gives two losses for one batch.")

    def _backward_until_clear(self, step: Round) -> None:
        """A batch may put an input right at a ReLU's kink. That says nothing of the model or the layout."""
        for _ in range(_SPARE_DRAWS if self._inputs.are_drawn else 0):
            try:
                return self._backward(step)
            except _Unclear as error:
                self._result.notes.append(f"The {step.name} step was run again on other batches. {error}")
                step = next(new for new in self._rounds() if new.name == step.name)
        return self._backward(step)

    def _backward(self, step: Round) -> None:
        self._stage = f"the step ({step.name})"
        loss = self._reference.backward(step)
        try:
            answers = self._pool.run(
                on_ranks.backward, step, loss, self._written(self._reference.gradients())
            )
        except PlanError as error:
            if not step.is_packed:
                raise
            self._result.notes.append(f"Packed batches are refused: {error}")
            return
        self._allow_for_rounding(step, max(max(error, *errors.values()) for error, errors in answers))
        has_other_loss = self._check(f"{step.name}: loss", [{"": error} for error, _ in answers])
        departed = self._check(f"{step.name}: gradients", [errors for _, errors in answers])
        if has_other_loss or departed:
            raise self._located(step, bool(has_other_loss), departed)

    def _allow_for_rounding(self, step: Round, error: float) -> None:
        """Some models amplify it, so that one process does not even agree with itself."""
        if not self._tolerance < error < math.inf:
            return
        if own := next((own for own in self._reference.sensitivities(step) if error <= _MARGIN * own), None):
            finding = f"in one process, changing the weights' last bit already moves a gradient by {own:.0e}."
            if error > _MOST_ROUNDING:
                raise _Unclear(f"The ranks are off by {error:.0e}, but {finding}")
            self._tolerance = min(_MARGIN * own, _MOST_ROUNDING)
            self._result.notes.append(
                f"From the {step.name} step on, {self._tolerance:.0e} is allowed: {finding}"
            )

    def _located(self, step: Round, has_other_loss: bool, departed: list[str]) -> _Departure:
        model, order = self._reference.model, list[str]()
        for batches in map(list, zip(*step.batches, strict=True)):
            outputs = [record_outputs(model, batch, step.is_packed) for batch in batches]
            order = list(dict.fromkeys([*order, *(name for own in outputs for name in own)]))
            if self._reference.couples_rows and len(batches) > 1:
                continue  # a rank's rows by themselves would give other outputs
            found = self._pool.run(on_ranks.locate, batches, self._written(outputs), self._tolerance)
            if names := [name for name in found if name is not None]:
                return _Departure(min(names, key=order.index) or "the model's head", "Its output differs.")
        if has_other_loss:
            cause = "The modules' outputs agree, so labels are shifted, counted or weighted in another way."
            return _Departure("the loss", cause)

        def turn(name: str) -> int:
            return next((order.index(outer) for outer in ancestors(name) if outer in order), -1)

        departed.sort(key=turn, reverse=True)
        cause = f"The loss agrees. Gradients that differ, in backward's order: {abridge(departed)}."
        return _Departure(_owner(departed[0]), cause)

    def _step(self) -> Errors:
        self._stage, norm = "the clipped step", self._reference.norm()
        rate, moves = self._reference.clip_and_step()
        expected = self._written(self._reference.state())
        answers = self._pool.run(on_ranks.clip_and_step, norm, rate, moves, expected)
        if self._check("gradient norm", [{"": error} for error, _ in answers]):
            raise _Departure("clip_grad_norm_", "The gradients agree, but their norm does not.")
        if departed := self._check("after a clipped step", [errors for _, errors in answers]):
            raise _Departure(_owner(departed[0]), f"After the step, these differ: {abridge(departed)}.")
        return moves

    def _export(self, moves: Errors) -> None:
        self._stage, folder, model = "save_pretrained", self._folder / "export", self._reference.model
        self._pool.run(on_ranks.export, folder)
        try:
            exported = self._subject.exported(folder)
        except PlanError as error:
            raise _Departure("save_pretrained", f"From the export, {error}") from error
        expected = {name: t for name, t in model.state_dict().items() if name not in never_saved(model)}
        errors = step_errors(lambda name: tensor_at(exported, name), expected, moves)
        if departed := self._check("export", [errors]):
            raise _Departure(_owner(departed[0]), f"In the export, these differ: {abridge(departed)}.")

    def _check(self, name: str, by_rank: Iterable[Errors], tolerance: float | None = None) -> list[str]:
        """Records it, and returns the tensors that are beyond the tolerance."""
        tolerance, worst = tolerance or self._tolerance, Errors()
        for errors in by_rank:
            worst |= {tensor: max(error, worst.get(tensor, 0.0)) for tensor, error in errors.items()}
        tensor = max(worst, key=worst.__getitem__)
        self._result.checks.append(Check(name, worst[tensor], tolerance, tensor if worst[tensor] else ""))
        return [tensor for tensor, error in worst.items() if not error <= tolerance]

    def _written(self, expected: object) -> Path:
        path = self._folder / "expected.pt"
        path.unlink(missing_ok=True)  # a rank may still have the last one mapped
        torch.save(expected, path)
        return path


def _owner(tensor: str) -> str:
    return tensor.rpartition(".")[0] or tensor
