"""Rows that share a prefix compute it once, and give the numbers of separate rows."""

import pytest
import torch

from fsdp_factory import ParallelEngine, StepMeter
from .support import scoring
from .support.packed import reference_by_document
from .support.parity import assert_parity, create, finish_step, plain_model, reference_step
from .support.prefixes import SIDES, branching_batches, distinct_tokens

pytestmark = pytest.mark.grid

SHARE = {"share_prefixes": True}


def shared_step(path, batches, parallel, is_lean, optimization=None, **model_args):
    """Also returns the tokens that were computed."""
    model = create(path, parallel, SHARE | (optimization or {}), **model_args)
    engine, meter = ParallelEngine.of(model), StepMeter(model, 1.0)
    if is_lean:
        loss = engine.forward_backward(batches[engine.dp_rank])
    else:
        (loss := model(**batches[engine.dp_rank][0]).loss).backward()
    reading = meter.read()
    return finish_step(engine, loss), reading.tokens - reading.tokens_saved


def check(pool, path, side, parallel, is_lean=True, shares_all=True, optimization=None, peft_config=None):
    dp = pool.size // (parallel.get("tp_size", 1) * parallel.get("cp_size", 1))
    batches = branching_batches(dp, side, 2 if is_lean else 1)
    steps, counts = zip(
        *pool.run(shared_step, path, batches, parallel, is_lean, optimization, peft_config=peft_config),
        strict=True,
    )
    reference = reference_by_document if side == "packed" else reference_step
    assert_parity(steps, reference(plain_model(path, peft_config), batches))
    every = [batch for own in batches for batch in own]
    fewest, most = sum(map(distinct_tokens, every)), sum(int(own["attention_mask"].sum()) for own in every)
    assert counts[0] == fewest if shares_all else fewest < counts[0] < most


FAMILIES = {
    **dict.fromkeys(["llama", "gemma2", "gpt_oss", "mixtral", "deepseek_v3", "opt", "gemma4"], ()),
    **dict.fromkeys(["qwen3_next", "kimi_linear", "mamba2", "mamba", "lfm2"], ()),
    "gpt2": ("left",),
    "dynamic_rope": ("left", "packed"),
    **dict.fromkeys(["llama4", "bloom", "rwkv", "glm_moe_dsa", "deepseek_v4"], SIDES[1:3]),
}
"""With the sides on which rows that begin alike differ to the model all the same."""


@pytest.mark.parametrize("is_lean", [False, True], ids=["call", "lean"])
@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(ranks, checkpoint, family, side, is_lean):
    pool = ranks(1 if family == "dynamic_rope" else 2)
    check(pool, checkpoint(family), side, {}, is_lean, side not in FAMILIES[family])


LAYOUTS = {
    "ulysses": {"cp_size": 2, "recompute": True},
    "ring": {"cp_size": 4, "cp_type": "ring"},
    "kvallgather x ep": {"cp_size": 2, "cp_type": "kvallgather", "ep_size": 4},
    "sp x ring x ep": {
        "tp_size": 2,
        "sequence_parallel": True,
        "cp_size": 2,
        "cp_type": "ring",
        "ep_size": 2,
    },
    "tp, selective": {"tp_size": 2, "recompute": True, "recompute_policy": "selective"},
}


@pytest.mark.parametrize("is_lean", [False, True], ids=["call", "lean"])
@pytest.mark.parametrize("side", ["right", "left", "packed"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["gpt_oss", "kimi_linear", "glm_moe_dsa"])
def test_with_the_other_axes(ranks, checkpoint, family, layout, side, is_lean):
    check(ranks(4), checkpoint(family), side, LAYOUTS[layout], is_lean, side not in FAMILIES[family])


@pytest.mark.parametrize("side", ["left", "packed"])
@pytest.mark.parametrize("family", ["qwen3_next", "mamba2", "mamba"])
def test_more_ranks_than_heads(ranks, checkpoint, family, side):
    few = {"qwen3_next": {"linear_num_key_heads": 1, "linear_num_value_heads": 2}}
    few["mamba2"] = {"num_heads": 2, "head_dim": 16, "n_groups": 1}
    check(ranks(4), checkpoint(family, **few.get(family, {})), side, {"cp_size": 4, "cp_type": "ring"})


@pytest.mark.parametrize("parallel", [{}, {"tp_size": 2}], ids=["fsdp", "tp"])
def test_adapters(ranks, checkpoint, parallel):
    lora = {"r": 2, "target_modules": ["q_proj", "down_proj", "lm_head"], "init_lora_weights": False}
    check(ranks(2), checkpoint("qwen3"), "left", parallel, peft_config=lora)


@pytest.mark.slow
@pytest.mark.parametrize("is_lean", [True])
def test_compiled(ranks, checkpoint, is_lean):
    check(
        ranks(2), checkpoint("gemma2"), "left", {"recompute": True}, is_lean, optimization={"compile": True}
    )


def _scored_step(path, teacher, batches, parallel):
    engine = ParallelEngine.of(create(path, parallel, SHARE))
    teacher = teacher and create(teacher, parallel, SHARE, freeze_modules=["*"])
    own = batches[engine.dp_rank]
    options = {"temperature": scoring.TEMPERATURE, "entropy": True, "teacher": teacher}
    loss = engine.forward_backward(own, scoring.all_three if teacher else scoring.clipped, **options)
    return finish_step(engine, loss, 0.01), engine.token_logprobs(own[0], **options), engine.dp_rank


@pytest.mark.parametrize("teacher", [None, "gpt2"])
@pytest.mark.parametrize("side", ["left", "packed"])
@pytest.mark.parametrize("parallel", [{}, {"tp_size": 2}, {"cp_size": 2}], ids=["fsdp", "tp", "cp"])
def test_a_loss_of_the_users(ranks, checkpoint, parallel, side, teacher):
    path, teacher = checkpoint("mixtral"), teacher and checkpoint(teacher)
    batches, generator = branching_batches(1 if parallel else 2, side), torch.Generator().manual_seed(0)
    for batch in (batch for own in batches for batch in own):
        batch["old_logprobs"] = torch.randn(batch["labels"].shape, generator=generator) * 0.5 - 4.5
        batch["advantages"] = torch.randn(len(batch["labels"]), generator=generator)
    model, plain_teacher = plain_model(path), teacher and plain_model(teacher)
    expected = scoring.reference_step(
        model, batches, scoring.all_three if teacher else scoring.clipped, plain_teacher
    )
    answers = ranks(2).run(_scored_step, path, teacher, batches, parallel)
    assert_parity([step for step, *_ in answers], expected)
    for _, scores, rank in answers:
        wanted = scoring.plain_scores(model, batches[rank][0], plain_teacher)
        torch.testing.assert_close((scores.logprobs, scores.entropy), (wanted.logprobs, wanted.entropy))
