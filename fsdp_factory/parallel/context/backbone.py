"""Running a model's backbone on one peer's share of the tokens. What lies around it sees whole rows."""

import inspect
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..._compat.torch_internals import leaves_in, map_tensors, tensors_in
from ...errors import PlanError
from ...models.structure import ancestors, contains
from ..randomness import draw_seed, seeded
from ..wrapping import Forward, by_name, wrap_forward
from .attention import register_attention
from .exchange import Exchange
from .masks import Visibility
from .passage import Backbone, Passage, current_passage, within
from .positions import POSITIONS, at_true_lengths, default_positions
from .relay import Relay, run_stretch
from .shares import Shares


def find_backbone(model: nn.Module, blocks: Collection[str]) -> str:
    """The innermost module around the blocks that takes tokens."""
    for name in filter(None, ancestors(next(iter(blocks), ""))):
        takes = inspect.signature(model.get_submodule(name).forward).parameters
        if takes.keys() & {"input_ids", "inputs_embeds"} and all(contains(name, block) for block in blocks):
            return name
    raise PlanError("it has no backbone apart from its head")


def attention_configs(model: PreTrainedModel, backbone: Backbone) -> list[PreTrainedConfig]:
    """Those of the backbone, and those by which the models around it make its masks."""
    inside = [getattr(module, "config", None) for module in model.get_submodule(backbone.name).modules()]
    around = (getattr(model.get_submodule(name), "config", None) for name in ancestors(backbone.name))
    inside += [config.get_text_config() for config in around if isinstance(config, PreTrainedConfig)]
    return list({id(config): config for config in inside if isinstance(config, PreTrainedConfig)}.values())


def prepare_backbone(model: nn.Module, backbone: Backbone) -> None:
    """Changes nothing for calls outside a passage."""
    register_attention()
    module = model.get_submodule(backbone.name)
    wrap_forward(module, _on_share, module)
    for name in backbone.blocks:
        wrap_forward(model.get_submodule(name), _resuming)
    for name in backbone.length_dependent:
        wrap_forward(model.get_submodule(name), at_true_lengths)


def _on_share(module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if (passage := current_passage()) is None:
        return forward(*args, **kwargs)
    shares, inputs = passage.shares, by_name(forward, args, kwargs)
    device = next(tensors_in([inputs.get("input_ids"), inputs.get("inputs_embeds")])).device
    with ExitStack() as stack:
        if shares.peers.size > 1 and module.training:  # peers have other tokens, so other dropout
            stack.enter_context(seeded(draw_seed() + shares.peers.rank, device))
        if isinstance(shares, Relay) and (how := passage.backbone.relaying):
            output = run_stretch(forward, inputs, shares.documents.shape, shares.cache(), how)
        else:
            output = forward(**_as_stream(passage, forward, inputs, device))
    left_split = None if passage.ends_whole else next(tensors_in(output))
    return map_tensors(lambda tensor: tensor if tensor is left_split else _joined(shares, tensor), output)


def _as_stream(passage: Passage, forward: Forward, inputs: dict[str, Any], device: torch.device) -> Any:
    exchange = passage.exchange
    if (positions := inputs.pop(POSITIONS, None)) is None:
        positions = default_positions(exchange.documents, passage.backbone.positions_skip_padding).to(device)
    declared = inspect.signature(forward).parameters
    marks = _marked_tokens(exchange, inputs)
    inputs = {name: _shared(exchange, marks, name, value, name in declared) for name, value in inputs.items()}
    positions = positions.expand(*positions.shape[:-2], *exchange.documents.shape)
    inputs[POSITIONS] = exchange.share(positions.flatten(-2).movedim(-1, 0)).movedim(0, -1).unsqueeze(-2)
    return inputs


def _marked_tokens(exchange: Exchange, inputs: dict[str, Any]) -> Tensor | None:
    """The one input, if there is one, that picks tokens out, as Qwen3-VL's picks those of images."""
    masks = tensors_in({name: value for name, value in inputs.items() if name != "attention_mask"})
    marks = [mask for mask in masks if mask.dtype == torch.bool and mask.shape == exchange.documents.shape]
    return marks[0].flatten() if len(marks) == 1 else None


def _shared(exchange: Exchange, marks: Tensor | None, name: str, value: object, is_declared: bool) -> Any:
    def share(tensor: Tensor) -> Tensor:
        if tensor.shape[:2] == exchange.documents.shape:
            return exchange.share(tensor.flatten(0, 1))[None]
        if is_declared and marks is not None and tensor.ndim == 2 and len(tensor) == marks.sum():
            return tensor[exchange.share(marks.cumsum(0) - 1)[exchange.share(marks)]]
        if is_declared:  # the rest are for the loss or for flash attention, and only pass through
            raise PlanError(
                f"{name} of shape {list(tensor.shape)} has no entry for each token, so it cannot be split "
                "among ranks or packed documents. Use cp_size=1, and give each document its own row."
            )
        return tensor

    return map_tensors(share, value)


def _joined(exchange: Shares, tensor: Tensor) -> Tensor:
    count = len(exchange.own)
    for dim in range(tensor.ndim - 1):
        if tensor.shape[dim : dim + 2] == (1, count) and (count > 1 or dim == tensor.ndim - 3):
            stream = exchange.join(tensor.squeeze(dim).movedim(dim, 0))
            return stream.movedim(0, dim).unflatten(dim, exchange.documents.shape)
    if tensor.ndim == 2 and len(tensor) == count:  # as routers' logits are
        return exchange.join(tensor)
    raise PlanError(
        f"its backbone returns a tensor of shape {list(tensor.shape)}, not an entry for each token"
    )


def _resuming(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """A model that does its own checkpointing calls a block again in backward, with the mask that it had."""
    if current_passage() is None:
        for leaf in leaves_in((args, kwargs)):
            if isinstance(leaf, Visibility):
                with within(leaf.passage):
                    return forward(*args, **kwargs)
    return forward(*args, **kwargs)
