"""Parameters whose TP or EP shards torch's placements cannot describe: a fused QKV, a replicated KV head.

They are DTensors of the full shape all the same, and so are their gradients and optimizer state. An
elementwise operator runs on the shards, with no communication. Any other all-gathers the tensor first, and
writes back what it changes.
"""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, placement_types

from fsdp_factory._base.compat.torch_dtensor import (
    local_of,
    new_dtensor,
    register_subclasses,
    store_as,
    written_by,
)
from fsdp_factory._base.compat.torch_internals import map_tensors
from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.sizes import Grid
from ..collectives import Group, padded
from ..placement import Placement, Split

_LOCAL = {"alias", "clone", "copy", "detach", "fill", "zero", "_to_copy"}
_LOCAL |= {f"{name}_like" for name in ("empty", "full", "ones", "zeros")}
_LOCAL |= {f"_fused_{name}" for name in ("adagrad", "adam", "adamw", "sgd")}
"""They are elementwise too, though torch does not tag them so."""


class Uneven(placement_types.Placement):
    """On the FSDP axis and the next. torch fails on it, where `Shard` would put rows in the wrong order."""

    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self.placement = placement

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Uneven) and self.placement == other.placement

    def __hash__(self) -> int:
        return hash(self.placement)

    def __reduce__(self) -> tuple[Any, ...]:
        return Uneven, (self.placement,)

    def __repr__(self) -> str:
        return f"Uneven(dim={getattr(self.placement.split, 'dim', None)})"


class UnevenTensor(DTensor):
    @classmethod
    def of(cls, mesh: DeviceMesh, placement: Placement, local: Tensor) -> Self:
        placements = [*[Replicate()] * (mesh.ndim - 2), *[Uneven(placement)] * 2]
        return new_dtensor(cls, local, mesh, placements, placement.shape)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        """`full_tensor` goes through this."""
        return _AllGather.apply(self).redistribute(*args, **kwargs)

    def __create_chunk_list__(self, *_: object) -> NoReturn:
        raise PlanError(
            "torch's distributed checkpoint cannot place the shards of a fused or unevenly split weight. "
            "Use engine.save_checkpoint and engine.load_checkpoint."
        )

    __create_write_items__ = __create_chunk_list__  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(operator, args, kwargs or {})


class _FullView(DTensor):
    """A replicated view of `full`, which is gathered anew from `base` for each use."""

    base: UnevenTensor
    full: Tensor

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(operator, args, kwargs or {})


def show_in_full(unit: nn.Module, stored: nn.Parameter, mesh: DeviceMesh, placement: Placement) -> None:
    """For a parameter that FSDP knows by the shape of its TP or EP shard."""
    register_subclasses(UnevenTensor.of(mesh, placement, local_of(stored).detach()), _FullView)
    torch.serialization.add_safe_globals([UnevenTensor, Uneven, Placement, Split, Grid, range])
    store_as(unit, stored, functools.partial(UnevenTensor.of, mesh, placement))


def all_gather_full(shard: Tensor, placement: Placement, fsdp_group: Group, group: Group) -> Tensor:
    """From this rank's shard to the full tensor: over the FSDP group, then over the TP or EP group."""
    if fsdp_group.size > 1:
        size = placement.unsharded_shape(group.rank)[placement.shard_dim]
        shard = fsdp_group.all_gather(shard, placement.shard_dim, size)
    if (split := placement.split) is None:
        return shard
    widest, full = max(map(split.size, range(group.size))), shard.new_empty(placement.shape)
    for mp_rank, own in enumerate(group.all_gather(padded(shard, split.dim, widest)[None], 0)):
        for chunk in placement.unsharded_chunks(mp_rank):
            full[chunk.in_full] = own[chunk.in_local]
    return full


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any) -> DTensor:
        ctx.save_for_backward(tensor)
        return _replicated(_full(tensor), tensor.device_mesh)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> Tensor:
        _write(own := torch.empty_like(ctx.saved_tensors[0]), grad.full_tensor())
        return own


