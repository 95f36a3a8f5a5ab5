"""Private names that a subclass of DTensor needs."""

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

from .torch_internals import fsdp_parameters, tensors_in


def new_dtensor(
    cls: Any, local: Tensor, mesh: DeviceMesh, placements: Any, shape: Any, strides: Any = ()
) -> Any:
    """As `from_local`, but outside autograd, and `local` stays on its device."""
    strides = strides or tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    meta = TensorMeta(torch.Size(shape), strides, local.dtype)
    return cls(local, DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)


def local_of(tensor: Tensor) -> Tensor:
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


def written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    arguments = operator._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | dict(kwargs)
    return list(tensors_in([given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]))


def store_as(unit: nn.Module, stored: nn.Parameter, wrap: Callable[[Tensor], Tensor]) -> None:
    """Has FSDP show `wrap(local shard)` for one parameter, and for its gradient."""
    (parameter,) = (own for own in fsdp_parameters(unit) if own.sharded_param is stored)
    parameter.sharded_param = nn.Parameter(wrap(local_of(stored).detach()), stored.requires_grad)
    parameter.to_sharded_dtensor = wrap
    parameter.to_sharded()
