"""Private names that a subclass of DTensor needs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._library.simple_registry import singleton
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.optim.optimizer import _foreach_supported_types as _optimizers_types
from torch.utils._foreach_utils import _foreach_supported_types

from .torch_internals import fsdp_parameters

REBOUND = "was_rebound"


def new_dtensor(
    cls: Any, local: Tensor, mesh: DeviceMesh, placements: Any, shape: Any, strides: Any = ()
) -> Any:
    """As `from_local`, but outside autograd, and `local` stays on its device."""
    strides = strides or tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    meta = TensorMeta(torch.Size(shape), strides, local.dtype)
    return cls(local, DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)


def wrapped_as(cls: Any, local: Tensor, like: Any) -> Any:
    spec = like._spec
    if local.dtype != spec.tensor_meta.dtype:
        spec = dataclasses.replace(spec, tensor_meta=TensorMeta(spec.shape, spec.stride, local.dtype))
    return cls.__new__(cls, local, spec, requires_grad=False)  # its `__init__` does nothing, slowly


def local_of(tensor: Any) -> Any:
    """The very tensor, which `to_local` does not always return."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def register_subclasses(example: Any, *others: Any) -> None:
    """In torch 2.10, DTensor's C++ dispatch passes over a subclass's own, but not over registered rules."""
    if (own := type(example)) in _foreach_supported_types:
        return
    for types in (_optimizers_types, _foreach_supported_types):  # or optimizers would step one by one
        types.append(own)  # type: ignore[arg-type]
    for name in torch._C._dispatch_get_all_op_names() if type(example.detach()) is not own else ():
        for cls in (own, *others):
            singleton.find(name).torch_dispatch_rules.register(cls, cls.__torch_dispatch__.__func__)


def arguments_of(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(_parameters(operator)[0], args, strict=False), **kwargs)


def written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    given = arguments_of(operator, args, kwargs) if (written := _parameters(operator)[1]) else {}
    values = (given[name] for name in written if given.get(name) is not None)
    return [tensor for value in values for tensor in (value if isinstance(value, list) else [value])]


@functools.cache
def _parameters(operator: Any) -> tuple[list[str], list[str]]:
    """All, and those that it writes to."""
    arguments = operator._schema.arguments
    return [a.name for a in arguments], [a.name for a in arguments if a.alias_info and a.alias_info.is_write]


def store_as(unit: nn.Module, convert: Callable[[Any], Any]) -> None:
    """Has FSDP store `convert(parameter)` for each. The result's `with_shard` wraps the gradient."""
    for own in fsdp_parameters(unit):
        own.sharded_param = convert(own.sharded_param)
        own.to_sharded_dtensor = own.sharded_param.with_shard
        own.to_sharded()
        own.reset_sharded_param()


def rebind(tensor: DTensor, local: Tensor) -> None:
    tensor._local_tensor = local
    vars(tensor)[REBOUND] = True


def follow_rebinding(unit: nn.Module) -> None:
    """FSDP has a view of each shard's memory."""
    for own in fsdp_parameters(unit):
        if vars(own.sharded_param).pop(REBOUND, False):
            with torch.inference_mode(False):  # it may pad the shard, into one that must be trainable
                own.reset_sharded_param()
