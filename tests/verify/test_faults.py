"""Each fault, planted on the ranks, fails `verify`, which points near it."""

import os
import signal
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers.models.qwen3 import modeling_qwen3

from fsdp_factory import ModelLoader
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.engine import build
from fsdp_factory.models import weights
from fsdp_factory.models.hf_files.writer import WeightWriter
from fsdp_factory.parallel.context import kv_cache
from fsdp_factory.parallel.fsdp import apply as fsdp_apply
from fsdp_factory.toolkit.verify.api import undisturbed
from fsdp_factory.toolkit.verify.model_under_test import ModelUnderTest
from fsdp_factory.toolkit.verify.reference import Reference
from fsdp_factory.toolkit.verify.trial import Trial
from fsdp_factory.training import gradients
from fsdp_factory.training.loss.objective import Objective
from fsdp_factory.training.step import Stepper


def around(owner, name, wrapper):
    original = getattr(owner, name)
    mock.patch.object(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs)).start()


def drop_a_reduction():
    def but_one(original, model, unit, splits, group):
        original(model, unit, {n: s for n, s in splits.items() if "0.self_attn.k_norm" not in n}, group)

    around(fsdp_apply, "sum_shared_gradients", but_one)


def leave_a_buffer_unloaded():
    def without_values(original, model, provided, seed):
        original(model, provided, seed)
        if dist.get_rank() == 1:
            model.model.rotary_emb.inv_freq = torch.empty(model.model.rotary_emb.inv_freq.shape)

    around(weights, "materialize_buffers", without_values)


def shift_labels_twice():
    def shifted(original, *args, labels, **kwargs):
        return original(*args, labels=F.pad(labels[..., 1:], (0, 1), value=-100), **kwargs)

    around(Objective, "_causal_loss", shifted)


def scale_an_output(later=1.01):
    def with_hook(original, passes, model, *args):
        first = iter([1.01])
        model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output * next(first, later))
        return original(passes, model, *args)

    around(build, "run_passes", with_hook)


def reverse_earlier_keys():
    around(kv_cache.KVCacheSharding, "_gather_earlier", lambda original, *args: original(*args)[::-1])


def ignore_padding():
    def unmasked(original, **kwargs):
        return original(**kwargs | {"attention_mask": None})

    around(modeling_qwen3, "create_causal_mask", unmasked)


def misjudge_the_norm():
    around(gradients, "global_norm", lambda original, *args: original(*args) * 1.01)


def damage_the_export():
    around(
        WeightWriter, "write", lambda original, self, key, t: original(self, key, t * ("1.mlp.up" not in key))
    )


def on_rank_one(action):
    def setup():
        around(Stepper, "_run", lambda original, *args: action() if dist.get_rank() else original(*args))

    return setup


@pytest.fixture
def trial(pool, checkpoint, tmp_path):
    def run(setup, parallel=None, family="qwen3"):
        args = Arguments.parse(checkpoint(family), parallel)
        layout = {"ranks": 2, "dp": 1 if parallel else 2}
        with undisturbed():
            subject = ModelUnderTest(args.model, ModelLoader(args.model, "meta").create_model()[0])
            return Trial(pool, subject, tmp_path).run(args, layout, setup)

    yield run
    pool.run(lambda: mock.patch.stopall())


@pytest.mark.slow
def test_with_no_fault_every_stage_is_checked(trial):
    result = trial(None, {"tp_size": 2})
    assert result
    assert [check.name for check in result.checks] == [
        "weights and buffers",
        *(
            f"{step}: {what}"
            for step in ("one call", "packed", "accumulated")
            for what in ("loss", "gradients")
        ),
        "gradient norm",
        "after a clipped step",
        "export",
    ]


@pytest.mark.grid
@pytest.mark.parametrize(
    ("fault", "parallel", "module", "cause"),
    [
        (drop_a_reduction, {"tp_size": 2}, "model.layers.0.self_attn.k_norm", "The loss agrees"),
        (leave_a_buffer_unloaded, None, "model.rotary_emb", "model.rotary_emb.inv_freq"),
        (shift_labels_twice, None, "the loss", "labels are shifted"),
        (shift_labels_twice, {"cp_size": 2}, "the loss", "labels are shifted"),
        (scale_an_output, {"tp_size": 2}, "model.layers.1.mlp", "Its output differs"),
        (scale_an_output, {"cp_size": 2}, "model.layers.1.mlp", "Its output differs"),
        (ignore_padding, None, "model.layers.0.self_attn.o_proj", "Its output differs"),
        (misjudge_the_norm, None, "clip_grad_norm_", "their norm"),
        (damage_the_export, None, "model.layers.1.mlp.up_proj", "In the export"),
    ],
)
def test_a_fault_is_pointed_at(trial, fault, parallel, module, cause):
    result = trial(fault, parallel)
    assert (bool(result), result.status, result.module) == (False, "departs", module), result
    assert cause in result.cause
    assert f"First to depart: {module}" in str(result)


@pytest.mark.parametrize(("own_rounding", "status"), [(1e-5, "departs"), (0.1, "unclear")])
def test_rounding_never_excuses_a_large_error(trial, own_rounding, status):
    with mock.patch.object(Reference, "sensitivities", return_value=[own_rounding]):
        result = trial(scale_an_output)
    assert (bool(result), result.status) == (False, status)


@pytest.mark.parametrize(
    ("fault", "status"), [(partial(scale_an_output, later=1), "parity"), (scale_an_output, "departs")]
)
def test_other_batches_decide_where_one_is_unclear(trial, fault, status):
    with (
        mock.patch.object(Reference, "sensitivities", side_effect=[[0.1], [1e-7]]),
        mock.patch.object(Reference, "backward", autospec=True, side_effect=Reference.backward) as backward,
    ):
        result = trial(fault)
    first, second = (call.args[1] for call in backward.call_args_list[:2])
    assert first.name == second.name
    assert not first.batches[0][0]["input_ids"].equal(second.batches[0][0]["input_ids"])
    assert result.status == status
    assert sum("run again on other batches" in note for note in result.notes) == 1


def test_a_fault_in_kv_cache_cp_is_pointed_at(trial):
    assert trial(reverse_earlier_keys, {"cp_size": 2}, "bloom").module.startswith(
        "transformer.h.0.self_attention"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "words"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os.kill(os.getpid(), signal.SIGKILL), "out of memory")],
)
def test_a_crash_on_one_rank_shows_its_own_cause(trial, action, words):
    result = trial(on_rank_one(action))
    assert result.status == "crashed"
    assert "on rank 1" in result.cause
    assert words in result.cause


@pytest.mark.slow
def test_a_hang_shows_where_each_rank_is(trial, pool):
    def dawdle():
        time.sleep(600)

    pool.run(int)  # the ranks have started
    with mock.patch.object(pool, "timeout", 15):
        result = trial(on_rank_one(dawdle))
    assert result.status == "hangs"
    assert "dawdle" in result.cause.partition("Rank 1")[2]
