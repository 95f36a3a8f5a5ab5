"""Bytes and waits do not depend on the clock, so the benchmark's figures for them are held here."""

from contextlib import nullcontext
from unittest import mock

import psutil
import pytest
import torch

from benchmarks import counting
from fsdp_factory.models.head import DeferredLogits, Projection
from fsdp_factory.ops.attention import npu
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.context.unpadding import Unpadding
from fsdp_factory.training.loss import chunked
from fsdp_factory.training.loss.targets import Targets
from .support.parity import create, text_batches

WIDE = {"hidden_size": 128, "intermediate_size": 256}


def model_for(checkpoint, axis):
    return (
        checkpoint("mixtral", output_router_logits=False, **WIDE)
        if axis == "ep"
        else checkpoint("llama", **WIDE)
    )


@pytest.mark.parametrize("axis", counting.LAYOUTS)
def test_an_axis_sends_within_5_percent_of_the_least(ranks, checkpoint, axis):
    sent, least = (
        torch.tensor(ranks(2).run(counting.bytes_sent, model_for(checkpoint, axis), axis)).mean(0).tolist()
    )
    assert sent == pytest.approx(least, rel=0.05)


def _counted_and_written(path, parallel):
    _, step = counting.prepared_step(path, parallel)
    before = psutil.Process().io_counters().write_chars
    with counting.counting_bytes("other") as sent:
        step()
    return sent.total(), psutil.Process().io_counters().write_chars - before


@pytest.mark.parametrize(
    "parallel", [*counting.LAYOUTS.values(), {"tp_size": 2, "sequence_parallel": True}], ids=str
)
def test_the_sockets_carry_what_is_counted(ranks, checkpoint, parallel):
    path = model_for(checkpoint, "ep" if "ep_size" in parallel else "dense")
    for counted, written in ranks(2, "cpu").run(_counted_and_written, path, parallel):
        assert written == pytest.approx(counted, rel=0.02)


def _sent_by_micro_batches(path, parallel):
    engine, sent = counting.ParallelEngine.of(create(path, parallel)), []
    for count in (1, 3):
        with counting.counting_bytes("other") as own:
            engine.forward_backward(text_batches(1, count)[0])
        sent.append(own)
    return sent, sum(parameter.numel() for parameter in engine.model.parameters())


def test_units_that_stay_whole_are_gathered_once_a_step(ranks, checkpoint):
    parallel = {"reshard_after_forward": False}
    for (one, three), weights in ranks(2).run(
        _sent_by_micro_batches, checkpoint("qwen3", vocab_size=68), parallel
    ):
        assert (one["fsdp"], three["fsdp"]) == (2 * weights * (1 + 1), 2 * weights * (1 + 3))


def test_unsharded_parameters_are_summed_once_a_step(ranks, checkpoint):
    for (one, three), _ in ranks(2).run(
        _sent_by_micro_batches, checkpoint("qwen3"), {"ignored_modules": ["*mlp"]}
    ):
        assert 20_000 < three["other"] <= one["other"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "parallel", "expected"),
    [
        ("llama", {}, 0),
        ("llama", {"tp_size": 2, "sequence_parallel": True, "recompute": True}, 0),
        *(("llama", {"cp_size": 2, "cp_type": kind}, 0) for kind in ("ulysses", "ring", "kvallgather")),
        ("mixtral", {"ep_size": 2}, 1),
        ("mixtral", {"ep_size": 2, "recompute": True}, 2),
    ],
    ids=str,
)
def test_the_host_waits_for_experts_alone_and_once_a_forward(ranks, checkpoint, family, parallel, expected):
    path = checkpoint(family, **{"output_router_logits": False} if family == "mixtral" else {})
    for in_a_layer, elsewhere in ranks(2, "npu").run(counting.waits, path, parallel):
        assert in_a_layer == expected
        assert 0 < elsewhere <= 2


