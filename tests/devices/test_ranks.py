import pytest
import torch
import torch.distributed as dist

from fsdp_factory import PlanError
from fsdp_factory.devices import ranks as ranks_module
from fsdp_factory.devices.ranks import together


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
        monkeypatch.setattr(ranks_module, "current_watch", lambda: None)
        monkeypatch.setattr(ranks_module.atexit, "register", lambda _: None)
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
