"""Rank 0 of a cluster that is not there: fake process groups, and its accelerator's fused kernels."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_factory._base.scoped import overridden
from fsdp_factory.config.sizes import Grid, Sizes
from fsdp_factory.features.fusion import attention as fused_attention
from fsdp_factory.features.fusion.masks import MaskReader, Schedule, unmasked
from fsdp_factory.features.fusion.rebinding import Call
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.mesh import Mesh
from .fake_tensor import ATTENTION_BACKWARD, FakeTensor, attention_flops
from .hardware import Hardware
from .tracker import Tracker


class FakeGroup(Group):
    """Allocates as `Group` does. Every rank holds what this rank holds."""

    def __init__(self, size: int, axis: str, tracker: Tracker) -> None:
        self.process_group, self.size, self.rank = None, size, 0
        self._send = functools.partial(tracker.send, axis)

    def all_reduce_(self, tensor: Tensor, op: Any = None) -> Tensor:
        if self.size > 1:
            self._send(2 * tensor.nbytes)
        return tensor

    def ring_send_recv(self, rows: Tensor, count: int) -> Callable[[], Tensor]:
        if self.size == 1:
            return lambda: rows
        sent, received = [rows.contiguous()], rows.new_empty(count, *rows.shape[1:])
        self._send(rows.nbytes * self.size / (self.size - 1))

        def arrival() -> Tensor:
            sent.clear()
            return received

        return arrival

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        self._send(2 * tensor.nbytes)
        return tensor.clone(memory_format=torch.contiguous_format)

    def _all_gather(self, tensor: Tensor, dim: int) -> Tensor:
        self._send(self.size * tensor.nbytes)
        stacked = tensor.expand(self.size, *tensor.shape).contiguous()
        dim %= tensor.ndim
        return stacked.movedim(0, dim).clone(memory_format=torch.contiguous_format).flatten(dim, dim + 1)

    def _reduce_scatter(self, tensor: Tensor, dim: int) -> Tensor:
        self._send(tensor.nbytes)
        stacked = tensor.clone(memory_format=torch.contiguous_format)
        return stacked.narrow(dim, 0, tensor.shape[dim] // self.size).clone(
            memory_format=torch.contiguous_format
        )

    def _all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], Tensor]:
        self._send(rows.nbytes)
        rows = rows.contiguous()
        if rows.is_floating_point() or not sent[0]:
            result = rows.new_empty(sum(received), *rows.shape[1:])
        else:
            result = rows[torch.arange(sum(received)) % sent[0]]
        return lambda: (rows, result)[1]  # what is sent lives until then


class FakeMesh(Mesh):
    def __init__(self, sizes: Sizes, tracker: Tracker) -> None:
        self.sizes, self.device, self.rank = sizes, torch.device("cpu"), 0
        self.dp_size, self.dp_rank, self._tracker = sizes.dp, 0, tracker
        self.world = self.stage = Group(None)  # they exchange a few statistics
        self.tp, self.cp = FakeGroup(sizes.tp, "tp", tracker), FakeGroup(sizes.cp, "cp", tracker)
        self.batch = FakeGroup(sizes.cp * sizes.tp, "cp" if sizes.cp > 1 else "tp", tracker)

    def model_parallel_group(self, grid: Grid) -> Group:
        return self.tp if grid is self.sizes.dense else FakeGroup(grid.degree, "ep", self._tracker)

    def of_each_batch(self, value: int) -> list[list[int]]:
        return [[value]]

    def sum_over_data_ranks(self, tensor: Tensor) -> Tensor:
        return tensor.detach() * self.dp_size


@contextmanager
def ordinary_attention() -> Iterator[None]:
    """`use_flash_attn` reads values to learn a formula and a mask. Fake ones count as the usual."""
    read = fused_attention.schedule_of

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
    ):
        yield


@contextmanager
def accelerator_kernels(tracker: Tracker, hardware: Hardware) -> Iterator[None]:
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
        seconds = hardware.seconds(attention_flops(query, value, is_causal), 0, query.dtype)
        bias = None if attn_mask is None else attn_mask.to(query.dtype)
        return _FusedAttention.apply(query, key, value, bias, lambda times: tracker.work(times * seconds))

    def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(input, p, True)[0] if training and p else input

    with overridden(F, "scaled_dot_product_attention", attention), overridden(F, "dropout", dropout):
        yield


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, work: Any
    ) -> Tensor:
        output = query.new_empty(*query.transpose(-2, -3).shape[:-1], value.shape[-1]).transpose(-2, -3)
        ctx.save_for_backward(
            query, key, value, bias, output, query.new_empty(query.shape[:-1], dtype=torch.float32)
        )
        ctx.work = work
        work(1)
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
