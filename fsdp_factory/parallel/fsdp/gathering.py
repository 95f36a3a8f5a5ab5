"""From the shards of a tensor to its full value, or to its sum, norm or extreme."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import DeviceMesh

from fsdp_factory._base.compat.torch_dtensor import arguments_of, local_of
from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.scoped import overridden
from fsdp_factory.runtime.process_groups import group_of
from ..collectives import Group
from ..placement import Placement


def all_gather_full(shard: Tensor, placement: Placement, fsdp_group: Group, group: Group) -> Tensor:
    """From this rank's shard to the full tensor: over the FSDP group, the TP or EP group, and the stages."""
    if not placement.pp_ranks:
        return _all_gather_in_stage(shard, placement, fsdp_group, group)
    pp, source = _pp_group(placement.grid.world, shard.device), placement.pp_ranks[0]
    if pp.rank != source:
        full = shard.new_empty(placement.shape)
    else:
        full = _all_gather_in_stage(shard, placement, fsdp_group, group)
        full = full.clone(memory_format=torch.contiguous_format) if full is shard else full.contiguous()
    dist.broadcast(full, group=pp.process_group, group_src=source)
    return full


def _all_gather_in_stage(shard: Tensor, placement: Placement, fsdp_group: Group, group: Group) -> Tensor:
    if fsdp_group.size > 1:
        size = placement.unsharded_shape(group.rank)[placement.shard_dim]
        shard = fsdp_group.all_gather(shard, placement.shard_dim, size)
    if (split := placement.split) is None:
        return shard
    if split.is_even and split.dim == 0:
        return group.all_gather(shard, 0, placement.shape[0])
    # One rank's part at a time, since joining all of them afterwards would hold the tensor twice.
    full = shard.new_empty(placement.shape)
    for chunk in placement.unsharded_chunks(group.rank):
        full[chunk.in_full] = shard[chunk.in_local]
    del shard
    for mp_rank in range(group.size):
        _broadcast_part(full, placement, group, mp_rank)
    return full


def _broadcast_part(full: Tensor, placement: Placement, group: Group, mp_rank: int) -> None:
    part, chunks = full.new_empty(placement.unsharded_shape(mp_rank)), placement.unsharded_chunks(mp_rank)
    for chunk in chunks if mp_rank == group.rank else ():
        part[chunk.in_local] = full[chunk.in_full]
    dist.broadcast(part, group=group.process_group, group_src=mp_rank)
    for chunk in chunks if mp_rank != group.rank else ():
        full[chunk.in_full] = part[chunk.in_local]


def gather_over(mesh: DeviceMesh, shard: Tensor, placement: Placement) -> Tensor:
    """The result lies where the shard does, which under offloading is the host."""
    if placement.is_whole:
        return shard
    groups = [*_axes(mesh), *[Group(None)] * (placement.grid.degree == 1)]
    return all_gather_full(shard.to(mesh.device_type), placement, *groups[-2:]).to(shard.device)


def all_reduce_over(mesh: DeviceMesh, tensor: Tensor, op: Any = ReduceOp.SUM) -> Tensor:
    """In place."""
    sent = tensor.to(mesh.device_type)
    for group in _groups(mesh):
        group.all_reduce_(sent, op)
    return tensor.copy_(sent)


def broadcast_over(mesh: DeviceMesh, tensor: Tensor) -> Tensor:
    """The first rank's."""
    sent = tensor.to(mesh.device_type).contiguous()
    for group in _groups(mesh):
        dist.broadcast(sent, group=group.process_group, group_src=0)
    return sent.to(tensor.device)


def _axes(mesh: DeviceMesh) -> list[Group]:
    return [Group(mesh.get_group(axis)) for axis in range(mesh.ndim)]


def _groups(mesh: DeviceMesh) -> list[Group]:
    """Which together span the world, of which a mesh is one stage."""
    if mesh.size() == dist.get_world_size():
        return _axes(mesh)
    return [*_axes(mesh), _pp_group(mesh.size(), torch.empty(0, device=mesh.device_type).device)]


_process = SimpleNamespace(is_in_a_stage=False)
"""No context variable, since a backward has threads of its own."""


