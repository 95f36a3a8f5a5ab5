"""Running the backbone on one CP rank's tokens, at their true positions. Code around it sees full rows."""

import inspect
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from fsdp_factory._base.chain import Forward, by_name, chain
from fsdp_factory._base.compat.torch_internals import is_in_backward, leaves_in, map_tensors, tensors_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.structure import ancestors, contains
from fsdp_factory.runtime.transfer import to_device
from ..forward_context import current_context, updated_context
from ..rng import draw_seed, seeded
from .attention import SpanMask, register_attention
from .documents import POSITIONS, Documents
from .kv_cache import KVCacheSharding, run_chunk
from .mixers import WholeDocuments, on_whole_documents
from .state import Backbone, CPState
from .strategies import CPStrategy, TokenSharding

OTHER_MARKS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
"""Of the documents in full rows, which collators add beside the positions."""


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


def prepare_backbone(
    model: nn.Module, backbone: Backbone, recomputing: Callable[[str], Forward | None] = lambda _: None
) -> None:
    """Changes nothing for calls without a CP state. `recomputing` gives what recomputes a mixer."""
    register_attention()

    def wrap(name: str, place: str, wrapper: Forward, *bound: Any) -> None:
        if place not in (own := chain(model.get_submodule(name))):  # KV-cache CP may have been first
            own.wrap(place, wrapper, *bound)

    wrap(backbone.name, "cp.backbone", _on_shard, model)
    for name in backbone.blocks:
        wrap(name, "cp.resume", _Resuming())
    for name in backbone.length_dependent:
        wrap(name, "cp.rotary", at_true_lengths)
    for name, mixer in backbone.mixers.modules.items() if backbone.mixers else ():
        wrap(name, "cp.mixer", on_whole_documents, mixer, recomputing(name))


