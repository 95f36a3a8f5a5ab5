"""Whether the loss of a batch can be put together from those of its parts, and how.

Ranks and micro-batches each see some rows. That serves for a sum or a mean over rows or labels. It does not
for a loss that compares rows, or for a nonlinear function of a mean. Which one a model has, only it can show.
"""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp
from transformers import PreTrainedModel

from fsdp_factory._base.compat.torch_autograd import gives_numbers, without_users_hooks
from fsdp_factory._base.compat.trainers import FUSED_HEAD
from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.inputs import IGNORE_INDEX
from fsdp_factory.parallel.forward_context import ForwardContext, LossState, TokenNormalizer, entered
from fsdp_factory.parallel.layout import Layout
from fsdp_factory.parallel.lockstep import loss_arguments
from fsdp_factory.parallel.mesh import Mesh
from fsdp_factory.parallel.recompute import without_cache
from fsdp_factory.parallel.rng import seeded
from .targets import count_candidates, loss_of

ITEMS = "num_items_in_batch"
RULES = ("next tokens", "labels", "rows", "sum", "normalized", "divided by items", "unknown")
"""A mean over one of `count_candidates`, or a sum. Or its terms are normalized as they are computed."""

Batch = Mapping[str, Any]


class LocalNormalizer(TokenNormalizer):
    """For one half of a batch whose `totals` are known, or without them for a batch by itself."""

    def __init__(self, totals: Sequence[Tensor] = ()) -> None:
        self.parts, self.counts, self._totals = 1, [], totals

    def weight(self, count: Tensor | int) -> Tensor:
        term, own = len(self.counts), torch.as_tensor(count).float()
        self.counts.append(own)
        return 1 / (self._totals[term] / 2 if term < len(self._totals) else own).clamp(min=1e-9)


class Additivity:
    def __init__(
        self, model: PreTrainedModel, layout: Layout, mesh: Mesh, usual_count: int, pools_balance: bool
    ) -> None:
        self._model, self._mesh, self._usual, self._pools_balance = (
            model,
            mesh,
            RULES[usual_count],
            pools_balance,
        )
        self._is_fp32 = layout.compute_dtype == torch.float32 and layout.fp8.scheme is None
        forward = type(model).forward
        self._is_known = layout.head.output_layer and forward.__module__.startswith("transformers.")
        self._takes_labels = "labels" in inspect.signature(forward).parameters
        self._rules: dict[tuple[str, ...], str | None] = {}
        """By a call's arguments for the loss, which of `RULES` holds. None if none does."""

    def find_rule(self, inputs: Batch, normalizer: TokenNormalizer | None) -> None:
        """Before the first call with such arguments, tries the model on its batch and on a longer one."""
        if self._is_known or (normalizer.parts if normalizer else self._mesh.dp_size) == 1:
            return
        names = loss_arguments(inputs)
        may_give_loss = names or normalizer or (torch.is_grad_enabled() and not self._takes_labels)
        if names in self._rules or inputs.get(FUSED_HEAD) or not may_give_loss:
            return
        try:
            with self._leaving_no_trace():
                errors = _errors_of_rules(self._loss, inputs)
        except PlanError:
            raise
        except Exception:  # there is no loss, or its inputs are not of a kind that can be joined
            errors = {"unknown": 0.0}
        worst = torch.tensor([errors.get(rule, math.inf) for rule in RULES], device=self._mesh.device)
        errors = dict(zip(RULES, self._mesh.stage.all_reduce_(worst, ReduceOp.MAX).tolist(), strict=True))
        if any(errors.values()):  # or else no rank had a label
            tolerances = (2e-6, 1e-3) if self._is_fp32 else (3e-2,)
            fitting = (rule for most in tolerances for rule in (self._usual, *RULES) if errors[rule] <= most)
            self._rules[names] = next(fitting, None)

    def as_part(self, loss: Tensor, normalizer: TokenNormalizer, inputs: Batch, is_padding: bool) -> Tensor:
        """Such that the mean over ranks and micro-batches is the loss of them all."""
        has_items = inputs.get(ITEMS) is not None
        rule = self._rules.get(loss_arguments(inputs), "divided by items" if has_items else self._usual)
        if step := _nonlinear_step(loss):
            raise self._refusal(f"applies {step} to a sum or mean over its batch")
        if rule is None:
            raise self._refusal("is no sum or mean over rows or labels, as when it compares rows")
        if normalizer.counts or rule == "divided by items":
            return loss
        if rule == "sum":
            return loss * normalizer.parts
        if rule not in RULES[:3]:
            raise self._refusal("uses none of torch's loss functions, and fails on two batches joined")
        count = count_candidates(inputs)[RULES.index(rule)]
        if has_items:  # which it ignores, so that a trainer adds up its micro-batches' means
            normalizer = TokenNormalizer(self._mesh, is_padding=is_padding)
        return (loss if count else loss.nan_to_num()) * count * normalizer.weight(count)

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """No hook of the user's runs, and no statistic or generator moves."""
        with ExitStack() as stack, torch.no_grad(), seeded(0, self._mesh.device):
            for module in self._model.modules():
                stack.enter_context(without_users_hooks(module))
                if module is not self._model:  # which may give a loss only in train mode
                    stack.enter_context(overridden(module, "training", False))
            yield

    def _loss(self, inputs: Batch, normalizer: LocalNormalizer | None = None) -> float:
        with entered(ForwardContext(LossState(self._model, normalizer or LocalNormalizer(), 1.0))):
            output = self._model(**without_cache(self._model, dict(inputs)))
        has_own_balance = not self._pools_balance and isinstance(getattr(output, "aux_loss", None), Tensor)
        if (loss := loss_of(output)) is None or has_own_balance:  # that is averaged by definition
            raise ValueError
        return float(loss)

    def _refusal(self, cause: str) -> PlanError:
        return PlanError(
            f"the loss of {type(self._model).__name__} {cause}. So it cannot be put together from those of "
            "data ranks or micro-batches. Use one data rank and one batch a step, or compute the loss "
            "yourself from the outputs, joined by torch.distributed.nn.functional.all_gather."
        )


