import pytest
import torch
import torch.distributed as dist

from fsdp_factory import ParallelEngine, PlanError
from ..support import zoo
from ..support.parity import (
    assert_identical,
    assert_parity,
    assert_tensors_close,
    create,
    finish_step,
    full_tensors,
    joined,
    lean_step,
    reference_step,
    text_batches,
    watch,
)
from ..training.test_loss import largest_logits
from .test_fsdp import OPTIONS, train

TP = {"tp_size": 2}
SP = TP | {"sequence_parallel": True}


@pytest.mark.parametrize("option", [option for option in OPTIONS if option != "all ignored"])
def test_every_fsdp_option_combines(ranks, checkpoint, option):
    path, batches = checkpoint("qwen3"), text_batches(2)
    steps = ranks(4).run(lean_step, path, batches, OPTIONS[option] | SP)
    assert_parity(steps, reference_step(zoo.plain(path), batches))


@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        ("gemma2", SP),
        ("t5", SP),
        ("bert", SP),
        ("apertus", SP),  # computes with buffers that only the checkpoint fills
        ("diffllama", TP),  # pairs heads across the halves
        ("bloom", TP),
        ("mamba", TP),
        ("bamba", SP),
        ("llama", TP | {"tp_colwise": ["*.gate_proj", "*.up_proj"], "tp_rowwise": ["*.down_proj"]}),
    ],
    ids=str,
)
def test_other_kinds_of_model_and_plan(ranks, checkpoint, family, parallel):
    path, batches = checkpoint(family), text_batches(2)
    assert_parity(ranks(4).run(lean_step, path, batches, parallel), reference_step(zoo.plain(path), batches))


def test_three_ways_with_one_kv_head(ranks, checkpoint):
    path = checkpoint("qwen3", num_attention_heads=6, num_key_value_heads=1, hidden_size=36)
    batches = text_batches(1)
    steps = ranks(3).run(lean_step, path, batches, {"tp_size": 3, "sequence_parallel": True})
    assert_parity(steps, reference_step(zoo.plain(path), batches))


def _unequal_lengths(model):
    ids = torch.arange(3, 13)[None]
    sum(model(input_ids=ids[:, :n], labels=ids[:, :n]).loss for n in (2, 7, 8)).backward()


def _gradients_of_unequal_lengths(path):
    model, lengths = create(path, {"tp_size": 4, "sequence_parallel": True, "recompute": True}), []
    watch(model.model.layers[1].input_layernorm, lambda hidden, _: lengths.append(hidden.shape[1]))
    _unequal_lengths(model)
    return lengths[:3], full_tensors(ParallelEngine.of(model), grad=True)


def test_sequences_of_any_length_are_split_and_recomputed_as_they_were(ranks, checkpoint):
    _unequal_lengths(model := zoo.plain(checkpoint("llama")))
    for lengths, gradients in ranks(4).run(_gradients_of_unequal_lengths, checkpoint("llama")):
        assert lengths == [1, 2, 2]
        assert_tensors_close(gradients, {name: p.grad for name, p in model.named_parameters()})


def _outputs(model):
    embeddings = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0)).requires_grad_()
    logits = model(inputs_embeds=embeddings).logits
    logits.square().mean().backward()
    states = model(inputs_embeds=embeddings, output_hidden_states=True).hidden_states
    tokens = model.eval().generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4, do_sample=False)
    return [tensor.detach() for tensor in (logits, embeddings.grad, *states, tokens)]


def _sharded_outputs(path):
    return _outputs(create(path, SP))


def test_outputs_and_input_gradients_are_whole(ranks, checkpoint):
    for outputs in ranks(2).run(_sharded_outputs, checkpoint("llama")):
        torch.testing.assert_close(outputs, _outputs(zoo.plain(checkpoint("llama"))))


def test_forward_backward_holds_only_its_slice_of_a_chunk_of_logits(ranks, checkpoint):
    path = checkpoint("gemma2")
    assert ranks(2).run(largest_logits, path, TP, width=zoo.VOCAB) == [0, 0]
    assert ranks(2).run(largest_logits, path, TP, width=34)[0] == 5


