"""Log-probabilities, and losses of the user's on them, beside full logits in one process."""

import dataclasses
from unittest import mock

import pytest
import torch

from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory.models.head import DeferredLogits
from ..support import scoring, zoo
from ..support.packed import packed_batches
from ..support.parity import (
    assert_parity,
    assert_tensors_close,
    create,
    finish_step,
    plain_model,
    text_batches,
)
from ..support.scoring import TEMPERATURE, all_three, by_sequence, clipped, distilled

TP, SP, EP = {"tp_size": 2}, {"tp_size": 2, "sequence_parallel": True}, {"ep_size": 2}
CP, RING = {"cp_size": 2}, {"cp_size": 2, "cp_type": "ring", "recompute": True}
LORA = {"r": 2, "target_modules": ["q_proj", "lm_head"], "init_lora_weights": False}


def _batches(parallel, is_packed, world=4):
    dp_size = world // parallel.get("tp_size", 1) // parallel.get("cp_size", 1)
    return scoring.with_rollouts((packed_batches if is_packed else text_batches)(dp_size))


def _step(path, parallel, batches, loss_fn, teacher=None, is_training=True, **model_args):
    model = create(path, parallel, **model_args).train(is_training)
    engine, teacher = ParallelEngine.of(model), teacher and create(*teacher, freeze_modules="*")
    loss = engine.forward_backward(batches[engine.dp_rank], loss_fn, TEMPERATURE, True, teacher=teacher)
    return finish_step(engine, loss, 0.01)


def _without_full_logits(*args, **options):
    with mock.patch.object(DeferredLogits, "compute", side_effect=AssertionError("full logits")):
        return _step(*args, **options)


@pytest.mark.grid
@pytest.mark.parametrize("loss_fn", [clipped, by_sequence, distilled])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        ("llama", {}),
        ("qwen3", {"tp_size": 4}),
        ("gemma2", SP | {"recompute": True}),
        ("phi", TP | CP),
        ("cohere", {"cp_size": 4, "cp_type": "kvallgather"}),
        ("mixtral", {"ep_size": 4}),
        ("granitemoe", EP | RING),
        ("qwen3_moe", EP | SP | CP),
        ("qwen3_next", CP),
    ],
    ids=str,
)
def test_a_loss_has_the_gradient_of_one_process(ranks, checkpoint, family, parallel, is_packed, loss_fn):
    path, theirs, batches = (
        checkpoint(family),
        checkpoint("qwen3", hidden_size=24),
        _batches(parallel, is_packed),
    )
    split = {name: size for name, size in parallel.items() if name in ("tp_size", "cp_size")}
    teacher = (theirs, split) if loss_fn is distilled else None
    expected = scoring.reference_step(zoo.plain(path), batches, loss_fn, zoo.plain(theirs))
    assert_parity(ranks(4).run(_without_full_logits, path, parallel, batches, loss_fn, teacher), expected)


@pytest.mark.parametrize(
    ("family", "parallel", "teacher", "options"),
    [
        ("qwen3", TP, ("llama", CP), {"is_training": False}),
        ("llama", CP, ("gemma2", TP), {}),
        ("qwen3", TP, ("bart_decoder", TP), {"peft_config": LORA}),
        ("bloom", CP, ("llama", CP), {}),
        ("bart_decoder", TP, ("qwen3", TP), {}),
        ("llama", TP, ("bart_decoder", TP), {}),
    ],
    ids=str,
)
def test_other_heads_and_a_teacher_in_another_layout(ranks, checkpoint, family, parallel, teacher, options):
    path, theirs, batches = checkpoint(family), checkpoint(teacher[0]), _batches(parallel, False, 2)
    model = plain_model(path, options.get("peft_config"))
    expected = scoring.reference_step(model, batches, all_three, zoo.plain(theirs))
    assert_parity(
        ranks(2).run(_step, path, parallel, batches, all_three, (theirs, teacher[1]), **options), expected
    )


def _scores(path, parallel, batches, teacher):
    engine, teacher = ParallelEngine.of(create(path, parallel)), create(teacher, parallel, freeze_modules="*")
    batch = batches[engine.dp_rank][0]
    unlabelled = {name: own for name, own in batch.items() if name != "labels"}
    with torch.inference_mode():
        return engine.token_logprobs(batch, TEMPERATURE, True, teacher=teacher), engine.token_logprobs(
            unlabelled
        )


@pytest.mark.parametrize(("parallel", "is_packed"), [({}, False), (TP | CP, True), (CP, False)], ids=str)
def test_scores_are_those_of_full_logits(ranks, checkpoint, parallel, is_packed):
    path, theirs, batches = checkpoint("gemma2"), checkpoint("qwen3"), _batches(parallel, is_packed)
    model, firsts = zoo.plain(path), [own[0] for own in batches]
    with torch.no_grad():
        expected = [scoring.plain_scores(model, batch, zoo.plain(theirs)) for batch in firsts]
        of_all = [
            scoring.plain_scores(model, own | {"labels": own["input_ids"]}, temperature=1) for own in firsts
        ]
    counts = {
        "num_tokens": sum(int(own.mask.sum()) for own in expected),
        "num_rows": sum(len(own.mask) for own in expected),
    }
    for rank, (scores, unlabelled) in enumerate(ranks(4).run(_scores, path, parallel, batches, theirs)):
        own = rank // (4 // len(batches))
        torch.testing.assert_close(dataclasses.asdict(scores), dataclasses.asdict(expected[own]) | counts)
        torch.testing.assert_close(unlabelled.logprobs, of_all[own].logprobs)
        assert unlabelled.entropy is unlabelled.kl is None


