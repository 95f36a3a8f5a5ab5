"""Changing what a global name means to one module's methods, and to nobody else.

Attention layers call their rotary and attention functions through globals. Patching those would change every
model of the family in the process.
"""

import builtins
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import CellType, FunctionType, MethodType
from typing import Any, Self

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from fsdp_factory._base.chain import Forward, chain, has_foreign_implementation

_OWN_GLOBALS = "_fsdp_factory_globals"


def globals_used_by(module: nn.Module) -> dict[str, Any]:
    return {
        name: body.__globals__[name]
        for _, _, body in _methods(module)
        for name in body.__code__.co_names
        if name in body.__globals__
    }


def rebind(module: nn.Module, name: str, wrap: Callable[[Any], Any]) -> bool:
    """The module's methods see `wrap(what they saw before)`. Returns whether any could be reached."""
    scopes: dict[str, _Scope] = vars(module).get(_OWN_GLOBALS, {})
    is_reached = False
    for attribute, function, body in _methods(module):
        if name not in body.__code__.co_names or name not in body.__globals__:
            continue
        if attribute not in scopes:
            scope = _Scope(body.__globals__)
            is_taken = (
                has_foreign_implementation(module) if attribute == "forward" else attribute in vars(module)
            )
            if is_taken or not (copy := _copied(function, scope)):
                continue  # someone else's method, or a decorator that hides what it wraps
            scopes[attribute] = scope
            method = MethodType(_unless_patched(attribute, function, copy), module)
            if attribute == "forward":
                chain(module).replace("kernel.globals", method)
            else:
                vars(module)[attribute] = method
        scopes[attribute].wrap(name, wrap)
        is_reached = True
    if is_reached:
        vars(module)[_OWN_GLOBALS] = scopes
    return is_reached


class _Scope(dict[str, Any]):
    """Reads through to the real globals, so that later patches of those are seen."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__(
            __builtins__=builtins, __name__=real["__name__"], __package__=real.get("__package__")
        )
        self._real, self._wraps = real, dict[str, list[Callable[[Any], Any]]]()
        self._wrapped: dict[str, tuple[Any, Any]] = {}
        """The real value as it last was, and what the wraps made of it."""

    def wrap(self, name: str, wrap: Callable[[Any], Any]) -> None:
        self._wraps.setdefault(name, []).append(wrap)
        self._wrapped.pop(name, None)

    def __missing__(self, name: str) -> Any:
        real = self._real[name]
        if name not in self._wraps:
            return real
        if name not in self._wrapped or self._wrapped[name][0] is not real:
            self._wrapped[name] = real, functools.reduce(lambda own, wrap: wrap(own), self._wraps[name], real)
        return self._wrapped[name][1]

    def __deepcopy__(self, memo: object) -> Self:
        return self  # as the functions that it belongs to are not copied


def _unless_patched(attribute: str, function: FunctionType, copy: FunctionType) -> Forward:
    @functools.wraps(copy)
    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        current = getattr(type(module), attribute)
        return (copy if current is function else current)(module, *args, **kwargs)

    return method


def _methods(module: nn.Module) -> Iterator[tuple[str, FunctionType, FunctionType]]:
    """Each with its name, and with the function inside its decorators."""
    own_classes = (cls for cls in reversed(type(module).__mro__) if cls not in PreTrainedModel.__mro__)
    for attribute, function in {k: v for cls in own_classes for k, v in vars(cls).items()}.items():
        is_method = isinstance(function, FunctionType) and not attribute.startswith("__")
        if is_method and isinstance(body := inspect.unwrap(function), FunctionType):
            yield attribute, function, body


def _copied(function: Any, scope: _Scope) -> FunctionType | None:
    """The function with `scope` as the globals of its body. Decorators are rebuilt around that."""
    if not isinstance(function, FunctionType):
        return None
    namespace = scope if inspect.unwrap(function) is function else function.__globals__
    cells = function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        holders = [_holds(cell, wrapped) for cell in cells or ()]
        if not any(holders) or not (inner := _copied(wrapped, scope)):
            return None
        cells = tuple(
            CellType(inner) if holds else cell for cell, holds in zip(cells or (), holders, strict=True)
        )
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    vars(copy).update(vars(function))
    return copy


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # it is empty
        return False


@dataclass(frozen=True)
class Call:
    """Of an attention function. The tensors are [rows, heads, tokens, features]."""

    implementation: str
    function: Forward
    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    further_args: tuple[Any, ...]
    options: Mapping[str, Any]

    def run(self, **options: Any) -> Any:
        operands = (self.module, self.query, self.key, self.value, self.mask, *self.further_args)
        return self.function(*operands, **{**self.options, **options})

    def redo(self, output: Tensor, queries: Tensor, run: Callable[["Call"], Any]) -> Tensor:
        """The output, with that of the queries at these positions computed by `run`."""
        query, mask = (tensor.index_select(2, queries) for tensor in (self.query, self.mask))
        own, _ = run(replace(self, query=query, mask=mask))
        return output.index_copy(1, queries, own.to(output.dtype))


def intercept_attention(module: nn.Module, interceptor: Callable[[Call], Any]) -> bool:
    """Returns whether the module is an attention layer."""
    tables = [
        name for name, value in globals_used_by(module).items() if isinstance(value, AttentionInterface)
    ]
    return sum(rebind(module, name, functools.partial(_Table, interceptor)) for name in tables) > 0


class _Table:
    def __init__(self, interceptor: Callable[[Call], Any], table: Any) -> None:
        self._interceptor, self._table = interceptor, table

    def get_interface(self, name: str, default: Forward) -> Forward:
        return functools.partial(self._call, name, self._table.get_interface(name, default))

    def __getitem__(self, name: str) -> Forward:
        return functools.partial(self._call, name, self._table[name])

    def _call(
        self,
        name: str,
        function: Forward,
        /,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        return self._interceptor(
            Call(name, function, module, query, key, value, attention_mask, args, options)
        )
