"""What a model does around its attention when tokens are split or packed, and what is refused."""

import pytest
import torch

from fsdp_factory import ParallelEngine, ParallelEngineConfig, PlanError
from fsdp_factory.parallel.layout import resolve_layout
from ..support import zoo
from ..support.custom import ShiftingMLP
from ..support.packed import documents_of, packed_batches, reference_by_document
from ..support.parity import (
    assert_parity,
    create,
    finish_step,
    lean_step,
    plain_step,
    reference_step,
    text_batches,
)

RING = {"cp_size": 2, "cp_type": "ring"}
SPLIT_OR_PACKED = [{"context_parallel_size": 2}, {"cp_plan": {"is_pack": True}}]


def refusal(model, plan):
    with pytest.raises(PlanError) as error:
        resolve_layout(ParallelEngineConfig(**plan), model, 2, "cpu")
    return str(error.value)


@pytest.mark.parametrize("plan", SPLIT_OR_PACKED)
def test_an_encoder_decoder_is_refused(plan):
    assert "encoder-decoder" in refusal(zoo.build("t5"), plan)


def test_mixing_is_found_by_behaviour():
    model = zoo.build("llama")
    model.model.layers[1].mlp = ShiftingMLP(model.config)
    layout = resolve_layout(ParallelEngineConfig(context_parallel_size=2), model, 2, "cpu")
    assert list(layout.context.backbone.mixers.modules) == ["model.layers.1.mlp"]
    assert "does not divide the work of ShiftingMLP" in layout.warnings[0]


@pytest.mark.parametrize("plan", SPLIT_OR_PACKED)
def test_mixing_outside_the_blocks_is_refused_by_layer(plan):
    model = zoo.build("llama")
    model.model.norm = ShiftingMLP(model.config)
    assert "model.norm (ShiftingMLP) mixes tokens" in refusal(model, plan)


def test_a_size_that_does_not_fit():
    assert "cp_size=3" in refusal(zoo.build("llama"), {"context_parallel_size": 3})


def test_a_packed_batch_on_one_rank_is_refused_on_all(ranks, checkpoint):
    batches = [text_batches(1, 1)[0], packed_batches(1, 1)[0]]
    for message in ranks(2).refusals(PlanError, lean_step, checkpoint("roberta"), batches):
        assert "roberta.embeddings" in message


def _call(path, parallel, batch):
    with torch.no_grad():
        return create(path, parallel)(**batch)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"output_attentions": True}, "output_attentions cannot be used with cp_size=2"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, "not [rows, tokens]"),
        ({"position_ids": torch.tensor([[2, 3, 2, 3]])}, "Start each packed document at 0"),
        ({"attention_mask": torch.ones(1, 3)}, "has the shape [1, 3], and the tokens [1, 4]"),
        ({"attention_mask": torch.tensor([[1, 1, 2, 2]])}, "attention_mask marks packed documents"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 4])}, "cu_seq_lens_q marks packed documents"),
        ({"seq_idx": torch.tensor([[0, 0, 1, 1]])}, "seq_idx marks packed documents"),
        ({"position_ids": torch.tensor([[0, 1, 0, 1]]), "image_grid_thw": torch.ones(1, 3)}, "several axes"),
    ],
)
def test_calls_that_cannot_be_split(ranks, checkpoint, extra, cause):
    batch = {"input_ids": torch.ones(1, 4, dtype=torch.long)} | extra
    assert cause in ranks(2).refusals(PlanError, _call, checkpoint("llama"), RING, batch)[1]


def test_ranks_of_a_batch_must_pass_one_batch(ranks, checkpoint):
    assert "batch" in ranks(2).refusals(PlanError, _step_on_own_rows, checkpoint("llama"))[0]


def _step_on_own_rows(path):
    engine = ParallelEngine.of(create(path, RING))
    engine.forward_backward(text_batches(1, 9)[0])
    engine.forward_backward(text_batches(3)[torch.distributed.get_rank()])


@pytest.mark.parametrize("length", [1, 3, 13])
def test_outputs_are_whole(ranks, checkpoint, length):
    path = checkpoint("mixtral")
    batch = {"input_ids": torch.arange(3, 3 + length)[None], "output_hidden_states": True, "use_cache": False}
    expected = zoo.plain(path)(**batch)
    for output in ranks(4).run(_call, path, RING | {"cp_size": 4}, batch):
        assert type(output) is type(expected)
        torch.testing.assert_close(dict(output), dict(expected))


