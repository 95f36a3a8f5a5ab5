"""What a trace runs in place of the kernels that need values, or an accelerator."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from fsdp_factory._base.kept import kept_whole
from fsdp_factory._base.scoped import overridden
from fsdp_factory.features.fusion import attention as fused_attention
from fsdp_factory.features.fusion.masks import MaskReader, Schedule, unmasked
from fsdp_factory.features.fusion.rebinding import Call
from fsdp_factory.models import custom_experts
from fsdp_factory.ops import attention as block_attention
from fsdp_factory.ops.attention.block import Block, Gradients
from fsdp_factory.ops.fp8.formats import E4M3, HiFloat8
from fsdp_factory.ops.fp8.recipes import Arithmetic, Scheme
from fsdp_factory.ops.fp8.scaling import Quantized, Scaling
from fsdp_factory.parallel import recompute
from fsdp_factory.parallel.context import unpadding
from fsdp_factory.parallel.fp8 import apply as fp8
from fsdp_factory.training.loss import chunked
from .fake_tensor import ATTENTION_BACKWARD, FakeTensor, attention_flops
from .tracker import KEPT, Tracker


@contextmanager
def usual_values(model: PreTrainedModel) -> Iterator[None]:
    """Some code reads values to learn a formula, a mask or a route. Fake ones count as the usual."""
    read = fused_attention.schedule_of
    choices = getattr(model.config.get_text_config(), "num_experts_per_tok", 1)

    def chosen_rows(rows: Tensor, experts: int) -> Tensor:
        places, tokens = torch.arange(len(rows)), len(rows) // experts
        return places[(places // tokens - places % tokens) % experts < choices]

    def schedule_of(call: Call, reader: MaskReader) -> Schedule | None:
        if not isinstance(call.mask, FakeTensor):
            return read(call, reader)
        rows, _, queries, _ = call.query.shape
        keys = call.key.shape[2]
        is_causal = queries == keys and getattr(call.module, "is_causal", True)
        return unmasked(rows, queries, keys, is_causal, call.key.device)

    with (
        overridden(fused_attention, "is_softmax_attention", lambda _: True),
        overridden(fused_attention, "schedule_of", schedule_of),
        overridden(custom_experts, "chosen_rows", chosen_rows),
    ):
        yield


@contextmanager
def accelerator_passes(tracker: Tracker) -> Iterator[None]:
    """The passes choose as they would on the accelerator."""
    choose = fp8.choose_arithmetic

    def arithmetic(scheme: Scheme, device: torch.device) -> Arithmetic:
        has_kernels = ("mx" if scheme.is_mx else "float8") in tracker.hardware.fp8_kernels
        return _FP8Kernels(scheme, tracker) if has_kernels else choose(scheme, device)

    with (
        overridden(fp8, "choose_arithmetic", arithmetic),
        overridden(recompute, "offloader_for", lambda _: _FakeOffloader(tracker)),
        overridden(unpadding, "takes_bands", lambda _, dtype: dtype.itemsize == 2),
    ):
        yield


@contextmanager
def accelerator_kernels(tracker: Tracker) -> Iterator[None]:
    """The CPU holds all attention scores under dropout or with unequal heads, and a wider dropout mask."""

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: Any,
    ) -> Tensor:
        flops, kind = attention_flops(query, value, is_causal), "fp32" if query.itemsize > 2 else "attention"
        bias = None if attn_mask is None else attn_mask.to(query.dtype)
        return _FusedAttention.apply(
            query, key, value, bias, lambda times: tracker.work(times * flops, 0, kind)
        )

    def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(input, p, True)[0] if training and p else input

    def addmm_(total: Tensor, left: Tensor, right: Tensor) -> None:
        tracker.work(
            2 * left.numel() * right.shape[1], 2 * total.nbytes, "fp32" if left.itemsize > 2 else "bf16"
        )

    with (
        overridden(F, "scaled_dot_product_attention", attention),
        overridden(F, "dropout", dropout),
        overridden(block_attention, "FUSED", {"cpu": [_VarlenKernel(tracker)]}),
        overridden(chunked, "addmm_", addmm_ if tracker.hardware.device_type == "cuda" else chunked.addmm_),
    ):
        yield


class _VarlenKernel:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def accepts(self, block: Block) -> bool:
        return block.is_plain_softmax

    def forward(self, block: Block) -> tuple[Tensor, Tensor]:
        self._work(block, 1)
        shape = block.query.shape[:-1]
        return block.query.new_empty(*shape, block.value.shape[-1]), torch.empty(shape)

    def backward(self, block: Block, output: Tensor, lse: Tensor, grad: Tensor) -> Gradients:
        self._work(block, ATTENTION_BACKWARD)
        workspace = torch.empty_like(block.query, dtype=torch.float32)  # the query's gradient is summed in it
        query, key, value = map(torch.empty_like, (block.query, block.key, block.value))
        del workspace
        return query, key, value

    def _work(self, block: Block, times: float) -> None:
        (queries, heads, width), band = block.query.shape, block.band
        scores = queries * len(block.key) / (1 + block.is_causal)
        if band:
            lengths = (stop - start for start, stop in pairwise([0, *band.ends]))
            scores = sum(own * min(own / (1 + block.is_causal), band.window or own) for own in lengths)
        kind = "fp32" if block.query.itemsize > 2 else "attention"
        self._tracker.work(times * 2 * scores * heads * (width + block.value.shape[-1]), 0, kind)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, work: Any
    ) -> Tensor:
        def attend() -> tuple[Tensor, Tensor]:
            work(1)
            output = query.new_empty(*query.transpose(-2, -3).shape[:-1], value.shape[-1]).transpose(-2, -3)
            return output, query.new_empty(query.shape[:-1], dtype=torch.float32)

        output, lse = kept_whole(attend)
        ctx.save_for_backward(query, key, value, bias, output, lse)
        ctx.work = work
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, _, _ = ctx.saved_tensors
        ctx.work(ATTENTION_BACKWARD)
        workspace = torch.empty_like(inputs[0], dtype=torch.float32)  # the query's gradient is summed in it
        grads = [
            torch.empty_like(t) if needed else None
            for t, needed in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        del workspace
        return *grads, None


class _FP8Kernels(Arithmetic):
    def __init__(self, scheme: Scheme, tracker: Tracker) -> None:
        super().__init__(scheme)
        self._tracker = tracker

    def quantize(self, matrices: Tensor, scaling: Scaling) -> Quantized:
        own = replace(scaling, format=E4M3) if isinstance(scaling.format, HiFloat8) else scaling
        return own.quantize(matrices)

    def multiply(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        def product() -> Tensor:
            output = torch.empty(len(left.data), len(right.data), dtype=dtype)
            moved = left.data.numel() + right.data.numel() + output.nbytes
            self._tracker.work(2 * left.data.numel() * len(right.data), moved, "fp8")
            return output

        return kept_whole(product)


def gather_in_fp8(arithmetic: Arithmetic, weights: Collection[Any]) -> None:
    """These arrive quantized, in FSDP's buffers."""
    allocations = {weight.allocation for weight in weights}

    def quantize(usual: Callable[..., Quantized], matrices: Any, scaling: Scaling) -> Quantized:
        if getattr(matrices, "allocation", None) not in allocations:
            return usual(matrices, scaling)
        *stack, rows, columns = matrices.shape
        tiles = (size // (step or size) for size, step in zip((rows, columns), scaling.tile, strict=True))
        scales = FakeTensor.of((*stack, *tiles), torch.uint8 if scaling.kind == "mx" else torch.float32)
        return Quantized(FakeTensor.of(matrices.shape, torch.uint8), scales, scaling)

    vars(arithmetic)["quantize"] = functools.partial(quantize, arithmetic.quantize)
    for scaling in vars(arithmetic.scheme).values():  # or its cached tables would be fake ones, for good
        size = arithmetic.scheme.alignment
        arithmetic.quantize(torch.ones(size, size), scaling).restored()


class _FakeOffloader:
    """Only notes what could be offloaded, so that one trace serves with and without."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def new_call(self) -> Callable[[Tensor], Callable[[], Tensor]]:
        self._tracker.offloadable.append(0)

        def store(tensor: Tensor) -> Callable[[], Tensor]:
            if isinstance(tensor, FakeTensor):
                tensor.allocation.move(KEPT)
                self._tracker.offloadable[-1] += tensor.nbytes
                self._tracker.send("host", tensor.nbytes)
            return lambda: tensor

        return store
