"""Weights that no checkpoint provides: from scratch, new heads, new tokens."""

import pytest
import torch

from fsdp_factory import ModelLoader, PlanError
from fsdp_factory.models.origin import origin_of
from ..support import custom, zoo
from ..support.parity import assert_identical, create, loaded_state, state_of


def from_scratch(path, **model_args):
    model, _ = ModelLoader(
        {"model_name_or_path": path, "train_from_scratch": True, **model_args}
    ).create_model()
    return state_of(model)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "mamba"])
def test_one_seed_gives_the_same_weights_in_every_layout(ranks, checkpoint, family):
    path = checkpoint(family)
    expected = from_scratch(path, seed=7)
    for world, parallel in [(1, {}), (3, {}), (4, {"fsdp_size": 2, "shard_placement_fn": "shard_by_dim_1"})]:
        for state in ranks(world).run(loaded_state, path, parallel, train_from_scratch=True, seed=7):
            assert_identical(state, expected)


@pytest.mark.grid
@pytest.mark.parametrize(
    "parallel",
    [
        {"tp_size": 4, "sequence_parallel": True},
        {"tp_size": 2},
        {"ep_size": 4},
        {"ep_size": 2},
        {"ep_size": 2, "ep_fsdp_size": 1},
        {"tp_size": 2, "ep_size": 4},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["gpt_oss", "qwen2_moe"])
def test_slices_get_the_same_weights_too(ranks, checkpoint, family, parallel):
    for state in ranks(4).run(loaded_state, checkpoint(family), parallel, train_from_scratch=True):
        assert_identical(state, from_scratch(checkpoint(family)))


def test_layers_experts_and_seeds_differ_and_the_global_generator_is_untouched(checkpoint):
    before = torch.get_rng_state()
    state, other = (from_scratch(checkpoint("mixtral"), seed=seed) for seed in (1, 2))
    assert torch.equal(torch.get_rng_state(), before)
    name = "model.layers.{}.mlp.experts.down_proj"
    experts = torch.cat([weights[name.format(layer)] for weights in (state, other) for layer in (0, 1)])
    assert len(experts.flatten(1).unique(dim=0)) == len(experts)
    assert not state["model.embed_tokens.weight"][0].any()  # the padding row


@pytest.mark.parametrize("family", ["gpt2", "t5", "gemma2", "mixtral"])
def test_weights_are_distributed_as_transformers_draws_them(checkpoint, family):
    like = zoo.plain(checkpoint(family))
    torch.manual_seed(0)
    expected, state = state_of(type(like)(like.config)), from_scratch(checkpoint(family))
    assert state.keys() == expected.keys()
    for name, tensor in expected.items():
        if tensor.numel() > 500:
            assert state[name].std().item() == pytest.approx(tensor.std().item(), rel=0.15), name
        elif tensor.ndim < 2:
            assert_identical(state[name], tensor)


def test_what_only_the_constructor_sets(ranks, tmp_path):
    reference = custom.handmade(tmp_path)
    for state in ranks(2).run(loaded_state, tmp_path):
        assert_identical(state, state_of(reference))
    expected = from_scratch(tmp_path)
    assert expected["temperature"] == 1.5
    assert 2 <= expected["stack.0.gain"].min() < expected["stack.0.gain"].max() <= 3
    assert not torch.equal(expected["stack.0.gain"], expected["stack.1.gain"])
    for state in ranks(3).run(loaded_state, tmp_path, train_from_scratch=True):
        assert_identical(state, expected)


def _state_and_notes(path, **model_args):
    return loaded_state(path, {"fsdp_size": 2}, **model_args), origin_of(create(path, **model_args)).notes


@pytest.mark.parametrize(
    ("family", "model_args", "new", "std"),
    [
        (
            "qwen3",
            {"task": "sequence-classification", "config_overrides": {"num_labels": 40}},
            "score.weight",
            0.02,
        ),
        ("bert", {"task": "text-classification"}, "bert.pooler.dense.weight", 0.02),
        ("bert_classifier", {"config_overrides": {"num_labels": 40}}, "classifier.weight", 0.02),
        ("llama", {"model_id": "with-value-head"}, "value_head.weight", 0.5),
    ],
)
def test_a_new_head_is_drawn_and_reported_and_the_rest_is_loaded(
    ranks, checkpoint, family, model_args, new, std
):
    source = state_of(zoo.plain(checkpoint(family)))
    results = ranks(4).run(_state_and_notes, checkpoint(family), **model_args)
    for state, notes in results:
        assert_identical(state, results[0][0])
        kept = [name for name in state if name in source and not name.startswith("classifier")]
        assert len(kept) > 15
        assert_identical({name: state[name] for name in kept}, {name: source[name] for name in kept})
        assert state[new].std() == pytest.approx(std, rel=0.15)
        assert any("newly initialised" in note and new in note for note in notes)


def test_more_layers_than_the_checkpoint_has_are_no_new_head(checkpoint):
    args = {"model_name_or_path": checkpoint("qwen3"), "config_overrides": {"num_hidden_layers": 3}}
    with pytest.raises(PlanError, match=r"missing model\.layers\.2"):
        ModelLoader(args | {"task": "sequence-classification"}).create_model()


@pytest.mark.parametrize("size", [60, 150])
@pytest.mark.parametrize("family", ["llama", "phi", "bert"])
def test_resizing_keeps_old_rows_and_starts_new_ones_at_their_mean(ranks, checkpoint, family, size):
    expected = state_of(zoo.plain(checkpoint(family)))
    for name, old in expected.items():
        if len(old) == zoo.VOCAB:
            expected[name] = torch.cat([old, old.mean(0).expand(size, *old.shape[1:])])[:size]
    for state in ranks(3).run(loaded_state, checkpoint(family), vocab_size=size):
        torch.testing.assert_close(state, expected, rtol=0, atol=1e-7)
