"""Large weights that are drawn tile by tile, so that a rank draws little more than it holds.

`_init_weights` runs on a sketch, which has no values and only notes what is done to it. Each tile has a
generator of its own, and the tiles depend on the shape alone: any cut of the weight gives the same values.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fsdp_factory._base.boxes import Box, overlap, relative, shape_of, whole, with_span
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
    """Something was done to a sketch that cannot be done tile by tile."""


class _Stroke(NamedTuple):
    box: Box
    operator: Operator
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Drawing:
    """Computes any region of one weight."""

    def __init__(self, like: Tensor, seed: int) -> None:
        self.shape, self.dtype, self._seed = like.shape, like.dtype, seed
        self._strokes: list[_Stroke] = []
        self.is_filled = False

    def add(self, stroke: _Stroke) -> None:
        if stroke.operator.overloadpacket in _FILLS and stroke.box == whole(self.shape):
            self._strokes, self.is_filled = [], True
        self._strokes.append(stroke)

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
        for box, operator, args, kwargs in self._strokes:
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


class Sketch(StridedWrapper):
    """A weight, or one entry of its first dimension, such as the padding token's row."""

    drawing: Drawing
    box: Box

    @classmethod
    def of(cls, drawing: Drawing, row: int | None = None) -> Self:
        like = torch.empty(drawing.shape[row is not None :], device="meta")
        sketch = cls(like.shape, like.stride(), 0, drawing.dtype)
        sketch.drawing, sketch.box = drawing, whole(drawing.shape)
        if row is not None:
            sketch.box = with_span(sketch.box, 0, row, row + 1)
        return sketch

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
        (sketch, *rest), kwargs, packet = args, kwargs or {}, operator.overloadpacket
        if (
            not isinstance(sketch, cls)
            or kwargs.get("generator")
            or any(True for _ in tensors_in((rest, kwargs)))
        ):
            raise NeedsValues
        is_whole = sketch.shape == sketch.drawing.shape
        if packet in (*_FILLS, *_POINTWISE):
            sketch.drawing.add(_Stroke(sketch.box, operator, rest, kwargs))
            return sketch
        if packet is _aten.detach:
            return cls.of(sketch.drawing, None if is_whole else sketch.box[0].start)
        if packet is _aten.select and is_whole and rest[0] == 0:
            return cls.of(sketch.drawing, range(len(sketch))[rest[1]])
        raise NeedsValues


def is_worth_sketching(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > TILE


def _tiles_over(box: Box, shape: Sequence[int]) -> Iterator[Box]:
    sides = [min(size, max(1, TILE // math.prod(shape[dim + 1 :]))) for dim, size in enumerate(shape)]
    spans = (
        [slice(start, min(start + side, size)) for start in range(span.start // side * side, span.stop, side)]
        for span, side, size in zip(box, sides, shape, strict=True)
    )
    return itertools.product(*spans)
