"""Running a model on fake tensors, which have no values, and tracking their memory and time.

They are not torch's: here integers and single numbers stay real, since token counts, masks and routing decide
what a model does next.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from fsdp_factory._base.compat import torch_attention
from fsdp_factory._base.compat.torch_dispatch import (
    DispatchMode,
    Operator,
    StridedWrapper,
    is_grouped_mm,
    is_in_place,
    item,
    storage_id,
    takes_device,
    without_dispatch,
)
from fsdp_factory._base.compat.torch_internals import map_leaves, map_tensors, tensors_in
from .tracker import Allocation, Tracker

_aten = torch.ops.aten
_ALLOCATORS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_LOOKUPS = {_aten.embedding, _aten.index, _aten.index_select, _aten.gather}
"""They read no more than they write."""
ATTENTION_BACKWARD = 2.5
"""A fused attention's backward has five matmuls to its forward's two."""


class OpResult:
    """One tensor that an operator returns."""

    def __init__(self, meta: Tensor, views: int | None) -> None:
        self.layout = (meta.shape, meta.stride(), int(meta.storage_offset()), meta.dtype)
        self.dtype, self.numel, self.size = meta.dtype, meta.numel(), meta.untyped_storage().nbytes()
        self.views = views
        """Which of the tensor arguments it shares its storage with."""


class OpOutcome(NamedTuple):
    returned: Any
    """With an `OpResult` for each tensor."""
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


_MOST_REAL_FLOATS, _MOST_DRAWN = 64, 2**15
_CHOICES = {_aten.topk, _aten.argmax, _aten.argmin, _aten.max, _aten.min, _aten.sort}
_FILLERS = {
    *(_aten.zeros_like, _aten.ones_like, _aten.full_like),
    *(_aten.new_zeros, _aten.new_ones, _aten.new_full),
}
"""They read no value of their argument."""


class FakeTensor(StridedWrapper):
    allocation: Allocation

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "FakeTensor":
        """One that no tracker counts."""
        meta = torch.empty(shape, dtype=dtype, device="meta")
        tensor = cls(shape, meta.stride(), 0, dtype)
        tensor.allocation = Allocation(None, meta.nbytes)
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator is not _aten.detach.default:  # which making a parameter calls
            raise RuntimeError(f"{operator} was called on a fake tensor outside its trace")
        return cls.of(args[0].shape, args[0].dtype)

    def tolist(self) -> Any:
        return torch.ones((), dtype=self.dtype).expand(self.shape).tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FakeTensor({list(self.shape)}, {self.dtype})"


class FakeMode(DispatchMode):
    """Inside it, every large result is fake."""

    def __init__(self, tracker: Tracker, most_real_integers: int) -> None:
        super().__init__()
        self._tracker, self._most_real_integers = tracker, most_real_integers

    def __torch_dispatch__(self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tensors = kwargs or {}, list[Tensor]()
        self._tracker.operators += 1
        if FakeTensor in types:
            if operator is item:
                return 1.0 if args[0].is_floating_point() else 0
            if operator is _aten.equal.default:
                return False
            if operator is _aten.embedding.default:
                _check_lookup(*args[:2])
            operator, args = _without_masks(operator, args)
            outcome = outcome_of(operator, args, kwargs, tensors)
        elif (found := _outcome_if_known(operator, args, kwargs, tensors)) is None:
            return self._really(operator, args, kwargs)
        else:
            outcome = found
        if outcome.moved:
            self._tracker.work(
                outcome.flops, outcome.moved, _kind(operator, tensors) if outcome.flops else "fp32"
            )
        if all(result.views is not None or self._is_small(result) for result in outcome.results):
            if FakeTensor not in types:
                return self._really(operator, args, kwargs)
            if operator.overloadpacket in _FILLERS:
                return self._really(operator, map_tensors(_without_memory, args), kwargs)
        return self._fake(operator, args, kwargs, tensors, outcome)

    def _is_small(self, result: OpResult) -> bool:
        is_inexact = result.dtype.is_floating_point or result.dtype.is_complex
        return result.numel <= (_MOST_REAL_FLOATS if is_inexact else self._most_real_integers)

    def _really(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        output = operator(*args, **kwargs)
        for tensor in (output,) if isinstance(output, Tensor) else tensors_in(output):
            self._track(tensor)
        return output

    def _track(self, real: Tensor) -> Tensor:
        storage: Any = real.untyped_storage()
        if not hasattr(storage, "allocation"):
            storage.allocation = Allocation(self._tracker, storage.nbytes())
        return real

    def _fake(
        self, operator: Operator, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], outcome: OpOutcome
    ) -> Any:
        if torch.Tag.inplace_view in operator.tags:
            with without_dispatch():
                return operator(*args, **kwargs)

        def make(result: Any) -> Any:
            if not isinstance(result, OpResult):
                return result
            if result.views is not None:
                source = tensors[result.views]
                if is_in_place(operator) or not isinstance(source, FakeTensor):
                    return source
                allocation = source.allocation
            elif self._is_small(result):
                return self._track(_made_up(operator, args, result))
            else:
                allocation = Allocation(self._tracker, result.size)
            tensor = FakeTensor(*result.layout)
            tensor.allocation = allocation
            return tensor

        returned = outcome.returned
        return make(returned) if isinstance(returned, OpResult) else map_leaves(make, returned)


def _kind(operator: Operator, tensors: list[Tensor]) -> str:
    if tensors[0].dtype.itemsize > 2:
        return "fp32"
    if operator.overloadpacket in (torch_attention.cpu_flash, torch_attention.cpu_flash_backward):
        return "attention"
    return "grouped" if is_grouped_mm(operator) else "bf16"


def _outcome_if_known(
    operator: Operator, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
) -> OpOutcome | None:
    """None if the result depends on values, or the operator has no meta kernel."""
    if operator.is_view or {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {
        *operator.tags
    }:
        return None
    try:
        return outcome_of(operator, args, kwargs, tensors)
    except (RuntimeError, TypeError):
        return None


def _made_up(operator: Operator, args: Any, result: OpResult) -> Tensor:
    """A small result of fake arguments. Choices go round, so that all experts get equally many tokens."""
    shape, strides, _, dtype = result.layout
    tensor = torch.empty_strided(shape, strides, dtype=dtype)
    if dtype == torch.long and operator.overloadpacket in _CHOICES:
        position = 2 if operator.overloadpacket is _aten.topk else 1
        dim = args[position] if len(args) > position and isinstance(args[position], int) else -1
        return tensor.copy_(_choices(args[0].shape[dim], result.numel).view(shape))
    return tensor.fill_(dtype.is_floating_point)


def _choices(count: int, total: int) -> Tensor:
    """In each round, every one is chosen once. The order is random, as it is which ranks a token needs."""
    rounds, generator = -(-min(total, _MOST_DRAWN) // count), torch.Generator().manual_seed(0)
    drawn = torch.rand(rounds, count, generator=generator).argsort(1).flatten()
    return drawn.repeat(-(-total // max(len(drawn), 1)))[:total]


def _without_masks(operator: Operator, args: Any) -> tuple[Operator, Any]:
    """Turns real masks into indices, whose shape says how much they select."""
    if operator is _aten.masked_select.default:
        operator, args = _aten.index.Tensor, (args[0], [args[1].expand(args[0].shape)])
    if operator is not _aten.index.Tensor:
        return operator, args
    indices: list[Tensor | None] = []
    for index in args[1]:
        if index is None or index.dtype != torch.bool:
            indices.append(index)
        else:
            indices += index.nonzero(as_tuple=True)
    return operator, (args[0], indices)


def _check_lookup(table: Tensor, indices: Tensor) -> None:
    """A row that is longer than a table of positions must fail here, as it would in training."""
    if not isinstance(indices, FakeTensor) and indices.numel() and (last := int(indices.max())) >= len(table):
        raise IndexError(f"an embedding with {len(table)} entries is asked for entry {last}")


def _without_memory(tensor: Tensor) -> Tensor:
    return torch.empty((), dtype=tensor.dtype).expand(tensor.shape)
