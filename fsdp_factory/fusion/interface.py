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


def intercept_attention(module: nn.Module, interceptor: Callable[[Call], Any]) -> bool:
    """Returns whether the module is an attention layer."""
    tables = [
        name for name, value in globals_used_by(module).items() if isinstance(value, AttentionInterface)
    ]
    return sum(rebind(module, name, functools.partial(_Table, interceptor)) for name in tables) > 0


def keep_additive_masks(model: nn.Module) -> None:
    """On an NPU, transformers' SDPA hides every key whose mask is not zero, which ruins a bias."""
    for module in model.modules():
        intercept_attention(module, _mask_as_bias)


def _mask_as_bias(call: Call) -> Any:
    if call.implementation != "sdpa" or call.mask is None or not call.mask.is_floating_point():
        return call.run()
    bias = call.options.get("position_bias")
    bias = call.mask if bias is None else call.mask + bias
    return replace(call, mask=None).run(position_bias=bias, is_causal=False)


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