def _dispatch(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    leaves = (*args, *kwargs.values())
    lists = [own for own in leaves if isinstance(own, list) and own and isinstance(own[0], Tensor)]
    shared = [own for own in leaves if isinstance(own, Tensor)]
    # The operands of each result: one set, or for a foreach operator one for each index of its lists.
    operands = [[*own, *shared] for own in zip(*lists, strict=False)] or [shared]
    if _is_elementwise(operator) and all(map(_are_sharded_alike, operands)):
        local_args, local_kwargs = map_tensors(local_of, (args, kwargs))
        output = operator(*local_args, **local_kwargs)
        if written := written_by(operator, args, kwargs):
            return None if output is None else written[0]
        return list(map(_like, operands, output)) if lists else _like(shared, output)
    if operator.__name__.startswith("_foreach_") and len(operands) > 1:  # one full tensor at a time
        calls = (
            [own[i : i + 1] if isinstance(own, list) else own for own in args] for i in range(len(operands))
        )
        return [result for call in calls for result in operator(*call, **kwargs) or ()] or None
    return _on_full_tensors(operator, args, kwargs)


def _on_full_tensors(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    sources: dict[int, tuple[UnevenTensor, Tensor]] = {}

    def replicated(tensor: Tensor) -> Tensor:
        if isinstance(tensor, _FullView):
            sources[id(tensor)] = tensor.base, tensor.full.copy_(_full(tensor.base))
            return _replicated(local_of(tensor), tensor.device_mesh)
        if isinstance(tensor, UnevenTensor):
            sources[id(tensor)] = sources.get(id(tensor)) or (tensor, _full(tensor))
            return _replicated(sources[id(tensor)][1], tensor.device_mesh)
        return tensor

    def view(tensor: Any) -> Tensor:
        own = _replicated(local_of(tensor), tensor.device_mesh, _FullView)
        own.base, own.full = sources[id(args[0])]
        return own

    full_args, full_kwargs = map_tensors(replicated, (args, kwargs))
    output = operator(*full_args, **full_kwargs)
    if written := written_by(operator, args, kwargs):
        for source in filter(None, map(sources.get, map(id, written))):
            _write(*source)
        return None if output is None else written[0] if len(written) == 1 else tuple(written)
    return map_tensors(view, output) if operator.is_view else output


@functools.cache
def _is_elementwise(operator: Any) -> bool:
    name = operator.overloadpacket.__name__.removeprefix("_foreach_").removesuffix("_")
    if name in _LOCAL or name in ("max", "min", "equal", "frexp") or not hasattr(torch.ops.aten, name):
        return name in _LOCAL
    packet = getattr(torch.ops.aten, name)
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())


def _are_sharded_alike(operands: Sequence[Any]) -> bool:
    """Numbers that every rank has do not count."""
    placements = [getattr(own, "placements", ()) for own in operands]
    if any(own.is_partial() for each in placements for own in each) or _FullView in map(type, operands):
        return False
    layouts = [
        (o.shape, getattr(o, "device_mesh", None), p)
        for o, p in zip(operands, placements, strict=True)
        if o.ndim
    ]
    return all(layout == layouts[0] for layout in layouts)


def _like(operands: Sequence[Any], local: Tensor) -> Tensor:
    if not isinstance(first := max(operands, key=lambda own: (own.ndim, type(own) is UnevenTensor)), DTensor):
        return local
    return new_dtensor(type(first), local, first.device_mesh, first.placements, first.shape)


def _replicated(full: Tensor, mesh: DeviceMesh, cls: type = DTensor) -> Any:
    return new_dtensor(cls, full, mesh, [Replicate()] * mesh.ndim, full.shape, full.stride())


def _full(tensor: Any) -> Tensor:
    mesh, shard = tensor.device_mesh, local_of(tensor).detach()
    groups = (Group(mesh.get_group(axis)) for axis in (mesh.ndim - 2, mesh.ndim - 1))
    full = all_gather_full(shard.to(mesh.device_type), tensor.placements[-1].placement, *groups)
    return full.to(shard.device)


def _write(tensor: Any, full: Tensor) -> None:
    for chunk in tensor.placements[-1].placement.chunks(dist.get_rank()):
        local_of(tensor).detach()[chunk.in_local].copy_(full[chunk.in_full])
