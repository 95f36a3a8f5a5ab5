"""The `mc2` dispatcher on the stand-in, as an Ascend 950, where it serves groups of two and four."""

from contextlib import ExitStack
from unittest import mock

import pytest

from fsdp_factory.ops import mc2
from ..support.parity import assert_identical, assert_parity, lean_step, text_batches
from ..support.switches import observed

pytestmark = pytest.mark.slow

WORLD = 4
LORA = {"r": 2, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False}


def _dispatched(path, batches, dispatcher, ep_size, chip="Ascend950PR", traffic=None, **model_args):
    import torch_npu

    parallel = {"ep_size": ep_size, "ep_dispatcher": dispatcher, "param_dtype": "bf16", "recompute": True}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch_npu.npu, "chip", chip))
        if traffic:
            least, most = traffic
            stack.enter_context(mock.patch.multiple(mc2, LEAST_TRAFFIC=least, MOST_TRAFFIC=most))
            stack.enter_context(mock.patch.multiple(torch_npu.experts, least_bytes=least, most_bytes=most))
        return observed(lean_step, path, batches, parallel, **model_args)


@pytest.mark.parametrize(
    ("family", "ep_size", "model_args"),
    [("qwen3_moe", 4, {}), ("gpt_oss", 2, {}), ("mixtral", 4, {"freeze_modules": ["*.experts"]})],
)
def test_it_is_eager_in_bf16(ranks, checkpoint, family, ep_size, model_args):
    # With one layer, rounding cannot send a token to other experts.
    npus, path, batches = ranks(WORLD, "npu"), checkpoint(family, num_hidden_layers=1), text_batches(WORLD, 1)
    eager, *_ = npus.run(_dispatched, path, batches, "eager", ep_size, **model_args)
    runs = npus.run(_dispatched, path, batches, "mc2", ep_size, **model_args)
    assert_parity([run.result for run in runs], eager.result, tolerance=2**-6)  # four roundings in bf16
    assert not [op for op in eager.ops if "gmm" in op or "matmul" in op or "permute" in op]
    assert runs[0].ops["npu_alltoallv_gmm"] == runs[0].ops["npu_gmm_alltoallv"] == 3


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"chip": "Ascend910_9391"}, "an ep_size among [8, 16, 32, 64, 128]"),
        ({"chip": "Ascend910B3"}, "an Atlas A3 or an Ascend 950"),
        ({"peft_config": LORA}, "experts without"),
        ({"quant_recipe_name": "mxfp8", "quant_block_size": 8}, "experts in high"),
    ],
)
def test_beyond_its_limits_it_is_fused(ranks, checkpoint, options, limit):
    npus, arguments = ranks(WORLD, "npu"), (_dispatched, checkpoint("mixtral"), text_batches(WORLD, 1))
    run, fused = (npus.run(*arguments, dispatcher, 2, **options)[0] for dispatcher in ("mc2", "fused"))
    assert_identical(run.result.gradients, fused.result.gradients)
    assert run.log.count(f"ep_dispatcher='mc2' needs {limit}") == 1


def test_if_one_rank_sends_too_much_all_take_the_other_path(ranks, checkpoint):
    batches = text_batches(WORLD, 1)
    batches[0] = [{name: rows.repeat(16, 1) for name, rows in batches[0][0].items()}]
    npus, arguments = ranks(WORLD, "npu"), (_dispatched, checkpoint("mixtral"), batches)
    runs, fused = (npus.run(*arguments, kind, WORLD, traffic=(64, 2**13)) for kind in ("mc2", "fused"))
    assert_identical(runs[0].result.gradients, fused[0].result.gradients)
    assert not any(run.ops["npu_alltoallv_gmm"] for run in runs)
    assert "needs at most 100 MB for each rank" in runs[0].log
