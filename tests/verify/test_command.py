"""`verify` as users call it."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import transformers

from fsdp_factory import PlanError, Verification, verify
from fsdp_factory.toolkit.cli import main
from ..support.custom import as_remote_code
from ..support.launch import launch
from .test_faults import shift_labels_twice


@pytest.fixture
def large(tmp_path):
    """A config with no weights: 3B parameters."""
    config = transformers.Qwen3MoeConfig(num_hidden_layers=4, head_dim=128, output_router_logits=True)
    config.save_pretrained(tmp_path / "large")
    return tmp_path / "large"


@pytest.mark.slow
def test_a_cluster_layout_from_a_file_is_scaled_down(large, tmp_path):
    (file := tmp_path / "run.yaml").write_text(
        f"model: {{model_name_or_path: {large}, peft_config: {{r: 2, target_modules: [q_proj, o_proj]}}}}\n"
        "parallel: {tp_size: 4, param_dtype: bf16, recompute: true,"
        " recompute_modules: ['model.layers.{2-3}']}"
    )
    flags = ("--config", file, "--nproc", 64, "--parallel.ep_size", 16, "--max-ranks", 4, "--json")
    run = launch("-m", "fsdp_factory", "verify", *flags)
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads(run.stdout)
    assert (report["version"], report["status"]) == (1, "parity")
    assert (
        report["layout"] | {"ranks": 4, "dp": 2, "fsdp": 2, "tp": 2, "ep": 2, "ep_fsdp": 2}
        == report["layout"]
    )
    for words in ("Scaled down", "from ranks 64", "In fp32", "Shrunk from", "model.layers.{2-3}"):
        assert words in " ".join(report["notes"])


@pytest.mark.slow
@pytest.mark.slow
def test_a_pipeline_is_scaled_down_with_its_schedule(checkpoint):
    cuts = [f"model.layers.{index}" for index in range(1, 8)]
    parallel = {"pp_size": 4, "pp_schedule": "interleaved", "pp_cuts": cuts}
    path, sharing = checkpoint("qwen3", num_hidden_layers=8), {"share_prefixes": True}
    result = verify(path, parallel, sharing, nproc=4, max_ranks=2)
    assert (result.status, result.layout["pp"]) == ("parity", 2)
    assert any(check.name.startswith("shared prefixes") for check in result.checks)
    assert "With balanced cuts" in " ".join(result.notes)


def test_a_departure_ends_with_status_1(checkpoint, capsys, monkeypatch):
    def with_fault(*args, **options):
        return verify(*args, **options, setup=shift_labels_twice)

    monkeypatch.setattr("fsdp_factory.toolkit.verify.api.verify", with_fault)
    with pytest.raises(SystemExit) as ending:
        main(["verify", str(checkpoint("llama")), "--full"])
    assert ending.value.code == 1
    assert "First to depart: the loss" in capsys.readouterr().out


@pytest.mark.slow
def test_remote_code(checkpoint, tmp_path):
    path = as_remote_code(checkpoint("llama"), tmp_path / "remote")
    with pytest.raises(PlanError, match="trust_remote_code=True"):
        verify(path)
    result = verify({"model_name_or_path": path, "trust_remote_code": True}, {"tp_size": 2})
    assert (result.status, result.architecture) == ("parity", "FarForCausalLM"), result


@pytest.mark.slow
def test_a_projector_that_trains_alone_and_a_grown_vocabulary(checkpoint):
    frozen = ["*vision_tower", "*language_model", "lm_head"]
    result = verify({"model_name_or_path": checkpoint("llava"), "freeze_modules": frozen, "vocab_size": 80})
    assert result, result
    assert "New, from the seed: lm_head.weight" in " ".join(result.notes)


def test_a_model_with_nothing_to_train_or_no_head_is_refused(checkpoint):
    with pytest.raises(PlanError, match="all weights are frozen"):
        verify({"model_name_or_path": checkpoint("llama"), "freeze_modules": ["*"]})
    with pytest.raises(PlanError, match="Name a task"):
        verify({"model_name_or_path": checkpoint("llama"), "task": "base"})


@pytest.mark.slow
def test_a_class_that_a_script_registers_with_batches_of_its_own(checkpoint, tmp_path):
    script = f"""
    import torch, transformers
    from fsdp_factory import ModelRegistry, verify

    @ModelRegistry.register("mine")
    class MineForSequenceClassification(transformers.LlamaForSequenceClassification):
        def forward(self, words, labels):
            return super().forward(input_ids=words, labels=labels)

    def make_batch(index):
        return {{"words": torch.arange(3, 13).view(2, 5) + index, "labels": torch.tensor([index % 2, 1])}}

    args = {{"model_name_or_path": {str(checkpoint("llama"))!r}, "model_id": "mine"}}
    print(verify(args, full=True, make_batch=make_batch))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    run = launch(tmp_path / "script.py")
    assert run.stdout.splitlines()[-1:] == [
        "Parity: the numbers are those of plain transformers in one process."
    ], run
    assert "New, from the seed: score.weight" in run.stdout


@pytest.mark.parametrize(
    ("parallel", "options", "cause"),
    [
        ({"tp_size": 3}, {"nproc": 3}, "does not fit 32 attention heads"),
        ({"ep_size": 4}, {}, "does not divide the world size"),
        ({"tp_size": 2, "cp_size": 2}, {"nproc": 16, "max_ranks": 4}, "takes at least 8 ranks"),
        ({}, {"full": True}, "Leave out --full"),
        ({}, {"nproc": 0}, "nproc=0"),
        ({}, {"tolerance": float("nan")}, "tolerance=nan"),
        ({}, {"device": "gpu"}, "device='gpu' is unknown"),
    ],
)
def test_refusals_come_before_any_rank_starts(large, monkeypatch, parallel, options, cause):
    monkeypatch.setattr("fsdp_factory.toolkit.verify.api.WorkerPool", None)
    monkeypatch.setattr("fsdp_factory.toolkit.verify.api.available_memory", lambda: 16 * 2**30)
    with pytest.raises(PlanError, match=cause):
        verify(large, parallel, **options)


@pytest.mark.parametrize("words", [[], ["--kernels", "gpt2"], ["--kernels", "--parallel.tp_size", "2"]])
def test_the_command_wants_a_model_or_kernels(words):
    with pytest.raises(SystemExit, match=r"error: .*--kernels"):
        main(["verify", *words])


def test_a_name_cannot_steer_the_terminal():
    assert "\x1b" not in str(Verification("\x1b[2J", "Model", 1, {"ranks": 1}))


def test_no_rank_outlives_a_killed_parent():
    code = """
    import os, time
    from fsdp_factory.runtime.workers.pool import WorkerPool
    pool = WorkerPool(1)
    print(*pool.run(os.getpid), flush=True)
    pool.run(time.sleep, 600)
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(code)], stdout=subprocess.PIPE) as parent:
        rank = int(parent.stdout.readline())
        assert os.getpgid(rank)
        parent.kill()
    status, deadline = Path(f"/proc/{rank}/status"), time.monotonic() + 60
    while status.exists() and "zombie" not in status.read_text():
        assert time.monotonic() < deadline
        time.sleep(0.1)
