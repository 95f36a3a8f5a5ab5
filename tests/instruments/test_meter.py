import gc
import time

import psutil
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fsdp_factory import ParallelEngine, PlanError, StepMeter
from ..support import zoo
from ..support.packed import documents_of, packed_batches
from ..support.parity import create, text_batches
from ..support.releases import needs_trainers, trainers


def _readings(path, batches, parallel=None, **model_args):
    model = create(path, parallel, **model_args)
    engine, meter = ParallelEngine.of(model), StepMeter(model, peak_tflops=2.0)
    before, start = meter.read(), time.perf_counter()
    engine.forward_backward(batches[engine.dp_rank])
    with torch.no_grad():
        model(**batches[engine.dp_rank][0])
    return before, meter.read(), meter.read(), time.perf_counter() - start, psutil.Process().memory_info().rss


def flops(reading, world):
    return reading.tflops * 1e12 * reading.seconds * world


def counted_by_torch(path, documents, frozen=False):
    """Eager attention computes all pairs, of which a causal layer needs those on and below the diagonal."""
    model = zoo.plain(path)
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    model.requires_grad_(not frozen).get_input_embeddings().requires_grad_()
    total = 0
    for tokens in documents:
        with FlopCounterMode(display=False) as counter:
            model(input_ids=tokens[None]).logits.sum().backward()
        counts = counter.get_flop_counts()
        rotary = sum(sum(own.values()) for name, own in counts.items() if name.endswith("rotary_emb"))
        pairs = counts["Global"][torch.ops.aten.bmm] - rotary
        total += counter.get_total_flops() - rotary - pairs * (len(tokens) - 1) / (2 * len(tokens))
    return total


def rows_of(batches):
    return [
        ids[mask.bool()]
        for own in batches
        for b in own
        for ids, mask in zip(b["input_ids"], b["attention_mask"], strict=True)
    ]


@pytest.mark.grid
@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        ("llama", {"recompute": True}),
        ("gpt2", {"tp_size": 2}),
        ("qwen2_moe", {"ep_size": 2}),
        ("deepseek_v3", {"cp_size": 2}),
    ],
    ids=str,
)
def test_a_reading_has_the_tokens_and_arithmetic_of_one_process(ranks, checkpoint, family, parallel):
    path, batches = (
        checkpoint(family),
        text_batches(2 // parallel.get("tp_size", 1) // parallel.get("cp_size", 1)),
    )
    results = ranks(2).run(_readings, path, batches, parallel)
    before, reading, after, *_ = results[0]
    assert reading == results[1][1]
    assert (before.tokens, reading.tokens, after.tokens) == (0, sum(map(len, rows_of(batches))), 0)
    assert flops(reading, 2) == pytest.approx(counted_by_torch(path, rows_of(batches)), rel=1e-3)
    assert reading.utilization == reading.tflops / 2.0
    assert reading.tokens_per_second == pytest.approx(reading.tokens / reading.seconds)
    assert 0 < reading.seconds < max(seconds for *_, seconds, _ in results)
    assert 0.9 < reading.peak_memory / max(resident for *_, resident in results) < 100


def test_packed_documents_and_frozen_weights_need_less(ranks, checkpoint):
    path, batches = checkpoint("qwen3"), packed_batches(1)
    ((_, reading, *_),) = ranks(1).run(_readings, path, batches, freeze_modules=["model.layers", "lm_head"])
    documents = [tokens for batch in batches[0] for tokens, _ in documents_of(batch)]
    assert flops(reading, 1) == pytest.approx(counted_by_torch(path, documents, frozen=True), rel=1e-3)


@pytest.mark.parametrize("family", ["t5", "jetmoe", "llama4"])
def test_arithmetic_that_cannot_be_told_is_not_guessed(ranks, checkpoint, family):
    ((_, reading, *_),) = ranks(1).run(_readings, checkpoint(family), text_batches(1))
    assert (reading.tflops, reading.utilization) == (None, None)
    assert "tokens/s, peak" in str(reading)


def _logs(path, out):
    model = create(path, {"tp_size": 2}, peft_config={"r": 4, "target_modules": "all-linear"})
    args = trainers.KINDS["trainer"][2](str(out), use_cpu=model.device.type == "cpu", **trainers.SETTINGS)
    collate = trainers.transformers.DataCollatorForSeq2Seq(trainers.tokenizer())
    trainer = trainers.ParallelTrainer(
        model, args, collate, trainers.samples("trainer", 32), meter=StepMeter(model)
    )
    trainer.train()
    return [log for log in trainer.state.log_history if "loss" in log]


@needs_trainers
def test_a_trainer_logs_it(ranks, checkpoint, tmp_path):
    for logs in ranks(2).run(_logs, checkpoint("llama"), tmp_path):
        assert len(logs) == 2
        assert all(log["tokens_per_second"] > 0 < log["utilization"] < 1 < log["peak_memory"] for log in logs)


def _with_anothers_meter(path, out):
    model = create(path)
    args = trainers.KINDS["trainer"][2](str(out), use_cpu=model.device.type == "cpu")
    trainers.ParallelTrainer(model, args, meter=StepMeter(create(path), 1.0))


@needs_trainers
def test_another_models_meter_is_refused(ranks, checkpoint, tmp_path):
    (message,) = ranks(1).refusals(PlanError, _with_anothers_meter, checkpoint("llama"), tmp_path)
    assert "another model's" in message


def _hooks_left(path):
    model = create(path)
    before = len(model._forward_pre_hooks)
    StepMeter(model, 1.0)
    gc.collect()
    return len(model._forward_pre_hooks) - before


def test_a_dropped_meter_leaves_nothing_behind(ranks, checkpoint):
    assert ranks(1).run(_hooks_left, checkpoint("llama")) == [0]


@pytest.mark.parametrize(("peak", "words"), [(0, "positive"), ("fast", "positive"), (1.0, "has no engine")])
def test_refusals(peak, words):
    with pytest.raises(PlanError, match=words):
        StepMeter(torch.nn.Linear(1, 1), peak)
