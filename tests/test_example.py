import re

import pytest

from .support import zoo
from .support.launch import ROOT, launch
from .support.releases import needs_trainers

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
def test_plain_python_and_plain_text(workplace):
    (data := workplace / "data.txt").write_text(
        "The tide wheel turns all night.\n\nSeals sleep on the rock.\n"
    )
    flags = ["--model", "distilbert/distilgpt2", "--data", data, "--epochs", 3, "--parallel.recompute"]
    run = launch(EXAMPLE, *flags, cwd=workplace)
    losses = epoch_losses(run)
    assert losses[-1] < losses[0]
    assert "recompute transformer.h.{*} (" in run.stderr


@pytest.mark.slow
def test_a_refusal_ends_the_job_with_its_cause(checkpoint):
    run = launch(EXAMPLE, "--model", checkpoint("llama"), "--parallel.fsdp_size", 3, ranks=2)
    assert run.returncode != 0
    assert "error: fsdp_size=3 does not divide the world size, 2" in run.stderr


@pytest.mark.skipif(
    not zoo.CAUSAL["granitemoe"][1]["output_router_logits"], reason="Granite has no balance loss"
)
@pytest.mark.slow
@pytest.mark.real
def test_the_moe_example_learns_and_counts(workplace, learning):
    run = launch(ROOT / "examples/moe.py", ranks=2, cwd=workplace)
    assert run.returncode == 0, run.stderr
    losses = [float(loss) for loss in re.findall(r"step \d+: loss (\S+),", run.stdout)]
    assert losses[-1] < losses[0] * learning(0.5)
    assert "busiest expert" in run.stdout
    assert (workplace / "out/config.json").exists()


@pytest.mark.slow
@pytest.mark.real
def test_the_long_context_example_learns_from_a_packed_row(workplace, learning):
    (text := workplace / "text").write_text("The tide wheel turns all night, and seals sleep on the rock.")
    run = launch(ROOT / "examples/long_context.py", "--files", text, text, ranks=2, cwd=workplace)
    assert run.returncode == 0, run.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+), \d+ tokens, 2 documents", run.stdout)]
    assert losses[-1] < losses[0] * learning(0.5)


@pytest.mark.slow
@pytest.mark.real
def test_the_grpo_example_raises_its_reward(workplace, request):
    is_real = request.config.getoption("all")  # a tiny model with random weights never earns one
    run = launch(ROOT / "examples/grpo.py", "--steps", 8 if is_real else 2, ranks=2, cwd=workplace)
    assert run.returncode == 0, run.stderr
    rewards = [float(own) for own in re.findall(r"reward (\S+),", run.stdout)]
    assert rewards[-1] > rewards[0] + 0.4 if is_real else len(rewards) == 2
    assert (workplace / "out-grpo/model.safetensors").exists()


@needs_trainers
@pytest.mark.slow
@pytest.mark.real
def test_the_lora_example_goes_on_after_an_interruption(workplace):
    def losses(*flags, ranks=None):
        run = launch(ROOT / "examples/sft_lora.py", "--steps", 5, *flags, ranks=ranks, cwd=workplace)
        assert run.returncode == 0, run.stderr
        return [float(loss) for loss in re.findall(r"'loss': '?([0-9.]+)", run.stdout)]

    before, after = losses("--stop-after", 3, ranks=2), losses()
    assert (len(before), len(after)) == (3, 3)
    assert after[0] == pytest.approx(before[2], rel=2e-3)  # step 3 again, to the four digits that are logged
    assert after[-1] < before[0]
    assert (workplace / "out-lora/adapter/adapter_model.safetensors").exists()
    assert (workplace / "out-lora/merged/model.safetensors").exists()
