"""Logits that are not computed until someone looks at them, and whether a model's head allows that.

The model's own forward runs unchanged. Its output layer returns a `DeferredLogits`, which records what is
done to each logit by itself (scaling, soft-capping, casts), so that the loss can replay that a chunk at a
time. Any other use computes the logits in full: an unknown head costs memory, never correctness.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fsdp_factory._base.chain import Forward, chain, has_foreign_implementation
from fsdp_factory._base.compat.hf_models import LOSS_FUNCTION_SLOT, has_stock_causal_loss
from fsdp_factory._base.scoped import overridden
from .copies import restored
from .structure import has_transformers_forward, inner_models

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


def defer_logits(layer: nn.Linear, is_wanted: Callable[[], object]) -> None:
    def defer(forward: Forward, hidden: Tensor) -> Tensor:
        if not is_wanted():
            return forward(hidden)
        return DeferredLogits.of(Projection(hidden, layer.weight, layer.bias, layer.out_features, forward))

    chain(layer).wrap("loss.defer", defer)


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
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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


@dataclass(frozen=True)
class Head:
    output_layer: str | None = None
    """Set if the logits go from this layer to transformers' causal loss through pointwise steps alone."""
    why_not: str = ""
    is_transformers_own: bool = False
    """Whether that is so in a class of transformers, whose loss then has no other term but the routers'."""


def examine_head(model: PreTrainedModel) -> Head:
    layer = model.get_output_embeddings()
    if layer is None or not has_stock_causal_loss(model):
        return Head(why_not="it is not the causal language-model loss")
    if type(layer).forward is not nn.Linear.forward or has_foreign_implementation(layer):
        return Head(why_not="the output layer is not a plain Linear")
    why_not = "the head could not be traced"
    # A head may transform the backbone's output before the output layer.
    for width in (layer.in_features, getattr(model.config.get_text_config(), "hidden_size", 1)):
        try:
            why_not = _trace(model, layer, width)
            break
        except Exception:
            continue
    name = next(name for name, module in model.named_modules() if module is layer)
    if why_not:
        return Head(why_not=why_not)
    return Head(name, is_transformers_own=has_transformers_forward(model))


def _trace(model: PreTrainedModel, layer: nn.Linear, width: int) -> str:
    tokens = torch.zeros(1, 2, dtype=torch.long, device=layer.weight.device)
    hidden = layer.weight.new_zeros(1, 2, width)
    received: list[Tensor] = []

    def loss_function(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        received.append(logits)
        return hidden.new_zeros(())

    with ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(devices=[]):
        for backbone in inner_models(model):
            stack.enter_context(overridden(backbone, "forward", lambda *_, **__: _BackboneOutput(hidden)))
        stack.enter_context(overridden(model, LOSS_FUNCTION_SLOT, loss_function))
        # No router has run, and some releases of transformers would fail on their balance loss.
        stack.enter_context(overridden(model.config.get_text_config(), "output_router_logits", False))
        stack.enter_context(restored(layer))
        defer_logits(layer, lambda: True)
        model.forward(input_ids=tokens, labels=tokens)
    if len(received) != 1:
        return "the model computes it itself"
    if not isinstance(received[0], DeferredLogits) or received[0].computed is not None:
        return "the head needs the logits whole"
    return ""


class _BackboneOutput(tuple[Tensor]):
    """Stands for any backbone's output: the hidden states, and None for whatever else is asked."""

    def __new__(cls, hidden: Tensor) -> "_BackboneOutput":
        return super().__new__(cls, (hidden,))

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None

    def get(self, name: str, default: Any = None) -> Any:
        return self[0] if name == "last_hidden_state" else default
