import re

import pytest

from .support.launch import ROOT, launch

EXAMPLE = ROOT / "examples/finetune.py"


def epoch_losses(run):
    assert run.returncode == 0, run.stderr
    return [float(loss) for loss in re.findall(r"epoch \d+: loss (\S+)", run.stdout)]


@pytest.mark.long
@pytest.mark.real
def test_the_example_learns_on_two_ranks(tmp_path):
    run = launch(EXAMPLE, "--output", tmp_path, ranks=2)
    losses = epoch_losses(run)
    assert losses[-1] < losses[0] / 4
    assert "Tern" in run.stdout


@pytest.mark.slow
@pytest.mark.real
def test_plain_python_and_plain_text(tmp_path):
    (data := tmp_path / "data.txt").write_text(
        "The tide wheel turns all night.\n\nSeals sleep on the rock.\n"
    )
    flags = ["--model", "distilbert/distilgpt2", "--data", data, "--epochs", 3, "--parallel.recompute"]
    run = launch(EXAMPLE, *flags, "--output", tmp_path / "out")
    losses = epoch_losses(run)
    assert losses[-1] < losses[0]
    assert "recompute transformer.h.{*} (6)" in run.stderr


@pytest.mark.slow
def test_a_refusal_ends_the_job_with_its_cause(checkpoint):
    run = launch(EXAMPLE, "--model", checkpoint("llama"), "--parallel.fsdp_size", 3, ranks=2)
    assert run.returncode != 0
    assert "error: fsdp_size=3 does not divide the world size, 2" in run.stderr


@pytest.mark.long
@pytest.mark.real
def test_the_moe_example_learns_and_counts(tmp_path):
    run = launch(ROOT / "examples/moe.py", "--output", tmp_path, ranks=2)
    assert run.returncode == 0, run.stderr
    losses = [float(loss) for loss in re.findall(r"step \d+: loss (\S+),", run.stdout)]
    assert losses[-1] < losses[0] / 2
    assert "busiest expert" in run.stdout
    assert (tmp_path / "config.json").exists()


@pytest.mark.long
@pytest.mark.real
def test_the_long_context_example_learns_from_a_packed_row(tmp_path):
    (text := tmp_path / "text").write_text("The tide wheel turns all night, and seals sleep on the rock.")
    flags = ["--files", text, text, "--output", tmp_path / "out"]
    run = launch(ROOT / "examples/long_context.py", *flags, ranks=2)
    assert run.returncode == 0, run.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+), \d+ tokens, 2 documents", run.stdout)]
    assert losses[-1] < losses[0] / 2


@pytest.mark.long
@pytest.mark.real
def test_the_lora_example_goes_on_after_an_interruption(tmp_path):
    def losses(*flags, ranks=None):
        run = launch(ROOT / "examples/sft_lora.py", "--output", tmp_path, "--steps", 5, *flags, ranks=ranks)
        assert run.returncode == 0, run.stderr
        return [float(loss) for loss in re.findall(r"'loss': '?([0-9.]+)", run.stdout)]

    before, after = losses("--stop-after", 3, ranks=2), losses()
    assert (len(before), len(after)) == (3, 3)
    assert after[0] == pytest.approx(before[2], rel=2e-3)  # step 3 again, to the four digits that are logged
    assert after[-1] < before[0]
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
    assert (tmp_path / "merged/model.safetensors").exists()