@pytest.mark.parametrize("parallel", [{}, RING])
@pytest.mark.parametrize("extra", [{"use_cache": True}, {"attention_mask": None}])
def test_a_mask_of_ones_or_a_cache_setting_joins_no_documents(ranks, checkpoint, parallel, extra):
    path = checkpoint("gemma2")
    batch = {name: rows[:1] for name, rows in packed_batches(1, 1)[0][0].items()}
    assert batch["attention_mask"].all()
    expected = torch.cat([zoo.plain(path)(tokens[None]).logits for tokens, _ in documents_of(batch)], 1)
    torch.testing.assert_close(ranks(2).run(_call, path, parallel, batch | extra)[1].logits, expected)


def test_layers_that_share_keys(ranks, checkpoint):
    path, batches = checkpoint("gemma4"), packed_batches(1)
    assert_parity(
        ranks(2).run(lean_step, path, batches, RING), reference_by_document(zoo.plain(path), batches)
    )


def other_batch(family):
    batch = text_batches(1, 1, length=14)[0][0]
    if family == "llama_classifier":
        batch["labels"] = torch.tensor([2, 0])
    if family == "gemma3_vision":
        is_image = (torch.arange(14) >= 5) & (torch.arange(14) < 9)
        batch["input_ids"] = batch["input_ids"].masked_fill(is_image, 2)
        batch["token_type_ids"] = is_image.long().repeat(2, 1)
        batch["pixel_values"] = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return batch


@pytest.mark.parametrize("step", [lean_step, plain_step])
@pytest.mark.parametrize("family", ["modernbert", "llama_classifier", "gemma3_vision"])
def test_encoders_classifiers_and_images(ranks, checkpoint, family, step):
    path, batches = checkpoint(family), [[other_batch(family)]]
    assert_parity(ranks(2).run(step, path, batches, RING), reference_step(zoo.plain(path), batches))


def _with_transformers_checkpointing(path, parallel, batch):
    model, calls = create(path, parallel), []
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(None))
    model.gradient_checkpointing_enable()
    (loss := model(**batch).loss).backward()
    return len(calls), finish_step(ParallelEngine.of(model), loss)


@pytest.mark.parametrize(
    "parallel", [{}, RING, RING | {"recompute": True}, {"tp_size": 2, "sequence_parallel": True}]
)
def test_transformers_own_checkpointing_recomputes_once(ranks, checkpoint, parallel):
    path, batches = checkpoint("qwen3"), packed_batches(1, 1)
    results = ranks(2).run(_with_transformers_checkpointing, path, parallel, batches[0][0])
    calls, steps = zip(*results, strict=True)
    assert calls == (2, 2)
    assert_parity(steps, reference_by_document(zoo.plain(path), batches))


def _seeded_step(path, batches, parallel):
    engine = ParallelEngine.of(create(path, parallel))
    torch.manual_seed(5)
    return finish_step(engine, engine.forward_backward(batches[0]))


def test_recomputation_repeats_the_dropout(ranks, checkpoint, tmp_path):
    model, batches = zoo.build("gpt2"), packed_batches(1)
    exact = reference_by_document(model, batches)
    model.config.attn_pdrop = model.config.resid_pdrop = 0.3
    model.save_pretrained(tmp_path)
    kept, redone = (
        ranks(2).run(_seeded_step, tmp_path, batches, RING | {"recompute": r}) for r in (False, True)
    )
    assert_parity(redone, kept[0])
    assert abs(kept[0].loss - exact.loss) > 1e-3


def _as_a_trainer(path, batches, items):
    model = create(path, RING)
    engine = ParallelEngine.of(model)
    loss = model(**batches[engine.dp_rank][0], num_items_in_batch=items).loss * engine.dp_size
    loss.backward()
    torch.distributed.all_reduce(total := loss.detach() / 4)
    return finish_step(engine, total), engine.tokens_per_expert()


def test_a_trainers_count_and_the_experts_count(ranks, checkpoint):
    path, batches = checkpoint("mixtral"), text_batches(2, 1)
    items = sum((own[0]["labels"][:, 1:] != -100).sum() for own in batches)
    steps, counts = zip(*ranks(4).run(_as_a_trainer, path, batches, items), strict=True)
    assert_parity(steps, reference_step(zoo.plain(path), batches))
    assert [int(count.sum()) for count in counts[0].values()] == [2 * 22 * 2] * 2
