"""On the stand-in, as an Ascend 950 and as an older chip."""

from unittest import mock

import pytest
import torch

from fsdp_factory import PlanError
from fsdp_factory.ops.fp8.matmul import matmul
from fsdp_factory.ops.fp8.recipes import Arithmetic
from ..support import zoo
from ..support.low_precision import GATHERS, RECIPES, distance, steps, wide
from ..support.parity import assert_identical, reference_step, text_batches
from ..support.switches import observed
from .test_arithmetic import both_passes, noise, scheme

pytestmark = pytest.mark.slow

WORLD = 4
PARALLEL = {"ep_size": 2, "recompute": True, "param_dtype": "bf16"}


def _step_on(chip, path, recipe, gather="on-demand", parallel=PARALLEL):
    import torch_npu

    with mock.patch.object(torch_npu.npu, "chip", chip):
        settings = {"count": 1, "quant_recipe_name": recipe, **GATHERS[gather]}
        run = observed(steps, path, text_batches(WORLD, 1), parallel, **settings)
    return run.result[1][0], set(run.ops), run.log


@pytest.fixture
def path(checkpoint):
    return wide(checkpoint, "mixtral", num_experts_per_tok=4, num_hidden_layers=1)


@pytest.mark.parametrize("recipe", [*RECIPES, "hif8_pertensor"])
def test_the_950_runs_the_vendors_ops(ranks, path, recipe):
    (step, ops, log), (off, *_) = (
        ranks(WORLD, "npu").run(_step_on, "Ascend950PR", path, recipe, gather)[0]
        for gather in ("on-demand", "off")
    )
    mx_ops = {"npu_dynamic_mx_quant", "npu_grouped_dynamic_mx_quant", "npu_grouped_matmul"}
    assert ops >= {"npu_quant_matmul", *(mx_ops if "mx" in recipe else ["npu_dtype_cast"])}
    assert "emulated" not in log
    assert_identical(vars(step), vars(off))
    error = distance(step, reference_step(zoo.plain(path), text_batches(WORLD, 1)))
    assert 0.03 < error < 0.25
    if recipe in RECIPES:
        emulated, *_ = ranks(WORLD, "npu").run(_step_on, "Ascend910_9391", path, recipe)[0]
        assert distance(step, emulated) < error / 2


def _matmuls_on(device, recipe):
    arithmetic, tensors = Arithmetic(scheme(recipe)), (noise(37, 64), noise(96, 64, seed=1))
    return both_passes(lambda x, w: matmul(arithmetic, x, w, -1), *(own.to(device) for own in tensors))


@pytest.mark.parametrize("recipe", RECIPES)
def test_older_chips_round_as_the_host(ranks, recipe):
    actual = ranks(WORLD, "npu").run(_matmuls_on, "npu", recipe)[0]
    torch.testing.assert_close(actual, _matmuls_on("cpu", recipe), rtol=1e-5, atol=1e-4)


def test_older_chips_emulate_and_refuse_hifloat8(ranks, path):
    parallel = {"ep_size": 2, "ep_dispatcher": "eager"}
    _, ops, log = ranks(WORLD, "npu").run(_step_on, "Ascend910B3", path, "mxfp8", parallel=parallel)[0]
    assert not [op for op in ops if "quant" in op or "matmul" in op or "cast" in op]
    assert log.count("Its kernels need an Ascend 950") == 1
    messages = ranks(WORLD, "npu").refusals(PlanError, _step_on, "Ascend910B3", path, "hif8_pertensor")
    assert "needs an Ascend 950" in messages[0]
