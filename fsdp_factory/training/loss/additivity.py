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
_MEANS = ("next tokens", "labels", "rows")
RULES = ("normalized", *_MEANS, "sum", "divided by items", "unknown")
"""Its terms are normalized as they are computed, or it is a mean over one of `count_candidates`, or a sum."""

Batch = Mapping[str, Any]


class LocalNormalizer(TokenNormalizer):
    """For one half of a batch whose `totals` are known, or without them for a batch by itself."""

    def __init__(self, totals: Sequence[Tensor] = (), is_trial: bool = True) -> None:
        self.parts, self.counts, self._totals, self.is_trial = 1, [], totals, is_trial

    def weight(self, count: Tensor | int) -> Tensor:
        term, own = len(self.counts), torch.as_tensor(count).float()
        self.counts.append(own)
        return 1 / (self._totals[term] / 2 if term < len(self._totals) else own).clamp(min=1e-9)


class Additivity:
    def __init__(
        self, model: PreTrainedModel, layout: Layout, mesh: Mesh, usual_count: int, pools_balance: bool
    ) -> None:
        self._model, self._mesh, self._pools_balance = model, mesh, pools_balance
        self._usual = _MEANS[usual_count]
        self._is_fp32 = layout.compute_dtype == torch.float32 and layout.fp8.scheme is None
        self._is_known = layout.head.is_transformers_own
        self._takes_labels = "labels" in inspect.signature(type(model).forward).parameters
        self._rules: dict[tuple[str, ...], str | None] = {}
        """By a call's arguments for the loss, which of `RULES` holds. None if none does."""
        self._provisional: set[tuple[str, ...]] = set()
        """Those that were found with no label ignored, when all kinds of mean agree."""

    def find_rule(self, batches: Sequence[Batch], parts: int) -> None:
        """Before the first call with such arguments, tries the model on two batches and on them joined."""
        if self._is_known or parts == 1 or batches[0].get(FUSED_HEAD):
            return
        names = loss_arguments(batches[0])
        if not (names or (torch.is_grad_enabled() and not self._takes_labels)):
            return
        if names in self._rules and names not in self._provisional:
            return
        has_gaps = torch.tensor(int(any(map(_ignores_labels, batches))), device=self._mesh.device)
        may_thin = bool(self._mesh.stage.all_reduce_(has_gaps, ReduceOp.MAX))
        if names in self._rules and not may_thin:
            return
        errors = self._errors(max(batches, key=lambda batch: count_candidates(batch)[1]), may_thin)
        if any(errors.values()):  # or else no rank had a label
            is_exact = self._is_fp32 and torch.get_float32_matmul_precision() == "highest"
            order = (RULES[0], self._usual, *RULES)
            fitting = (
                own
                for most in ((2e-5,) if is_exact else (3e-3, 1e-2))
                for own in order
                if errors[own] <= most
            )
            self._rules[names] = next(fitting, None)
            is_by_token = getattr(batches[0].get("labels"), "ndim", 0) > 1
            (self._provisional.add if is_by_token and not may_thin else self._provisional.discard)(names)

    def for_terms(self, normalizer: TokenNormalizer, inputs: Batch) -> TokenNormalizer:
        """A loss that is weighted as a whole needs its terms as they are."""
        is_whole = self._rules.get(loss_arguments(inputs)) in (*_MEANS, "sum")
        return LocalNormalizer(is_trial=False) if is_whole and normalizer.parts > 1 else normalizer

    def _errors(self, batch: Batch, may_thin: bool) -> dict[str, float]:
        """Each rule's largest on any rank."""
        try:
            with self._leaving_no_trace():
                errors = _errors_of_rules(self._loss, batch, may_thin)
        except PlanError:
            raise
        except Exception:  # there is no loss, or its inputs are not of a kind that can be joined
            errors = {"unknown": 0.0}
        if self._pools_balance and "normalized" in errors:  # that loss must not be weighted again
            errors = {"normalized": errors["normalized"]} if any(errors.values()) else errors
        worst = torch.tensor([errors.get(rule, math.inf) for rule in RULES], device=self._mesh.device)
        if self._mesh.pp_rank + 1 < self._mesh.sizes.pp:  # only the last stage sees the terms
            worst.zero_()
        return dict(zip(RULES, self._mesh.world.all_reduce_(worst, ReduceOp.MAX).tolist(), strict=True))

    def as_part(self, loss: Tensor, normalizer: TokenNormalizer, inputs: Batch, is_padding: bool) -> Tensor:
        """Such that the mean over ranks and micro-batches is the loss of them all."""
        has_items = inputs.get(ITEMS) is not None
        rule = self._rules.get(loss_arguments(inputs), "divided by items" if has_items else self._usual)
        if step := not self._is_known and _nonlinear_step(loss):
            raise self._refusal(f"applies {step} to a sum or mean over its batch")
        if rule is None:
            raise self._refusal("is no sum or mean over rows or labels, as when it compares rows")
        if normalizer.counts or rule == "divided by items":
            return loss
        if rule == "sum":
            return loss * normalizer.parts
        if rule not in _MEANS:
            raise self._refusal("uses none of torch's loss functions, and fails on two batches joined")
        count = count_candidates(inputs)[_MEANS.index(rule)]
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


