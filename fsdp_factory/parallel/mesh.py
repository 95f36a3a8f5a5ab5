"""The ranks as meshes, and the one rule for gradients.

Every rank has a loss, and the objective is their mean over the world; ranks that share a batch simply have
equal ones. Each collective's backward is its exact adjoint. So whatever the layout, the gradient of a weight
is the sum over the ranks that hold it, divided by the world size, and no layer needs a rule of its own.
"""

import functools
import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fsdp_factory.config.sizes import Grid, Sizes
from fsdp_factory.runtime.process_groups import group_of

from .collectives import Group


class Mesh:
    def __init__(self, sizes: Sizes, device: torch.device, grids: Iterable[Grid]) -> None:
        self.sizes, self.device, self.rank = sizes, device, dist.get_rank()
        self.dp_size, self.dp_rank = sizes.dp, self.rank // sizes.ranks_per_batch
        self.dense = self.of(sizes.dense)
        for grid in grids:  # making groups takes all ranks, so none may be made where one could have failed
            self.of(grid)
        self.stage = Group(dist.group.WORLD)
        self.batch, self.cp = self.group(sizes.dense), Group(None)
        """The ranks that share this one's batch, and those of them that have other tokens of it."""
        if sizes.cp > 1:
            self.batch = Group(group_of(sizes.ranks_per_batch, 1, device))
            self.cp = Group(group_of(sizes.cp, sizes.tp, device, owner="cp"))

    def of(self, grid: Grid) -> DeviceMesh:
        """Axes of one rank are left out, but for FSDP's own."""
        names = ("replica", "fsdp", "tp") if grid.degree == self.sizes.tp else ("replica", "ep_fsdp", "ep")
        sizes = (grid.replicas, grid.shards, grid.degree)
        axes = tuple(
            (name, size) for name, size in zip(names, sizes, strict=True) if size > 1 or "fsdp" in name
        )
        return _device_mesh(dist.group.WORLD, self.device, axes)

    def for_fsdp(self, grid: Grid) -> DeviceMesh:
        mesh = self.of(grid)
        return mesh[_names(mesh)[:-1]] if grid.degree > 1 else mesh

    def for_model_parallel(self, grid: Grid) -> DeviceMesh:
        mesh = self.of(grid)
        return mesh[_names(mesh)[-1]]

    def group(self, grid: Grid) -> Group:
        """The ranks that hold the other slices of a weight."""
        return Group(self.for_model_parallel(grid).get_group() if grid.degree > 1 else None)

    def shard_group(self, grid: Grid) -> Group:
        return Group(self.of(grid).get_group(int(grid.replicas > 1)))

    def dp_group(self) -> Group:
        """One rank for each batch. All ranks must ask together."""
        size, stride = self.dp_size, self.sizes.ranks_per_batch
        return Group(group_of(size, stride, self.device) if size > 1 else None)

    def sum_over_data_ranks(self, tensor: Tensor) -> Tensor:
        """For values on which the ranks that share a batch agree."""
        total = tensor.detach().clone()
        dist.all_reduce(total)
        rounding = None if total.is_floating_point() else "floor"
        return total.div_(self.sizes.ranks_per_batch, rounding_mode=rounding)

    def average_(self, summed_gradients: Tensor) -> None:
        """Collectives only ever sum, since HCCL can do no more. This is the one place that divides."""
        if self.sizes.world > 1:
            summed_gradients.div_(self.sizes.world)


@functools.lru_cache(maxsize=64)
def _device_mesh(world: object, device: torch.device, axes: tuple[tuple[str, int], ...]) -> DeviceMesh:
    names, sizes = zip(*axes, strict=True)
    groups = [
        group_of(size, math.prod(sizes[index + 1 :]), device, owner=name if name == "ep" else None)
        for index, (name, size) in enumerate(axes)
    ]
    ranks = torch.arange(math.prod(sizes), device="cpu").view(sizes)
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=names)


def _names(mesh: DeviceMesh) -> tuple[str, ...]:
    return mesh.mesh_dim_names or ()
