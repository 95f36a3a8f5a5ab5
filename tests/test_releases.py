"""What differs most between releases of torch and transformers. `./dev versions` runs this on each end."""

import os
import runpy
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from .fp8.test_parity import assert_as_one_process
from .parallel import test_fsdp, test_kv_cache
from .support.loop import resumed, straight
from .support.low_precision import wide
from .support.parity import assert_identical, assert_tensors_close
from .support.ranks import Ranks
from .test_compile import check as check_compiled
from .test_parity_context import check

pytestmark = pytest.mark.long  # on the usual releases, other tests cover all of it

LAYOUTS = {
    "fsdp": (2, "llama", {}),
    "replicas, offloaded": (4, "gpt2", {"fsdp_size": 2, "cpu_offload": True}),
    "tp": (2, "qwen3", {"tp_size": 2}),
    "sp": (2, "mixtral", {"tp_size": 2, "sequence_parallel": True}),
    "ep": (2, "gpt_oss", {"ep_size": 2}),
    "ulysses": (2, "llama", {"cp_size": 2, "cp_type": "ulysses"}),
    "ring": (2, "gemma2", {"cp_size": 2, "cp_type": "ring"}),
    "kvallgather": (2, "deepseek_v3", {"cp_size": 2, "cp_type": "kvallgather"}),
    "tp, cp and ep": (4, "qwen3_moe", {"tp_size": 2, "cp_size": 2, "ep_size": 4}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_axis(ranks, checkpoint, layout):
    world, family, parallel = LAYOUTS[layout]
    check(ranks(world), checkpoint(family), parallel, is_packed=False, is_lean=False)
    check(ranks(world), checkpoint(family), parallel, is_packed=True, is_lean=True)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_layer_that_some_ranks_do_not_use(ranks, tmp_path, recompute):
    test_fsdp.test_scalar_shared_and_rarely_used_weights(ranks, tmp_path, recompute)


@pytest.mark.parametrize("phase", ["gathering", "forward", "backward", "plain backward"])
def test_the_step_after_an_error(ranks, checkpoint, phase):
    test_fsdp.test_the_step_after_an_interrupt_is_exact(ranks, checkpoint, phase)


@pytest.mark.parametrize("recipe", ["float8", "mxfp8"])
def test_the_fp8_gather(ranks, checkpoint, recipe):
    assert_as_one_process(ranks, 2, wide(checkpoint, "llama"), {}, quant_recipe_name=recipe)


def test_compile(ranks, checkpoint):
    check_compiled(ranks(2), checkpoint("llama"), {"recompute": True})


def test_transformers_own_checkpointing(ranks, checkpoint):
    test_kv_cache.test_tokens_are_split_and_transformers_checkpointing_keeps_the_cache(ranks, checkpoint)


def test_the_checkpoints_of_every_stack_resume(ranks, checkpoint, tmp_path):
    """Each run leaves one in the folder that STACKS_CHECKPOINTS names, and loads all that are there."""
    path, shared = checkpoint("mixtral"), Path(os.environ.get("STACKS_CHECKPOINTS", tmp_path))
    if not (own := shared / f"torch-{torch.__version__}-transformers-{transformers.__version__}").exists():
        torch.save(ranks(2).run(straight, path, {"ep_size": 2}, own / "saved")[0], own / "expected.pt")
    for folder in shared.iterdir():
        saved, expected = torch.load(folder / "expected.pt")
        loaded, final = ranks(2).run(resumed, path, {"tp_size": 2}, folder / "saved")[0]
        assert_identical(loaded, saved)
        assert_tensors_close(final["weights"], expected["weights"])


def _patch_as_torch_npu(file):
    sys.modules["torch_npu"] = mock.Mock()
    runpy.run_path(file)["_apply_fsdp_patch"]()
    del sys.modules["torch_npu"]
    torch.npu = torch.cpu


@pytest.mark.skipif("OLD_TORCH_NPU" not in os.environ, reason="`./dev versions oldest` brings torch_npu 2.10")
def test_under_the_patch_that_torch_npu_applies_to_fsdp(ranks, checkpoint):
    patch = Path(os.environ["OLD_TORCH_NPU"], "torch_npu/distributed/fsdp/_add_fsdp_patch.py")
    with closing(Ranks(2)) as pool:
        pool.run(_patch_as_torch_npu, patch)

        def patched(size):
            return pool if size == pool.size else ranks(size)

        test_every_axis(patched, checkpoint, "ep")
        test_the_step_after_an_error(patched, checkpoint, "backward")
        test_the_fp8_gather(patched, checkpoint, "mxfp8")
