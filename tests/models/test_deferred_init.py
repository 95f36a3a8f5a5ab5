"""Weights that are large enough to be drawn tile by tile."""

from unittest import mock

import pytest
import torch
import transformers

from fsdp_factory.models import deferred_init
from fsdp_factory.models.initialize import construct_on_meta, initial_values
from ..support import zoo
from ..support.parity import assert_identical, loaded_state, state_of
from .test_initialize import from_scratch

SMALL_TILE = 100


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(deferred_init, "TILE", SMALL_TILE)


def _state_and_drawn(path, parallel):
    draw = mock.patch.object(
        deferred_init.DeferredInit, "_draw", autospec=True, side_effect=deferred_init.DeferredInit._draw
    )
    with mock.patch.object(deferred_init, "TILE", SMALL_TILE), draw as spy:
        return loaded_state(path, parallel, train_from_scratch=True), spy.call_count


@pytest.mark.parametrize("family", ["gpt_oss", "qwen2_moe"])
def test_any_cut_gives_the_same_weights_and_a_rank_draws_about_its_share(ranks, checkpoint, family):
    path = checkpoint(family)
    ((expected, tiles),) = ranks(1).run(_state_and_drawn, path, {})
    assert_identical(expected, from_scratch(path))
    for parallel in ({"tp_size": 2, "ep_size": 4}, {"shard_placement_fn": "shard_by_dim_1"}, {}):
        results = ranks(4).run(_state_and_drawn, path, parallel)
        for state, _ in results:
            assert_identical(state, expected)
    assert all(0 < drawn < 0.33 * tiles for _, drawn in results)


@pytest.mark.parametrize("family", ["gpt2", "t5", "mixtral", "mamba", "modernbert"])
def test_they_are_distributed_as_transformers_draws_them(checkpoint, family):
    like = zoo.plain(checkpoint(family))
    torch.manual_seed(0)
    expected, state = state_of(type(like)(like.config)), from_scratch(checkpoint(family))
    for name, tensor in expected.items():
        if tensor.numel() > 500:
            assert state[name].std().item() == pytest.approx(tensor.std().item(), rel=0.15), name
            assert abs(state[name].mean() - tensor.mean()) < 0.2 * tensor.std(), name
            assert_identical(state[name].any(-1), tensor.any(-1))  # a padding row
            assert len(state[name].unique()) > 0.95 * tensor.numel(), name


def _replace(weight):
    weight.data = torch.eye(*weight.shape)


@pytest.mark.parametrize(
    ("initialize", "is_deferred", "holds"),
    [
        (lambda w: w.data.uniform_(2, 3).mul_(2), True, lambda w: 4 <= w.min() < 4.1 < 5.9 < w.max() <= 6),
        (
            lambda w: w.normal_(5, 0.01)[-1].fill_(7),
            True,
            lambda w: w.mean(1).round().tolist() == [5] * 66 + [7],
        ),
        (lambda w: _replace(w.normal_()), False, lambda w: w.equal(torch.eye(*w.shape))),
        (lambda w: w.normal_()[:, 3].zero_(), False, lambda w: w.any(0).sum() == 31),
        (lambda w: w.normal_().div_(w.norm()), False, lambda w: abs(w.norm() - 1) < 1e-5),
        (
            lambda w: w.copy_(w.normal_().where((w > 0) & (w < 1), w.new_empty(w.shape).uniform_())),
            False,
            lambda w: 0 <= w.min() < w.max() <= 1,
        ),
    ],
    ids=["uniform", "a row", "new data", "a column", "its own norm", "rejection sampling"],
)
def test_what_deferred_init_cannot_follow_is_drawn_whole(initialize, is_deferred, holds):
    class Model(transformers.Qwen3ForCausalLM):
        def _init_weights(self, module):
            if module is getattr(self, "lm_head", None) and not module.weight.is_meta:
                initialize(module.weight)

    model = construct_on_meta(Model, zoo.config_of(Model, **zoo.CAUSAL["qwen3"][1]))
    ((_, values),) = initial_values(model, ["lm_head.weight"], seed=0)
    assert isinstance(values, deferred_init.DeferredInit) == is_deferred
    assert holds(values[slice(0, 67), slice(0, 32)])