def _errors_of_rules(loss: Callable[..., float], batch: Batch, may_thin: bool) -> dict[str, float]:
    """Compares the loss of two batches joined with what each rule makes of theirs. Relative errors."""
    first, second = _two_of({name: value for name, value in batch.items() if name != ITEMS})
    halves = first, _with_few_labels(second) if may_thin else second
    own, counted = LocalNormalizer(), LocalNormalizer()
    losses, whole = [loss(first, own), loss(halves[1])], loss(_joined(*halves), counted)
    shares = [loss(half, LocalNormalizer(counted.counts)) for half in halves]
    reads_items = ITEMS in batch and _error(*(loss({**first, ITEMS: torch.tensor(n)}) for n in (1, 4))) > 0.5
    # A model that draws masks of its own, even in eval mode, can only show a mean from a sum.
    noise = 0.3 if _error(loss(first), losses[0]) > 1e-4 else 0.0
    if not (whole and math.isfinite(whole)):  # this rank has no label, and so no say
        return dict.fromkeys(RULES, 0.0)
    counts = zip(*map(count_candidates, halves), strict=True)
    found = {"sum": sum(losses)} | {
        rule: sum(n * value for n, value in zip(sizes, losses, strict=True) if n) / max(sum(sizes), 1)
        for rule, sizes in zip(_MEANS, counts, strict=True)
    }
    found = {"divided by items": whole} if reads_items and not counted.counts else found
    if counted.counts and len(own.counts) == len(counted.counts):
        found["normalized"] = sum(shares) / 2
    return {rule: max(_error(value, whole) - noise, 0.0) for rule, value in found.items()}


def _error(found: float, expected: float) -> float:
    error = abs(found - expected) / max(abs(expected), abs(found), 1e-3)
    return math.inf if math.isnan(error) else error


def _two_of(batch: Batch) -> tuple[Batch, Batch]:
    """Of one shape, and as unlike as can be had. Halves, if each input has rows, so that both still fit."""
    rows, labels = count_candidates(batch)[-1], batch.get("labels")
    sized = {name: own for name, own in batch.items() if isinstance(own, list | Tensor)}
    if rows > 1 and all(isinstance(own, Tensor) and own.shape[:1] == (rows,) for own in sized.values()):
        counts = torch.zeros(rows) if labels is None else (labels != IGNORE_INDEX).reshape(rows, -1).sum(1)
        chosen = counts.topk(rows // 2 * 2).indices.tolist()
        first, second = ({**batch, **{name: batch[name][chosen[at::2]] for name in sized}} for at in (0, 1))
        return first, second
    is_text = "input_ids" in batch and all(isinstance(own, Tensor) and own.ndim < 3 for own in sized.values())
    return batch, {**batch, "input_ids": batch["input_ids"].roll(1, -1)} if is_text else batch


def _ignores_labels(batch: Batch) -> bool:
    labels = batch.get("labels")
    return isinstance(labels, Tensor) and labels.ndim > 1 and bool((labels == IGNORE_INDEX).any())


def _with_few_labels(batch: Batch) -> Batch:
    """And with wrong ones, so that both its count and its loss are far from the other batch's."""

    def thinned(labels: Any) -> Any:
        if not (isinstance(labels, Tensor) and labels.ndim > 1):
            return labels
        is_kept = (labels != IGNORE_INDEX) & ((labels != IGNORE_INDEX).cumsum(-1) <= 2)
        return labels.amax(-1, keepdim=True).where(is_kept, IGNORE_INDEX)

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
    _follows_a_reduction(loss.grad_fn, {}, culprits := list[str]())
    return next(iter(culprits), None)


def _follows_a_reduction(node: Any, seen: dict[Any, bool], culprits: list[str]) -> bool:
    if node is None or not gives_numbers(node):
        return False
    if node not in seen:
        name, inputs = (
            node.name(),
            [_follows_a_reduction(own, seen, culprits) for own, _ in node.next_functions],
        )
        scales = ("Mul" in name and sum(inputs) == 1) or ("Div" in name and not any(inputs[1:]))
        if any(inputs) and not (scales or _LINEAR.search(name) or _REDUCES.search(name)):
            culprits.append(name.partition("Backward")[0].lower())
        seen[node] = any(inputs) or bool(_REDUCES.search(name))
    return seen[node]
