"""Functions that rotate queries and keys by tables named `cos` and `sin`."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base import log
from fsdp_factory._base.kept import first_call_only
from fsdp_factory.ops import rotary
from .rebinding import globals_used_by, rebind
from .trials import alike, noise

_TABLES = ("cos", "sin")
_WIDENINGS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda table: table,
    lambda table: table.tile(2),
    lambda table: table.repeat_interleave(2, -1),
    lambda table: table.chunk(2, -1)[0].tile(2),
    lambda table: table.chunk(2, -1)[0].repeat_interleave(2, -1),
)
"""The ways in which families get from their tables to an angle for each rotated feature."""


def fuse_rotary(model: nn.Module) -> list[str]:
    fused, wrap = [], functools.cache(_FusedRotary)  # layers share a function, and so its trials
    for name, module in model.named_modules():
        functions = [used for used, value in globals_used_by(module).items() if _takes_tables(value)]
        if sum(rebind(module, function, wrap) for function in functions):
            fused.append(name)
    return fused


@dataclass(frozen=True)
class _Form:
    heads_dim: int
    widen: Callable[[Tensor], Tensor]
    pairing: str
    """`halves`, `neighbours`, or `unzipped`: neighbours that are then laid out as halves."""

    def rotate(self, kernel: Callable[..., Tensor], inputs: list[Tensor], *tables: Tensor) -> list[Tensor]:
        dtype = torch.promote_types(inputs[0].dtype, tables[0].dtype)
        cos, sin = (self._as_4d(self.widen(table)).to(dtype) for table in tables)
        outputs = []
        for tensor in inputs:
            rotated, rest = tensor, None
            if (width := cos.shape[-1]) < tensor.shape[-1]:
                rotated, rest = tensor.tensor_split([width], -1)
            if self.pairing == "unzipped":
                rotated = rotated.unflatten(-1, (-1, 2)).mT.flatten(-2)
            rotated = rotated.to(dtype).reshape(-1, *rotated.shape[-3:])
            rotated = kernel(rotated, cos, sin, self.pairing == "neighbours").reshape(
                *tensor.shape[:-1], width
            )
            outputs.append(rotated if rest is None else torch.cat([rotated, rest], -1))
        return outputs

    def fits(self, tensor: Tensor, table: Tensor) -> bool:
        """Whether the table has an entry for each token, and one for each row or for all."""
        rows, *middle, _ = self._as_4d(table).shape
        wanted = [1 if dim == self.heads_dim else tensor.shape[dim - 4] for dim in (1, 2)]
        return middle == wanted and rows in (1, len(tensor) if tensor.ndim == 4 else 1)

    def _as_4d(self, table: Tensor) -> Tensor:
        return table if table.ndim == 4 else table.reshape(-1, *table.shape[-2:]).unsqueeze(self.heads_dim)


class _FusedRotary:
    """What a function computes may depend on its arguments, so each kind of call has its own trial."""

    def __init__(self, own: Callable[..., Any]) -> None:
        self._own, self._names = own, list(_parameters(own))
        self._trials: dict[object, tuple[_Form, list[torch.dtype]] | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not set(_TABLES).issubset(self._names):  # someone's later patch
            return self._own(*args, **kwargs)
        given = dict(zip(self._names, args, strict=False)) | kwargs
        if (kind := tuple((name, _kind(value)) for name, value in given.items())) not in self._trials:
            with first_call_only(), torch.autocast("cpu", enabled=False):
                self._trials[kind] = self._try(given)
        inputs = [value for name, value in given.items() if _is_rotated(name, value)]
        if trial := self._trials[kind]:
            (form, dtypes), tables = trial, [given[name] for name in _TABLES]
            if all(
                form.fits(tensor, table) and not table.requires_grad for tensor in inputs for table in tables
            ):
                outputs = tuple(map(Tensor.to, form.rotate(rotary.fused, inputs, *tables), dtypes))
                return outputs if len(outputs) > 1 else outputs[0]
        log.warning_once(
            "A rotary embedding that is no plain rotation by fixed tables is not fused. "
            "That only costs speed."
        )
        return self._own(*args, **kwargs)

    @torch.no_grad()
    def _try(self, given: Mapping[str, Any]) -> tuple[_Form, list[torch.dtype]] | None:
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        if not all(t.is_floating_point() and 2 <= t.ndim <= 4 for t in tensors.values()):
            return None
        for form in (
            _Form(*parts) for parts in product((1, 2), _WIDENINGS, ("halves", "neighbours", "unzipped"))
        ):
            small = {
                name: noise(*_small_shape(name, tensor.ndim, form.heads_dim), tensor.shape[-1], seed=seed)
                for seed, (name, tensor) in enumerate(tensors.items())
            }
            inputs = [tensor for name, tensor in small.items() if _is_rotated(name, tensor)]
            try:
                expected = form.rotate(rotary.reference, inputs, *(small[name] for name in _TABLES))
                actual = self._outputs({**given, **small}, len(inputs))
                if len(actual) == len(expected) and all(map(alike, actual, expected)):
                    as_given = {name: tensor.to(tensors[name].dtype) for name, tensor in small.items()}
                    return form, [
                        output.dtype for output in self._outputs({**given, **as_given}, len(inputs))
                    ]
            except Exception:  # shapes that do not go together, in this form
                continue
        return None

    def _outputs(self, arguments: Mapping[str, Any], count: int) -> tuple[Tensor, ...]:
        outputs = self._own(**arguments)
        return tuple(outputs) if count > 1 else (outputs,)


def _small_shape(name: str, ndim: int, heads_dim: int) -> list[int]:
    """All but the features, for 2 rows, 3 heads and 5 tokens."""
    shape = [2, 5]
    if name not in _TABLES or ndim == 4:
        shape.insert(heads_dim, 1 if name in _TABLES else 3)
    return shape[1 - ndim :]


def _is_rotated(name: str, value: object) -> bool:
    return isinstance(value, Tensor) and name not in _TABLES


def _kind(value: object) -> object:
    return (value.ndim, value.shape[-1:], value.dtype) if isinstance(value, Tensor) else repr(value)


def _takes_tables(value: Any) -> bool:
    return (inspect.isfunction(value) or isinstance(value, nn.Module)) and set(_TABLES) <= set(
        _parameters(value)
    )


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    """transformers turns some of its functions into modules."""
    return inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
