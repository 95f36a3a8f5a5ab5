"""Context parallelism and packing give the loss, norm and gradients of one process."""

import pytest

from .support import zoo
from .support.packed import packed_batches, reference_by_document
from .support.parity import assert_parity, lean_step, plain_step, reference_step, text_batches

pytestmark = pytest.mark.grid

TYPES = ["ulysses", "ring", "kvallgather"]
FAMILIES = {
    "grouped heads": "llama",
    "window and soft-capping": "gemma2",
    "window, sinks and a balance loss": "gpt_oss",
    "latent attention": "deepseek_v3",
    "chunks and a temperature by position": "llama4",
    "dynamic rope": "dynamic_rope",
    "long rope": "long_rope",
    "learned positions": "gpt2",
    "positions that skip padding": "opt",
}
CHANGES = {"gemma2": {"attn_logit_softcapping": 0.05}}


def check(pool, path, parallel, is_packed, is_lean, **model_args):
    data_ranks = pool.size // parallel.get("cp_size", 1) // parallel.get("tp_size", 1)
    step, count = (lean_step, 2) if is_lean else (plain_step, 1)
    batches = packed_batches(data_ranks, count) if is_packed else text_batches(data_ranks, count, length=19)
    steps = pool.run(step, path, batches, parallel | {"recompute": is_lean}, **model_args)
    assert_parity(steps, (reference_by_document if is_packed else reference_step)(zoo.plain(path), batches))


@pytest.mark.parametrize("is_packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_each_type(ranks, checkpoint, family, kind, size, is_packed):
    path = checkpoint(family, **CHANGES.get(family, {}))
    # Each type meets both kinds of batch in both kinds of step.
    check(ranks(size), path, {"cp_size": size, "cp_type": kind}, is_packed, is_lean=is_packed == (size == 4))


@pytest.mark.grid
@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_packing_alone(ranks, checkpoint, family, pack):
    check(ranks(2), checkpoint(family, **CHANGES.get(family, {})), {}, True, is_lean=not pack, pack=pack)


COMBINED = {
    "cp2 x dp2": (4, {"cp_size": 2}),
    "cp2 in replicas": (4, {"cp_size": 2, "fsdp_size": 1}),
    "cp3": (3, {"cp_size": 3}),
    "tp2 x cp2 x ep4": (4, {"tp_size": 2, "cp_size": 2, "ep_size": 4}),
    "sp2 x cp2 x ep2": (4, {"tp_size": 2, "cp_size": 2, "ep_size": 2, "sequence_parallel": True}),
}


@pytest.mark.grid
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("layout", COMBINED)
@pytest.mark.parametrize(("family", "is_lean"), [("qwen3_moe", True), ("gpt_oss", False)])
def test_with_the_other_axes(ranks, checkpoint, family, is_lean, layout, kind):
    world, parallel = COMBINED[layout]
    check(ranks(world), checkpoint(family), parallel | {"cp_type": kind}, True, is_lean, pack=True)


@pytest.mark.parametrize("kind", TYPES)
def test_more_ranks_than_heads(ranks, checkpoint, kind):
    path = checkpoint("gpt_oss", num_attention_heads=2, num_key_value_heads=1)
    check(ranks(4), path, {"cp_size": 4, "cp_type": kind}, True, is_lean=True)
