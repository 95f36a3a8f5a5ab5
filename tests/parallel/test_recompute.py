"""What recomputation keeps, and where."""

from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.tensor_peak import TensorPeak
from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory.parallel.offload import OffloadedCall
from ..support import zoo
from ..support.packed import packed_batches, reference_by_document
from ..support.parity import (
    assert_parity,
    assert_tensors_close,
    create,
    full_tensors,
    lean_step,
    reference_step,
    text_batches,
)
from ..support.switches import ALL_ON

FULL = {"recompute": True}
SELECTIVE = FULL | {"recompute_policy": "selective"}
OFFLOAD = {"activation_offload": True}


@pytest.mark.grid
@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        ("gpt2", {}),
        ("gpt_oss", {"ep_size": 2}),
        ("phi3", {"tp_size": 2, "sequence_parallel": True}),
        ("gemma2", {"cp_size": 2, "cp_type": "ring"}),
        ("deepseek_v3", {"cp_size": 2} | OFFLOAD),
        ("qwen3_next", {"recompute_modules": ["*.mlp", "*_attn"]}),
    ],
    ids=str,
)
def test_selective_recomputation_has_parity(ranks, checkpoint, family, parallel):
    path, batches = checkpoint(family), text_batches(1 if parallel.keys() & {"tp_size", "cp_size"} else 2)
    assert_parity(
        ranks(2).run(lean_step, path, batches, SELECTIVE | parallel), reference_step(zoo.plain(path), batches)
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.long), "mixtral"])
def test_it_can_be_compiled(ranks, checkpoint, family):
    path, batches = checkpoint(family), packed_batches(2, 2)
    steps = ranks(2).run(lean_step, path, batches, SELECTIVE, optimization={"compile": True})
    assert_parity(steps, reference_by_document(zoo.plain(path), batches))


def test_a_kernels_first_trial_is_not_taken_for_its_result(ranks, checkpoint):
    path, batches = checkpoint("gpt_oss"), text_batches(2)
    steps = ranks(2).run(lean_step, path, batches, SELECTIVE, optimization=ALL_ON)
    assert_parity(steps, reference_step(zoo.plain(path), batches))


def _with_dropout(path, parallel):
    dropout = dict.fromkeys(("attn_pdrop", "resid_pdrop"), 0.3)
    engine = ParallelEngine.of(create(path, parallel, config_overrides=dropout))
    engine.model.transformer.h[0].mlp.c_fc.register_forward_hook(lambda _, __, output: output.mul_(2))
    torch.manual_seed(0)
    engine.forward_backward(text_batches(2)[engine.dp_rank])
    return full_tensors(engine, grad=True)


def test_dropout_and_results_that_are_changed_in_place(ranks, checkpoint):
    actual, expected = (ranks(2).run(_with_dropout, checkpoint("gpt2"), own)[0] for own in (SELECTIVE, {}))
    assert_tensors_close(actual, expected)


def _costs(path, parallel):
    """The FLOPs of matmuls in both passes, and the bytes that one block's forward leaves behind."""
    model, ids, held = create(path, parallel | {"param_dtype": "bf16"}), torch.arange(256)[None] % 60, []
    model(ids, labels=ids, use_cache=False).loss.backward()
    with FlopCounterMode(display=False) as flops:
        model(ids, labels=ids, use_cache=False).loss.backward()
    with TensorPeak() as memory:
        model(ids, labels=ids, use_cache=False).loss.backward()  # it counts a weight once it has seen it
        for block in model.model.layers[1:]:
            block.register_forward_hook(lambda *_: held.append(memory.live))
        model(ids, labels=ids, use_cache=False).loss.backward()
    return flops.get_total_flops(), held[1] - held[0]


def test_it_repeats_no_matmul_and_keeps_little_over_half(ranks, checkpoint):
    """With the proportions of Llama 3 8B."""
    path = checkpoint(
        "llama", hidden_size=128, intermediate_size=448, num_attention_heads=8, num_hidden_layers=4
    )
    none, selective, full = (ranks(1).run(_costs, path, own)[0] for own in ({}, SELECTIVE, FULL))
    assert none[0] == selective[0] < full[0]
    assert full[1] < selective[1] <= 0.6 * none[1]


def _routes_of_both_passes(path):
    model, chosen, is_repeat = create(path, FULL), [], iter([False, True])
    block = model.model.layers[0].mlp
    block.gate.register_forward_pre_hook(lambda _, args: -args[0] if next(is_repeat) else None)
    block.experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1]))
    ParallelEngine.of(model).forward_backward(text_batches(1, 1)[0])
    return chosen


def test_routing_decisions_are_kept(ranks, checkpoint):
    ((first, second),) = ranks(1).run(_routes_of_both_passes, checkpoint("mixtral"))
    assert first.equal(second)


def _offloaded(path, batches, parallel):
    with mock.patch.object(OffloadedCall, "_take", autospec=True, side_effect=OffloadedCall._take) as take:
        return lean_step(path, batches, parallel), take.call_count


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [FULL, SELECTIVE | {"ep_size": 2}], ids=str)
def test_offloading_on_an_accelerator(ranks, checkpoint, parallel):
    path, batches = checkpoint("mixtral"), text_batches(2)
    steps, moved = zip(*ranks(2, "npu").run(_offloaded, path, batches, parallel | OFFLOAD), strict=True)
    assert_parity(steps, reference_step(zoo.plain(path), batches))
    assert min(moved) >= 2 * 2  # each block's input, in each micro-batch


@pytest.mark.parametrize("parallel", [OFFLOAD, {"recompute_policy": "selective"}], ids=str)
def test_neither_is_passed_over_without_recompute(ranks, checkpoint, parallel):
    assert "Set recompute=True too" in ranks(1).refusals(PlanError, create, checkpoint("llama"), parallel)[0]
