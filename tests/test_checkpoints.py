"""Saving and resuming in a plain loop."""

import contextlib
import errno
import io
import json
import os
import pickle
import random
import resource
import shutil
import signal
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory.training.checkpoint import saving, store
from fsdp_factory.training.checkpoint.saving import background_saver
from .support import zoo
from .support.launch import launch
from .support.loop import Loop, resumed, straight
from .support.parity import assert_identical, assert_tensors_close, create

LORA = {"r": 2, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False}
LAYOUTS = {
    "1": (1, {}),
    "fsdp2": (2, {}),
    "fsdp4": (4, {"shard_placement_fn": "shard_by_dim_1", "ignored_modules": ["*.norm"]}),
    "hsdp": (4, {"fsdp_size": 2}),
    "tp2": (4, {"tp_size": 2}),
    "tp4": (4, {"tp_size": 4}),
    "cp2": (2, {"cp_size": 2}),
    "ep2": (4, {"ep_size": 2}),
    "tp2 x ep4": (4, {"tp_size": 2, "ep_size": 4}),
    "pp2": (4, {"pp_size": 2}),
    "interleaved pp2": (2, {"pp_size": 2, "pp_schedule": "interleaved"}),
}


@pytest.mark.grid
@pytest.mark.parametrize(
    ("family", "first", "second", "model_args"),
    [
        *(("llama", "fsdp2", second, {}) for second in ("1", "fsdp4", "tp4", "cp2")),
        ("phi3", "tp4", "hsdp", {}),
        ("phi3", "cp2", "tp2", {"peft_config": LORA}),
        ("mixtral", "ep2", "tp2", {}),
        ("llama", "pp2", "tp2", {}),
        ("phi3", "tp2", "interleaved pp2", {"peft_config": LORA}),
        ("qwen3_moe", "tp2 x ep4", "ep2", {"peft_config": LORA}),
        ("gpt_oss", "hsdp", "tp2 x ep4", {}),
        ("gemma3_vision", "fsdp2", "1", {"freeze_modules": ["*.vision_tower", "*.multi_modal_projector"]}),
    ],
)
def test_resuming_on_another_layout(ranks, checkpoint, tmp_path, family, first, second, model_args):
    (before, old), (after, new), path = LAYOUTS[first], LAYOUTS[second], checkpoint(family)
    saved, expected = ranks(before).run(straight, path, old, tmp_path, **model_args)[0]
    loaded, final = ranks(after).run(resumed, path, new, tmp_path, **model_args)[-1]
    assert_identical(loaded, saved)
    torch.testing.assert_close(final["losses"], expected["losses"], rtol=2e-5, atol=0)
    assert_identical(final["counters"], expected["counters"])
    for part in ("weights", "exp_avg", "root of exp_avg_sq"):
        assert_tensors_close(final[part], expected[part])


@pytest.mark.grid
@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("parallel", [{}, {"tp_size": 2, "cp_size": 2, "param_dtype": "fp16"}])
def test_the_same_layout_resumes_bit_for_bit_with_dropout(
    ranks, checkpoint, tmp_path, parallel, asynchronous
):
    options = {"config_overrides": {"resid_pdrop": 0.2, "attn_pdrop": 0.2}}
    expected = ranks(4).run(straight, checkpoint("gpt2"), parallel, tmp_path, asynchronous, **options)
    assert_identical(ranks(4).run(resumed, checkpoint("gpt2"), parallel, tmp_path, **options), expected)


def _draws_and_scale(path, folder):
    engine = ParallelEngine.of(create(path, {"param_dtype": "fp16"}))
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(dist.get_rank())
    engine._run.scaler.update(overflowed=True)
    engine.save_checkpoint(folder)
    states = []
    for _ in range(2):
        states.append((random.random(), np.random.rand(), torch.rand(()).item(), engine._run.scaler.scale))
        engine._run.scaler.update(overflowed=True)
        assert engine.load_checkpoint(folder) is None
    return states


def test_each_ranks_generators_and_the_loss_scale_return(ranks, checkpoint, tmp_path):
    first, second = ranks(2).run(_draws_and_scale, checkpoint("llama"), tmp_path)
    assert first[0] == first[1] != second[0] == second[1]


def _save_steps(path, folder, steps, **options):
    loop = Loop(path, {})
    for step in steps:
        loop.step()
        loop.save(folder / f"step-{step}", extra=step, **options)
    background_saver().finish()


def _load(path, folder, **model_args):
    return Loop(path, {}, **model_args).load(folder)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_keep_last_touches_only_this_runs_checkpoints(ranks, checkpoint, tmp_path, asynchronous):
    pool, path = ranks(2), checkpoint("llama")
    pool.run(_save_steps, path, tmp_path, [50, "best"])
    (tmp_path / "step-1").symlink_to("step-best")
    (tmp_path / "step-50/notes.txt").write_text("mine")
    (tmp_path / "step-7/state-0123456789abcdef").mkdir(parents=True)
    pool.run(_save_steps, path, tmp_path, [8, 9, 10], keep_last=2, asynchronous=asynchronous)
    assert {folder.name for folder in tmp_path.iterdir()} == {f"step-{n}" for n in (1, 9, 10, 50, "best")}
    assert (tmp_path / "step-best" / store.MANIFEST).exists()
    assert [file.name for file in (tmp_path / "step-50").iterdir()] == ["notes.txt"]
    assert pool.run(_load, path, tmp_path) == [10, 10]