def _as_cross_entropy(path, parallel, batches):
    """With a reference that is the model itself, called between the two passes."""
    model = create(path, parallel)
    engine, own = ParallelEngine.of(model), batches[ParallelEngine.of(model).dp_rank]

    def loss_fn(scores, batch):
        assert engine.token_logprobs(batch).logprobs.allclose(scores.logprobs, atol=1e-2)
        return -scores.logprobs.sum() / scores.num_tokens if scores.mask.any() else torch.zeros(())

    usual = finish_step(engine, engine.forward_backward(own))
    model.zero_grad()
    return usual, finish_step(engine, engine.forward_backward(own, loss_fn))


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 2e-5), ("bf16", 2**-5), ("fp16", 2**-8)])
def test_the_mean_of_logprobs_is_the_cross_entropy(ranks, checkpoint, dtype, tolerance):
    for usual, own in ranks(2).run(
        _as_cross_entropy, checkpoint("qwen3"), {"param_dtype": dtype}, text_batches(2)
    ):
        torch.testing.assert_close(own.loss, usual.loss, rtol=tolerance, atol=0)
        assert_tensors_close(own.gradients, usual.gradients, tolerance)


def _fails(scores, batch):
    return scores.logprobs.sum() + (batch["missing"] if torch.distributed.get_rank() == 1 else 0)


def _by_row(scores, batch):
    return scores.logprobs.sum(1) if torch.distributed.get_rank() == 1 else scores.logprobs.sum()


def _detached(scores, batch):
    return scores.logprobs.detach().sum()


def _after_a_fault(path, parallel, batches, faulty):
    engine = ParallelEngine.of(create(path, parallel))
    with pytest.raises((PlanError, KeyError, RuntimeError)) as caught:
        engine.forward_backward(batches[engine.dp_rank], faulty)
    loss = engine.forward_backward(batches[engine.dp_rank], by_sequence, TEMPERATURE)
    return str(caught.value), finish_step(engine, loss, 0.01)


@pytest.mark.parametrize(
    ("faulty", "parallel", "cause"),
    [(_fails, {}, "'missing'"), (_by_row, TP, "must return a scalar"), (_detached, CP, "has no gradient")],
)
def test_a_faulty_loss_ends_on_all_ranks_and_leaves_no_trace(ranks, checkpoint, faulty, parallel, cause):
    path, batches = checkpoint("qwen3"), _batches(parallel, False, 2)
    messages, steps = zip(*ranks(2).run(_after_a_fault, path, parallel, batches, faulty), strict=True)
    assert all(cause in message for message in messages)
    assert_parity(steps, scoring.reference_step(zoo.plain(path), batches, by_sequence))


def _refusals(path, other, classifier, batch):
    model = create(path)
    engine, rank = ParallelEngine.of(model), torch.distributed.get_rank()
    calls = {
        "must be a positive number": lambda: engine.token_logprobs(batch, temperature=rank),
        "rank 1 has temperature=2.0": lambda: engine.token_logprobs(batch, temperature=rank + 1),
        "takes one batch": lambda: engine.token_logprobs([batch]),
        "tokens' shape": lambda: engine.token_logprobs(batch | {"labels": batch["labels"][:, rank:]}),
        "outside the vocabulary": lambda: engine.token_logprobs(
            batch | {"labels": batch["input_ids"] + 99 * rank}
        ),
        "shift_labels": lambda: engine.token_logprobs(batch | {"shift_labels": batch["labels"]}),
        "which scores a loss_fn gets": lambda: engine.forward_backward([batch], entropy=True),
        "must be a function": lambda: engine.forward_backward([batch], "ppo"),
        "must be a sharded model": lambda: engine.token_logprobs(batch, teacher=zoo.plain(path)),
        "with 2 data rank": lambda: engine.token_logprobs(batch, teacher=create(path, TP)),
        "vocabulary of 70": lambda: engine.token_logprobs(batch, teacher=create(other)),
        "causal language model": lambda: ParallelEngine.of(create(classifier)).token_logprobs(batch),
        "are frozen": lambda: ParallelEngine.of(engine.frozen_copy()).forward_backward([batch], clipped),
    }
    for cause, call in calls.items():
        with pytest.raises(PlanError, match=cause):
            call()
    return engine.token_logprobs(batch).logprobs


def test_bad_calls_are_refused_on_all_ranks(ranks, checkpoint):
    paths = checkpoint("qwen3"), checkpoint("qwen3", vocab_size=70), checkpoint("llama_classifier")
    batch = text_batches(2)[0][0]
    expected = scoring.plain_scores(zoo.plain(paths[0]), batch, temperature=1).logprobs
    torch.testing.assert_close(ranks(2).run(_refusals, *paths, batch), [expected] * 2)
