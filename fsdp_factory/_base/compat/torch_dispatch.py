"""Private names of torch's dispatcher."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten

Operator = torch._ops.OpOverload
item = _aten._local_scalar_dense.default
without_dispatch = torch._C._DisableTorchDispatch


class DispatchMode(TorchDispatchMode):
    """Sees every operator, below autograd."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # from torch 2.11, saves importing the compiler, and a wrapper around each call


class TransparentMode(TorchDispatchMode):
    """The compiler goes on compiling under it. Of a graph, it sees the operators that are not fused."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class StridedWrapper(Tensor):
    """Has the shape and strides of a CPU tensor, and no memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype) -> Self:
        return Tensor._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=torch.device("cpu")
        )


def is_grouped_mm(operator: Operator) -> bool:
    return operator is _aten._grouped_mm.default


def is_in_place(operator: Operator) -> bool:
    return operator._schema.is_mutable


def takes_device(operator: Operator) -> bool:
    return any(argument.name == "device" and argument.kwarg_only for argument in operator._schema.arguments)


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
