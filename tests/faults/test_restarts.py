import contextlib
import re
import signal
import subprocess
import sys

import psutil
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ..support import zoo
from ..support.launch import ROOT, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With dropout, so that the random state has to survive too."""
    zoo.build("llama", attention_dropout=0.1).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    letters = Tokenizer(models.BPE({chr(ord("^") + n): n for n in range(29)}, [], unk_token="^"))
    letters.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="`").save_pretrained(folder)
    return folder


@contextlib.contextmanager
def running(model, output):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--max-restarts=3"]
    flags = ["--model.model_name_or_path", model, "--output", output, "--steps=200", "--save-every=25"]
    with (log := output.with_suffix(".log")).open("w") as file:
        command = [sys.executable, *launcher, ROOT / "examples/resilient.py", *flags]
        agent = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        yield agent, log
        agent.wait(600)
    finally:
        agent.terminate()
        agent.wait()


def test_the_example_survives_a_kill_and_a_preemption(model, tmp_path):
    with running(model, tmp_path / "quiet") as (agent, log):
        pass
    assert agent.returncode == 0, log.read_text()

    with running(model, output := tmp_path / "troubled") as (agent, log):
        wait_for("step 30:", log, agent)
        psutil.Process(agent.pid).children()[-1].kill()
        wait_for("resumed after step", log, agent)
        wait_for("step 105:", log, agent)
        agent.send_signal(signal.SIGTERM)
    (stopped,) = re.findall(r"stopped after step (\d+)", log.read_text())
    assert not (output / "model.safetensors").exists()

    with running(model, output) as (agent, log):
        pass
    assert f"resumed after step {stopped}\n" in log.read_text()
    assert (output / "model.safetensors").read_bytes() == (tmp_path / "quiet/model.safetensors").read_bytes()
    assert (output / "model.safetensors").read_bytes() != (model / "model.safetensors").read_bytes()
