"""Counting a loss's targets: in the batch, and at torch's loss functions for a head that we do not know."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.inputs import IGNORE_INDEX
from fsdp_factory.parallel.forward_context import TokenNormalizer

_OVER_CLASSES = (F.cross_entropy, F.nll_loss)
_OVER_ELEMENTS = (
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.ctc_loss,
)
_SIGNATURES: dict[Any, inspect.Signature] = {
    f: inspect.signature(f) for f in (*_OVER_CLASSES, *_OVER_ELEMENTS)
}


class GlobalMeans(TorchFunctionMode):
    """While active, a loss function with `reduction="mean"` gives its share of the global mean."""

    def __init__(self, normalizer: TokenNormalizer) -> None:
        super().__init__()
        self._normalizer = normalizer
        self.last_sum: Tensor | None = None
        """The result of the last call with `reduction="sum"`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _SIGNATURES:
            return func(*args, **kwargs)
        call = _SIGNATURES[func].bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        if given["reduction"] != "mean":
            result = func(*args, **kwargs)
            self.last_sum = result if given["reduction"] == "sum" else None
            return result
        losses = func(**given | {"reduction": "none"})
        if func is F.ctc_loss:  # its mean is over rows, of each row's mean
            losses = losses / torch.as_tensor(given["target_lengths"], device=losses.device).clamp(min=1)
        has_class_targets = func in _OVER_CLASSES and not given["target"].is_floating_point()
        count = _class_count(given) if has_class_targets else losses.numel()
        return losses.float().sum() * self._normalizer.weight(count)


def _class_count(given: Mapping[str, Any]) -> Tensor:
    target, class_weights = given["target"], given["weight"]
    counted = target != given["ignore_index"]
    return counted.sum() if class_weights is None else (class_weights[target * counted] * counted).sum()


def count_candidates(batch: Mapping[str, Any]) -> list[int]:
    """The usual numbers of targets: the labels after a causal shift, all the labels, and the rows."""
    tensors = [value for value in batch.values() if isinstance(value, Tensor) and value.ndim]
    rows = len(tensors[0]) if tensors else 1
    given = batch.get("shift_labels")
    labels = given if given is not None else batch.get("labels")
    if not isinstance(labels, Tensor):
        return [rows] * 3
    counted = labels != IGNORE_INDEX
    shifted = counted[..., 1:] if given is None and labels.ndim > 1 else counted
    return [int(shifted.sum()), int(counted.sum()), rows]


def check_labels(batch: Mapping[str, Any], vocabulary_size: int) -> None:
    if isinstance(labels := batch.get("labels"), Tensor):
        stray = labels[(labels != IGNORE_INDEX) & ((labels < 0) | (labels >= vocabulary_size))]
        if len(stray):
            raise PlanError(
                f"labels holds {int(stray[0])}, which is outside the vocabulary of {vocabulary_size}. "
                f"Mark tokens that are no target with {IGNORE_INDEX}."
            )
