"""Context parallelism through the cache, for models that cannot be flattened."""

import pytest
import torch

from fsdp_factory import ParallelEngine, ParallelEngineConfig, PlanError
from fsdp_factory.parallel.layout import resolve_layout
from ..support import zoo
from ..support.custom import ShiftingMLP
from ..support.packed import packed_batches
from ..support.parity import (
    assert_parity,
    create,
    finish_step,
    lean_step,
    plain_step,
    reference_step,
    text_batches,
    watch,
)

LAYOUTS = {
    "cp3": (3, {"cp_size": 3}),
    "cp2 x dp2": (4, {"cp_size": 2}),
    "tp2 x cp2": (4, {"tp_size": 2, "cp_size": 2}),
}
CASES = [
    (f, layout)
    for f in ("bloom", "gpt_neo", "roberta", "bart_decoder", "gpt_neox_japanese")
    for layout in LAYOUTS
]


def batches_for(family, ranks, count):
    batches = text_batches(ranks, count, length=19)
    for batch in (batch for own in batches for batch in own if family == "bart_decoder"):
        batch["labels"] = batch["labels"].where(batch["attention_mask"] == 1, -100)  # it does not shift them
    return batches


@pytest.mark.grid
@pytest.mark.parametrize(("family", "layout"), CASES)
def test_parity_with_padding_on_either_side(ranks, checkpoint, family, layout):
    world, parallel = LAYOUTS[layout]
    is_lean = layout != "cp2 x dp2"
    if family == "gpt_neo" and "tp_size" in parallel:
        parallel = parallel | {"sequence_parallel": True}
    path, batches = checkpoint(family), batches_for(family, 1 if is_lean else 2, 1 + is_lean)
    steps = ranks(world).run(
        lean_step if is_lean else plain_step, path, batches, parallel | {"recompute": is_lean}
    )
    assert_parity(steps, reference_step(zoo.plain(path), batches))


def test_positions_that_are_counted_from_the_pad_token_stay(ranks, checkpoint):
    path, batches = checkpoint("roberta"), text_batches(1, 1, length=19)
    batch = batches[0][0]
    batch["attention_mask"][0, :3], batch["labels"][0, :4] = 0, -100
    batch["input_ids"][batch["attention_mask"] == 0] = zoo.plain(path).config.pad_token_id
    steps = ranks(2).run(lean_step, path, batches, {"cp_size": 2})
    assert_parity(steps, reference_step(zoo.plain(path), batches))


def _checkpointed_step(path, batches):
    model = create(path, {"cp_size": 2})
    model.gradient_checkpointing_enable()
    engine, seen = ParallelEngine.of(model), []
    watch(model.transformer.h[0].input_layernorm, lambda hidden, _: seen.append(hidden.shape[1]))
    return finish_step(engine, engine.forward_backward(batches[0])), seen


def test_tokens_are_split_and_transformers_checkpointing_keeps_the_cache(ranks, checkpoint):
    path, batches = checkpoint("bloom"), text_batches(1, 1, length=19)
    steps, seen = zip(*ranks(2).run(_checkpointed_step, path, batches), strict=True)
    assert seen == ([10, 10], [9, 9])
    assert_parity(steps, reference_step(zoo.plain(path), batches))


def _call(path, batch):
    with torch.no_grad():
        return create(path, {"cp_size": 3})(**batch)


@pytest.mark.parametrize("length", [1, 3, 13])
def test_outputs_are_whole(ranks, checkpoint, length):
    path = checkpoint("gpt_neo")
    batch = {"input_ids": torch.arange(3, 3 + 2 * length).view(2, -1), "output_hidden_states": True}
    expected = zoo.plain(path)(**batch, use_cache=False)
    for output in ranks(3).run(_call, path, batch):
        torch.testing.assert_close(
            (output.logits, output.hidden_states), (expected.logits, expected.hidden_states)
        )


def test_a_model_whose_positions_do_not_restart_at_0_cannot_pack(ranks, checkpoint):
    for message in ranks(2).refusals(
        PlanError, lean_step, checkpoint("roberta"), packed_batches(1), {"cp_size": 2}
    ):
        assert "roberta.embeddings" in message


def resolved(model, **plan):
    return resolve_layout(ParallelEngineConfig(context_parallel_size=2, **plan), model, 2, "cpu")


def test_the_user_is_told():
    assert "cp_type does not apply" in resolved(zoo.build("bloom")).warnings[0]
    with pytest.raises(PlanError, match="pack=True cannot be used"):
        resolved(zoo.build("roberta"), cp_plan={"is_pack": True})


def _with_shifting_mlp():
    model = zoo.build("llama")
    model.model.layers[1].mlp = ShiftingMLP(model.config)
    return model


@pytest.mark.parametrize(
    "build",
    [
        _with_shifting_mlp,
        lambda: zoo.build(
            "gpt_neox_japanese", rope_parameters={"rope_type": "dynamic", "rope_theta": 9.0, "factor": 2.0}
        ),
    ],
    ids=["looks back past the cache", "rope by length"],
)
def test_what_a_cache_does_not_carry_runs_on_whole_documents(build):
    backbone = resolved(build()).context.backbone
    assert (backbone.kv_cache, bool(backbone.mixers)) == (None, True)


def test_looking_ahead_is_refused():
    with pytest.raises(PlanError, match="cp_size=2 cannot be used"):
        resolved(zoo.build("roberta", is_decoder=False))