def _resume_and_save(path, folder, step):
    loop = Loop(path, {})
    resumed = loop.load(folder)
    loop.save(folder / f"step-{step}", extra=step, keep_last=2)
    return resumed, sorted(own.name for own in folder.iterdir())


def test_a_damaged_checkpoint_does_not_push_out_a_whole_one(ranks, checkpoint, tmp_path):
    pool, path = ranks(2), checkpoint("llama")
    pool.run(_save_steps, path, tmp_path, [0, 1, 2])
    file = max((tmp_path / "step-2").glob("*/model/*"), key=lambda own: own.stat().st_size)
    file.write_bytes(file.read_bytes()[::-1])
    assert pool.run(_resume_and_save, path, tmp_path, 3)[0] == (1, ["step-1", "step-2", "step-3"])
    assert pool.run(_resume_and_save, path, tmp_path, 4)[0] == (3, ["step-3", "step-4"])


@pytest.fixture(scope="module")
def two_steps(ranks, checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    ranks(2).run(_save_steps, checkpoint("llama"), folder, [1, 2])
    return folder


@pytest.fixture
def run(two_steps, tmp_path):
    return shutil.copytree(two_steps, tmp_path / "run")


def _refused_and_unchanged(path, folder, optimizer=torch.optim.AdamW, samples=32, **model_args):
    loop = Loop(path, {}, optimizer, samples, **model_args)
    before = loop.state()
    with pytest.raises(PlanError) as error:
        loop.load(folder)
    assert_identical(loop.state(), before)
    return str(error.value)


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


DAMAGES = {
    "*/model/__1_0.distcp": flip_a_bit,
    "*/optimizer/__0_0.distcp": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "*/ranks/1.pt": os.remove,
    "checkpoint.json": lambda file: file.write_text("{"),
}


@pytest.mark.parametrize("pattern", DAMAGES)
def test_damage_is_refused_by_name_or_passed_over(ranks, checkpoint, run, pattern):
    DAMAGES[pattern](file := next((run / "step-2").glob(pattern)))
    for message in ranks(2).run(_refused_and_unchanged, checkpoint("llama"), run / "step-2"):
        assert "is damaged" in message
        assert file.name in message
    assert ranks(2).run(_load, checkpoint("llama"), run) == [1, 1]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3", {}, "is of a LlamaForCausalLM, and this is a Qwen3ForCausalLM"),
        ("llama", {"vocab_size": 70}, "has another shape for model.embed_tokens.weight"),
        ("llama", {"peft_config": LORA}, "is another model's: it lacks"),
        ("llama", {"optimizer": torch.optim.Adam}, "optimizer is AdamW, and this one Adam"),
        ("llama", {"samples": 30}, "samples=32, and this loader 30"),
    ],
)
def test_a_foreign_checkpoint_is_refused(ranks, checkpoint, two_steps, family, changes, cause):
    assert cause in ranks(2).run(_refused_and_unchanged, checkpoint(family), two_steps, **changes)[1]


def test_an_adapter_of_another_scale_is_refused(ranks, checkpoint, tmp_path):
    ranks(2).run(straight, checkpoint("llama"), {}, tmp_path, peft_config=LORA)
    config = LORA | {"lora_alpha": 4}
    assert (
        "lora_alpha=2"
        in ranks(2).run(_refused_and_unchanged, checkpoint("llama"), tmp_path, peft_config=config)[0]
    )


def rewrite(folder, name, data):
    """As someone would who knows the format."""
    manifest = json.loads((folder / store.MANIFEST).read_text())
    (file := folder / manifest["state"] / name).write_bytes(data)
    manifest["files"][name] = store.Digest.of(file).model_dump()
    (folder / store.MANIFEST).write_text(json.dumps(manifest))


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["model/.metadata", "values.pt"])
def test_loading_runs_no_code(ranks, checkpoint, run, name):
    rewrite(run / "step-2", name, pickle.dumps(Touch(run / "ran"), protocol=2))
    assert name in ranks(2).run(_refused_and_unchanged, checkpoint("llama"), run / "step-2")[0]
    assert not (run / "ran").exists()


def test_what_is_no_checkpoint_of_this_release(ranks, checkpoint, run):
    manifest = run / "step-2" / store.MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    (run / "step-1" / store.MANIFEST).unlink()
    causes = {
        run: "format version 3",
        run / "step-1": "did not finish",
        checkpoint("llama"): "model_name_or_path",
    }
    for folder, cause in causes.items():
        assert cause in ranks(2).run(_refused_and_unchanged, checkpoint("llama"), folder)[1]


