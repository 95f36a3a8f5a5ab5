"""Rank 0 of a cluster that is not there."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_factory.config.sizes import Grid, Sizes
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.mesh import Mesh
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