def _waits_of_a_step(path, parallel, optimization, kind, micro_batches):
    engine = counting.ParallelEngine.of(create(path, parallel | {"param_dtype": "bf16"}, optimization))
    ids, batch = torch.full((2, 32), 5), {}
    if "padded" in kind:
        batch["attention_mask"] = (torch.arange(32) < torch.tensor([[32], [20]])).long()
    if "packed" in kind:
        batch["position_ids"] = torch.arange(32).repeat(2, 1) % 12
    batch |= {"input_ids": ids, "labels": ids.where(batch.get("attention_mask", ids) > 0, -100)}
    if "moved" in kind:
        batch = {name: own.to(engine.device) for name, own in batch.items()}
    as_on_cuda = mock.patch.object(Unpadding, "_gains", return_value=False)  # full rows stay with SDPA
    with as_on_cuda if "full" in kind else nullcontext():
        engine.forward_backward([batch])
        with counting.CountingWaits() as counter:
            engine.forward_backward([batch] * micro_batches)
            engine.clip_grad_norm_(1.0)
    return counter.count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parallel", "optimization", "kind", "micro_batches", "expected"),
    [
        ({}, {}, "full", 3, 1),
        ({}, {}, "padded", 3, 1),
        ({}, {}, "packed padded", 3, 1),
        ({}, {}, "packed moved", 3, 1),
        ({"cp_size": 2, "cp_type": "ring"}, {}, "packed padded", 3, 1),
        ({"tp_size": 2}, {"use_flash_attn": False}, "", 1, 2),  # transformers looks for documents
    ],
    ids=str,
)
def test_waits_in_a_step(ranks, checkpoint, parallel, optimization, kind, micro_batches, expected):
    """One is the NPU's alone, for the factor by which it clips."""
    counts = ranks(2, "npu").run(
        _waits_of_a_step, checkpoint("llama"), parallel, optimization, kind, micro_batches
    )
    assert counts == [expected] * 2


def _gathered_by(path, parallel):
    """Bytes that FSDP sends for each of four uses, over those of one pass."""
    engine, ids = counting.ParallelEngine.of(create(path, parallel)), torch.arange(3, 9)[None]

    def tokens():
        engine.model.generate(ids, min_new_tokens=20, max_new_tokens=20)

    def calls(edits):
        with engine.gathered(), torch.no_grad():
            for _ in range(3):
                engine.model(ids)
                if edits:
                    engine.model.lm_head.weight.data.mul_(2)

    sent = []
    for use in (lambda: engine.model.eval()(ids), tokens, lambda: calls(False), lambda: calls(True)):
        with counting.counting_bytes("other") as own:
            use()
        sent.append(own["fsdp"])
    return [own / sent[0] for own in sent[1:]]


def test_weights_are_gathered_once_for_many_tokens_or_calls(ranks, checkpoint):
    assert ranks(2).run(_gathered_by, checkpoint("qwen3"), {}) == [[1, 1, 3]] * 2


@pytest.mark.parametrize(("chunk", "most_kernels"), [(1024, 199), (4096, 61)])
def test_the_loss_of_llama_3_2_1b(chunk, most_kernels):
    hidden, weight = (
        torch.empty(rows, 2048, dtype=torch.bfloat16, device="meta", requires_grad=True)
        for rows in (8192, 128256)
    )
    logits = DeferredLogits.of(Projection(hidden, weight, None, len(weight), None))
    targets = Targets.of(torch.zeros(8192, dtype=torch.long), None, hidden.device)  # on the host
    with (
        mock.patch.object(chunked, "_sums_in_fp32", return_value=True),  # as on an H100
        counting.CountingKernels() as counter,
    ):
        chunked.chunked_cross_entropy(
            logits,
            targets,
            chunk,
            torch.ones(()),
            Group(None),
        ).backward()
    assert counter.kernels.total() <= most_kernels
    assert counter.other_bytes < 20e9


def _attention_calls(path, batch):
    engine = counting.ParallelEngine.of(create(path, {"param_dtype": "bf16"}))
    with mock.patch.object(npu, "forward", side_effect=npu.forward) as kernel:
        engine.forward_backward([batch])
    return kernel.call_count / engine.model.config.num_hidden_layers


@pytest.mark.slow
@pytest.mark.parametrize(("is_packed", "is_padded"), [(True, False), (False, True), (True, True)])
def test_a_layer_calls_attention_once(ranks, checkpoint, is_packed, is_padded):
    ids, positions = torch.full((4, 64), 5), torch.arange(64).expand(4, -1) % (16 if is_packed else 64)
    mask = torch.arange(64) < 64 - is_padded * torch.arange(1, 5)[:, None]
    batch = {
        "input_ids": ids,
        "labels": ids.where(mask, -100),
        "attention_mask": mask.long(),
        "position_ids": positions,
    }
    assert ranks(1, "npu").run(_attention_calls, checkpoint("llama"), batch) == [1]
