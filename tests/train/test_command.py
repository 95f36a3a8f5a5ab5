"""The command in processes of its own."""

import re
import signal
import subprocess
import sys

import pytest

from ..support.launch import ROOT, launch, wait_for
from .support import RunFile, alpaca, write_rows

pytestmark = pytest.mark.slow
TRAIN = ("-m", "fsdp_factory", "train")


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.long)])
def test_a_kill_and_a_rerun_give_the_same_losses(ranks, chat_model, tmp_path, number):
    steps = 40 if number == signal.SIGKILL else 300  # a SIGTERM takes effect after three seconds
    training = {"global_batch_size": 4, "max_steps": steps, "save_steps": 7, "lr": 1e-4}
    file = RunFile(
        tmp_path, chat_model(), {"dataset": write_rows(tmp_path / "a.jsonl", alpaca(30))}, training
    )
    with (log := tmp_path / "log").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *TRAIN, file.path, "--nproc=2", *file.flags()], stderr=output
        )
    wait_for("step 9/", log, process)
    process.send_signal(number)
    assert process.wait() in (-signal.SIGKILL, 128 + signal.SIGTERM)
    assert len(file.column()) < steps

    rerun = launch(*TRAIN, file.path, *file.flags(parallel__cp_size=2), ranks=2)
    assert rerun.returncode == 0, rerun.stderr
    assert "step 1/" not in rerun.stderr
    assert all(word in rerun.stderr for word in (f"step {steps}/{steps}, loss ", "tokens/s, MFU ", " left"))
    assert file.column(key="step") == list(range(1, steps + 1))
    assert file.column() == pytest.approx(file.train(ranks(1), "whole"), rel=2e-5)


def test_a_refusal_is_said_once_and_leaves_nothing(chat_model, tmp_path):
    file = RunFile(tmp_path, chat_model(), {"dataset": write_rows(tmp_path / "a.jsonl", [*alpaca(2), {}])})
    run = launch(*TRAIN, file.path, "--nproc", 2, *file.flags())
    assert run.returncode == 1
    assert run.stderr.count("a.jsonl, line 3: there is no column") == 1
    assert "Traceback" not in run.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.long
@pytest.mark.real
def test_the_readmes_example_learns(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    run = launch(*TRAIN, "examples/lighthouse.yaml", "--nproc", 2, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    losses = RunFile(tmp_path, "", {}).column("out/lighthouse")
    assert losses[-1] < losses[0] / 4


@pytest.mark.real
def test_the_manuals_file_runs(ranks, workplace):
    [text] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/run-files.md").read_text(), re.DOTALL)
    file = RunFile(workplace, "", {})
    file.path.write_text(text.replace("examples/", f"{ROOT}/examples/"))
    model = workplace / "HuggingFaceTB/SmolLM2-135M-Instruct"
    tiny = {"model__model_name_or_path": model} if model.exists() else {}
    assert len(file.train(ranks(2), data__tokenized_path=workplace / "cache", **tiny)) == 6
