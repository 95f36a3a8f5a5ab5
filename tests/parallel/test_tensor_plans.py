"""What gets split, and what is refused. None of it needs weights or ranks."""

import pytest
import torch

from fsdp_factory import ModelLoader, ParallelEngineConfig, PlanError
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.parallel.defaults import plan_from_arguments
from fsdp_factory.parallel.layout import resolve_layout
from ..support import custom, zoo

ATTENTION = {"tp_colwise": ["*.q_proj", "*.k_proj", "*.v_proj"], "tp_rowwise": ["*.o_proj"]}


@pytest.fixture
def layout(checkpoint):
    def resolve(family, world=4, **parallel):
        model, _ = ModelLoader({"model_name_or_path": checkpoint(family)}, "meta").create_model()
        plan = plan_from_arguments(model, Arguments.parse({"model_name_or_path": family}, parallel))
        resolved = resolve_layout(plan, model, world, "cpu")
        assert resolve_layout(resolved.config, model, world, "cpu") == resolved, "a stored plan must repeat"
        return resolved

    return resolve


def leaves(patterns):
    return " ".join(sorted({pattern.rpartition(".")[2] for pattern in patterns}))


@pytest.mark.parametrize(
    ("family", "colwise", "rowwise", "gathered"),
    [
        *(
            (family, "gate_proj k_proj q_proj up_proj v_proj", "down_proj o_proj", "")
            for family in ("llama", "qwen3", "gemma3", "cohere", "qwen2_moe")
        ),
        ("gpt2", "c_attn c_fc", "c_proj", ""),
        ("opt", "fc1 k_proj q_proj v_proj", "fc2 out_proj", ""),
        ("gpt_neox", "dense_h_to_4h query_key_value", "dense dense_4h_to_h", ""),
        ("falcon", "dense_h_to_4h query_key_value", "dense dense_4h_to_h", ""),
        ("phi3", "gate_up_proj qkv_proj", "down_proj o_proj", ""),
        ("gpt_oss", "k_proj q_proj v_proj", "o_proj", ""),
        ("deepseek_v3", "gate_proj kv_b_proj q_b_proj up_proj", "down_proj o_proj", ""),
        ("t5", "k q v wi", "o wo", ""),
        (
            "olmo2",
            "gate_proj up_proj",
            "down_proj",
            "k_proj o_proj q_proj v_proj",
        ),  # its norm spans the heads
    ],
)
def test_the_plan_that_is_found(layout, family, colwise, rowwise, gathered):
    tensor = layout(family, tp_size=4).tensor
    found = (tensor.plan.colwise_parallel, tensor.plan.rowwise_parallel, tensor.plan.gathered_parallel)
    assert tuple(map(leaves, found)) == (colwise, rowwise, gathered)
    assert tensor.embeddings


def test_a_fused_qkv_is_split_by_part_and_kv_heads_are_shared(layout):
    split = layout("phi3", tp_size=4).tensor.splits["model.layers.1.self_attn.qkv_proj.weight"]
    assert split.runs[0] == (range(8), range(32, 40), range(48, 56))
    assert split.runs[3] == (range(24, 32), range(40, 48), range(56, 64))
    assert split.holders(range(32, 40)) == [0, 1]


def test_sinks_and_interleaved_experts_are_split(layout):
    splits = layout("gpt_oss", tp_size=2).tensor.splits
    assert splits["model.layers.0.self_attn.sinks"].runs == ((range(2),), (range(2, 4),))
    assert splits["model.layers.0.mlp.experts.gate_up_proj"].runs == ((range(64),), (range(64, 128),))


def test_a_users_plan_is_followed(layout):
    plan = layout("llama", tp_size=2, **ATTENTION).tensor.plan
    assert (leaves(plan.colwise_parallel), plan.rowwise_parallel) == (
        "k_proj q_proj v_proj",
        ("model.layers.{*}.self_attn.o_proj",),
    )