def within_a_stage() -> AbstractContextManager[None]:
    return overridden(_process, "is_in_a_stage", True)


def _pp_group(stage_size: int, device: torch.device) -> Group:
    if _process.is_in_a_stage:
        raise PlanError(
            "a sharded weight was read outside its layer during a call of the model. With pp_size that takes "
            "all stages, and the others are not there. Read it before or after the call."
        )
    return Group(group_of(dist.get_world_size() // stage_size, stage_size, device))


class Reduction(NamedTuple):
    of_chunk: Callable[[Tensor], Tensor]
    op: Any
    power: float = 1
    """To which the chunks' results are raised while they are combined."""
    is_mean: bool = False

    def finish(self, total: Tensor, count: int) -> Tensor:
        return total / count if self.is_mean else total


_EXTREMES: dict[str, Any] = {"max": Tensor.max, "amax": Tensor.max, "any": Tensor.any}
_EXTREMES |= {"min": Tensor.min, "amin": Tensor.min, "all": Tensor.all}
_IDENTITIES: dict[Any, tuple[float, Any]] = {
    ReduceOp.SUM: (0.0, torch.add),
    ReduceOp.MAX: (-math.inf, torch.maximum),
    ReduceOp.MIN: (math.inf, torch.minimum),
}


def reduction_of(operator: Any, args: Any, kwargs: dict[str, Any]) -> Reduction | None:
    """None unless the call reduces each tensor to one number, in a way that can be done in parts."""
    name = operator.overloadpacket.__name__.removeprefix("_foreach_").removeprefix("linalg_vector_")
    if name not in (*_EXTREMES, "sum", "mean", "norm"):
        return None
    given = arguments_of(operator, args, kwargs)
    dims, dtype, order = given.get("dim"), given.get("dtype"), given.get("ord", given.get("p", 2))
    is_all = dims in (None, []) or (isinstance(dims, list) and len(dims) == given["self"].ndim)
    if not is_all or given.get("keepdim") or given.keys() & {"out", "other"} or not order > 0:
        return None
    if name in _EXTREMES:
        return Reduction(_EXTREMES[name], ReduceOp.MIN if name in ("min", "amin", "all") else ReduceOp.MAX)
    if name != "norm":
        return Reduction(functools.partial(torch.sum, dtype=dtype), ReduceOp.SUM, is_mean=name == "mean")
    norm = functools.partial(torch.linalg.vector_norm, ord=order, dtype=dtype)
    return Reduction(norm, ReduceOp.MAX) if order == math.inf else Reduction(norm, ReduceOp.SUM, order)


def reduce_over(tensors: Sequence[Any], reduction: Reduction) -> list[Tensor]:
    """All at once, over the first one's mesh. Every mesh is a view of the same ranks."""
    if all(tensor.placement.is_whole for tensor in tensors):
        return [reduction.finish(reduction.of_chunk(local_of(own)), own.numel()) for own in tensors]
    identity, combine = _IDENTITIES[reduction.op]
    mesh, like = tensors[0].device_mesh, [reduction.of_chunk(local_of(own).new_zeros(1)) for own in tensors]
    dtype = torch.float64 if mesh.device_type == "cpu" else torch.float32
    totals = like[0].new_full((len(tensors),), identity, dtype=dtype)
    for total, tensor in zip(totals, tensors, strict=True):
        for chunk in tensor.placement.chunks(dist.get_rank()):
            if chunk.is_first_copy:
                own = reduction.of_chunk(local_of(tensor)[chunk.in_local]).to(dtype)
                combine(total, own**reduction.power, out=total)
    # Not every backend's maximum passes a NaN on.
    is_nan = all_reduce_over(mesh, totals.isnan().float()) > 0 if identity else None
    totals = all_reduce_over(mesh, totals, reduction.op) ** (1 / reduction.power)
    totals = totals if is_nan is None else totals.masked_fill(is_nan, math.nan)
    return [
        reduction.finish(total, tensor.numel()).to(own)
        for total, tensor, own in zip(totals, tensors, like, strict=True)
    ]
