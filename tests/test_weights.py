"""Handing weights to a sampler, making room for it, and copying the model."""

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.tensor_peak import streaming_peak
from fsdp_factory import ParallelEngine, ParallelEngineConfig, PlanError, StepMeter
from .support import zoo
from .support.parity import (
    assert_identical,
    assert_parity,
    create,
    data_ranks,
    finish_step,
    full_tensors,
    reference_step,
    text_batches,
)

TP, BF16 = {"tp_size": 2}, {"param_dtype": "bf16"}
LORA = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}


def _train(engine, optimizer, batches):
    engine.forward_backward(batches[engine.dp_rank])
    optimizer.step()
    optimizer.zero_grad()


def _streamed(path, parallel, out, options, **model_args):
    model = create(path, parallel, **model_args)
    engine = ParallelEngine.of(model)
    _train(engine, torch.optim.SGD(model.parameters(), 0.1), text_batches(engine.dp_size))
    before, streamed = full_tensors(engine), {}
    for key, tensor in engine.named_full_tensors(**options):
        assert type(tensor) is torch.Tensor
        assert tensor.is_contiguous()
        assert not tensor.requires_grad
        streamed[key] = tensor.clone()
        tensor.zero_()
    assert_identical(full_tensors(engine), before)
    model.save_pretrained(out, **options)
    return streamed


@pytest.mark.parametrize(
    ("family", "world", "parallel", "options", "model_args"),
    [
        ("llama", 1, {}, {}, {}),
        ("phi3", 4, TP, {"dtype": torch.bfloat16}, {}),
        ("mixtral", 4, TP | {"ep_size": 2}, {}, {}),
        ("qwen3_moe", 4, TP, {"merge": True}, {"peft_config": LORA}),
        ("qwen3", 2, TP, {}, {"peft_config": LORA}),
        ("llama", 4, TP | {"pp_size": 2}, {"merge": True}, {"peft_config": LORA}),
        ("qwen3", 3, BF16, {}, {"freeze_modules": ["*.mlp"]}),
    ],
    ids=str,
)
def test_the_stream_is_what_is_saved(
    ranks, checkpoint, tmp_path, family, world, parallel, options, model_args
):
    results = ranks(world).run(_streamed, checkpoint(family), parallel, tmp_path, options, **model_args)
    (file,) = tmp_path.glob("*.safetensors")
    assert_identical(results, [load_file(file)] * world)


def _held_by_the_stream(path, parallel):
    return streaming_peak(ParallelEngine.of(create(path, parallel)))


@pytest.mark.parametrize(
    ("family", "parallel"), [("qwen3", {}), ("phi3", TP), ("mixtral", {"ep_size": 2})], ids=str
)
def test_the_stream_holds_at_most_two_full_tensors(ranks, checkpoint, family, parallel):
    path = checkpoint(family, intermediate_size=256, num_hidden_layers=3)
    assert all(1 <= peak <= 2 for peak in ranks(4).run(_held_by_the_stream, path, parallel))


def _with_naps(path, parallel, naps, out):
    model = create(path, parallel)
    engine, optimizer = ParallelEngine.of(model), torch.optim.AdamW(model.parameters(), 0.01)
    (batch, _), places = text_batches(engine.dp_size)[engine.dp_rank], set()
    calls = [
        lambda: model(**batch),
        lambda: model.model(input_ids=batch["input_ids"]),
        lambda: model.generate(batch["input_ids"], max_new_tokens=1),
        lambda: engine.forward_backward([batch]),
        lambda: engine.token_logprobs(batch),
        lambda: engine.clip_grad_norm_(1.0),
        lambda: engine.full_tensor("lm_head.weight"),
        lambda: engine.add_adapter("late", LORA),
        lambda: engine.save_checkpoint(out),
        lambda: model.save_pretrained(out),
        *(engine.named_full_tensors, engine.frozen_copy, engine.gathered, optimizer.step),
    ]
    for _ in range(3):
        engine.forward_backward([batch])
        if naps:
            engine.sleep()
            engine.sleep(optimizer)
            states = (own for state in optimizer.state.values() for own in state.values() if own.ndim)
            held = (*model.parameters(), *(own.grad for own in model.parameters()), *states)
            places |= {own._local_tensor.device.type for own in held}
            for call in calls:
                with pytest.raises(PlanError, match="asleep"):
                    call()
            engine.wake()
        engine.wake()
        optimizer.step()
        optimizer.zero_grad()
    return full_tensors(engine), places


@pytest.mark.parametrize(
    ("device", "parallel"),
    [
        ("cpu", TP),
        pytest.param("npu", {"ignored_modules": ["model.norm"]}, marks=pytest.mark.slow),
    ],
)
def test_sleep_frees_the_device_refuses_calls_and_changes_nothing(
    ranks, checkpoint, tmp_path, device, parallel
):
    pool, path = ranks(2, device), checkpoint("qwen3")
    expected, _ = pool.run(_with_naps, path, parallel, False, tmp_path)[0]
    for weights, places in pool.run(_with_naps, path, parallel, True, tmp_path):
        assert_identical(weights, expected)
        assert places == {"cpu"}
    assert not list(tmp_path.iterdir())