def _save_badly(path, folder, fault):
    loop = Loop(path, {}, torch.optim.Adafactor if fault == "factored" else torch.optim.AdamW)
    if fault == "factored":
        parameter = next(loop.engine.model.parameters())
        loop.optimizer.state[parameter]["row_var"] = torch.ones(3, 1) * torch.distributed.get_rank()
    options = {"extra": {"extra": random.Random()}, "unnumbered": {"keep_last": 1}}.get(fault, {})
    loop.save(folder / (f"rank-{dist.get_rank()}" if fault == "paths" else "last"), **options)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("extra", "extra cannot be saved"),
        ("unnumbered", "keep_last needs numbered folders"),
        ("paths", "all ranks need the same arguments"),
        ("factored", "row_var for each rank by itself"),
    ],
)
def test_bad_saves_are_refused_before_anything_is_written(ranks, checkpoint, tmp_path, fault, cause):
    assert cause in ranks(2).refusals(PlanError, _save_badly, checkpoint("llama"), tmp_path, fault)[1]
    assert not list(tmp_path.iterdir())


def _save_on_a_full_disk(path, folder, limit, asynchronous):
    loop, limits = Loop(path, {}), resource.getrlimit(resource.RLIMIT_FSIZE)
    loop.step()
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):  # noqa: PT012
            loop.save(folder, extra="lost", asynchronous=asynchronous)
            loop.load(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return loop.load(folder)


@pytest.mark.parametrize(("limit", "asynchronous"), [(1000, False), (30000, False), (90000, True)])
def test_a_full_disk_on_one_rank_leaves_the_previous_save(ranks, checkpoint, run, limit, asynchronous):
    before = sorted(run.rglob("*"))
    assert ranks(2).run(_save_on_a_full_disk, checkpoint("llama"), run / "step-2", limit, asynchronous) == [
        2,
        2,
    ]
    assert sorted(run.rglob("*")) == before


def _handle_a_failed_save(path, folder):
    loop = Loop(path, {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "commit", lambda *_: 1 / 0)
        assert "division" in str(loop.save(folder, asynchronous=True).exception())
    loop.save(folder, extra={"rate": np.float32(0.5)})
    return loop.load(folder)


def test_an_error_that_was_handled_is_not_raised_again(ranks, checkpoint, tmp_path):
    assert ranks(2).run(_handle_a_failed_save, checkpoint("llama"), tmp_path) == [{"rate": 0.5}] * 2


def _load_with_another_activation(path, folder):
    with contextlib.redirect_stderr(io.StringIO()) as output:
        Loop(path, {}, config_overrides={"hidden_act": "relu"}).load(folder)
    return output.getvalue()


def test_a_changed_config_is_pointed_out(ranks, checkpoint, two_steps):
    assert (
        "in hidden_act ('relu', was 'silu')."
        in ranks(2).run(_load_with_another_activation, checkpoint("llama"), two_steps)[0]
    )


def _train_while_saving(path, folder):
    loop, may_write, write = Loop(path, {}), threading.Event(), saving.write_tensors
    loop.step()
    before = loop.state()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "write_tensors", lambda *args: may_write.wait(60) and write(*args))
        future = loop.save(folder, asynchronous=True)
        loop.step()
        assert not future.done()
        may_write.set()
        future.result()
    loop.load(folder)
    assert_identical(loop.state(), before)


def test_training_goes_on_during_an_asynchronous_save(ranks, checkpoint, tmp_path):
    ranks(2).run(_train_while_saving, checkpoint("llama"), tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_own_tools_read_the_weights(ranks, checkpoint, tmp_path):
    ranks(4).run(_save_untrained, checkpoint("phi3"), tmp_path)
    dcp_to_torch_save(next(tmp_path.glob("*/model")), tmp_path / "whole.pt")
    assert_identical(torch.load(tmp_path / "whole.pt"), dict(zoo.plain(checkpoint("phi3")).state_dict()))


def _save_untrained(path, folder):
    ParallelEngine.of(create(path, {"tp_size": 4})).save_checkpoint(folder)


@pytest.mark.slow
def test_a_script_may_end_while_it_saves(checkpoint, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys, fsdp_factory as f\n"
        "model = f.ModelFactory.create({'model_name_or_path': sys.argv[1]})\n"
        "f.ParallelEngine.of(model).save_checkpoint(sys.argv[2], asynchronous=True)\n"
    )
    run = launch(script, checkpoint("llama"), tmp_path / "last", ranks=2)
    assert run.returncode == 0, run.stderr
    assert (tmp_path / "last" / store.MANIFEST).exists()


@pytest.mark.slow
def test_a_script_whose_last_save_fails_does_not_end_well(checkpoint, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys, fsdp_factory as f\n"
        "from fsdp_factory.training.checkpoint import store\n"
        "store.commit = divmod\n"
        "model = f.ModelFactory.create({'model_name_or_path': sys.argv[1]})\n"
        "(log := open(sys.argv[2] + '.log', 'w')).write('kept')\n"
        "f.ParallelEngine.of(model).save_checkpoint(sys.argv[2], asynchronous=True)\n"
    )
    run = launch(script, checkpoint("llama"), tmp_path / "last")
    assert run.returncode == 1
    assert "The last asynchronous checkpoint was not saved: unsupported operand" in run.stderr
    assert (tmp_path / "last.log").read_text() == "kept"
