from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fsdp_factory import PlanError
from fsdp_factory._base.compat.torch_internals import collectives_issued
from fsdp_factory.config.sizes import Grid, Sizes
from fsdp_factory.engine.build import parts_of
from fsdp_factory.parallel.mesh import Mesh
from fsdp_factory.runtime.process_groups import new_host_group
from ..support.parity import create


def _groups(path, parallel):
    mesh = parts_of(create(path, parallel)).run.mesh
    dense, experts = mesh.sizes.dense, mesh.sizes.experts
    groups = {"fsdp": mesh.shard_group(dense), "cp": mesh.cp, "ep": mesh.model_parallel_group(experts)}
    groups |= {"ep_fsdp": mesh.shard_group(experts), "data": mesh.group("dp")}
    return {axis: own.process_group and own.process_group.group_name for axis, own in groups.items()}


def test_cp_and_ep_do_not_queue_behind_fsdp(ranks, checkpoint):
    groups, _ = ranks(2).run(_groups, checkpoint("mixtral"), {"cp_size": 2, "ep_size": 2})
    assert len({groups["fsdp"], groups["cp"], groups["ep"]}) == 3


def test_other_axes_over_the_same_ranks_share_a_group(ranks, checkpoint):
    groups, *_ = ranks(4).run(_groups, checkpoint("mixtral"), {"tp_size": 2, "ep_size": 2})
    assert groups["fsdp"] == groups["ep_fsdp"] == groups["data"]


def _on_two_stages():
    mesh = Mesh(Sizes(Grid(1, 1, 2), pp=2), torch.device("cpu"), ())
    groups = {"pp": mesh.group("pp"), "stage": mesh.stage, "tp": mesh.tp, "world": mesh.world}
    members = {name: dist.get_process_group_ranks(own.process_group) for name, own in groups.items()}
    mesh.average_(gradient := mesh.stage.all_reduce_(torch.tensor(float(mesh.rank))))
    return members, mesh.dense.mesh.flatten().tolist(), mesh.dp_rank, gradient.item()


def test_the_mesh_of_two_stages(ranks):
    members = {"pp": [1, 3], "stage": [2, 3], "tp": [2, 3], "world": [0, 1, 2, 3]}
    assert ranks(4, "cpu").run(_on_two_stages)[3] == (members, [2, 3], 0, 2.5)


def _after_create(path):
    create(path, {"fsdp_size": 2, "ep_size": 2})
    backends = [dist.get_backend(group) for group in dist.distributed_c10d._world.pg_map]
    counts = zip(collectives_issued().items(), backends, strict=True)
    unused = [
        ranks for ((_, ranks), count), kind in counts if kind != "gloo" and len(ranks) > 1 and not count
    ]
    return unused, backends.count("gloo")


@pytest.mark.slow
def test_an_accelerators_communicators_and_the_hosts_groups_are_made_in_create(ranks, checkpoint):
    assert ranks(4, "npu").run(_after_create, checkpoint("mixtral")) == [([], 3)] * 4


def test_hosts_that_gloo_cannot_join_are_told_the_setting():
    with (
        mock.patch.object(dist, "new_group", side_effect=RuntimeError("Gloo connectFullMesh failed")),
        pytest.raises(PlanError, match="GLOO_SOCKET_IFNAME"),
    ):
        new_host_group(None)
