"""The DTensor that users hold for a parameter, its gradient and its optimizer state. It acts as the full one.

torch's placements cannot describe a fused QKV or a replicated KV head. Its DTensor also drops a write to a
slice, draws the same numbers for each shard, and takes one rank's part of a norm for the norm. Here:

- An elementwise operator runs on the shards, with no communication.
- A reduction to one number runs on the shards, and all-reduces.
- Any other all-gathers its operands, and writes back what it changes. A view does so at each use.

[Note: plain operands]
A plain tensor is this rank's own, as an activation is, and so is what is computed from it. A gradient that
comes back plain is averaged over the ranks, as `mesh.py` has it. What is written into a weight from plain
tensors or from a random generator is the first rank's, so that replicas cannot come apart.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, placement_types

from fsdp_factory._base.compat.torch_autograd import hook_first
from fsdp_factory._base.compat.torch_dtensor import (
    REBOUND,
    local_of,
    new_dtensor,
    rebind,
    register_subclasses,
    wrapped_as,
    written_by,
)
from fsdp_factory._base.compat.torch_internals import is_in_backward, leaves_in, map_tensors, tensors_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.sizes import Grid
from ..placement import Placement, Split
from .gathering import all_reduce_over, broadcast_over, gather_over, reduce_over, reduction_of

_LOCAL = {"alias", "clone", "copy", "detach", "fill", "zero", "_to_copy", "masked_fill", "is_pinned"}
_LOCAL |= {f"{name}_like" for name in ("empty", "full", "ones", "zeros")} | {"_pin_memory", "record_stream"}
_LOCAL |= {f"_fused_{name}" for name in ("adagrad", "adam", "adamw", "sgd")}
_LOCAL |= {_UNSCALE := "_amp_foreach_non_finite_check_and_unscale"}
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


def _placement_of(tensor: DTensor) -> Placement:
    """From torch's placements, which is all that the compiler keeps of a DTensor."""
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    axis = int("replica" in (mesh.mesh_dim_names or ()))
    stored, *cut = tensor.placements[axis:]
    if isinstance(stored, Uneven):
        return stored.placement
    if stored.is_replicate():
        return Placement(shape, Grid(mesh.size(), 1, 1))
    grid = Grid(mesh.size(0) if axis else 1, mesh.size(axis), mesh.size(axis + 1) if cut else 1)
    splits = (Split.even(own.dim, shape[own.dim], grid.degree) for own in cut if isinstance(own, Shard))
    return Placement(shape, grid, next(splits, None), stored.dim)  # type: ignore[attr-defined]


