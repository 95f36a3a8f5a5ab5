"""Blocks that work through slices of a batch give one process's numbers, from one gather."""

from unittest import mock

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from benchmarks import counting
from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory._base import log
from ..support import zoo
from ..support.parity import assert_parity, create, finish_step, joined, reference_step, text_batches, watch
from ..support.zoo import gemma3n

SLICED = {"enable_chunk_batch": True, "chunk_mbs": 2}


def uneven_batches(ranks):
    """Five rows on the first rank, and six on the others."""
    batches = [[joined(own)] for own in text_batches(ranks, 3)]
    batches[0] = [{name: own[:5] for name, own in batches[0][0].items()}]
    return batches


def _step(path, parallel, batches):
    engine, rows = ParallelEngine.of(create(path, parallel)), []
    norm = next(
        own for name, own in engine.model.named_modules() if ".0." in name and "Norm" in type(own).__name__
    )
    watch(norm, lambda hidden, _: torch.is_grad_enabled() and rows.append(len(hidden)))
    with counting.counting_bytes("other") as sent:
        loss = engine.forward_backward(batches[engine.dp_rank])
    return finish_step(engine, loss), rows, sent["fsdp"]


@pytest.mark.parametrize(
    ("family", "world", "parallel"),
    [
        ("llama", 2, {"recompute": True}),
        ("gemma2", 2, {"recompute": True, "recompute_policy": "selective"}),
        ("gpt2", 2, {"tp_size": 2, "sequence_parallel": True}),
        ("deepseek_v3", 4, {"ep_size": 2, "recompute": True}),
        ("bert", 2, {}),
    ],
    ids=str,
)
def test_parity(ranks, checkpoint, family, world, parallel):
    path, batches = checkpoint(family), uneven_batches(world // parallel.get("tp_size", 1))
    steps, rows, _ = zip(*ranks(world).run(_step, path, SLICED | parallel, batches), strict=True)
    assert_parity(steps, reference_step(zoo.plain(path), batches))
    assert rows[0][:3] == [1, 2, 2]


def test_slices_share_a_gather(ranks, checkpoint):
    whole, sliced = (
        ranks(2).run(_step, checkpoint("llama"), parallel, uneven_batches(2))[0] for parallel in ({}, SLICED)
    )
    assert (whole[1], sliced[1]) == ([5], [1, 2, 2])
    assert sliced[2] == whole[2] > 0


def _with_a_balance_loss(path, batches):
    with mock.patch.object(log, "warning_once") as warn:
        step, rows, _ = _step(path, SLICED, batches)
    return step, rows, str(warn.call_args_list)


def test_recorded_router_logits_keep_the_batch_whole(ranks, checkpoint):
    path, batches = checkpoint("mixtral"), uneven_batches(2)
    steps, rows, warnings = zip(*ranks(2).run(_with_a_balance_loss, path, batches), strict=True)
    assert_parity(steps, reference_step(zoo.plain(path), batches))
    assert rows == ([5], [6])
    assert "output_router_logits" in warnings[0]


def _mixing_rows(path):
    forward = LlamaMLP.forward
    with mock.patch.object(LlamaMLP, "forward", lambda self, x: forward(self, x - x.mean(0) / 2)):
        create(path, SLICED)


def test_refusals(ranks, checkpoint):
    assert "another result" in ranks(1).refusals(PlanError, _mixing_rows, checkpoint("llama"))[0]
    assert "into one" in ranks(2).refusals(PlanError, create, checkpoint("llama"), SLICED | {"cp_size": 2})[0]


def test_hidden_states_whose_rows_do_not_come_first_are_refused(ranks, tmp_path):
    gemma3n().save_pretrained(tmp_path)
    assert "first dimension" in ranks(1).refusals(PlanError, create, tmp_path, SLICED)[0]