def _one_asleep(path, call):
    engine, batch = ParallelEngine.of(create(path)), text_batches(2)[0][0]
    if engine.dp_rank:
        engine.sleep()
    return engine.forward_backward([batch]) if call == "step" else engine.model(**batch)


@pytest.mark.parametrize("call", ["step", "forward"])
def test_a_rank_that_sleeps_alone_is_named_on_all(ranks, checkpoint, call):
    for message in ranks(2).refusals(PlanError, _one_asleep, checkpoint("qwen3"), call):
        assert "asleep" in message


def _copied(path, parallel, batches, out, **model_args):
    model = create(path, parallel, **model_args)
    engine, optimizer = ParallelEngine.of(model), torch.optim.SGD(model.parameters(), 0.1)
    batch, meter, calls = batches[engine.dp_rank][0], StepMeter(model, 1.0), []
    model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    model(**batch, output_hidden_states=True).loss.backward()
    _train(engine, optimizer, batches)
    model.generation_config.max_new_tokens = 3
    weights, scores, copy = full_tensors(engine), engine.token_logprobs(batch).logprobs, engine.frozen_copy()
    model.save_pretrained(out, merge="peft_config" in model_args)
    step = finish_step(engine, engine.forward_backward(batches[engine.dp_rank]))
    optimizer.step()
    calls.clear()
    assert_identical(full_tensors(ParallelEngine.of(copy)), weights)
    assert_identical(ParallelEngine.of(copy).token_logprobs(batch).logprobs, scores)
    assert len(copy(**batch, output_hidden_states=True).hidden_states) == 3
    assert copy.generate(batch["input_ids"], min_new_tokens=3).shape[1] == batch["input_ids"].shape[1] + 3
    assert not any([calls, copy.training, *(own.requires_grad for own in copy.parameters())])
    assert meter.read().tokens
    return step


@pytest.mark.parametrize(
    ("family", "parallel", "model_args"),
    [
        ("llama", {"ignored_modules": ["model.norm"]}, {"init_model_with_meta_device": False}),
        ("qwen3_moe", {"ep_size": 2, "tp_size": 2, "sequence_parallel": True, "recompute": True}, {}),
        ("gemma2", {"cp_size": 2}, {"config_overrides": {"final_logit_softcapping": 0.2}}),
        ("phi3", TP, {"peft_config": LORA}),
        ("llama", {"pp_size": 2}, {}),
    ],
    ids=str,
)
def test_a_copy_is_the_model_as_it_was_and_leaves_it_whole(
    ranks, checkpoint, tmp_path, family, parallel, model_args
):
    batches = text_batches(data_ranks(4, parallel))
    steps = ranks(4).run(_copied, checkpoint(family), parallel, batches, tmp_path, **model_args)
    expected = reference_step(zoo.plain(tmp_path), batches)
    if "peft_config" in model_args:
        torch.testing.assert_close(steps[0].loss, expected.loss)
    else:
        assert_parity(steps, expected)


def _copy_of_my_own(path):
    engine = ParallelEngine(ParallelEngineConfig(), zoo.plain(path))
    return full_tensors(ParallelEngine.of(engine.frozen_copy()))


def test_a_model_from_transformers_own_loader_is_copied_too(ranks, checkpoint):
    path = checkpoint("qwen3")
    assert_identical(ranks(2).run(_copy_of_my_own, path)[0], dict(zoo.plain(path).named_parameters()))


def _averaged(path, dtype):
    model = create(path, BF16 | TP)
    engine, batch = ParallelEngine.of(model), text_batches(1)[0][0]
    average, start = engine.frozen_copy(dtype), full_tensors(engine)
    scores = ParallelEngine.of(average).token_logprobs(batch).logprobs
    assert_identical(scores, engine.token_logprobs(batch).logprobs)
    with torch.no_grad():
        for own in model.parameters():
            own.mul_(1.5)
        for _ in range(50):
            for mean, own in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(own.to(mean.dtype), 0.001)
    moved = not ParallelEngine.of(average).token_logprobs(batch).logprobs.equal(scores)
    return start, full_tensors(ParallelEngine.of(average)), moved


def test_an_average_moves_in_a_bf16_run(ranks, checkpoint):
    start, average, moved = ranks(2).run(_averaged, checkpoint("qwen3"), None)[0]
    torch.testing.assert_close(average, {name: own * (1.5 - 0.5 * 0.999**50) for name, own in start.items()})
    assert moved
    _, halved, _ = ranks(2).run(_averaged, checkpoint("qwen3"), "bf16")[0]
    assert {own.dtype for own in halved.values()} == {torch.bfloat16}
