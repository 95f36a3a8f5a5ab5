"""Giving the layers of a TP model their collectives. They compute on plain tensors throughout."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from fsdp_factory._base.chain import Forward, chain
from fsdp_factory._base.compat.torch_internals import tensors_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.adapters.wrappers import bare
from fsdp_factory.models.structure import matmul, tensor_at, widths
from ..adapters import linear_factors
from ..collectives import Group
from ..expert.compute import apply_split_experts
from ..forward_context import current_context
from ..fsdp.units import require_gathered
from ..layout import Layout
from ..mesh import Mesh
from ..placement import Split, chunk_ranges
from ..rng import LocalRNG, draw_seed, seeded
from .full_region import FullRegion, with_factors
from .regions import Region, local_attributes
from .sequence import SequenceParallel, apply_sequence_parallel


def apply_tensor_parallel(model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
    """Runs before FSDP splits the parameters, while their shapes still tell the full widths."""
    if mesh.tp.size == 1:
        return
    group, tensor, adapters = mesh.tp, layout.tensor, linear_factors(model)
    full = list[FullRegion]()
    with bare(model):
        sequences = apply_sequence_parallel(model, tensor, mesh)
        for region in tensor.regions:
            sequence = next((sequence for sequence in sequences if sequence.covers(region)), None)
            rng = LocalRNG(group.rank, mesh.device)
            full.append(FullRegion(model, region, group, rng, adapters))
            _apply_colwise(model, region, group, rng)
            _apply_rowwise(model, region, mesh, sequence, adapters)
        for name in tensor.gathered:
            layer = model.get_submodule(name)
            _, width = widths(layer)
            _set_outputs(layer, len(chunk_ranges(width, group.size)[group.rank]))
            chain(layer).wrap("tp.all_gather", _gathered, layer, group, width)
        for name in tensor.embeddings:
            _apply_split_embedding(model.get_submodule(name), group)
        for name in tensor.experts:
            apply_split_experts("tp.experts", model.get_submodule(name), group)
    chain(model).wrap("tp.check", _checked, model, full)


def _apply_colwise(model: nn.Module, region: Region, group: Group, rng: LocalRNG) -> None:
    """A colwise layer keeps its forward: with its shard of the weight, that gives its shard of the output."""
    for module, name, value in list(local_attributes(model, region, group.rank, group.size)):
        vars(module)[name] = value
    rowwise = model.get_submodule(region.rowwise)
    model.get_submodule(region.module).register_forward_pre_hook(rng.forget)
    rowwise.register_forward_pre_hook(rng.leave)
    for name, split in region.colwise.items():
        layer = model.get_submodule(name)
        layer.register_forward_pre_hook(rng.enter)
        if split:
            _set_outputs(layer, split.size(group.rank))


def _apply_rowwise(
    model: nn.Module,
    region: Region,
    mesh: Mesh,
    sequence: SequenceParallel | None,
    adapters: Mapping[str, Any],
) -> None:
    """In the `adapters` of its layers, `lora_B` is one more colwise layer, and `lora_A` a rowwise one."""
    colwise = [layer for name in region.colwise for layer in with_factors(model, adapters, name, "lora_B")]
    reduce = sequence.reduction_for(region, colwise) if sequence else mesh.tp.all_reduce
    for layer in with_factors(model, adapters, region.rowwise, "lora_A"):
        chain(layer).replace("tp.rowwise", functools.partial(_rowwise, layer, reduce), supersedes=["fp8"])
    for dropout in adapters[region.rowwise].lora_dropout.values() if region.rowwise in adapters else ():
        if isinstance(dropout, nn.Dropout):
            chain(dropout).wrap("tp.dropout", _on_own_features, mesh.tp.rank, mesh.device)


def _on_own_features(tp_rank: int, device: torch.device, forward: Forward, inputs: Tensor) -> Tensor:
    with seeded(draw_seed() + tp_rank, device):
        return forward(inputs)


def _set_outputs(layer: nn.Module, width: int) -> None:
    if isinstance(layer, Conv1D):  # it shapes its output by this
        layer.nf = width


def _rowwise(layer: Any, reduce: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """From [..., inputs / tp] to [..., outputs]. The bias is added once, after the sum over the TP group."""
    require_gathered(layer)
    output = reduce(matmul(layer, inputs))
    return output if layer.bias is None else output + layer.bias


def _gathered(layer: nn.Module, group: Group, width: int, forward: Forward, inputs: Tensor) -> Tensor:
    """A colwise layer whose output is all-gathered over the TP group. Backward reduce-scatters."""
    require_gathered(layer)
    return group.all_gather(forward(inputs), -1, width)


def _checked(
    model: PreTrainedModel, regions: Sequence[FullRegion], forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    if kwargs.get("output_attentions") or model.config.output_attentions:
        raise PlanError("output_attentions would give each rank its own heads only. Use tp_size=1 for that.")
    if any(mask.ndim == 4 and mask.shape[1] > 1 for mask in tensors_in(kwargs.get("attention_mask"))):
        raise PlanError(
            "attention_mask has one mask for each head, and tp_size splits the heads. Give it the shape "
            "[rows, 1, queries, keys], or use tp_size=1."
        )
    for region in regions:
        region.follow(current_context().hooked)
    return forward(*args, **kwargs)


def localize(tokens: Tensor, group: Group, vocabulary_size: int) -> tuple[Tensor, Tensor]:
    """Each token's index in this rank's slice, or 0, and whether it is there.

    A token that is nobody's stays out of range, so that it fails as it does in one process.
    """
    own = chunk_ranges(vocabulary_size, group.size)[group.rank]
    is_elsewhere = (tokens >= 0) & (tokens < own.start) | (tokens >= own.stop) & (tokens < vocabulary_size)
    return (tokens - own.start).masked_fill_(is_elsewhere, 0), ~is_elsewhere


def _apply_split_embedding(embedding: Any, group: Group) -> None:
    size, padding = len(embedding.weight), embedding.padding_idx
    own = chunk_ranges(size, group.size)[group.rank]
    embedding.padding_idx = padding - own.start if padding is not None and padding in own else None

    def look_up(forward: Forward, tokens: Tensor) -> Tensor:
        require_gathered(embedding)
        index, is_own = localize(tokens, group, size)
        return group.all_reduce(forward(index).where(is_own.unsqueeze(-1), 0))

    chain(embedding).wrap("tp.embedding", look_up)


def sum_shared_gradients(
    model: nn.Module, unit: nn.Module, splits: Mapping[str, Split | None], group: Group
) -> None:
    """All-reduces over the TP group what several of its ranks hold, before FSDP's reduce-scatter."""
    waiting = {
        name: functools.partial(_sum_runs, group, split) if split else functools.partial(_sum_full, group)
        for name, split in splits.items()
        if split is None or _shared_runs(split)
    }

    def hook_gathered(*_: Any) -> None:
        # FSDP makes them at its first gather and keeps them. A frozen one may be unfrozen later.
        for name in list(waiting):
            if (parameter := tensor_at(model, name)).requires_grad:
                parameter.register_hook(waiting.pop(name))

    unit.register_forward_pre_hook(hook_gathered)


def _sum_full(group: Group, grad: Tensor) -> Tensor:
    return group.all_reduce(grad.float()).to(grad.dtype)


def _sum_runs(group: Group, split: Split, grad: Tensor) -> Tensor:
    """For replicated KV heads: all such runs travel in one buffer, with zeros for those held elsewhere."""
    shared, own = _shared_runs(split), dict(split.placed(group.rank))
    rows = grad.movedim(split.dim, 0).clone()
    parts = [
        rows[own[run] :][: len(run)] if run in own else rows.new_zeros(len(run), *rows.shape[1:])
        for run in shared
    ]
    totals = _sum_full(group, torch.cat(parts)).split([len(run) for run in shared])
    for part, total in zip(parts, totals, strict=True):
        part.copy_(total)
    return rows.movedim(0, split.dim)


@functools.cache
def _shared_runs(split: Split) -> list[range]:
    return [
        run for run in dict.fromkeys(run for own in split.runs for run in own) if len(split.holders(run)) > 1
    ]
