"""What an operator would return and cost, found without running it."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from fsdp_factory._base.compat import torch_attention
from fsdp_factory._base.compat.torch_dispatch import (
    Operator,
    is_grouped_mm,
    is_in_place,
    storage_id,
    takes_device,
)
from fsdp_factory._base.compat.torch_internals import map_leaves, map_tensors, tensors_in

_aten = torch.ops.aten
_ALLOCATORS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_LOOKUPS = {_aten.embedding, _aten.index, _aten.index_select, _aten.gather}
"""They read no more than they write."""
ATTENTION_BACKWARD = 2.5
"""A fused attention's backward has five matrix products to its forward's two."""


class OpResult:
    """One tensor that an operator returns."""

    def __init__(self, meta: Tensor, views: int | None) -> None:
        self.layout = (meta.shape, meta.stride(), int(meta.storage_offset()), meta.dtype)
        self.dtype, self.numel, self.size = meta.dtype, meta.numel(), meta.untyped_storage().nbytes()
        self.views = views
        """Which of the tensor arguments it shares its storage with."""


class OpOutcome(NamedTuple):
    returned: Any
    """With a `OpResult` for each tensor."""
    results: list[OpResult]
    flops: float
    moved: int
    """Bytes read and written."""


_OUTCOMES: dict[Hashable, OpOutcome] = {}
_MOST_OUTCOMES = 100_000


def outcome_of(operator: Operator, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> OpOutcome:
    """Appends the tensor arguments to `tensors`. Meta kernels are slow, so their answers are kept."""
    key = (operator, _key(args, tensors), _key(tuple(kwargs.items()), tensors) if kwargs else None)
    if (outcome := _OUTCOMES.get(key)) is None:
        if len(_OUTCOMES) >= _MOST_OUTCOMES:
            _OUTCOMES.clear()
        outcome = _OUTCOMES[key] = _on_meta(operator, args, kwargs)
    return outcome


def attention_flops(query: Tensor, value: Tensor, is_causal: bool) -> float:
    scores = query.shape[:-1].numel() * value.shape[-2] / (2 if is_causal else 1)
    return 2 * scores * (query.shape[-1] + value.shape[-1])


def _key(values: Any, tensors: list[Tensor]) -> Hashable:
    parts: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            parts.append((value.shape, value.stride(), value.storage_offset(), value.dtype))
        elif isinstance(value, list | tuple):
            parts.append(_key(value, tensors))
        else:
            parts.append((type(value), value))  # 1, 1.0 and True are equal, and give different dtypes
    return tuple(parts)


def _on_meta(operator: Operator, args: Any, kwargs: dict[str, Any]) -> OpOutcome:
    args, kwargs = map_leaves(_to_meta, (args, kwargs))
    if takes_device(operator):
        kwargs = kwargs | {"device": torch.device("meta")}
    given = list(tensors_in((args, kwargs)))
    output = _grouped_gemm(*args) if is_grouped_mm(operator) else operator(*args, **kwargs)
    storages, results = [storage_id(tensor) for tensor in given], list[OpResult]()

    def describe(meta: Tensor) -> Any:
        results.append(
            OpResult(meta, storages.index(storage_id(meta)) if storage_id(meta) in storages else None)
        )
        return results[-1]

    returned, packet = map_tensors(describe, output), operator.overloadpacket
    written = sum(result.size for result in results if result.views is None)
    if packet in _ALLOCATORS or (not written and not is_in_place(operator)):
        return OpOutcome(returned, results, 0, 0)
    read = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in given)
    moved = 2 * written if packet in _LOOKUPS else read + (written or given[0].nbytes)
    return OpOutcome(returned, results, _flops(operator, args, kwargs, output), moved)


def _to_meta(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    storage = torch.empty(max(value.storage_offset() + last + 1, 0), dtype=value.dtype, device="meta")
    return storage.as_strided(value.shape, value.stride(), value.storage_offset())


def _grouped_gemm(left: Tensor, right: Tensor, offs: Tensor, *_: object) -> Tensor:
    """torch's meta kernel has the limits of its CUDA kernel: bf16 only."""
    groups = (len(offs),) if left.ndim == right.ndim else ()
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _flops(operator: Operator, args: Any, kwargs: dict[str, Any], output: Any) -> float:
    packet = operator.overloadpacket
    if is_grouped_mm(operator):
        left, right = args[:2]
        return 2 * math.prod(left.shape[-2:]) * right.shape[-1]
    if packet is torch_attention.cpu_flash:
        return attention_flops(args[0], args[2], len(args) > 4 and args[4])
    if packet is torch_attention.cpu_flash_backward:
        return ATTENTION_BACKWARD * attention_flops(args[1], args[3], args[7])
    if packet in (_aten.addmm_, _aten.baddbmm_):
        return 2 * args[1].numel() * args[2].shape[-1]
    return flop_registry[packet](*args, **kwargs, out_val=output) if packet in flop_registry else 0
