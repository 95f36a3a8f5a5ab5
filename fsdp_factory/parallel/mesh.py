"""The ranks by named axes, and the one rule for gradients.

Three views show the same ranks, the last axis fastest. A stage is all ranks of one `pp` index.

    data     (pp, dp, cp, tp)
    dense    (pp, replica, fsdp, tp)
    experts  (pp, replica, ep_fsdp, ep)

[Note: the rule for gradients]
Every rank of a stage has a loss, and the objective is their mean; ranks that share a batch simply have equal
ones. Each collective's backward is its exact adjoint. So whatever the layout, the gradient of a weight is the
sum over the ranks that hold it, divided by the size of the stage, and no layer needs a rule of its own.
"""

import functools
import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fsdp_factory.config.sizes import Grid, Sizes
from fsdp_factory.runtime.process_groups import group_of, host_group
from fsdp_factory.runtime.ranks import together
from .collectives import Group


class Mesh:
    def __init__(self, sizes: Sizes, device: torch.device, grids: Iterable[Grid]) -> None:
        self.sizes, self.device, self.rank = sizes, device, dist.get_rank()
        self.dp_size, self.dp_rank = sizes.dp, self.rank // sizes.ranks_per_batch % sizes.dp
        self._part = functools.cache(lambda grid, axes: self.of(grid)[axes])  # slicing is slow
        self.dense = self.of(sizes.dense)
        for grid in grids:  # making groups takes all ranks, so none may be made where one could have failed
            self.of(grid)
        self.world, self.stage = self.group("pp", "dp", "cp", "tp"), self.group("dp", "cp", "tp")
        self.batch, self.cp, self.tp = self.group("cp", "tp"), self.group("cp"), self.group("tp")

    @functools.cached_property
    def hosts(self) -> Group:
        """For CPU tensors, so that no rank waits for its device. All must ask together the first time."""
        return Group(host_group(self.device) if self.stage.size > 1 else None)

    def together(self) -> AbstractContextManager[None]:
        """If the block raises on any rank, it raises on all. No rank waits for its device."""
        return (
            together(torch.device("cpu"), self.hosts.process_group) if self.hosts.size > 1 else nullcontext()
        )

    def of_each_batch(self, value: int) -> list[list[int]]:
        """Every rank's value, by data rank. It goes by way of the hosts."""
        values = torch.zeros(self.stage.size, dtype=torch.long, device="cpu")
        values[self.stage.rank] = value
        return self.hosts.all_reduce_(values).view(self.dp_size, -1).tolist()

    def group(self, *axes: str) -> Group:
        """Along adjacent axes of the data view. All ranks must ask together the first time."""
        names, sizes = zip(*self.sizes.data_axes.items(), strict=True)
        first, stop = names.index(axes[0]), names.index(axes[-1]) + 1
        size, stride, owner = math.prod(sizes[first:stop]), math.prod(sizes[stop:]), "cp" * (axes == ("cp",))
        return Group(group_of(size, stride, self.device, owner or None) if size > 1 else None)

    def of(self, grid: Grid) -> DeviceMesh:
        """This stage's dense view, or its view for experts. Axes of one rank are left out, but for FSDP's."""
        names = ("replica", "fsdp", "tp") if grid.degree == self.sizes.tp else ("replica", "ep_fsdp", "ep")
        sizes = (grid.replicas, grid.shards, grid.degree)
        axes = tuple(
            (name, size) for name, size in zip(names, sizes, strict=True) if size > 1 or "fsdp" in name
        )
        return _device_mesh(dist.group.WORLD, self.device, axes)

    def for_fsdp(self, grid: Grid) -> DeviceMesh:
        mesh = self.of(grid)
        return self._part(grid, _names(mesh)[:-1]) if grid.degree > 1 else mesh

    def for_model_parallel(self, grid: Grid) -> DeviceMesh:
        mesh = self.of(grid)
        return self._part(grid, _names(mesh)[-1:])

    def model_parallel_group(self, grid: Grid) -> Group:
        """The TP or EP group."""
        return Group(self.for_model_parallel(grid).get_group() if grid.degree > 1 else None)

    def shard_group(self, grid: Grid) -> Group:
        return Group(self.of(grid).get_group(int(grid.replicas > 1)))

    def sum_over_data_ranks(self, tensor: Tensor) -> Tensor:
        """For values on which the ranks that share a batch agree. There is no gradient.

        It runs over the stage and not over `dp`, so that ranks whose last bits differ still get one result.
        """
        total = self.stage.all_reduce_(tensor.detach().clone())
        return total.div_(self.batch.size, rounding_mode=None if total.is_floating_point() else "floor")

    def average_(self, summed_gradients: Tensor) -> None:
        """Collectives only ever sum, since HCCL can do no more. This is the one place that divides."""
        if self.stage.size > 1:
            summed_gradients.div_(self.stage.size)


@functools.lru_cache(maxsize=64)
def _device_mesh(world: object, device: torch.device, axes: tuple[tuple[str, int], ...]) -> DeviceMesh:
    names, sizes = zip(*axes, strict=True)
    groups = [
        group_of(size, math.prod(sizes[index + 1 :]), device, owner=name if name == "ep" else None)
        for index, (name, size) in enumerate(axes)
    ]
    ranks = torch.arange(dist.get_world_size(), device="cpu").view(-1, *sizes)[
        dist.get_rank() // math.prod(sizes)
    ]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=names)


def _names(mesh: DeviceMesh) -> tuple[str, ...]:
    return mesh.mesh_dim_names or ()
