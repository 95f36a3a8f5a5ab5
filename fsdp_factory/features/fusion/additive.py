"""Floating-point masks on an NPU.

There, transformers' SDPA hides every key whose mask is not zero, which ruins a bias. But only a boolean mask
gets the fused kernel. So a mask that only hides keys goes as one, and any other as a position bias.
"""

import functools
from dataclasses import replace
from typing import Any

from torch import nn

from fsdp_factory.parallel.fsdp.apply import cast_mask
from .masks import MaskReader
from .rebinding import Call, intercept_attention


def keep_additive_masks(model: nn.Module) -> None:
    interceptor = functools.partial(_intercept, MaskReader.of(model))
    for module in model.modules():
        intercept_attention(module, interceptor)


def _intercept(reader: MaskReader, call: Call) -> Any:
    if call.implementation != "sdpa" or call.mask is None or not call.mask.is_floating_point():
        return call.run()
    has_a_row_for_each_query = call.mask.ndim == 4 and call.mask.shape[2] == call.query.shape[2]
    if not has_a_row_for_each_query or call.options.get("position_bias") is not None:
        return _with_bias(call)
    if (boolean := reader.as_boolean(call.mask)) is None:
        return _with_bias(call)
    output, weights = replace(call, mask=boolean.is_seen).run()
    return output if boolean.blind is None else call.redo(output, boolean.blind, _with_bias), weights


def _with_bias(call: Call) -> Any:
    bias = call.options.get("position_bias")
    bias = cast_mask(call.mask if bias is None else call.mask + bias, call.query.dtype)  # torch_npu insists
    return replace(call, mask=None).run(position_bias=bias, is_causal=False)
