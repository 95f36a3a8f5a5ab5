"""`fsdp-factory verify --kernels`"""

import contextlib
import io
from unittest import mock

import pytest

from fsdp_factory.ops import ascend, grouped, mc2
from fsdp_factory.toolkit.cli import main
from fsdp_factory.toolkit.verify import kernels
from ..support.launch import launch

pytestmark = pytest.mark.slow


def test_the_command_passes_on_this_machine():
    run = launch("-m", "fsdp_factory", "verify", "--kernels")
    assert (run.returncode, run.stdout.splitlines()[-1]) == (0, "60 ok, 0 failed, 6 skipped"), (
        run.stdout + run.stderr
    )


def _verify(fault, chip="Ascend910_9391"):
    import torch_npu

    faults = {
        "none": mock.patch.dict(mc2.GROUP_SIZES, Ascend910_9=[4]),
        "backward": mock.patch.object(grouped, "weight_gradient", lambda *args: args[-1]),
        "an error": mock.patch.object(grouped, "OVER_THE_SUM", 1),
        "no vendor op": mock.patch.object(ascend, "has", return_value=False),
    }
    cases = [case for case in kernels.local_cases() if fault == "none" or case.name == "grouped GEMM"]
    status = 0
    with (
        faults[fault],
        mock.patch.object(torch_npu.npu, "chip", chip),
        mock.patch.dict(torch_npu.experts.group_sizes, Ascend910_93=[4]),
        mock.patch.object(kernels, "local_cases", return_value=cases),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        try:
            main(["verify", "--kernels"])
        except SystemExit as error:
            status = error.code
    return status, output.getvalue()


@pytest.mark.parametrize(
    ("chip", "total"),
    [("Ascend910_9391", "62 ok, 0 failed, 5 skipped"), ("Ascend950PR", "72 ok, 0 failed, 0 skipped")],
)
def test_every_op_passes_on_the_stand_in(ranks, chip, total):
    (status, output), other, *_ = ranks(4, "npu").run(_verify, "none", chip)
    assert (status, output.splitlines()[-1], other) == (0, total, (0, "")), output


@pytest.mark.parametrize("fault", ["backward", "an error", "no vendor op"])
def test_a_fault_fails_it(ranks, fault):
    status, output = ranks(4, "npu").run(_verify, fault)[0]
    assert (status, output.splitlines()[-1]) == (1, "0 ok, 3 failed, 6 skipped")
