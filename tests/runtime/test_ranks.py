import re
import time
from contextlib import closing
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fsdp_factory import PlanError, factory
from fsdp_factory.runtime import ranks as ranks_module
from fsdp_factory.runtime.ranks import together
from ..support.launch import STAND_IN, launch
from ..support.parity import create
from ..support.ranks import Ranks


def _fail_on_the_last_rank(kind):
    with together(torch.device("cpu")):
        if dist.get_rank() == dist.get_world_size() - 1:
            raise kind("the real cause")


@pytest.mark.parametrize(
    ("kind", "seen_as"), [(PlanError, PlanError), (PermissionError, OSError), (KeyError, Exception)]
)
def test_no_rank_fails_alone(ranks, kind, seen_as):
    messages = ranks(3).refusals(seen_as, _fail_on_the_last_rank, kind)
    assert all("the real cause" in message for message in messages)
    assert all("on rank 2" in message for message in messages[:2])


@pytest.fixture
def accelerator(monkeypatch):
    """Pretends that there are four devices of a kind, and records what is done with them."""
    calls = []

    def pretend(kind, local_rank):
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
        monkeypatch.setenv("WORLD_SIZE", "8")
        monkeypatch.setattr(
            torch.accelerator, "current_accelerator", lambda check_available: torch.device(kind)
        )
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch.accelerator, "set_device_index", calls.append)
        monkeypatch.setattr(ranks_module, "start_group", lambda backend, timeout: calls.append(backend))
        monkeypatch.setattr(ranks_module, "current_watchdog", lambda: None)
        monkeypatch.setattr(ranks_module, "_leave_at_exit", lambda _: None)
        return calls

    return pretend


@pytest.mark.parametrize(
    ("kind", "device", "calls"), [("cuda", "cuda:3", [3, "nccl"]), ("mps", "cpu", ["gloo"])]
)
def test_device_and_backend_are_found(accelerator, kind, device, calls):
    recorded = accelerator(kind, local_rank=3)
    assert (ranks_module.join_ranks(), recorded) == (torch.device(device), calls)


def test_more_ranks_than_devices(accelerator):
    accelerator("cuda", local_rank=4)
    with pytest.raises(PlanError, match="has 4 cuda devices"):
        ranks_module.join_ranks()


def test_a_gloo_group_that_idles_the_gpus_draws_a_warning(accelerator, monkeypatch, caplog):
    accelerator("cuda", local_rank=0)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cpu:gloo,cuda:gloo")
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist, "get_backend", lambda: "gloo")
    assert ranks_module.join_ranks().type == "cpu"
    assert "Start it with 'nccl'" in caplog.text


LEAVING = """
import sys, time, torch, torch.distributed as dist
from fsdp_factory.runtime import ranks
dist.destroy_process_group = lambda: print("destroying", flush=True) or time.sleep(3600)
ranks._LEAVING_SECONDS = 1
ranks.join_ranks()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("end", "output"), [("1 / 0", ""), ("sys.exit(1)", "destroying\n")])
def test_a_rank_that_fails_alone_does_not_wait_for_the_others(end, output):
    run = launch("-c", LEAVING + end, PYTHONPATH=STAND_IN)
    printed = re.sub(r"\[Gloo\].*\n", "", run.stdout)  # torch 2.10 announces each group
    assert (run.returncode, printed) == (1, output), run.stderr


def _create_with_a_late_download(path):
    fetch = factory.obtain_weights
    create(path)  # the first call imports much, and the ranks take unequally long over it

    def late(*args):
        time.sleep(7 * dist.get_rank())
        return fetch(*args)

    with mock.patch.object(factory, "obtain_weights", late):
        create(path, {"timeout": 2})


@pytest.mark.slow
def test_on_an_accelerator_a_download_may_outlast_the_timeout(checkpoint):
    with closing(Ranks(2, "npu")) as pool:
        pool.run(_create_with_a_late_download, checkpoint("llama"))
