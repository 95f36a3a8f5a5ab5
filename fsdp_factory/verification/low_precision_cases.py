"""Each recipe's products with a device's kernels, beside their emulation."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..config.plans import QuantizeConfig
from ..kernels import grouped
from ..kernels.grouped import Groups
from ..quantization.arithmetic import Arithmetic
from ..quantization.formats import HiFloat8
from ..quantization.product import product
from ..quantization.recipes import BUILT_IN, Scheme
from .kernel_cases import GROUPS, Case

_HIFLOAT8_ERROR = 0.1
"""Only Ascend can round to it, so it is compared with the exact product."""


def schemes() -> dict[str, Scheme]:
    return {name: Scheme.of(QuantizeConfig(recipe_name=name)) for name in BUILT_IN}


def low_precision_cases(recipe: str, arithmetic: Arithmetic) -> Iterator[Case]:
    """The widths are odd multiples of a block, and the rows no multiple."""
    has_emulation = not isinstance(arithmetic.scheme.weights.format, HiFloat8)
    for name, stack, sizes in ((recipe, (), None), (f"{recipe}, experts", (len(GROUPS),), GROUPS)):
        reference: Callable[..., Tensor] = functools.partial(_exact, sizes)
        if has_emulation:
            reference = functools.partial(_multiply, Arithmetic(arithmetic.scheme), sizes)
        yield Case(
            name,
            [(sum(GROUPS), 160), (*stack, 96, 160)],
            functools.partial(_multiply, arithmetic, sizes),
            reference,
            [torch.bfloat16],
            None if has_emulation else _HIFLOAT8_ERROR,
        )


def _multiply(arithmetic: Arithmetic, sizes: list[int] | None, rows: Tensor, weight: Tensor) -> Tensor:
    groups = Groups(torch.tensor(sizes, device=rows.device), sizes) if sizes else None
    return product(arithmetic, _uneven(rows), _uneven(weight), -1, groups)


def _exact(sizes: list[int] | None, rows: Tensor, weight: Tensor) -> Tensor:
    rows, weight = _uneven(rows), _uneven(weight)
    return grouped.reference(rows, weight.mT, sizes) if sizes else rows @ weight.T


def _uneven(matrices: Tensor) -> Tensor:
    """Neighbouring blocks get other scales, so that one in the wrong place shows."""
    rows, columns = (torch.arange(size, device="cpu") for size in matrices.shape[-2:])
    return matrices * (2.0 ** ((rows[:, None] // 8 + columns // 32) % 3)).to(matrices)
