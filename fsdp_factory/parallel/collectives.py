"""Collectives on plain tensors. The backward of each is its exact adjoint; `mesh.py` says why."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fsdp_factory._base.compat.torch_backports import all_gather_single, reduce_scatter_single
from fsdp_factory._base.phases import phase
from .placement import Split

LinearMap = Callable[[Tensor], Tensor]
Arrival = Callable[[], Tensor]
"""Waits for a transfer, and returns what it brought."""
_CACHED = 2**16
"""Entries that are summed at a time, so that their casts stay in the processor's cache."""


class Group:
    """A process group, or with None, this rank alone. `rank` counts within it."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.process_group = group
        self.size, self.rank = (group.size(), group.rank()) if group else (1, 0)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums over the group. Backward is an all-reduce too."""
        return self._apply(tensor, self._all_reduce, self._all_reduce)

    def all_reduce_(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """In place, with no gradient."""
        if self.size > 1:
            dist.all_reduce(tensor, op, group=self.process_group)
        return tensor

    def all_gather(self, tensor: Tensor, dim: int, total: int | None = None) -> Tensor:
        """Concatenates the ranks' tensors along `dim`. Backward is a reduce-scatter.

        With `total`, they are the uneven `chunk_ranges` of that many entries.
        """
        if total is None:
            return self._apply(
                tensor, lambda t: self._all_gather(t, dim), lambda t: self._reduce_scatter(t, dim)
            )
        joined = self.all_gather(padded(tensor, dim, -(-total // self.size)), dim)
        return joined if joined.shape[dim] == total else joined.narrow(dim, 0, total).contiguous()

    def all_gather_split(self, tensor: Tensor, split: Split, dim: int | None = None) -> Tensor:
        """Puts the ranks' runs in their places. Of a run that several hold, the first one's counts."""
        dim, widest = split.dim if dim is None else dim, max(map(split.size, range(self.size)))
        stacked = self.all_gather(padded(tensor, dim, widest)[None], 0)
        runs = {
            run.start: stacked[rank].narrow(dim, offset, len(run))
            for rank in reversed(range(self.size))
            for run, offset in split.placed(rank)
            if run
        }
        return torch.cat([runs[start] for start in sorted(runs)], dim)

    def reduce_scatter(self, tensor: Tensor, dim: int) -> Tensor:
        """Sums over the group, and returns this rank's shard along `dim`. Backward is an all-gather.

        `dim` is zero-padded to a multiple of the group's size.
        """
        tensor = padded(tensor, dim, -(-tensor.shape[dim] // self.size) * self.size)
        return self._apply(tensor, lambda t: self._reduce_scatter(t, dim), lambda t: self._all_gather(t, dim))

    def shard(self, tensor: Tensor, dim: int) -> Tensor:
        """This rank's equal, zero-padded shard of a tensor that all have. Neither pass communicates."""
        size = -(-tensor.shape[dim] // self.size)
        return padded(tensor, dim, size * self.size).narrow(dim, self.rank * size, size).clone()

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Sends `sent[i]` rows to rank i, and returns `received[i]` from each. Backward swaps the two."""
        return self.start_all_to_all(rows, sent, received)()

    def start_all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Arrival:
        """What is computed before the arrival is awaited overlaps with the transfer, in backward too."""
        if self.size == 1:
            return lambda: rows
        transfer = _Transfer(
            lambda t: self._all_to_all(t, sent, received), lambda t: self._all_to_all(t, received, sent)
        )
        return functools.partial(_Wait.apply, _Start.apply(rows, transfer), transfer)

    def ring_send_recv(self, rows: Tensor, count: int) -> Arrival:
        """Starts sending to the next rank in a ring, and receiving `count` rows from the one before.

        There is no gradient.
        """
        if self.size == 1:
            return lambda: rows
        sent, received = rows.contiguous(), rows.new_empty(count, *rows.shape[1:])
        # One value stands in for none, so that all ranks count alike: that is how a late one is found.
        ends = ((dist.isend, sent, self.rank + 1), (dist.irecv, received, self.rank - 1))
        transfers = [
            dist.P2POp(
                start,
                t if t.numel() else t.new_zeros(1),
                group=self.process_group,
                group_peer=rank % self.size,
            )
            for start, t, rank in ends
        ]
        requests = dist.batch_isend_irecv(transfers)

        def arrival() -> Tensor:
            for request in requests:
                request.wait()
            transfers.clear()  # they kept what is sent alive until now
            return received

        return arrival

    def _apply(self, tensor: Tensor, forward: LinearMap, adjoint: LinearMap) -> Tensor:
        return tensor if self.size == 1 else _Collective.apply(tensor, forward, adjoint)

    @phase("all-reduce")
    def _all_reduce(self, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.process_group)
        return total

    @phase("all-gather")
    def _all_gather(self, tensor: Tensor, dim: int) -> Tensor:
        joined = tensor.new_empty(self.size * len(tensor), *tensor.shape[1:])
        all_gather_single(joined.view(-1), tensor.contiguous().view(-1), self.process_group)
        return torch.cat(joined.tensor_split(self.size), dim) if dim % tensor.ndim else joined

    @phase("reduce-scatter")
    def _reduce_scatter(self, tensor: Tensor, dim: int) -> Tensor:
        stacked = torch.stack(tensor.chunk(self.size, dim))
        own = tensor.new_empty(stacked.shape[1:])
        reduce_scatter(own.view(-1), stacked.view(-1), self.process_group)
        return own

    @phase("all-to-all")
    def _all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Arrival:
        result = rows.new_empty(sum(received), *rows.shape[1:])
        work = dist.all_to_all_single(
            result, rows.contiguous(), list(received), list(sent), group=self.process_group, async_op=True
        )

        @phase("all-to-all")
        def arrival() -> Tensor:
            work.wait()
            return result

        return arrival


def reduce_scatter(own: Tensor, unsharded: Tensor, group: dist.ProcessGroup | None) -> None:
    """gloo's own sends twice as much. Both are flat, and on the CPU `own` may have a finer dtype."""
    if not unsharded.is_cpu:
        reduce_scatter_single(own, unsharded, group)
        return
    dist.all_to_all_single(parts := torch.empty_like(unsharded), unsharded, group=group)
    rows = parts.view(dist.get_world_size(group), len(own))
    for start in range(0, len(own), _CACHED):
        torch.sum(rows[:, start : start + _CACHED], 0, dtype=own.dtype, out=own[start : start + _CACHED])


def padded(tensor: Tensor, dim: int, size: int, start: int = 0) -> Tensor:
    """With zeros, of which `start` come first."""
    if tensor.shape[dim] == size:
        return tensor
    return F.pad(
        tensor, (0, 0) * (tensor.ndim - 1 - dim % tensor.ndim) + (start, size - start - tensor.shape[dim])
    )


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: LinearMap, adjoint: LinearMap) -> Tensor:
        ctx.adjoint = adjoint
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(grad), None, None


@dataclass
class _Transfer:
    forward: Callable[[Tensor], Arrival]
    adjoint: Callable[[Tensor], Arrival]
    arrival: Arrival | None = None

    def wait(self) -> Tensor:
        arrival, self.arrival = self.arrival, None
        assert arrival is not None
        return arrival()


class _Start(torch.autograd.Function):
    """An empty tensor ties it to its `_Wait`. In backward the two swap their roles."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer, transfer.arrival = transfer, transfer.forward(tensor)
        return tensor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.wait(), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.transfer.arrival = ctx.transfer.adjoint(grad)
        return grad.new_empty(0), None