class _ActsAsFull(DTensor):
    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(operator, args, kwargs or {})

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        if grad_placements:
            return super().full_tensor(grad_placements=grad_placements)
        _expect_plain_gradient([self])
        return _AllGather.apply(self)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        return DTensor.from_local(self.full_tensor(), self.device_mesh).redistribute(*args, **kwargs)

    def tolist(self) -> Any:
        return _full(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.full_tensor().numpy(force=force)

    def __deepcopy__(self, memo: object) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy


class ShardedTensor(_ActsAsFull):
    placement: Placement

    @classmethod
    def of(cls, mesh: DeviceMesh, placement: Placement, placements: Any, local: Tensor) -> Self:
        """torch's `placements` serve unless they cannot describe the split, or another stage has it."""
        if (placement.split and not placement.split.is_even) or not placement.is_on(dist.get_rank()):
            placements = [*[Replicate()] * mesh.ndim, *[Uneven(placement)] * 2][-mesh.ndim :]
            torch.serialization.add_safe_globals([cls, Uneven, Placement, Split, Grid, range])
        tensor = new_dtensor(cls, local, mesh, placements, placement.shape)
        tensor.placement = placement
        register_subclasses(tensor, _View, _Replicated)
        return tensor

    def with_shard(self, local: Tensor) -> Self:
        tensor = wrapped_as(ShardedTensor, local, self)
        tensor.placement = self.placement
        return tensor

    @property
    def is_uneven(self) -> bool:
        return isinstance(self.placements[-1], Uneven)

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        """As in one process, an earlier `.data` keeps the old values."""
        if value.shape != self.shape or torch.promote_types(value.dtype, self.dtype) != self.dtype:
            raise PlanError(
                f"a sharded weight keeps its shape {list(self.shape)} and its {self.dtype}, and .data was "
                f"given {list(value.shape)} in {value.dtype}. Use .data.copy_(...), or choose with "
                "vocab_size and param_dtype when you create the model."
            )
        value = value.detach()
        if not (_is_sharded_as(value, self) and (value.dtype, value.device) == (self.dtype, self.device)):
            value = torch.empty_like(self).copy_(value)
        rebind(self, local_of(value).contiguous())

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        return (_ActsAsFull if self.is_uneven else DTensor).redistribute(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file should need this package only where torch cannot describe the shards."""
        own = self.with_shard(local_of(self)) if self.is_uneven else wrapped_as(DTensor, local_of(self), self)
        vars(own).update((name, v) for name, v in vars(self).items() if name not in _NOT_PICKLED)
        return Tensor.__reduce_ex__(own.requires_grad_(self.requires_grad), protocol)

    @staticmethod
    def __tensor_unflatten__(*parts: Any) -> Tensor:
        plain = DTensor.__tensor_unflatten__(*parts)
        tensor = wrapped_as(ShardedTensor, local_of(plain), plain).requires_grad_(plain.requires_grad)
        tensor.placement = _placement_of(plain)
        return tensor

    def _stable_hash_for_caching(self) -> str:
        """Or the compiler would take a graph from its cache that is for torch's own class."""
        return f"sharded {super()._stable_hash_for_caching()}"

    def __create_chunk_list__(self) -> Any:
        return self._for_torch().__create_chunk_list__()

    def __create_write_items__(self, fqn: str, object: Any) -> Any:
        return self._for_torch().__create_write_items__(fqn, object)

    def _for_torch(self) -> Any:
        if self.is_uneven or self.placement.pp_ranks:
            raise PlanError(
                "torch's distributed checkpoint cannot place the shards of a fused or unevenly split weight, "
                "or of a stage. Use engine.save_checkpoint and engine.load_checkpoint."
            )
        return super()


class _View(_ActsAsFull):
    """It has no values of its own: `pick` finds them in the full tensor of `base`."""

    base: ShardedTensor
    pick: Callable[[Tensor], Tensor]

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        return self.full_tensor()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DTensor(a view of shape {list(self.shape)}; full_tensor() on all ranks gives its values)"


class _Replicated(_ActsAsFull):
    """A result that every rank has in full."""

    def __iadd__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self + other if type(other) is Tensor else super().__iadd__(other)  # as for `penalty += loss`

    def __format__(self, specification: str) -> str:
        return format(local_of(self), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return wrapped_as(DTensor, local_of(self), self).__reduce_ex__(protocol)


_EXPECTS = "expects_plain_gradient"
_NOT_PICKLED = ("placement", _EXPECTS, REBOUND)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return _full(tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _expect_plain_gradient(tensors: Sequence[Any]) -> None:
    for tensor in tensors:
        is_leaf = type(tensor) is ShardedTensor and tensor.requires_grad and tensor.is_leaf
        if is_leaf and _EXPECTS not in vars(tensor):
            hook_first(tensor, functools.partial(_sharded_gradient, tensor.with_shard(local_of(tensor))))
            vars(tensor)[_EXPECTS] = True


def _sharded_gradient(like: ShardedTensor, grad: Tensor | None) -> Tensor | None:
    if grad is None or type(grad) is ShardedTensor:
        return None
    return like.with_shard(_cut(like, _full(grad) if isinstance(grad, DTensor) else _mean(grad, like)))


def _dispatch(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if operator is torch.ops.aten.detach.default and type(args[0]) is ShardedTensor:
        return args[0].with_shard(local_of(args[0]))  # the very same, to share its version
    leaves, kind = (*args, *kwargs.values()), _kind(operator)
    shared = [own for own in leaves if isinstance(own, Tensor)]
    lists = [own for own in leaves if isinstance(own, list) and own and isinstance(own[0], Tensor)]
    if torch.is_grad_enabled():
        _expect_plain_gradient(leaves_in(leaves) if lists else shared)
    # The operands of each result: one set, or for a foreach operator one for each index of its lists.
    operands = [[*own, *shared] for own in zip(*lists, strict=False)] or [shared]
    if kind == "elementwise" and (like := _common_shardings(operands)):
        return _on_shards(operator, args, kwargs, like)
    if torch.compiler.is_compiling():  # it can trace torch's collectives, and not ours
        return _as_torch_does(operator, args, kwargs)
    tensors: list[Any] = lists[0] if lists else shared
    if (reduction := reduction_of(operator, args, kwargs)) and all(
        type(own) is ShardedTensor for own in tensors
    ):
        results = reduce_over(tensors, reduction)
        results = [_replicated(own, tensor.device_mesh) for own, tensor in zip(results, tensors, strict=True)]
        return results if lists else results[0]
    if len(operands) > 1 and ("_foreach_" in operator.__name__ or "_fused_" in operator.__name__):
        calls = (
            [own[i : i + 1] if isinstance(own, list) else own for own in args] for i in range(len(operands))
        )
        return [result for call in calls for result in operator(*call, **kwargs) or ()] or None
    if kind == "view" and not isinstance(args[0], _Replicated):
        return _view(args[0], lambda tensor: operator(tensor, *args[1:], **kwargs))
    if kind == "new":
        return _new(operator, *args, **kwargs)
    if operator is torch.ops.aten.is_same_size.default:
        return args[0].shape == args[1].shape
    return _on_full_tensors(operator, args, kwargs)


@functools.cache
def _kind(operator: Any) -> str:
    name = operator.overloadpacket.__name__.removeprefix("_foreach_").removesuffix("_")
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return "random"
    packet = None if name in ("max", "min", "equal", "frexp") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    if name in _LOCAL or any(torch.Tag.pointwise in overload.tags for overload in overloads):
        return "elementwise"
    return "view" if operator.is_view else "new" if name.startswith("new_") else "other"


def _common_shardings(operands: Sequence[Sequence[Any]]) -> list[ShardedTensor]:
    """One operand of each result. None at all unless each set holds only shards alike, and numbers."""
    found = []
    for own in operands:
        like = next((tensor for tensor in own if type(tensor) is ShardedTensor), None)
        if like is None or not all(o is like or _is_sharded_as(o, like) or _is_number(o) for o in own):
            return []
        found.append(like)
    return found


def _is_sharded_as(tensor: Any, like: ShardedTensor) -> bool:
    if type(tensor) is ShardedTensor:
        return tensor.placement is like.placement or tensor.placement == like.placement
    aspects = ("shape", "placements", "device_mesh")
    return isinstance(tensor, DTensor) and all(getattr(tensor, n) == getattr(like, n) for n in aspects)


def _is_number(tensor: Tensor) -> bool:
    return not tensor.ndim and (type(tensor) is _Replicated or not isinstance(tensor, DTensor))


def _on_shards(operator: Any, args: Any, kwargs: dict[str, Any], like: list[ShardedTensor]) -> Any:
    written, first = written_by(operator, args, kwargs), like[0]
    is_gradient = not written and is_in_backward()

    def shard(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(local_of, value))
        if is_gradient and type(value) is Tensor and value.is_floating_point():
            return _mean(value, first)
        return local_of(value)

    output = operator(*map(shard, args), **{name: shard(value) for name, value in kwargs.items()})
    if operator.__name__.startswith(_UNSCALE):  # a GradScaler must skip the step on all ranks
        all_reduce_over(first.device_mesh, args[1], dist.ReduceOp.MAX)
    if written:
        increment_version(list(map(local_of, written)))  # by which gathered copies are known to be stale
        return None if output is None else written[0]
    if isinstance(output, list):
        return [own.with_shard(local) for own, local in zip(like, output, strict=True)]
    return first.with_shard(output) if isinstance(output, Tensor) else output


def _as_torch_does(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def plain(tensor: Tensor) -> Tensor:
        return wrapped_as(DTensor, local_of(tensor), tensor) if isinstance(tensor, _ActsAsFull) else tensor

    output = operator(*map_tensors(plain, args), **map_tensors(plain, kwargs))
    return written[0] if output is not None and (written := written_by(operator, args, kwargs)) else output


def _new(operator: Any, source: Any, size: Sequence[int], *args: Any, **kwargs: Any) -> Tensor:
    shard = local_of(source)
    if type(source) is not ShardedTensor or tuple(size) != source.shape:
        return _replicated(operator(shard, size, *args, **kwargs), source.device_mesh)
    args = (shard.stride(),) if "strided" in operator.__name__ else args
    return source.with_shard(operator(shard, shard.shape, *args, **kwargs))


def _view(source: Any, pick: Callable[[Tensor], Any]) -> Any:
    """Nothing is gathered yet."""
    base, before = (source.base, source.pick) if isinstance(source, _View) else (source, Tensor.detach)
    shapes = pick(before(full := torch.empty(base.shape, dtype=base.dtype, device="meta")))

    def view(like: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
        if (like.shape, like.stride(), like.dtype) == (full.shape, full.stride(), full.dtype):
            return base.with_shard(local_of(base))
        filler = torch.empty((), dtype=like.dtype, device=base.device).expand(like.shape)
        own = _replicated(filler, base.device_mesh, _View, like.stride())
        own.base, own.pick = base, lambda tensor: pick(before(tensor))
        return own

    if isinstance(shapes, Tensor):
        return view(shapes, pick)
    return [view(like, lambda tensor, i=i: pick(tensor)[i]) for i, like in enumerate(shapes)]  # type: ignore[misc]


def _on_full_tensors(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    operands, written = list(tensors_in((args, kwargs))), written_by(operator, args, kwargs)
    ours = [own for own in operands if isinstance(own, _ActsAsFull)]
    is_own, is_random = any(not isinstance(own, DTensor) for own in operands), _kind(operator) == "random"
    like = next((own for own in ours if type(own) is ShardedTensor), None)
    is_elementwise = _kind(operator) == "elementwise" and all(type(own) is ShardedTensor for own in written)
    if like is not None and is_elementwise and all(_is_cuttable(own, like) for own in operands):
        args, kwargs = map_tensors(functools.partial(_sharded_as, like), (args, kwargs))
        return _on_shards(operator, args, kwargs, [like])
    bases = (own.base if isinstance(own, _View) else own for own in operands)
    gathered = {id(own): _full(own) for own in dict.fromkeys(bases)}

    def full(tensor: Tensor) -> Tensor:
        return tensor.pick(gathered[id(tensor.base)]) if isinstance(tensor, _View) else gathered[id(tensor)]

    full_args, full_kwargs = map_tensors(full, (args, kwargs))
    output, mesh = operator(*full_args, **full_kwargs), ours[0].device_mesh
    for tensor in (own.base if isinstance(own, _View) else own for own in written):
        if type(tensor) is ShardedTensor:
            values = broadcast_over(mesh, full(tensor)) if is_own or is_random else full(tensor)
            increment_version(local_of(tensor).copy_(_cut(tensor, values)))
        elif type(tensor) is DTensor:  # someone's own, such as an optimizer's state from a file
            tensor.copy_(DTensor.from_local(full(tensor), mesh).redistribute(mesh, tensor.placements))
    if written:
        return None if output is None else written[0] if len(written) == 1 else tuple(written)

    def shown(result: Tensor) -> Tensor:
        result = broadcast_over(mesh, result) if is_random else result
        if is_random and like is not None and result.shape == like.shape:
            return like.with_shard(_cut(like, result))
        return _replicated(result, mesh)

    return output if is_own else map_tensors(shown, output)


def _is_cuttable(tensor: Tensor, like: ShardedTensor) -> bool:
    """Whether all ranks have it alike, or it is one number, as the gradient of a sum is."""
    if _is_sharded_as(tensor, like):
        return True
    is_alike = type(tensor) is _Replicated or not (isinstance(tensor, DTensor) or any(tensor.stride()))
    sizes = zip(reversed(tensor.shape), reversed(like.shape), strict=False)
    return is_alike and tensor.ndim <= like.ndim and all(own in (1, size) for own, size in sizes)


def _sharded_as(like: ShardedTensor, tensor: Tensor) -> Tensor:
    if _is_sharded_as(tensor, like) or not tensor.ndim:
        return tensor
    if isinstance(tensor, DTensor):
        return like.with_shard(_cut(like, local_of(tensor).expand(like.shape)))
    return tensor.as_strided((), ())


def _replicated(full: Tensor, mesh: DeviceMesh, cls: type = _Replicated, strides: Any = None) -> Any:
    return new_dtensor(cls, full, mesh, [Replicate()] * mesh.ndim, full.shape, strides or full.stride())


def _full(tensor: Tensor) -> Tensor:
    if isinstance(tensor, _View):
        return tensor.pick(_full(tensor.base))
    if isinstance(tensor, ShardedTensor):
        return gather_over(tensor.device_mesh, local_of(tensor).detach(), tensor.placement)
    return tensor.full_tensor() if type(tensor) is DTensor else local_of(tensor)


def _cut(like: ShardedTensor, full: Tensor) -> Tensor:
    shard = full.new_empty(local_of(like).shape)
    for chunk in like.placement.chunks(dist.get_rank()):
        shard[chunk.in_local] = full[chunk.in_full]
    return shard


def _mean(own: Tensor, like: ShardedTensor) -> Tensor:
    total = all_reduce_over(like.device_mesh, own.clone(memory_format=torch.contiguous_format))
    return total / dist.get_world_size()
