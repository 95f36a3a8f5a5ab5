"""Values on their way to the kernel, which has no process group and should claim no device."""

import io
import math
import pickle

import cloudpickle
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fsdp_factory._base.errors import PlanError
from fsdp_factory.engine.engine import ParallelEngine
from fsdp_factory.engine.ipython.freeing import living
from fsdp_factory.parallel.fsdp.shards import Shards, local
from fsdp_factory.runtime.lockstep import on_all_ranks


class _Pickler(cloudpickle.Pickler):
    """Sets aside the tensors that are sharded, in a graph or on an accelerator."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[Tensor, int] = {}

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, FSDPModule | ParallelEngine):
            raise PlanError(
                "a sharded model cannot leave the ranks. Pull its state_dict(), or use save_pretrained."
            )
        if isinstance(value, Tensor) and (
            isinstance(value, DTensor) or value.grad_fn or not (value.is_cpu or value.is_meta)
        ):
            return self.tensors.setdefault(value, len(self.tensors))
        return None


def pack(value: object, is_wanted: bool = True) -> tuple[bytes, bytes] | None:
    """The tensors, and the rest. Where it `is_wanted` or not, every rank helps to gather."""
    pickler = _Pickler(rest := io.BytesIO())
    pickler.dump(value)
    shapes = [_whole_shape(tensor) for tensor in pickler.tensors if isinstance(tensor, DTensor)]

    def gather() -> list[Tensor]:
        wholes = (_whole(tensor) for tensor in pickler.tensors)
        return [
            _on_host(whole, like) for whole, like in zip(wholes, pickler.tensors, strict=True) if is_wanted
        ]

    call = f"the gathering of {len(shapes)} sharded tensors ({sum(map(math.prod, shapes)):,} numbers)"
    tensors = on_all_ranks(call)(gather)() if shapes else gather()
    return (pickle.dumps(tensors), rest.getvalue()) if is_wanted else None


def _on_host(whole: Tensor, like: Tensor) -> Tensor:
    whole = whole.detach().cpu()
    return nn.Parameter(whole, like.requires_grad) if isinstance(like, nn.Parameter) else whole


def _whole(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    if found := _parameter_like(tensor):
        shards, name = found
        return shards.gather(name, tensor)
    return tensor.full_tensor()


def _whole_shape(tensor: DTensor) -> tuple[int, ...]:
    found = _parameter_like(tensor)
    return found[0].shape(found[1]) if found else tuple(tensor.shape)


def _parameter_like(tensor: DTensor) -> tuple[Shards, str] | None:
    """The parameter as which a tensor is sharded, if DTensor alone does not know all of its pieces.

    That is so for a fused QKV and for other uneven splits, whose mesh leaves out the axis of the split.
    """
    if tensor.device_mesh.size() == dist.get_world_size():
        return None
    on_its_mesh = [
        (run.shards, name, parameter)
        for run in living().values()
        for name, parameter in run.shards.parameters.items()
        if isinstance(parameter, DTensor) and parameter.device_mesh == tensor.device_mesh
    ]
    alike = [
        (shards, name, parameter)
        for shards, name, parameter in on_its_mesh
        if (parameter.shape, parameter.placements) == (tensor.shape, tensor.placements)
    ]
    for shards, name, parameter in alike:
        if any(own is not None and _share_memory(own, tensor) for own in (parameter, parameter.grad)):
            return shards, name
    if len({shards.placement(name) for shards, name, _ in alike}) == 1:
        return alike[0][:2]
    if on_its_mesh:
        raise PlanError(
            "this tensor stems from an unevenly split weight, and it is not clear from which. "
            "Compute it from engine.full_tensor(name) instead."
        )
    return None


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return local(a).untyped_storage() is local(b).untyped_storage() and local(a).stride() == local(b).stride()
