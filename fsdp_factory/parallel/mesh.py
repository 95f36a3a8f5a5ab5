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
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fsdp_factory.config.sizes import Grid, Sizes
from fsdp_factory.runtime.process_groups import HOSTS, LINKS, group_among, group_of, host_group
from fsdp_factory.runtime.ranks import together
from .collectives import Group

_HOST = torch.device("cpu")


class Mesh:
    def __init__(
        self,
        sizes: Sizes,
        device: torch.device,
        grids: Iterable[Grid],
        holders: Iterable[tuple[int, ...]] = (),
    ) -> None:
        """`holders` has the sets of PP ranks that hold some weight."""
        self.sizes, self.device, self.rank = sizes, device, dist.get_rank()
        self.pp_rank, place = divmod(self.rank, sizes.dense.world)
        self.dp_size, self.dp_rank = sizes.dp, place // (sizes.cp * sizes.tp)
        self._part = functools.cache(lambda grid, axes: self.of(grid)[axes])  # slicing is slow
        self.dense = self.of(sizes.dense)
        for grid in grids:  # making groups takes all ranks, so none may be made where one could have failed
            self.of(grid)
        self.world, self.stage = self.group("pp", "dp", "cp", "tp"), self.group("dp", "cp", "tp")
        self.batch, self.cp, self.tp = self.group("cp", "tp"), self.group("cp", owner="cp"), self.group("tp")
        self.pp, self.peers = self.group("pp"), self.group("pp", "cp", "tp")
        """`peers` share a batch, and `batch` has those of them that are in this stage."""
        links = self.group("pp", owner=LINKS)
        self.pp_links = links, links if device.type == "cpu" else self.group("pp", owner=f"{LINKS}_{HOSTS}")
        self._stage_hosts = self.stage
        if sizes.pp > 1 and device.type != "cpu":
            self._stage_hosts = self.group("dp", "cp", "tp", owner=HOSTS)
        pipelines = self._members("pp")
        self.tied = {
            own: Group(group_among(pipelines[:, list(own)], device))
            for own in sorted(set(holders))
            if len(own) > 1
        }

    @functools.cached_property
    def hosts(self) -> Group:
        """For CPU tensors, so that no rank waits for its device. All must ask together the first time."""
        return Group(host_group(self.device) if self.world.size > 1 else None)

    @property
    def stage_hosts(self) -> Group:
        """For what happens within a pass, which the other stages make at another time."""
        return self._stage_hosts if self.sizes.pp > 1 else self.hosts

    def together(self, in_stage: bool = False) -> AbstractContextManager[None]:
        """If the block raises on any rank, it raises on all. No rank waits for its device."""
        hosts = self.stage_hosts if in_stage else self.hosts
        return together(_HOST, hosts.process_group) if hosts.size > 1 else nullcontext()

    def of_each_batch(self, value: int) -> list[list[int]]:
        """The value of every rank of the stage, by data rank. It goes by way of the hosts."""
        return _of_each(self.stage_hosts, [value]).view(self.dp_size, -1).tolist()

    def of_each_rank(self, values: Sequence[int]) -> Tensor:
        return _of_each(self.hosts, values)

    def group(self, *axes: str, owner: str | None = None) -> Group:
        """Along axes of the data view. All ranks must ask together the first time."""
        members, device = self._members(*axes), _HOST if owner and owner.endswith(HOSTS) else self.device
        return Group(group_among(members, device, owner) if members.shape[1] > 1 else None)

    def _members(self, *axes: str) -> Tensor:
        """[groups, their ranks]"""
        sizes = self.sizes.data_axes
        dims = [list(sizes).index(name) for name in axes]
        ranks = torch.arange(self.sizes.world, device="cpu").view(*sizes.values())
        return ranks.movedim(dims, list(range(-len(dims), 0))).reshape(
            -1, math.prod(map(sizes.__getitem__, axes))
        )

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


def _of_each(hosts: Group, values: Sequence[int]) -> Tensor:
    table = torch.zeros(hosts.size, len(values), dtype=torch.long, device="cpu")
    table[hosts.rank] = torch.tensor(values, device="cpu")
    return hosts.all_reduce_(table)


def _names(mesh: DeviceMesh) -> tuple[str, ...]:
    return mesh.mesh_dim_names or ()
