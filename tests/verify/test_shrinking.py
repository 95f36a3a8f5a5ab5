"""Small models and layouts keep what the large ones have."""

import pytest
import torch
from hypothesis import assume, given, settings, strategies as st

from fsdp_factory.config.sizes import Grid, Sizes, divisors
from fsdp_factory.models.initialize import construct_on_meta
from fsdp_factory.toolkit.verify.api import axes_of, scaled_down
from fsdp_factory.toolkit.verify.model_under_test import build_tiny_model
from fsdp_factory.toolkit.verify.reference import gradient_errors, value_errors
from fsdp_factory.toolkit.verify.shrinking import ShrinkTarget, shrink
from sweep.starters import starter


def tiny(model_type, tp=2, ep=2):
    real = construct_on_meta(*starter(model_type))
    return real.config, build_tiny_model(real, tp, ep)


def test_layer_kinds_windows_heads_and_tying_are_kept():
    real, model = tiny("gemma3_text")
    small = model.config
    assert set(small.layer_types) == set(real.layer_types) == {"sliding_attention", "full_attention"}
    assert small.num_hidden_layers < real.num_hidden_layers
    assert small.sliding_window < 19, "the window must bite"
    assert small.num_attention_heads == 2 * small.num_key_value_heads
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_dense_layers_before_experts_are_kept_and_no_tensor_is_constant():
    _, model = tiny("deepseek_v3", ep=8)
    assert [hasattr(layer.mlp, "experts") for layer in model.model.layers] == [False, False, False, True]
    assert model.config.n_routed_experts % 8 == 0
    assert model.num_parameters() < 1e6
    assert [name for name, tensor in model.state_dict().items() if tensor.unique().numel() == 1] == []


@pytest.mark.parametrize("vocabulary", [100, 131, 132, 50_000])
def test_special_tokens_stay_within_the_vocabulary(vocabulary):
    real = {"hidden_size": 64, "vocab_size": vocabulary, "image_token_id": vocabulary - 1}
    small = shrink(real, ShrinkTarget(2, 1))
    assert small["image_token_id"] == small["vocab_size"] - 1


@settings(derandomize=True, max_examples=200, deadline=None)
@given(*map(st.sampled_from, ([1, 2, 3, 5, 8, 16], [1, 2, 4, 7], [64, 80, 128], [1, 2, 3, 4, 8])))
def test_head_ratios_and_what_divides_them_are_kept(key_heads, group, width, tp):
    heads = key_heads * group
    real = {"hidden_size": heads * width, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    small = shrink(real | {"head_dim": width}, ShrinkTarget(2, tp))
    assert small["hidden_size"] == small["num_attention_heads"] * small["head_dim"]
    assert key_heads == 1 or small["num_attention_heads"] == group * small["num_key_value_heads"]
    assert (small["num_key_value_heads"] == 1) == (key_heads == 1)
    for name in ("num_attention_heads", "num_key_value_heads"):
        assert (small[name] % tp == 0) == (real[name] % tp == 0)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.sampled_from([8, 24, 64, 96, 1024]), st.data())
def test_a_layout_keeps_every_axis(world, data):
    def part(of):
        return data.draw(st.sampled_from(divisors(of)))

    tp, ep = part(world), part(world)
    shards, expert_shards = part(world // tp), part(world // ep)
    experts = Grid(world // ep // expert_shards, expert_shards, ep) if ep > 1 else None
    sizes = Sizes(Grid(world // tp // shards, shards, tp), experts, part(world // tp))
    assume(world > 4)
    large, small = axes_of(sizes), axes_of(scaled_down(sizes, 4))
    assert {axis for axis in large if large[axis] > 1} == {axis for axis in small if small[axis] > 1}
    assert large["tp"] % small["tp"] == large["ep"] % small["ep"] == 0
    assert small["ranks"] <= (8 if world in (64, 1024) else world)


@pytest.mark.parametrize(
    "wrong", [torch.full((2,), torch.nan), torch.full((2,), torch.inf), torch.ones(3), None]
)
@pytest.mark.parametrize("errors", [value_errors, gradient_errors])
def test_no_odd_tensor_passes_for_right(errors, wrong):
    assert errors(lambda _: wrong, {"w": torch.ones(2)})["w"] >= 1