def test_ignored_modules_are_not_split(layout):
    splits = layout("llama", tp_size=2, ignored_modules=["*.0.mlp.up_proj", "lm_head"]).tensor.splits
    assert not [name for name in splits if "0.mlp.up_proj" in name or "embed" in name]
    assert "model.layers.1.mlp.up_proj.weight" in splits


@pytest.mark.parametrize("training", [True, False])
def test_a_branch_of_either_mode_is_checked(training):
    model = zoo.build("llama", mixes_in_training=training)
    model.model.layers[1].mlp = custom.MixingMLP(model.config)
    tensor = resolve_layout(ParallelEngineConfig(tensor_parallel_size=2), model, 2, "cpu").tensor
    assert tensor.gathered == (
        *(f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")),
        "lm_head",
    )


def test_dropout_does_not_change_the_plan():
    model = zoo.build("gpt2")
    model.transformer.h[0].attn.attn_dropout.p = model.transformer.h[0].mlp.dropout.p = 0.5
    plan = ParallelEngineConfig(tensor_parallel_size=2, tp_plan={"sequence_parallel": True})
    assert len(resolve_layout(plan, model, 2, "cpu").tensor.regions) == 4


def test_plans_that_are_off_are_not_checked(layout):
    assert not layout(
        "llama", tp_colwise=["nothing"], ep_modules=["nothing"], ep_dispatcher="mc2"
    ).tensor.splits


def test_planning_leaves_the_global_generator_alone(layout, checkpoint):
    checkpoint("gpt2")
    before = torch.get_rng_state()
    layout("gpt2", tp_size=2, sequence_parallel=True)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("family", "parallel", "words"),
    [
        ("llama", ATTENTION | {"tp_colwise": ["*.q_proj"]}, "else: .* also fed by .*k_proj"),
        (
            "llama",
            {"tp_colwise": ["*.gate_proj"], "tp_rowwise": ["*.down_proj"]},
            "would compute something else",
        ),
        (
            "llama",
            {"tp_colwise": ["*.down_proj"], "tp_rowwise": ["*.up_proj"]},
            "would compute something else",
        ),
        ("llama", ATTENTION | {"tp_rowwise": []}, "does not go to a layer in tp_rowwise"),
        ("olmo2", ATTENTION, "would compute something else"),
        ("llama", ATTENTION | {"tp_rowwise": ["*.out_proj"]}, "matches no module"),
        ("llama", ATTENTION | {"tp_rowwise": ["*.mlp"]}, "is no linear layer"),
        ("llama", ATTENTION | {"ignored_modules": ["*.k_proj"]}, "ignored_modules"),
        ("llama", {"tp_size": 3, "world": 6}, r"4 attention heads .* 1, 2, 4; on these 6 ranks: 1, 2\."),
        ("llama", {"tp_size": 8, "world": 8}, "Sizes that do: 1, 2, 4;"),
        ("gpt2", {"tp_size": 3, "world": 3}, "Sizes that do: 1, 2, 4;"),
        ("llama", {"tp_size": 1, "sequence_parallel": True}, "Set tp_size too"),
        ("bloom", {"sequence_parallel": True}, "self_attention would get other inputs"),
        ("llama", {"ep_size": 2}, "has no experts"),
        (
            "mixtral",
            {"ep_size": 3, "world": 6},
            r"the 4 experts. Sizes that do: 1, 2, 4; on these 6 ranks: 1, 2\.",
        ),
        ("mixtral", {"ep_size": 2, "ep_modules": ["*.mlp"]}, r"It can name: model.layers.\{\*\}.mlp.experts"),
        ("mixtral", {"ep_size": 2, "ep_dispatcher": "mc2"}, "needs an Ascend NPU"),
        ("mixtral", {"ep_size": 2, "ignored_modules": ["*.mlp"]}, "Keep one"),
    ],
)
def test_refusals(layout, family, parallel, words):
    with pytest.raises(PlanError, match=words):
        layout(family, **{"tp_size": 2} | parallel)
