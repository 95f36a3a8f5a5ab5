import json
import re
import subprocess
from pathlib import Path

import pytest

from ..support.launch import ROOT, STAND_IN, launch

HERE = Path(__file__).parent
STAND_INS_OPS = """
import json, torch, torch_npu
from torch_npu.contract import with_backward
print(json.dumps({name: {"schema": str(getattr(torch_npu, name).default._schema), "has_backward": has}
                  for name, has in with_backward.items()}))
"""
BUILD = f"""
import torch
from fsdp_factory import OpBuilder

class Builder(OpBuilder):
    requires_cann = True

    def sources(self):
        return [{str(HERE / "on_stream.cpp")!r}]

    def extra_ldflags(self):
        return [*super().extra_ldflags(), "-Wl,--no-undefined"]

import os, sys
os.environ["ASCEND_HOME_PATH"] = sys.argv[1]  # not before: torch_npu would look for the rest of CANN
builder = Builder("on_stream")
builder.register_op_proto("clear_(Tensor(a!) tensor) -> Tensor(a!)")
builder.load()
assert torch._C._dispatch_has_kernel_for_dispatch_key("fsdp_factory::clear_", "PrivateUse1")
"""


def reported(run):
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def real(stubbed):
    return reported(launch(HERE / "calls.py", **stubbed))


def test_every_call_in_the_source_binds_and_gives_the_references_shape(real):
    source = "".join(path.read_text() for path in (ROOT / "fsdp_factory").rglob("*.py"))
    assert set(re.findall(r"\.(npu_\w+)\(", source)) == real["ops"].keys()
    assert all(ours == reference for ours, reference in real["shapes"].values()), real["shapes"]


def test_the_stand_in_has_the_same_schemas_and_backwards(real):
    assert reported(launch("-c", STAND_INS_OPS, PYTHONPATH=STAND_IN)) == real["ops"]


def test_what_else_the_stand_in_offers_is_real(real):
    offered = re.findall(r"^def (\w+)", (STAND_IN / "torch_npu/npu.py").read_text(), re.MULTILINE)
    assert set(offered) <= set(real["torch.npu"])
    assert {"start", "stop", "tensorboard_trace_handler", "CPU", "NPU"} <= set(real["profiler"])
    assert ("get_hccl_comm_name" in real["hccl"], real["backend"]) == (True, "hccl")


def test_an_op_compiles_and_links_against_it(stubbed, tmp_path):
    (tmp_path / "cann/include").mkdir(parents=True)
    (tmp_path / "cann/lib64").symlink_to(stubbed["LD_LIBRARY_PATH"])
    run = launch("-c", BUILD, tmp_path / "cann", TORCH_EXTENSIONS_DIR=tmp_path, **stubbed)
    assert run.returncode == 0, run.stderr
    needed = subprocess.check_output(["readelf", "--dynamic", *tmp_path.glob("*/*/on_stream.so")], text=True)
    assert all(word in needed for word in ("libtorch_npu.so", "libascendcl.so", "BIND_NOW"))


def test_with_no_npu_in_sight_it_trains_on_the_cpu_and_says_so(stubbed, checkpoint):
    code = "import sys, torch, fsdp_factory as f; ids = torch.ones(1, 4).long()"
    code += "; f.ModelFactory.create({'model_name_or_path': sys.argv[1]})(ids, labels=ids).loss.backward()"
    run = launch("-c", code, checkpoint("llama"), **stubbed)
    assert run.returncode == 0, run.stderr
    assert "torch_npu sees no NPU" in run.stderr


@pytest.mark.parametrize("autoload", [1, 0])
@pytest.mark.parametrize(
    "command",
    [
        ["-c", "from fsdp_factory import ModelFactory"],
        ["-c", "import fsdp_factory.integrations"],
        ["-m", "fsdp_factory", "verify", "--kernels"],
    ],
    ids=["factory", "trainers", "command"],
)
def test_without_cann_the_message_says_so(torch_npu, command, autoload):
    run = launch(*command, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload, **torch_npu)
    assert "torch_npu is installed, but CANN is missing" in run.stderr.splitlines()[-1], run.stderr
