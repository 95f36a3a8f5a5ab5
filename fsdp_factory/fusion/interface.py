"""Standing between one model's attention layers and transformers' attention functions."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from ..parallel.wrapping import Forward
from .rebinding import globals_used_by, rebind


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