@pytest.mark.parametrize(
    ("family", "parallel", "options"),
    [
        ("llama", {"tp_size": 4}, {"foreach": True}),
        ("phi3", SP, {"fused": True}),
        ("mixtral", TP | {"ep_size": 2}, {"foreach": True}),
    ],
    ids=str,
)
def test_adamw_steps_equal_one_process(ranks, checkpoint, family, parallel, options):
    path, batches = checkpoint(family), text_batches(4 // parallel["tp_size"], 3)
    model = zoo.plain(path)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
    for same_turn in zip(*batches, strict=True):
        model(**joined(same_turn)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    results = ranks(4).run(train, path, batches, parallel, torch.no_grad, options)
    for weights in results:
        assert_identical(weights, results[0])
        assert_tensors_close(weights, dict(model.named_parameters()))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_low_precision(ranks, checkpoint, dtype):
    path, batches = checkpoint("qwen3"), text_batches(2)
    steps = ranks(4).run(lean_step, path, batches, SP | {"param_dtype": dtype})
    eps = torch.finfo(torch.bfloat16 if dtype == "bf16" else torch.float16).eps
    assert_parity(steps, reference_step(zoo.plain(path), batches), tolerance=10 * eps)


def _with_dropout(path, parallel, seed_by_rank):
    dropout = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0.3)
    model, masks = create(path, parallel, config_overrides=dropout, attn_implementation="eager"), {}
    block = model.transformer.h[1]
    watch(block.mlp.dropout, lambda _, out: masks.update(residual=out == 0))
    watch(block.attn, lambda _, out: masks.update(heads=out[1] == 0))
    torch.manual_seed(dist.get_rank() * seed_by_rank)
    engine = ParallelEngine.of(model)
    return finish_step(engine, engine.forward_backward(text_batches(1, 1)[0])), masks


@pytest.mark.parametrize("seed_by_rank", [False, True])
def test_dropout_agrees_only_where_activations_are_replicated(ranks, checkpoint, seed_by_rank):
    masks = [masks for _, masks in ranks(4).run(_with_dropout, checkpoint("gpt2"), TP, seed_by_rank)]
    assert torch.equal(masks[0]["residual"], masks[1]["residual"])
    assert not torch.equal(masks[0]["residual"], masks[2]["residual"])
    assert not torch.equal(masks[0]["heads"], masks[1]["heads"])


@pytest.mark.parametrize("parallel", [{}, SP], ids=str)
def test_dropout_differs_between_ranks_with_other_tokens(ranks, checkpoint, parallel):
    (_, first), (_, second) = ranks(2).run(_with_dropout, checkpoint("gpt2"), parallel, False)
    assert not torch.equal(first["residual"], second["residual"])


@pytest.mark.parametrize("patterns", [None, ["*.attn", "*.c_fc"]])
@pytest.mark.parametrize("parallel", [TP, SP], ids=str)
def test_recomputation_draws_the_same_masks(ranks, checkpoint, parallel, patterns):
    recompute = {"recompute": True, "recompute_modules": patterns}
    (once, _), _ = ranks(2).run(_with_dropout, checkpoint("gpt2"), parallel, True)
    assert_parity(
        [step for step, _ in ranks(2).run(_with_dropout, checkpoint("gpt2"), parallel | recompute, True)],
        once,
    )


def _sample(path):
    torch.manual_seed(dist.get_rank())
    return (
        create(path, TP)
        .eval()
        .generate(torch.tensor([[5]]), min_new_tokens=12, max_new_tokens=12, do_sample=True)
    )


def test_ranks_of_a_batch_sample_the_same_tokens(ranks, checkpoint):
    tokens = ranks(4).run(_sample, checkpoint("llama"))
    assert torch.equal(tokens[0], tokens[1])
    assert not torch.equal(tokens[0], tokens[2])


def _batches_by_rank(path, lengths):
    ids = torch.full((1, lengths[dist.get_rank()]), 3 + (dist.get_rank() == 3))
    ParallelEngine.of(create(path, TP)).forward_backward([{"input_ids": ids, "labels": ids}])


@pytest.mark.parametrize("lengths", [(5, 5, 5, 5), (5, 5, 5, 6)])
def test_ranks_of_a_batch_with_different_batches_stop_all_ranks(ranks, checkpoint, lengths):
    for message in ranks(4).refusals(PlanError, _batches_by_rank, checkpoint("llama"), lengths):
        assert "ranks 2 to 3" in message


def _evaluate_by_rank_after_training(path):
    model = create(path, TP)
    ParallelEngine.of(model).forward_backward(text_batches(1, 9)[0])
    model.eval()(input_ids=torch.tensor([[3 + dist.get_rank()]]))


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (_evaluate_by_rank_after_training, "different batches"),
    ],
)
def test_misuse_is_refused(ranks, checkpoint, misuse, words):
    assert all(words in message for message in ranks(2).refusals(PlanError, misuse, checkpoint("llama")))


def _rows_from_the_loader(path):
    engine = ParallelEngine.of(create(path, TP))
    return (
        engine.dp_rank,
        engine.dp_size,
        [batch.tolist() for batch in engine.dataloader(range(4), 1, shuffle=False)],
    )


def test_ranks_of_a_batch_get_the_same_rows(ranks, checkpoint):
    first, second = (0, 2, [[0], [2]]), (1, 2, [[1], [3]])
    assert ranks(4).run(_rows_from_the_loader, checkpoint("llama")) == [first, first, second, second]
