"""What `test_hosts` runs under torchrun: `-m tests.faults.on_hosts FUNCTION ARGUMENTS`."""

import itertools
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fsdp_factory import ParallelEngine
from ..support import hub
from ..support.loop import Loop, resumed, straight
from ..support.parity import create, lean_step, text_batches


def train_and_save(local, shared):
    source = {"cache_dir": Path(local, "cache")}
    results = {
        "step": lean_step(hub.NAME, text_batches(2), {"tp_size": 2, "ep_size": 4}, **source),
        "straight": straight(hub.NAME, {"fsdp_size": 2}, Path(shared, "checkpoint"), **source),
        "resumed": resumed(hub.NAME, {"cp_size": 2}, Path(shared, "checkpoint"), **source),
    }
    loop = Loop(hub.NAME, {}, **source)
    with pytest.raises(OSError, match="All ranks must save to one shared file system"):
        loop.save(Path(local, "checkpoint"))
    loop.engine.model.save_pretrained(Path(local, "model"))
    torch.save(results, Path(shared, f"results-{dist.get_rank()}"))


def train_for_good(path):
    engine = ParallelEngine.of(create(path))
    engine.forward_backward(batches := text_batches(2)[engine.dp_rank])  # the first is slow
    engine = ParallelEngine.of(create(path, {"timeout": 10}))
    for step in itertools.count():
        engine.forward_backward(batches)
        print(f"step {step}", flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
