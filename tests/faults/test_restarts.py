import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ..support import zoo
from ..support.hosts import Hosts
from ..support.launch import ROOT, STAND_IN, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With dropout, so that the random state has to survive too."""
    llama = zoo.build("llama")
    llama.config.attention_dropout = 0.1  # the zoo turns all dropout off
    llama.save_pretrained(folder := tmp_path_factory.mktemp("model"))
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


def recipe(heading, model, output, steps):
    """The first shell block under a heading of the manual, with one rank on each host."""
    page = (ROOT / "docs/clusters.md").read_text().partition(f"# {heading}\n")[2]
    script = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].replace("per-node 8", "per-node 1")
    flags = f"--model.model_name_or_path {model} --output {output} --steps {steps} --save-every 25"
    return script.replace("train.py", f"examples/resilient.py {flags}")


def stand_ins(folder, **scripts):
    folder.mkdir()
    for name, text in scripts.items():
        (folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o755)
    return {"PATH": os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])}


def test_the_slurm_recipe_survives_a_kill_on_the_second_host(model, tmp_path):
    """Each host plays the part of one task of `srun`."""
    slurm = {"SLURM_JOB_NODELIST": "host-[0-1]", "SLURM_NNODES": 2, "SLURM_JOB_ID": 7}
    slurm |= stand_ins(tmp_path / "bin", scontrol="echo host-0; echo host-1", srun='exec "$@"')
    script = recipe("Slurm", model, tmp_path / "out", 100)
    with Hosts(tmp_path) as hosts:
        jobs = [hosts.start(host, "bash", "-ec", script, log=hosts.log(host), **slurm) for host in range(2)]
        wait_for("step 30:", hosts.log(0), jobs[0])
        psutil.Process(jobs[1].pid).children(recursive=True)[-1].kill()
        assert [job.wait(300) for job in jobs] == [0, 0], hosts.log(0).read_text()
    assert "resumed after step" in hosts.log(0).read_text()
    assert (tmp_path / "out/model.safetensors").exists()


def test_the_ascend_recipe(model, tmp_path):
    variables = {"FIRST_HOST": "host-0", "NETWORK": "eth0"}
    variables |= stand_ins(tmp_path / "bin", cann=f"export PYTHONPATH={STAND_IN}")
    script = recipe("Ascend", model, tmp_path / "out", 2).replace("/usr/local/Ascend/cann/set_env.sh", "cann")
    with Hosts(tmp_path) as hosts:
        jobs = [
            hosts.start(host, "bash", "-ec", script, log=hosts.log(host), **variables) for host in range(2)
        ]
        assert [job.wait(300) for job in jobs] == [0, 0], hosts.log(0).read_text()
    assert "2 on npu" in hosts.log(0).read_text()
