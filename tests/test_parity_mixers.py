"""Layers that mix tokens outside plain attention give one process's numbers when packed or split."""

import pytest

from .support.packed import packed_batches, reference_by_document
from .support.parity import assert_parity, lean_step, plain_model
from .test_parity_context import TYPES, check

pytestmark = pytest.mark.grid

TIER_1 = ["qwen3_next", "kimi_linear", "mamba2", "mamba", "lfm2"]
TIER_0 = ["deepseek_v32", "glm_moe_dsa", "deepseek_v4", "rwkv", "bloom"]


@pytest.mark.parametrize("is_packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("family", TIER_1 + TIER_0)
def test_each_type(ranks, checkpoint, family, kind, size, is_packed):
    parallel = {"cp_size": size, "cp_type": kind}
    check(ranks(size), checkpoint(family), parallel, is_packed, is_lean=is_packed == (size == 3))


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("family", TIER_1 + TIER_0)
def test_packing_alone(ranks, checkpoint, family, pack):
    check(ranks(2), checkpoint(family), {}, True, is_lean=not pack, pack=pack)


FEW_HEADS = {
    "qwen3_next": {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "kimi_linear": {"linear_num_heads": 2},
    "mamba2": {"num_heads": 2, "head_dim": 16, "n_groups": 1},
}


@pytest.mark.parametrize("is_packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("kind", ["ulysses", "ring"])
@pytest.mark.parametrize("family", FEW_HEADS)
def test_more_ranks_than_heads_pass_state(ranks, checkpoint, family, kind, is_packed):
    path = checkpoint(family, **FEW_HEADS[family])
    check(ranks(4), path, {"cp_size": 4, "cp_type": kind}, is_packed, is_lean=is_packed)


COMBINED = {
    "cp2 x dp2": {"cp_size": 2},
    "tp2 x cp2 x ep4": {"tp_size": 2, "cp_size": 2, "ep_size": 4},
    "sp2 x cp2 x ep2": {"tp_size": 2, "cp_size": 2, "ep_size": 2, "sequence_parallel": True},
    "sp2 x dp2": {"tp_size": 2, "sequence_parallel": True},
    "the embedding as a unit": {"cp_size": 2, "fsdp_modules": ["model.embed_tokens", "model.layers.{*}"]},
}


@pytest.mark.parametrize("is_lean", [False, True])
@pytest.mark.parametrize("layout", COMBINED)
@pytest.mark.parametrize("family", ["kimi_linear", "glm_moe_dsa"])
def test_with_the_other_axes(ranks, checkpoint, family, layout, is_lean):
    check(ranks(4), checkpoint(family), COMBINED[layout] | {"cp_type": "ring"}, True, is_lean, pack=True)


@pytest.mark.parametrize("policy", ["full", "selective"])
@pytest.mark.parametrize(("family", "layer"), [("qwen3_next", "in_proj_qkvz"), ("deepseek_v4", "q_b_proj")])
def test_adapters_and_what_recomputation_keeps(ranks, checkpoint, family, layer, policy):
    path, batches = checkpoint(family), packed_batches(1)
    lora = {"r": 2, "target_modules": [layer], "init_lora_weights": False}
    parallel = {"cp_size": 2, "recompute": True, "recompute_policy": policy}
    steps = ranks(2).run(lean_step, path, batches, parallel, peft_config=lora)
    assert_parity(steps, reference_by_document(plain_model(path, lora), batches))
