"""A block works through slices of a batch's rows under one gather, and recomputes them one at a time.

So a large batch needs the gathers of one micro-batch, and a block's activations for one slice.
"""

import functools
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.chain import Forward, chain
from fsdp_factory._base.compat.hf_models import attention_of
from fsdp_factory._base.compat.torch_autograd import has_users_hooks
from fsdp_factory._base.compat.torch_internals import leaves_in, map_tensors, tensors_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.scoped import overridden
from fsdp_factory.config.plans import ParallelEngineConfig
from fsdp_factory.models.copies import restored
from fsdp_factory.models.structure import configs_in, find_blocks
from .dry_run.proxy import BATCH, OUTPUT, ProxyModel, alike
from .dry_run.run import DryRun
from .forward_context import ForwardContext, current_context, entered, updated_context
from .mesh import Mesh

Argument = int | str
_RECORDED = ("output_router_logits", "output_attentions")


@dataclass(frozen=True)
class ChunkLayout:
    rows: int = 0
    """In a slice."""
    blocks: tuple[str, ...] = ()
    shared: frozenset[Argument] = frozenset()
    """The blocks' arguments that all rows share, however long their first dimension happens to be."""


def resolve_chunk_layout(
    config: ParallelEngineConfig, dry_run: DryRun, towers: Collection[str]
) -> ChunkLayout:
    if config.chunk_mbs is None:
        return ChunkLayout()
    blocks = tuple(name for name in find_blocks(dry_run.model) if name not in towers)
    try:
        if config.context_parallel_size > 1 or config.cp_plan.is_pack or config.share_prefixes:
            raise PlanError("cp_size, pack=True and share_prefixes=True join all rows into one")
        if any("flex" in str(attention_of(own)) for own in configs_in(dry_run.model)):
            raise PlanError("the masks of flex_attention have no rows to slice")
        shared = dry_run.recall("chunks", lambda: _check(dry_run, blocks))
    except PlanError as error:
        raise PlanError(f"enable_chunk_batch cannot be used: {error}. Leave it out.") from error
    return ChunkLayout(config.chunk_mbs, blocks, shared)


def apply_chunk_batch(model: PreTrainedModel, chunks: ChunkLayout, mesh: Mesh) -> None:
    blocks = [model.get_submodule(name) for name in chunks.blocks]
    for block in blocks:
        chain(block).wrap("chunk_batch", _in_slices, chunks.shared)

    def decide(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        given = tensors_in((args, kwargs.get(model.main_input_name), kwargs.get("inputs_embeds")))
        slices = next((-(-len(own) // chunks.rows) for own in given), 1)
        if slices > 1 and (obstacle := next(_obstacles(model, blocks, kwargs), None)):
            log.warning_once(f"enable_chunk_batch leaves a batch whole if it {obstacle}.")
            slices = 1
        # There may be collectives inside a block, so all ranks cut equally many.
        with updated_context(slices=max(min(map(min, mesh.of_each_batch(slices))), 1)):
            return forward(*args, **kwargs)

    if blocks:
        chain(model).wrap("chunk_batch.decide", decide)


def _obstacles(model: PreTrainedModel, blocks: list[nn.Module], inputs: dict[str, Any]) -> Iterator[str]:
    if current_context().cp:
        yield "is packed"
    if current_context().routing:
        yield "has routed_experts"
    if inputs.get("use_cache") or any(isinstance(own, Cache) for own in inputs.values()):
        yield "fills a cache"
    for name in _RECORDED:
        if getattr(model.config.get_text_config(), name, False) if inputs.get(name) is None else inputs[name]:
            yield f"runs with {name}"
    if any(has_users_hooks(own) for block in blocks for own in block.modules() if own is not block):
        yield "would meet a hook inside a block"


def _in_slices(shared: Collection[Argument], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    context, given = current_context(), dict[Argument, Any](enumerate(args)) | kwargs
    if context.slices == 1 or any(isinstance(leaf, Cache) for leaf in leaves_in(given)):
        return forward(*args, **kwargs)
    rows = len(next(tensors_in(list(given.values()))))
    by_row = tensors_in([own for name, own in given.items() if name not in shared])
    sizes = [(rows + index) // context.slices for index in range(context.slices)]
    parts = {own: own.split(sizes) for own in by_row if own.ndim > 1 and len(own) == rows}

    def run(index: int) -> Any:
        take = functools.partial(map_tensors, lambda own: parts[own][index] if own in parts else own)
        # Under SP, sublayers draw from this seed, and each slice needs dropout of its own.
        sp = context.sp and {k: own._replace(seed=own.seed + (index << 32)) for k, own in context.sp.items()}
        with updated_context(sp=sp):
            return forward(*map(take, args), **{name: take(own) for name, own in kwargs.items()})

    outputs = [run(index) for index in range(context.slices)]
    columns = zip(*map(tensors_in, outputs), strict=True)

    def join(first: Tensor) -> Tensor:
        column = next(columns)
        return torch.cat(column) if first.ndim and [len(own) for own in column] == sizes else first

    return map_tensors(join, outputs[0])


def _check(dry_run: DryRun, blocks: Collection[str]) -> frozenset[Argument]:
    """The proxy must give the same in slices as it does whole. Returns the arguments that rows share."""
    shared = set[Argument]()

    def note(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if len(next(tensors_in((args, kwargs)))) != BATCH:
            raise ValueError("the rows are not their input's first dimension")
        for name, own in (dict[Argument, Any](enumerate(args)) | kwargs).items():
            if any(tensor.shape[:1] not in ((1,), (BATCH,)) for tensor in tensors_in(own)):
                shared.add(name)

    try:
        proxy = dry_run.proxy
        with restored(proxy.model), ExitStack() as stack:
            for config in configs_in(proxy.model):
                stack.enter_context(overridden(config, _RECORDED[0], False))
            for block in map(proxy.model.get_submodule, blocks):
                stack.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
                chain(block).wrap("chunk_batch", _in_slices, shared)
            whole, sliced = (_output(proxy, slices) for slices in (1, BATCH))
    except Exception as error:
        raise PlanError(f"the blocks' arguments cannot be sliced by row (a dry run gave: {error})") from error
    if not blocks:
        raise PlanError("the model has no blocks")
    if not alike(sliced, whole):
        raise PlanError(
            "slices gave another result in a dry run: the blocks mix rows, or pass state to one another"
        )
    return frozenset(shared)


def _output(proxy: ProxyModel, slices: int) -> Tensor:
    seen: dict[str, Tensor] = {}

    def linear(name: str, inputs: Tensor) -> Tensor:
        seen[name] = proxy.linear(name, inputs)
        return seen[name]

    with entered(ForwardContext(slices=slices)):
        proxy.run(linear)
    return seen[OUTPUT]
