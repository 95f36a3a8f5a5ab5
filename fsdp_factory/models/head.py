"""Finding out, by running it without its backbone, whether a model's head allows the chunked loss."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .._compat.hf_models import LOSS_FUNCTION_SLOT, has_stock_causal_loss
from ..scoped import overridden
from .deferred import DeferredLogits, deferring
from .structure import inner_models


@dataclass(frozen=True)
class Head:
    output_layer: str | None = None
    """Set if the logits go from this layer to transformers' causal loss through pointwise steps alone."""
    why_not: str = ""


def examine_head(model: PreTrainedModel) -> Head:
    layer = model.get_output_embeddings()
    if layer is None or not has_stock_causal_loss(model):
        return Head(why_not="it is not the causal language-model loss")
    if type(layer).forward is not nn.Linear.forward:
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
    return Head(why_not=why_not) if why_not else Head(output_layer=name)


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
        stack.enter_context(deferring(layer))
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
