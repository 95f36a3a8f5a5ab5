"""Pooling the loss of a head that we know nothing about, by meeting it at torch's loss functions."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .pool import Pool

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


class PooledMeans(TorchFunctionMode):
    """While active, a loss function with `reduction="mean"` gives its share of the global mean."""

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool = pool
        self.last_sum: Tensor | None = None
        """The result of the last call with `reduction="sum"`."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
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
        return losses.float().sum() * self._pool.weight(count)


def _class_count(given: Mapping[str, Any]) -> Tensor:
    target, class_weights = given["target"], given["weight"]
    counted = target != given["ignore_index"]
    return counted.sum() if class_weights is None else (class_weights[target * counted] * counted).sum()
