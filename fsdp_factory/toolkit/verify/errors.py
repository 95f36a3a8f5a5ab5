"""How far tensors are from those of one process."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Errors = dict[str, float]
Expected = Mapping[str, Tensor | None]

_FLOOR = 1e-2
"""Of the largest gradient. One that is zero in theory, as a key bias's is, holds only others' rounding."""
_ULPS = 4 * torch.finfo(torch.float32).eps


def value_errors(actual: Callable[[str], Tensor | None], expected: Expected) -> Errors:
    return {name: relative_error(actual(name), wanted) for name, wanted in expected.items()}


def gradient_errors(actual: Callable[[str], Tensor | None], expected: Expected) -> Errors:
    floor = _FLOOR * max(map(largest, expected.values()))
    return {name: relative_error(actual(name), wanted, floor) for name, wanted in expected.items()}


def step_errors(actual: Callable[[str], Tensor | None], expected: Expected, moves: Errors) -> Errors:
    """Relative to how far the step moved each weight, beyond what storing the result rounds away."""
    floor, errors = _FLOOR * max(moves.values()), {}
    for name, wanted in expected.items():
        distance = _distance(actual(name), wanted) - _ULPS * largest(wanted)
        errors[name] = max(distance, 0) / max(moves.get(name, largest(wanted)), floor)
    return errors


def relative_error(actual: Tensor | None, expected: Tensor | None, floor: float = 0.0) -> float:
    distance = _distance(actual, expected)
    return distance and distance / (max(largest(expected), floor) or 1.0)


def largest(tensor: Tensor | None) -> float:
    if tensor is None or not tensor.numel():
        return 0.0
    return float(tensor.detach().float().nan_to_num(math.inf, 0, 0).abs().max())


def _distance(actual: Tensor | None, expected: Tensor | None) -> float:
    """No gradient is a gradient of zero."""
    if actual is None or expected is None:
        return largest(expected if actual is None else actual)
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.detach().cpu(), expected.detach()
    if torch.equal(actual, expected):
        return 0.0
    difference = (actual.float() - expected.float()).where(actual != expected, 0)
    return float(difference.nan_to_num(math.inf, math.inf, math.inf).abs().max())
