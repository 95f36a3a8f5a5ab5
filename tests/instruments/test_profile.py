import json
from collections import Counter
from unittest import mock

import pytest
import torch

from fsdp_factory import ParallelEngine, PlanError
from ..support.launch import launch
from ..support.parity import create, text_batches
from ..support.releases import needs_trainers, trainers
from ..support.switches import observed


def phases(trace):
    names = (event.get("name", "") for event in json.loads(trace.read_text())["traceEvents"])
    return Counter(name.removeprefix("fsdp_factory::") for name in names if name.startswith("fsdp_factory::"))


def _loop(path, parallel, folder, **options):
    engine = ParallelEngine.of(create(path, parallel))
    optimizer, unrelated = torch.optim.SGD(engine.model.parameters()), torch.optim.SGD([torch.zeros(1)])
    engine.profile(folder, **options)
    for step in range(1, 5):
        engine.forward_backward(text_batches(1, step)[0])
        engine.clip_grad_norm_(1.0)
        unrelated.step()
        optimizer.step()


def test_a_trace_has_the_steps_asked_for_with_their_phases(ranks, checkpoint, tmp_path):
    parallel = {"ep_size": 2, "cp_size": 2, "recompute": True}
    ranks(2).run(_loop, checkpoint("mixtral"), parallel, tmp_path / "new", skip=1, steps=2, ranks=[1])
    (trace,) = (tmp_path / "new").iterdir()
    assert trace.name.startswith("rank1.")
    batches, layers = 2 + 3, 2
    expected = {"check batches": 2, "clip": 2, "forward": batches, "backward": batches, "loss": batches}
    expected |= {"recompute": batches * layers} | dict.fromkeys(
        ["experts", "attention"], 2 * batches * layers
    )
    assert phases(trace).items() >= expected.items()
    assert phases(trace)["all-to-all"]


@pytest.mark.slow
def test_on_an_npu(ranks, checkpoint, tmp_path):
    ranks(4, "npu").run(_loop, checkpoint("llama"), {}, tmp_path)
    assert [phases(trace)["forward"] for trace in tmp_path.glob("rank0.*_ascend_pt/*/*.json")] == [3]


def _loop_with_a_failing_profiler(*args):
    with mock.patch("torch_npu.profiler.tensorboard_trace_handler"):
        _loop(*args)


@pytest.mark.slow
def test_a_trace_that_an_npu_did_not_write_is_not_claimed(ranks, checkpoint, tmp_path):
    run, *_ = ranks(4, "npu").run(observed, _loop_with_a_failing_profiler, checkpoint("llama"), {}, tmp_path)
    assert ("No trace was written" in run.log, "Wrote the trace" in run.log) == (True, False)


def _train(path, folder):
    trainer = trainers.build("trainer", path, folder / "out", {})
    ParallelEngine.of(trainer.model).profile(folder / "traces", skip=1)
    trainer.train()


@needs_trainers
def test_it_follows_a_trainer(ranks, checkpoint, tmp_path):
    ranks(2).run(_train, checkpoint("llama"), tmp_path)
    (trace,) = (tmp_path / "traces").iterdir()
    assert phases(trace).items() >= {"forward": 2, "backward": 2, "clip": 1}.items()


@pytest.mark.slow
def test_a_program_that_ends_first_writes_what_there_was(checkpoint, tmp_path):
    code = "import sys, torch, fsdp_factory as f; model = f.ModelFactory.create(sys.argv[1])"
    code += "; f.ParallelEngine.of(model).profile(sys.argv[2], skip=0); model(torch.ones(1, 4).long())"
    run = launch("-c", code, checkpoint("llama"), tmp_path)
    assert run.returncode == 0, run.stderr
    assert [phases(trace) for trace in tmp_path.iterdir()] == [{"forward": 1}]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": 0}, "steps=0"),
        ({"skip": -1}, "skip=-1"),
        ({"ranks": [2]}, "0 to 1"),
        ({"ranks": 0}, "ranks=[0]"),
        ({}, "another folder"),
    ],
)
def test_refusals_reach_all_ranks(ranks, checkpoint, tmp_path, options, words):
    (tmp_path / "file").touch()
    for message in ranks(2).refusals(PlanError, _loop, checkpoint("llama"), {}, tmp_path / "file", **options):
        assert words in message