def _errors_of_rules(loss: Callable[..., float], batch: Batch) -> dict[str, float]:
    """Compares the loss of two batches joined with what each rule makes of theirs. Relative errors."""
    first = _halved({name: value for name, value in batch.items() if name != ITEMS})
    halves, own, counted = (first, _with_fewer_labels(first)), LocalNormalizer(), LocalNormalizer()
    once, again = loss(first, own), loss(first)
    whole = loss(_joined(*halves), counted)
    losses = [loss(half, LocalNormalizer(counted.counts)) for half in halves]
    reads_items = ITEMS in batch and _error(*(loss({**first, ITEMS: torch.tensor(n)}) for n in (1, 4))) > 0.5
    if counted.counts:
        found = {"normalized": sum(losses) / 2 if len(own.counts) == len(counted.counts) else math.inf}
    elif reads_items:
        found = {"divided by items": whole}
    else:
        found = {"sum": sum(losses)}
        for rule, (a, b) in zip(RULES, zip(*map(count_candidates, halves), strict=True), strict=False):
            found[rule] = (a * losses[0] + b * losses[1]) / (a + b) if a + b else math.nan
    # A model that draws masks of its own, even in eval mode, can only show a mean from a sum.
    noise = 0.3 if _error(once, again) > 1e-4 else 0.0
    if not (whole and math.isfinite(whole)):  # this rank has no label, and so no say
        return dict.fromkeys(RULES, 0.0)
    return {rule: max(_error(value, whole) - noise, 0.0) for rule, value in found.items()}


def _error(found: float, expected: float) -> float:
    error = abs(found - expected) / max(abs(expected), abs(found), 1e-3)
    return math.inf if math.isnan(error) else error


def _halved(batch: Batch) -> Batch:
    """The rows with the most labels, so that twice as many still fit. All, unless each input has rows."""
    rows, labels = count_candidates(batch)[-1], batch.get("labels")
    sized = {name: own for name, own in batch.items() if isinstance(own, list | Tensor)}
    if rows == 1 or not all(isinstance(own, Tensor) and own.shape[:1] == (rows,) for own in sized.values()):
        return batch
    counts = torch.zeros(rows) if labels is None else (labels != IGNORE_INDEX).reshape(rows, -1).sum(1)
    chosen = counts.topk(rows // 2).indices.tolist()
    return {**batch, **{name: batch[name][chosen] for name in sized}}


def _with_fewer_labels(batch: Batch) -> Batch:
    """Only where the batch shows that the model passes over such labels."""

    def thinned(labels: Any) -> Any:
        if not (isinstance(labels, Tensor) and labels.ndim > 1 and (labels == IGNORE_INDEX).any()):
            return labels
        return labels.masked_fill((labels != IGNORE_INDEX).cumsum(-1) > 2, IGNORE_INDEX)

    return {name: thinned(value) if name.endswith("labels") else value for name, value in batch.items()}


def _joined(first: Batch, second: Batch) -> Batch:
    rows = count_candidates(first)[-1]

    def join(name: str, a: Any, b: Any) -> Any:
        if isinstance(a, list) and len(a) == rows:
            return a + b
        if not isinstance(a, Tensor) or not a.ndim:
            return a
        dim = max(a.ndim - 2, 0) if name == "position_ids" else 0
        is_broadcast = name == "position_ids" and (a.ndim == 1 or a.shape[dim] < rows)
        return a if is_broadcast else torch.cat([a, b], dim)

    return {name: join(name, value, second[name]) for name, value in first.items()}


_REDUCES = re.compile("Sum|Mean|Loss|Entropy")
_LINEAR = re.compile(
    "Add|Sub|Rsub|Neg|ToCopy|Copy|Clone|Alias|View|Reshape|Squeeze|Select|Expand|Where|NanToNum|MaskedFill"
    "|_Collective"
)


def _nonlinear_step(loss: Tensor) -> str | None:
    """The name of a step between a sum or mean and the loss that is not linear in it, if there is one."""
    culprits: list[str] = []
    seen: dict[Any, bool] = {}

    def follows_a_reduction(node: Any) -> bool:
        if node is None or not gives_numbers(node):
            return False
        if node not in seen:
            name, inputs = node.name(), [follows_a_reduction(own) for own, _ in node.next_functions]
            scales = ("Mul" in name and sum(inputs) == 1) or ("Div" in name and not any(inputs[1:]))
            if any(inputs) and not (scales or _LINEAR.search(name) or _REDUCES.search(name)):
                culprits.append(name.partition("Backward")[0].lower())
            seen[node] = any(inputs) or bool(_REDUCES.search(name))
        return seen[node]

    follows_a_reduction(loss.grad_fn)
    return next(iter(culprits), None)
