"""Rectangular regions of a tensor: the common language of shards and checkpoint files."""

from collections.abc import Sequence

Box = tuple[slice, ...]
"""One `slice(start, stop)` per dimension; indexes a tensor directly."""


def full_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)


def with_span(box: Box, dim: int, start: int, stop: int) -> Box:
    return (*box[:dim], slice(start, stop), *box[dim + 1 :])


def overlap(a: Box, b: Box) -> Box | None:
    common = tuple(slice(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))
    return common if all(span.start < span.stop for span in common) else None


def relative(inner: Box, outer: Box) -> Box:
    """`inner`, counted from the corner of `outer`."""
    return tuple(slice(x.start - y.start, x.stop - y.start) for x, y in zip(inner, outer, strict=True))
