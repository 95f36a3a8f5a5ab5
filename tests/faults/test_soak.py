"""What a process holds must not grow with time."""

import gc
import weakref
from contextlib import closing

import psutil
import pytest
import torch

from fsdp_factory import ParallelEngine, StepMeter
from fsdp_factory.runtime.device import return_free_memory
from ..support.loop import Loop
from ..support.parity import create, text_batches
from ..support.ranks import Ranks

pytestmark = pytest.mark.slow
MIB = 2**20


def holdings():
    gc.collect()
    return_free_memory()
    process = psutil.Process()
    return {
        "bytes": process.memory_info().rss,
        "objects": len(gc.get_objects()),
        "threads": process.num_threads(),
        "files": process.num_fds(),
    }


def assert_flat(early, late):
    print(early, late)
    assert late["bytes"] - early["bytes"] < 4 * MIB
    assert late["objects"] - early["objects"] < 300  # under one for each step
    assert late["threads"] <= early["threads"]
    assert late["files"] <= early["files"]


def _train(path, parallel, folder):
    gc.set_threshold(700)  # as in a user's process
    loop, seen = Loop(path, parallel), []
    model, meter = loop.engine.model, StepMeter(loop.engine.model, peak_tflops=1)
    (held_out,) = text_batches(loop.engine.dp_size, 1)[loop.engine.dp_rank]
    for step in range(1, 501):
        loop.step()
        if step % 10 == 0:
            with torch.no_grad():
                assert model.eval()(**held_out).loss.isfinite()
            model.train()
            meter.read()
        if step % 25 == 0:
            loop.save(folder / f"step-{step}", keep_last=2, asynchronous=step % 50 > 0)
        if step % 50 == 0:
            model.save_pretrained(folder / "model")
        if step in (100, 500):
            seen.append(holdings())
    return seen


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "parallel"),
    [("mixtral", {"ep_size": 2, "recompute": True}), ("llama", {"cp_size": 2})],
    ids=str,
)
def test_500_steps_with_saves_and_evaluations(checkpoint, tmp_path, family, parallel):
    with closing(Ranks(2)) as pool:
        for early, late in pool.run(_train, checkpoint(family), parallel, tmp_path):
            assert_flat(early, late)


def _create_often(path):
    layouts, seen, models = [{}, {"tp_size": 2}, {"ep_size": 2}, {"cp_size": 2, "fsdp_size": 1}], [], []
    for turn in range(52):
        engine = ParallelEngine.of(create(path, layouts[turn % 4]))
        engine.forward_backward(text_batches(engine.dp_size)[engine.dp_rank])
        models.append(weakref.ref(engine.model))
        del engine
        if turn in (31, 51):  # torch keeps the last 2,000 collectives, which takes 27 turns to fill
            seen.append(holdings())
    return *seen, sum(model() is not None for model in models)


def test_20_more_calls_of_create(checkpoint):
    with closing(Ranks(2)) as pool:
        for early, late, alive in pool.run(_create_often, checkpoint("mixtral")):
            assert alive == 0
            assert_flat(early, late)