def _on_shard(model: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if (state := current_context().cp) is None:
        return forward(*args, **kwargs)
    sharding, inputs = state.sharding, by_name(forward, args, kwargs)
    device = next(tensors_in([inputs.get("input_ids"), inputs.get("inputs_embeds")])).device
    with ExitStack() as stack:
        # The ranks have other tokens, so other dropout.
        if sharding.group.size > 1 and model.get_submodule(state.backbone.name).training:
            stack.enter_context(seeded(draw_seed() + sharding.group.rank, device))
        if isinstance(sharding, KVCacheSharding) and (how := state.backbone.kv_cache):
            output = run_chunk(forward, inputs, sharding.documents.shape, sharding.cache(), how)
        else:
            output = _run_varlen(model, state, forward, inputs, device)
    last, *others = dict.fromkeys(tensors_in(output))
    # transformers may have recorded some beside a user's hook, for which they were joined.
    is_full = state.strategy.is_full if current_context().hooked else lambda _: False
    joined = {own: own if is_full(own) else joined_tokens(sharding, own) for own in others}
    state.copies += [(own, full) for own, full in joined.items() if own.grad_fn and full is not own]
    joined[last] = joined_tokens(sharding, last) if state.gathers_output else last
    return map_tensors(joined.__getitem__, output)


def _run_varlen(
    model: nn.Module, state: CPState, forward: Forward, inputs: dict[str, Any], device: torch.device
) -> Any:
    inputs = {name: value for name, value in inputs.items() if name not in OTHER_MARKS}
    if mixers := state.backbone.mixers:
        hooked = current_context().hooked
        inner = (own for name in mixers.modules for own in list(model.get_submodule(name).modules())[1:])
        state.whole = WholeDocuments(state.strategy, bool(hooked) and not hooked.isdisjoint(inner))
        state.whole.prepare(state, model, forward, inputs)
    before = state.scanner.calls.total()
    output = forward(**_as_varlen(state, forward, inputs, device))
    if (scans := state.backbone.scans) and state.scanner.calls.total() - before < scans.calls:
        raise PlanError(
            f"a {type(model.get_submodule(scans.modules[0])).__name__} has run without the functions through "
            "which its tokens are split and its documents kept apart. A kernel from the Hub, or a patch, has "
            "replaced it since create. Leave that out, or give each document its own row with cp_size=1."
        )
    return output


def _as_varlen(state: CPState, forward: Forward, inputs: dict[str, Any], device: torch.device) -> Any:
    strategy = state.strategy
    if (positions := inputs.pop(POSITIONS, None)) is None:
        positions = to_device(
            default_positions(strategy.documents, state.backbone.positions_skip_padding), device
        )
    declared = inspect.signature(forward).parameters
    marks = _marked_tokens(strategy, inputs)
    inputs = {
        name: _sharded(strategy, marks, name, value, name in declared) for name, value in inputs.items()
    }
    positions = positions.expand(*positions.shape[:-2], *strategy.documents.shape).flatten(-2)
    if (tree := strategy.documents.tree) and tree.is_shifted:
        positions = positions - positions[..., to_device(tree.path_starts, positions.device)]
    inputs[POSITIONS] = strategy.shard(positions.movedim(-1, 0)).movedim(0, -1).unsqueeze(-2)
    return inputs


def _marked_tokens(strategy: CPStrategy, inputs: dict[str, Any]) -> Tensor | None:
    """The one input, if there is one, that picks tokens out, as Qwen3-VL's picks those of images."""
    masks = tensors_in({name: value for name, value in inputs.items() if name != "attention_mask"})
    marks = [mask for mask in masks if mask.dtype == torch.bool and mask.shape == strategy.documents.shape]
    return marks[0].flatten() if len(marks) == 1 else None


def _sharded(strategy: CPStrategy, marks: Tensor | None, name: str, value: object, is_declared: bool) -> Any:
    def shard(tensor: Tensor) -> Tensor:
        if tensor.shape[:2] == strategy.documents.shape:
            return strategy.shard(tensor.flatten(0, 1))[None]
        if is_declared and marks is not None and tensor.ndim == 2 and len(tensor) == marks.sum():
            return tensor[strategy.shard(marks.cumsum(0) - 1)[strategy.shard(marks)]]
        if is_declared:  # the rest are for the loss or for flash attention, and only pass through
            raise PlanError(
                f"{name} of shape {list(tensor.shape)} has no entry for each token, so it cannot be split "
                "among ranks or packed documents. Use cp_size=1, and give each document its own row."
            )
        return tensor

    return map_tensors(shard, value)


def joined_tokens(strategy: TokenSharding, tensor: Tensor) -> Tensor:
    count = len(strategy.own)
    for dim in range(tensor.ndim - 1):
        if tensor.shape[dim : dim + 2] == (1, count) and (count > 1 or dim == tensor.ndim - 3):
            flat = strategy.join(tensor.squeeze(dim).movedim(dim, 0))
            return flat.movedim(0, dim).unflatten(dim, strategy.documents.shape)
    if tensor.ndim == 2 and len(tensor) == count:  # as routers' logits are
        return strategy.join(tensor)
    raise PlanError(
        f"its backbone returns a tensor of shape {list(tensor.shape)}, not an entry for each token"
    )


class _Resuming:
    """A model that does its own checkpointing calls a block again in backward, with the mask that it had."""

    _needs_state = False

    def __call__(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        context = current_context()
        if context.cp:
            self._needs_state = not context.cp.backbone.has_only_attention
            return forward(*args, **kwargs)
        for leaf in leaves_in((args, kwargs)):
            if isinstance(leaf, SpanMask):
                with updated_context(cp=leaf.state):
                    return forward(*args, **kwargs)
        if self._needs_state and is_in_backward() and not context.is_of_a_call:
            raise PlanError(
                "this model's own checkpointing would recompute a layer without its documents. With cp_size "
                "or packing, use recompute=True in its place."
            )
        return forward(*args, **kwargs)


def default_positions(documents: Documents, skip_padding: bool) -> Tensor:
    """What a model takes when it is given none: it counts all tokens, or the real ones."""
    is_real = documents.is_real.view(documents.shape)
    return is_real.cumsum(1) * is_real - 1 if skip_padding else documents.indices().view(documents.shape)


def is_rotary(module: nn.Module) -> bool:
    return any("inv_freq" in leaf for leaf, _ in module.named_buffers(recurse=False))


def depends_on_length(rotary: Forward, inputs: dict[str, Any]) -> bool:
    """Whether one far position changes the embedding of the others, as dynamic and long RoPE have it."""
    near, far = (inputs[POSITIONS].clamp(max=1) for _ in range(2))
    far[..., -1] = 2**24
    # The near ones last, since they reset what it has cached.
    before, after = [tensors_in(rotary(**inputs | {POSITIONS: positions})) for positions in (far, near)]
    return not all(torch.equal(a[:, :-1], b[:, :-1]) for a, b in zip(before, after, strict=True))


def embed_up_to(rotary: Forward, inputs: dict[str, Any], positions: Tensor, last: int) -> Any:
    """As if the batch also had the position `last`."""
    output = rotary(**inputs | {POSITIONS: torch.nn.functional.pad(positions, (0, 1), value=last)})
    return map_tensors(lambda tensor: tensor[:, :-1], output)


def at_true_lengths(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Shows a rotary embedding the last position of the whole batch, or of each packed document."""
    if (state := current_context().cp) is None:
        return forward(*args, **kwargs)
    inputs, strategy = by_name(forward, args, kwargs), state.strategy
    positions = inputs[POSITIONS]

    def embed(tokens: Tensor, last: int) -> Any:
        return embed_up_to(forward, inputs, positions[..., tokens.to(positions.device)], last)

    documents, reach = strategy.documents, strategy.join(positions.flatten(0, -2).amax(0)).cpu()
    if not documents.is_packed:
        return embed(torch.arange(len(strategy.own)), int(reach.max()))
    start = documents.spans.start
    lasts = strategy.shard(
        torch.zeros_like(reach).scatter_reduce_(0, start, reach * documents.is_real, "amax")[start]
    )
    # Dynamic RoPE remembers the longest sequence until it meets a short one, so go from none upward.
    embed(torch.arange(0), 0)
    groups = {last: (lasts == last).nonzero().squeeze(1) for last in lasts.unique().tolist()}
    outputs = [embed(tokens, last) for last, tokens in groups.items()]
    order = torch.cat(list(groups.values())).argsort().to(positions.device)
    columns = zip(*map(tensors_in, outputs), strict=True)
    return map_tensors(lambda _: torch.cat(next(columns), 1)[:, order], outputs[0])
