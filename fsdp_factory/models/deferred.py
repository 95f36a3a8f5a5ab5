"""Logits that are not computed until someone looks at them.

The model's own forward runs unchanged. Its output layer returns a `DeferredLogits`, which records what is
done to each logit by itself (scaling, soft-capping, casts), so that the loss can replay that a chunk at a
time. Any other use computes the logits in full: an unknown head costs memory, never correctness.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..scoped import overridden

Step = Callable[[Tensor], Tensor]

_CASTS = {"to", "float", "contiguous"}
_POINTWISE = {"add", "sub", "mul", "div", "neg", "tanh", "sigmoid", "clamp"}
_OPERATORS = {"__truediv__": "div", "__itruediv__": "div_", "__idiv__": "div_", "__imul__": "mul_"}
_METADATA = {"shape", "size", "ndim", "dim", "dtype", "device", "requires_grad", "is_floating_point"}


@dataclass(frozen=True)
class Projection:
    """One call of the output layer. The weight and bias may be a slice of the vocabulary."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    vocabulary_size: int
    run: Step


def deferring(layer: nn.Linear) -> AbstractContextManager[None]:
    forward = layer.forward

    def defer(hidden: Tensor) -> Tensor:
        return DeferredLogits.of(Projection(hidden, layer.weight, layer.bias, layer.out_features, forward))

    return overridden(layer, "forward", defer)


class DeferredLogits(Tensor):
    projection: Projection
    steps: tuple[Step, ...]
    computed: Tensor | None

    @classmethod
    def of(cls, projection: Projection, steps: tuple[Step, ...] = ()) -> "DeferredLogits":
        # One shared NaN: a kernel that reads the memory directly fails loudly.
        hidden = projection.hidden
        filler = replay(steps, hidden.new_full((1,), torch.nan))
        logits = filler.expand(*hidden.shape[:-1], projection.vocabulary_size).as_subclass(cls)
        logits.projection, logits.steps, logits.computed = projection, steps, None
        return logits

    def compute(self) -> Tensor:
        if self.computed is None:
            self.computed = replay(self.steps, self.projection.run(self.projection.hidden))
        return self.computed

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        name = _OPERATORS.get(name, name)
        first, rest = (args[0], args[1:]) if args else (None, ())
        if isinstance(first, cls) and first.computed is None:
            if name in _METADATA:
                return super().__torch_function__(func, types, tuple(args), kwargs)
            is_pointwise = name in _CASTS or name.removesuffix("_") in _POINTWISE
            if is_pointwise and all(map(_is_constant, (*rest, *kwargs.values()))):
                return first.after(name, rest, kwargs)
        return func(*_computed(args), **_computed(kwargs))

    def after(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "DeferredLogits":
        def step(logits: Tensor) -> Tensor:
            return getattr(logits, name.removesuffix("_"))(*args, **kwargs)

        if name.endswith("_"):
            self.steps += (step,)
            return self
        result = self.of(self.projection, (*self.steps, step))
        changes_nothing = name in _CASTS and (result.dtype, result.device) == (self.dtype, self.device)
        return self if changes_nothing else result


def replay(steps: Sequence[Step], logits: Tensor) -> Tensor:
    for step in steps:
        logits = step(logits)
    return logits


def _is_constant(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.ndim == 0 and not value.requires_grad
    return not callable(value)


def _computed(value: Any) -> Any:
    if isinstance(value, DeferredLogits):
        return value.compute()
    if type(value) in (tuple, list):
        return type(value)(map(_computed, value))
    if isinstance(value, Mapping):
        return {key: _computed(item) for key, item in value.items()}
    return value
