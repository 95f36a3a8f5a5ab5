from unittest import mock

import pytest
import torch.distributed as dist

from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory._base.compat.torch_internals import collectives_issued
from fsdp_factory.runtime.process_groups import new_host_group

from ..support.parity import create


def _groups(path, parallel):
    mesh = ParallelEngine.of(create(path, parallel))._stepper._mesh
    dense, experts = mesh.sizes.dense, mesh.sizes.experts
    peers = {"fsdp": mesh.shard_group(dense), "cp": mesh.cp, "ep": mesh.peers(experts)}
    peers |= {"ep_fsdp": mesh.shard_group(experts), "data": mesh.dp_group()}
    return {axis: own.group and own.group.group_name for axis, own in peers.items()}


def test_cp_and_ep_do_not_queue_behind_fsdp(ranks, checkpoint):
    groups, _ = ranks(2).run(_groups, checkpoint("mixtral"), {"cp_size": 2, "ep_size": 2})
    assert len({groups["fsdp"], groups["cp"], groups["ep"]}) == 3


def test_other_axes_over_the_same_ranks_share_a_group(ranks, checkpoint):
    groups, *_ = ranks(4).run(_groups, checkpoint("mixtral"), {"tp_size": 2, "ep_size": 2})
    assert groups["fsdp"] == groups["ep_fsdp"] == groups["data"]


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
    assert ranks(4, "npu").run(_after_create, checkpoint("mixtral")) == [([], 2)] * 4


def test_hosts_that_gloo_cannot_join_are_told_the_setting():
    with (
        mock.patch.object(dist, "new_group", side_effect=RuntimeError("Gloo connectFullMesh failed")),
        pytest.raises(PlanError, match="GLOO_SOCKET_IFNAME"),
    ):
        new_host_group(None)
