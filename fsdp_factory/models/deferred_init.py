"""Deferred init: large weights are drawn tile by tile, so that a rank draws little more than it holds.

`_init_weights` runs on a tensor that has no values and only notes what is done to it. Each tile has a
generator of its own, and the tiles depend on the shape alone: any cut of the weight gives the same values.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fsdp_factory._base.boxes import Box, full_box, overlap, relative, shape_of, with_span
from fsdp_factory._base.compat.torch_dispatch import Operator, StridedWrapper
from fsdp_factory._base.compat.torch_internals import tensors_in

TILE = 2**16
"""Elements, at most."""

_aten = torch.ops.aten
_DRAWS = (_aten.normal_, _aten.uniform_)
_DEFAULTS = [0.0, 1.0]
"""Of both: mean and deviation, or the bounds."""
_FILLS = (*_DRAWS, _aten.fill_, _aten.zero_)
_POINTWISE = (_aten.add_, _aten.sub_, _aten.mul_, _aten.div_, _aten.clamp_, _aten.erfinv_)


class NeedsValues(Exception):
    """Something was done to a deferred tensor that cannot be done tile by tile."""


class _InitOp(NamedTuple):
    box: Box
    operator: Operator
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class DeferredInit:
    """Computes any region of one weight."""

    def __init__(self, like: Tensor, seed: int) -> None:
        self.shape, self.dtype, self._seed = like.shape, like.dtype, seed
        self._ops: list[_InitOp] = []
        self.is_filled = False

    def add(self, op: _InitOp) -> None:
        if op.operator.overloadpacket in _FILLS and op.box == full_box(self.shape):
            self._ops, self.is_filled = [], True
        self._ops.append(op)

    def __getitem__(self, box: Box, /) -> Tensor:
        result = torch.empty(shape_of(box), dtype=self.dtype, device="cpu")
        for tile in _tiles_over(box, self.shape):
            if (common := overlap(box, tile)) is not None:
                result[relative(common, box)] = self._draw(tile)[relative(common, tile)]
        return result

    def _draw(self, tile: Box) -> Tensor:
        # torch's generator keeps 32 bits of a seed, too few for a million tiles to differ.
        generator = np.random.default_rng([self._seed, *(span.start for span in tile)])
        values = torch.empty(shape_of(tile), dtype=self.dtype, device="cpu")
        for box, operator, args, kwargs in self._ops:
            if (common := overlap(box, tile)) is None:
                continue
            part = values[relative(common, tile)]
            if operator.overloadpacket in _DRAWS:
                first, second = list(args) + _DEFAULTS[len(args) :]
                is_normal = operator.overloadpacket is _aten.normal_
                draw = generator.standard_normal if is_normal else generator.random
                part.copy_(torch.from_numpy(draw(part.shape, dtype=np.float32)))
                part.mul_(second if is_normal else second - first).add_(first)
            else:
                operator(part, *args, **kwargs)
        return values


class DeferredTensor(StridedWrapper):
    """A weight, or one entry of its first dimension, such as the padding token's row."""

    init: DeferredInit
    box: Box

    @classmethod
    def of(cls, init: DeferredInit, row: int | None = None) -> Self:
        like = torch.empty(init.shape[row is not None :], device="meta")
        tensor = cls(like.shape, like.stride(), 0, init.dtype)
        tensor.init, tensor.box = init, full_box(init.shape)
        if row is not None:
            tensor.box = with_span(tensor.box, 0, row, row + 1)
        return tensor

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        raise NeedsValues

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Operator, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Tensor:
        (tensor, *rest), kwargs, packet = args, kwargs or {}, operator.overloadpacket
        if (
            not isinstance(tensor, cls)
            or kwargs.get("generator")
            or any(True for _ in tensors_in((rest, kwargs)))
        ):
            raise NeedsValues
        is_whole = tensor.shape == tensor.init.shape
        if packet in (*_FILLS, *_POINTWISE):
            tensor.init.add(_InitOp(tensor.box, operator, rest, kwargs))
            return tensor
        if packet is _aten.detach:
            return cls.of(tensor.init, None if is_whole else tensor.box[0].start)
        if packet is _aten.select and is_whole and rest[0] == 0:
            return cls.of(tensor.init, range(len(tensor))[rest[1]])
        raise NeedsValues


def is_worth_deferring(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > TILE


def _tiles_over(box: Box, shape: Sequence[int]) -> Iterator[Box]:
    sides = [min(size, max(1, TILE // math.prod(shape[dim + 1 :]))) for dim, size in enumerate(shape)]
    spans = (
        [slice(start, min(start + side, size)) for start in range(span.start // side * side, span.stop, side)]
        for span, side, size in zip(box, sides, shape, strict=True)
    )
    return itertools.product(*spans)
