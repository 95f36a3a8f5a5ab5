"""Applying FSDP2 to a model whose parameters are on meta."""

import functools
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers import PreTrainedModel

from fsdp_factory._base.compat.fsdp_gather import ShardHandle
from fsdp_factory._base.compat.hf_models import under_own_name
from fsdp_factory._base.compat.torch_backports import reduce_scatter_unused_params, unshard_when_recomputed
from fsdp_factory._base.compat.torch_dtensor import local_of, store_as
from fsdp_factory._base.compat.torch_internals import (
    forget_sharding,
    gather_as_plain_tensors,
    is_view,
    map_tensors,
    put,
    tensors_in,
)
from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.sizes import Grid
from fsdp_factory.models.structure import VALUES_SHAPE, map_parameters, parameter_aliases
from fsdp_factory.runtime.device import DTYPES
from ..collectives import reduce_scatter
from ..layout import Layout
from ..mesh import Mesh
from ..quantized import Dequantizing
from ..tensor.apply import sum_shared_gradients
from .tensor import ShardedTensor

_EXACT = re.compile("label|target|loss|timestamp|_ts$|position_ids")
"""The names of inputs that meet no weight."""


def shard_units(model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
    """`fully_shard` on each unit. Its reduce-scatter, and HSDP's all-reduce, only sum; `_average` divides."""
    plan, compute_dtype = layout.config.fsdp_plan, layout.compute_dtype
    _split_parameters(model, layout, mesh)
    for module in model.modules():
        forget_sharding(module)
    offload = CPUOffloadPolicy(pin_memory=mesh.device.type != "cpu") if plan.cpu_offload else OffloadPolicy()
    for name, unit in reversed(layout.units.items()):
        module = model.get_submodule(name)
        original_class: type = type(module)
        shards = {model.get_parameter(n): Shard(layout.stored(n).shard_dim) for n in unit.parameters}
        module.register_forward_hook(without_views)
        fully_shard(
            module,
            mesh=mesh.for_fsdp(unit.grid),
            reshard_after_forward=unit.reshard_after_forward,
            shard_placement_fn=shards.__getitem__,
            mp_policy=MixedPrecisionPolicy(
                compute_dtype, sent_dtype(layout, unit.grid, mesh.device.type), cast_forward_inputs=False
            ),
            offload_policy=offload,
            ignored_params=set(module.parameters()) - shards.keys(),
        )
        if casts_inputs(layout, name):
            cast = functools.partial(_cast_inputs, compute_dtype)
            module.register_forward_pre_hook(cast, prepend=True, with_kwargs=True)
        # Any factor but 1 needs PREMUL_SUM, or is applied twice when the shard group has one rank.
        if unit.grid.shards * unit.grid.replicas > 1:  # alone, FSDP would divide by it, into a copy
            module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        module.set_all_reduce_hook(functools.partial(_average, mesh))
        # Ranks may use different parameters, such as experts, and must still send equal buffers.
        reduce_scatter_unused_params(module)
        unshard_when_recomputed(module)
        if mesh.device.type == "cpu":
            module.set_custom_reduce_scatter(_HostReduceScatter(unit.grid.shards, DTYPES[plan.reduce_dtype]))
        gather_as_plain_tensors(module)
        all_reduce_over_tp(model, name, layout, mesh)
        if isinstance(module, PreTrainedModel):
            module.__class__ = under_own_name(original_class, FSDPModule, __deepcopy__=_refuse_copy)


def _split_parameters(model: nn.Module, layout: Layout, mesh: Mesh) -> None:
    """Gives each parameter the shape of this rank's slice, and the dtype in which it is stored."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}

    def sliced(parameter: nn.Parameter) -> Tensor:
        name = names[id(parameter)]
        placement, dtype = layout.stored(name), layout.stored_dtypes[name]
        if name in layout.quantized:  # torch 2.10 shards no integers, so `allocate` makes the bytes
            dtype = layout.compute_dtype
        grid, split = placement.grid, placement.split
        own = torch.empty(
            placement.unsharded_shape(grid.coordinates(mesh.rank)[2]), dtype=dtype, device="meta"
        )
        if grid.degree == 1 or name in layout.replicated or (split and not split.is_even):
            return own  # `allocate` gives an uneven one its full shape back
        placements = [Shard(split.dim) if split else Replicate()]
        full = torch.empty(placement.shape, device="meta")
        return DTensor.from_local(
            own, mesh.for_model_parallel(grid), placements, shape=full.shape, stride=full.stride()
        )

    map_parameters(model, sliced)


def all_reduce_over_tp(model: nn.Module, name: str, layout: Layout, mesh: Mesh) -> None:
    """Hooks those gradients of a unit that several TP ranks hold."""
    if name not in layout.experts.grids and layout.sizes.tp > 1:
        unit = layout.units[name]
        splits = {n: layout.placements[n].split for n in unit.parameters}
        sum_shared_gradients(model, model.get_submodule(name), splits, mesh.tp)


def casts_inputs(layout: Layout, unit: str) -> bool:
    """The routing weights that experts get may be finer on purpose."""
    return unit not in layout.experts.grids and layout.compute_dtype != torch.float32


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """In place of FSDP's cast, which would round labels too, and tables that a model keeps in fp32."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def cast_by_name(name: str, tensor: Tensor) -> Tensor:
        if name.endswith("attention_mask") and tensor.is_floating_point():
            return cast_mask(tensor, dtype)
        return tensor if _EXACT.search(name) or (name == "position_embeddings" and is_cast) else cast(tensor)

    is_cast = getattr(next(tensors_in((args, kwargs.get("hidden_states"))), None), "dtype", None) == dtype
    named = {name: map_tensors(functools.partial(cast_by_name, name), own) for name, own in kwargs.items()}
    return map_tensors(cast, args), named


def without_views(module: nn.Module, args: Any, output: Any) -> Any:
    """FSDP hooks a unit's outputs, and an in-place step on a view would drop the hook.

    Hidden states stay the very tensors that the layers went on with, so that their gradients can be seen.
    """
    inner = [own for own in output.values() if isinstance(own, tuple)] if isinstance(output, Mapping) else []
    if kept := set(tensors_in(inner)):
        warnings.filterwarnings(
            "ignore", rf"FSDP2-wrapped module \(\w*{type(module).__name__}\) returned a view"
        )
    return map_tensors(
        lambda own: own.clone() if own.requires_grad and is_view(own) and own not in kept else own, output
    )


def sent_dtype(layout: Layout, grid: Grid, device_type: str) -> torch.dtype:
    """Of a unit's gradients. An all-to-all only moves them, so a wider dtype would add nothing."""
    summed = DTYPES[layout.config.fsdp_plan.reduce_dtype]
    return (
        layout.compute_dtype
        if device_type == "cpu" and grid.shards > 1 and summed == torch.float32
        else summed
    )


class _HostReduceScatter:
    """FSDP asks for the buffer of full gradients, and then for that of this rank's sums."""

    def __init__(self, shards: int, summed: torch.dtype) -> None:
        self._shards, self._summed, self._last_size = shards, summed, 0

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        is_for_sums, self._last_size = size[0] * self._shards == self._last_size, size[0]
        return torch.empty(size, dtype=self._summed if is_for_sums else dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup, op: object) -> None:
        reduce_scatter(output_tensor, input_tensor, group)


def _average(mesh: Mesh, summed: Tensor) -> None:
    mesh.average_(summed)
    if summed.device.type != "cpu":
        # The hook runs on another stream than the one that allocated the buffer, and may outlast it.
        summed.record_stream(torch.accelerator.current_stream())


def _refuse_copy(*_: Any) -> NoReturn:
    raise PlanError("a sharded model cannot be copied. Use engine.frozen_copy(), or call create again.")


def allocate(model: nn.Module, layout: Layout, mesh: Mesh, kept: Mapping[str, nn.Parameter]) -> None:
    """`kept` has the parameters that are there already, from an earlier sharding of this model."""
    buffers = list(model.named_buffers(remove_duplicate=False))
    moved = {id(buffer): buffer.to(mesh.device) for _, buffer in buffers}
    for name, buffer in buffers:
        put(model, name, moved[id(buffer)])
    names = {parameter: name for name, parameter in model.named_parameters()}
    device = "cpu" if layout.config.fsdp_plan.cpu_offload else mesh.device

    def shown(stored: Any) -> Tensor:
        if (name := names[stored]) in kept:
            return kept[name].requires_grad_(stored.requires_grad)
        placement, dtype = layout.stored(name), layout.stored_dtypes[name]
        if placement.is_on(mesh.rank):
            local = torch.empty_like(local_of(stored), dtype=dtype, device=device)
            shard = ShardedTensor.of(mesh.of(placement.grid), placement, stored.placements, local)
        else:
            local = torch.empty(0, *placement.shape[1:], dtype=dtype, device=device)
            shard = ShardedTensor.of(mesh.dense, placement, None, local)
        parameter = nn.Parameter(shard, stored.requires_grad)
        if name in layout.quantized:
            setattr(parameter, VALUES_SHAPE, layout.placements[name].shape)
        return parameter

    for name in layout.units:
        store_as(model.get_submodule(name), shown)
    for name, aliases in parameter_aliases(model).items() if layout.pipeline else ():
        if not layout.placements[name].is_on(
            mesh.rank
        ):  # it keeps its name and its shape, and has no entries
            parameter = shown(model.get_parameter(name))
            for alias in aliases:
                put(model, alias, parameter)
    quantized = {model.get_parameter(name): own for name, own in layout.quantized.items()}
    for name, unit in layout.units.items() if quantized else ():
        for handle in ShardHandle.all_of(model.get_submodule(name)):
            if weight := quantized.get(handle.stored):
                mp_rank = unit.grid.coordinates(mesh.rank)[2]
                handle.send_with(Dequantizing(handle, weight, mp_rank, layout.compute_dtype, mesh.device))


def cast_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The least fp32 is -inf in bf16, and a query that sees only -inf gives NaN."""
    if mask.dtype == dtype:
        return mask
    least = max(torch.finfo(dtype).min, torch.finfo(mask.dtype).min)
    return mask.where(mask.isinf(), mask.clamp(min=least)).to(dtype)
