"""What travels between the kernel and the ranks."""

import os
import threading

import pytest
import torch

from fsdp_factory import PlanError, RankError, Ranks
from ..support import zoo
from ..support.launch import STAND_IN
from ..support.parity import assert_identical, assert_tensors_close, reference_step, text_batches

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "parallel"),
    [("llama", {}), ("phi3", {"tp_size": 2}), ("gpt2", {"tp_size": 2}), ("mixtral", {"ep_size": 2})],
)
def test_sharded_tensors_arrive_whole(two, checkpoint, family, parallel):
    path, batches = checkpoint(family), text_batches(1 if "tp_size" in parallel else 2)
    two.push(path=path, parallel=parallel, batches=batches)
    two.run("""
model = parity.create(path, parallel)
engine = ParallelEngine.of(model)
engine.forward_backward(batches[engine.dp_rank])
engine.clip_grad_norm_(0.05)
state = model.state_dict()
gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
doubled = {name: 2 * gradient for name, gradient in gradients.items()}
""")
    plain = zoo.plain(path)
    assert_identical(two.pull("state"), plain.state_dict())
    expected = reference_step(plain, batches).gradients
    assert_tensors_close(two.pull("gradients"), expected)
    assert_tensors_close(two.pull("doubled"), {name: 2 * gradient for name, gradient in expected.items()})


def test_what_cannot_be_made_whole_is_refused(two, checkpoint):
    two.push(path=checkpoint("phi3"))
    two.run("""
model = parity.create(path, {"tp_size": 2})
turned = model.model.layers[0].self_attn.qkv_proj.weight.T
if rank == 0:
    lonely, plain = model.lm_head.weight, [1, torch.ones(2)]
""")
    for name, words in [
        ("model", "state_dict"),
        ("lonely", "rank 1 finished without"),
        ("modle", "Did you mean 'model'"),
    ]:
        with pytest.raises(RankError, match=words) as caught:
            two.pull(name)
        assert not caught.value.needs_restart
    assert_identical(two.pull("plain"), [1, torch.ones(2)])
    fused = zoo.plain(checkpoint("phi3")).model.layers[0].self_attn.qkv_proj.weight
    assert_identical(two.pull("turned"), fused.detach().T)


def test_functions_and_classes_of_either_side_travel(two):
    def place(base, step):
        return base + step * int(os.environ["RANK"])

    assert two.call(place, 10, step=5) == [10, 15]
    with pytest.raises(RankError, match=r"(?s)on rank 1.*ZeroDivisionError") as caught:
        two.call(lambda: 1 / (1 - int(os.environ["RANK"])))
    assert caught.value.ranks == (1,)
    two.push(large=torch.arange(4_000_000), place=place)
    two.run("class Box:\n    def get(self):\n        return self.value")
    two.run("box = Box()\nbox.value = large + place(1, 0)")
    assert_identical(two.pull("box").get(), torch.arange(4_000_000) + 1)
    with pytest.raises(PlanError, match="cannot be sent"):
        two.push(lock=threading.Lock())


def test_a_script_runs_as_it_is(two, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import argparse, sys, torch.distributed as dist\n"
        "argparse.ArgumentParser().parse_args()\n"
        "dist.init_process_group('gloo')\n"
        "print('as rank', dist.get_rank())\n"
        "dist.destroy_process_group()\n"
        "sys.exit(0)\n"
    )
    for code in (script.read_text(), f"%run {script}"):
        two.run(code)
        assert two.output(1) == "as rank 1\n"
    two.run("dist.barrier()")
    script.write_text("raise KeyError('in a script')")
    with pytest.raises(RankError, match="in a script"):
        two.run(f"%run {script}")


@pytest.mark.parametrize(
    ("size", "device", "words"), [(0, None, "at least 1"), (10**6, None, "memory"), (2, "tpu", "choose from")]
)
def test_bad_starts_are_refused(size, device, words):
    with pytest.raises(PlanError, match=words):
        Ranks(size, device)


def test_ranks_take_the_accelerator_and_stop_in_good_order(monkeypatch, checkpoint, tmp_path):
    monkeypatch.syspath_prepend(STAND_IN)
    with Ranks(2) as ranks:
        assert [own.device for own in ranks.status().ranks] == ["npu:0", "npu:1"]
        ranks.push(path=checkpoint("llama"), file=tmp_path / "late")
        ranks.run("from tests.support import parity\nweight = parity.create(path).lm_head.weight")
        with pytest.raises(RankError, match="in step"):
            ranks.run("1 / 0")
        assert_identical(ranks.pull("weight"), zoo.plain(checkpoint("llama")).lm_head.weight)
        ranks.run("import threading\nthreading.Timer(1, file.touch).start()")
    assert (tmp_path / "late").exists()
    assert {own.state for own in ranks.status().ranks} == {"ended"}
    with pytest.raises(RankError, match="were stopped"):
        ranks.run("1")
