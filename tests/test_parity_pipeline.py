"""Stages give the numbers of one process, alone and beside each other axis."""

import pytest
import torch

from fsdp_factory import ParallelEngine
from .support import scoring, zoo
from .support.packed import packed_batches, reference_by_document
from .support.parity import (
    assert_parity,
    create,
    data_ranks,
    finish_reference,
    finish_step,
    lean_step,
    plain_model,
    plain_step,
    reference_step,
    text_batches,
)
from .support.prefixes import branching_batches

pytestmark = pytest.mark.grid

PP = {"pp_size": 2}
SCHEDULES = ["1f1b", "interleaved"]


def check(pool, path, parallel, is_lean=True, micro_batches=3, **model_args):
    batches = text_batches(data_ranks(pool.size, parallel), micro_batches if is_lean else 1)
    steps = pool.run(lean_step if is_lean else plain_step, path, batches, parallel, **model_args)
    assert_parity(steps, reference_step(plain_model(path, model_args.get("peft_config")), batches))


FAMILIES = [
    *zoo.CAUSAL,
    "gemma4",
    "glm_moe_dsa",
    "deepseek_v4",
    "qwen3_next",
    "rwkv",
    "t5",
    "bert",
    "llava",
    "mllama",
]


@pytest.mark.parametrize("is_lean", [False, True], ids=["call", "lean"])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(ranks, checkpoint, family, schedule, is_lean):
    check(ranks(2), checkpoint(family), PP | {"pp_schedule": schedule}, is_lean)


LAYOUTS = {
    "fsdp": (4, PP),
    "replicas": (4, PP | {"fsdp_size": 1}),
    "kept whole": (4, PP | {"reshard_after_forward": False, "ignored_modules": ["*norm"]}),
    "tp": (4, PP | {"tp_size": 2}),
    "sp": (4, PP | {"tp_size": 2, "sequence_parallel": True, "recompute": True}),
    "ep": (4, PP | {"ep_size": 2, "recompute": True, "recompute_policy": "selective"}),
    "cp": (4, PP | {"cp_size": 2, "cp_type": "ring"}),
    "four stages": (4, {"pp_size": 4}),
    "hsdp x ep": (8, PP | {"fsdp_size": 2, "ep_size": 2, "ep_fsdp_size": 1}),
    "tp x cp x ep": (8, PP | {"tp_size": 2, "cp_size": 2, "ep_size": 4, "recompute": True}),
    "four stages x fsdp": (8, {"pp_size": 4}),
}


@pytest.mark.parametrize("is_lean", [False, True], ids=["call", "lean"])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_the_other_axes(ranks, checkpoint, layout, schedule, is_lean):
    world, parallel = LAYOUTS[layout]
    path = checkpoint("granitemoe", num_hidden_layers=7)
    check(ranks(world), path, parallel | {"pp_schedule": schedule}, is_lean, micro_batches=5)


@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_micro_batches_of_unlike_shapes(ranks, checkpoint, schedule, count):
    path = checkpoint("llama", num_hidden_layers=6)
    batches = [text_batches(1, 1, length=7 + 3 * (turn % 4))[0][0] for turn in range(count)]
    batches = [
        {name: own[: 1 + turn % 2] for name, own in batch.items()} for turn, batch in enumerate(batches)
    ]
    model, total = plain_model(path), sum(int((own["labels"][:, 1:] != -100).sum()) for own in batches)
    expected = finish_reference(model, sum(model(**own, num_items_in_batch=total).loss for own in batches))
    assert_parity(ranks(3).run(lean_step, path, [batches], {"pp_size": 3, "pp_schedule": schedule}), expected)


def _step(path, batches, parallel, optimization):
    engine = ParallelEngine.of(create(path, parallel, optimization))
    return finish_step(engine, engine.forward_backward(batches[engine.dp_rank]))


@pytest.mark.parametrize("shares", [False, True], ids=["packed", "shared prefixes"])
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("family", ["gemma4", "kimi_linear", "glm_moe_dsa", "bloom"])
def test_packed_rows(ranks, checkpoint, family, size, shares):
    path, parallel = checkpoint(family), PP | {"cp_size": size, "pp_schedule": "interleaved"}
    batches = branching_batches(1, "packed") if shares else packed_batches(1)
    steps = ranks(2 * size).run(_step, path, batches, parallel, {"share_prefixes": shares})
    assert_parity(steps, reference_by_document(plain_model(path), batches))


@pytest.mark.parametrize(
    "targets", [["q_proj", "lm_head", "embed_tokens"], ["layers.1.mlp.up_proj"]], ids=["ends", "late"]
)
@pytest.mark.parametrize("is_lean", [False, True], ids=["call", "lean"])
def test_adapters(ranks, checkpoint, targets, is_lean):
    lora = {"r": 2, "target_modules": targets, "init_lora_weights": False}
    check(ranks(4), checkpoint("qwen3"), PP | {"pp_schedule": "interleaved"}, is_lean, peft_config=lora)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES[:1])
def test_compiled(ranks, checkpoint, schedule):
    path, batches = checkpoint("llama"), text_batches(1)
    steps = ranks(2).run(
        _step, path, batches, PP | {"pp_schedule": schedule, "recompute": True}, {"compile": True}
    )
    assert_parity(steps, reference_step(plain_model(path), batches))


def _scored_step(path, teacher, batches, parallel):
    engine = ParallelEngine.of(create(path, parallel))
    own, teacher = batches[engine.dp_rank], create(teacher, PP, freeze_modules=["*"])
    options = {"temperature": scoring.TEMPERATURE, "entropy": True, "teacher": teacher}
    scores = engine.token_logprobs(own[0], routed_experts=True, **options)
    own[0]["routed_experts"] = scores.routed_experts
    loss = engine.forward_backward(own, scoring.all_three, **options)
    return finish_step(engine, loss, 0.01), scores, engine.dp_rank


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_loss_of_the_users_with_a_teacher_and_replayed_routes(ranks, checkpoint, schedule):
    paths, batches = (checkpoint("mixtral"), checkpoint("llama")), scoring.with_rollouts(text_batches(2, 3))
    model, teacher = map(plain_model, paths)
    answers = ranks(4).run(_scored_step, *paths, batches, PP | {"pp_schedule": schedule})
    assert_parity(
        [step for step, *_ in answers], scoring.reference_step(model, batches, scoring.all_three, teacher)
    )
    for _, scores, rank in answers:
        wanted = scoring.plain_scores(model, batches[rank][0], teacher)
        torch.testing.assert_close((scores.logprobs, scores.kl), (wanted.logprobs, wanted.kl))
        assert (scores.routed_experts[batches[rank][0]["attention_mask"] == 1] >= 0).all()
