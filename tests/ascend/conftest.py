"""Against the real torch_npu, which the `ascend` session installs beside the environment.

It imports without CANN if something has CANN's symbols, so these tests make libraries of functions that fail.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest

_EMPTY = ["hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel"]
_RETURN_TEXT = {"aclGetRecentErrMsg", "aclrtGetSocName"}
_AN_ERROR_CODE = 100000


@pytest.fixture(scope="session")
def torch_npu():
    """The environment of a process that finds torch_npu, but no CANN."""
    return {"PYTHONPATH": os.pathsep.join([os.environ["TORCH_NPU_FOLDER"], str(Path(__file__).parents[2])])}


@pytest.fixture(scope="session")
def stubbed(torch_npu, tmp_path_factory):
    """The same, with the stubs."""
    folder = tmp_path_factory.mktemp("stubs")
    binaries = Path(os.environ["TORCH_NPU_FOLDER"], "torch_npu").rglob("*.so")
    listing = subprocess.run(
        ["nm", "--dynamic", "--undefined-only", *binaries], capture_output=True, text=True
    )
    names = set(re.findall(r"\bU ((?:acl|rt|Msprof)\w+)", listing.stdout))
    functions = "\n".join(
        f"long {name}() {{ return {0 if name in _RETURN_TEXT else _AN_ERROR_CODE}; }}" for name in names
    )
    for library, source in (dict.fromkeys(_EMPTY, "") | {"ascendcl": functions}).items():
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / f"lib{library}.so"]
        subprocess.run(command, input=source, text=True, check=True)
    return torch_npu | {"LD_LIBRARY_PATH": folder}
