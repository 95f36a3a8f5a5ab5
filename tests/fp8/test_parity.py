"""On real ranks, against one process with the same recipe and micro-batches.

A rounding to FP8 turns the last bit of an input into several percent. So each step of the one process
starts from the weights of the ranks, whose sums differ from its own in that bit.
"""

import pytest
import torch

from fsdp_factory import ParallelEngine
from ..support import zoo
from ..support.loop import resumed, straight
from ..support.low_precision import GATHERS, RECIPES, counting_weight_traffic, distance, steps, wide
from ..support.parity import (
    assert_identical,
    assert_parity,
    create,
    data_ranks,
    finish_step,
    full_tensors,
    plain_step,
    reference_step,
    text_batches,
)
from ..support.releases import needs_trainers, trainers
from ..support.switches import ALL_ON, observed
from .test_arithmetic import torchaos

LAYOUTS = {
    "fsdp": (2, {}),
    "uneven, recomputed": (3, {"recompute": True}),
    "hsdp, by column": (4, {"fsdp_size": 2, "shard_placement_fn": "shard_by_dim_1"}),
}
LORA = {"r": 2, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False}
DORA = LORA | {"use_dora": True, "target_modules": ["q_proj", "up_proj"]}
MX = {"quant_recipe_name": "mxfp8"}


def with_every_gather(pool, *args, **model_args):
    """Asserts that the gather changes no bit in any step, and returns the weights and the steps."""
    runs = [pool.run(observed, steps, *args, **model_args, **gather)[0] for gather in GATHERS.values()]
    assert not any("rounded" in run.log for run in runs)
    first, *others = [(weights, [vars(step) for step in own]) for weights, own in (r.result for r in runs)]
    assert_identical(others, [first] * len(others))
    return runs[0].result


def assert_as_one_process(ranks, world, path, parallel, **model_args):
    batches = text_batches(world)
    weights, actual = with_every_gather(ranks(world), path, batches, parallel, **model_args)
    ((_, expected),) = ranks(1).run(steps, path, batches, weights=weights, **model_args)
    for step, wanted in zip(actual, expected, strict=True):
        assert_parity([step], wanted)
    assert distance(actual[1], actual[0]) > 0.1, "a stale weight would not show"


@pytest.mark.slow
@pytest.mark.grid
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_sharding_changes_nothing(ranks, checkpoint, recipe, family, layout):
    world, parallel = LAYOUTS[layout]
    assert_as_one_process(ranks, world, wide(checkpoint, family), parallel, quant_recipe_name=recipe)


@pytest.mark.slow
@pytest.mark.grid
@pytest.mark.parametrize(
    ("family", "world", "parallel", "model_args"),
    [
        ("gpt2", 3, {"reshard_after_forward": False}, {"quant_format": "E5M2"}),
        ("gpt_oss", 3, {"cpu_offload": True}, {"quant_block_size": 16}),
        ("phi", 4, {"recompute": True, "recompute_modules": "*.mlp", "ignored_modules": "*.fc1"}, {}),
        ("llama", 4, {"fsdp_modules": ["*.mlp", "*.q_proj"]}, {"optimization": ALL_ON}),
        ("mixtral", 2, {"recompute": True}, {"peft_config": LORA}),
        ("llama", 2, {}, {"peft_config": DORA, "init_model_with_meta_device": False}),
        ("mamba", 3, {}, {}),
    ],
)
def test_with_the_other_options(ranks, checkpoint, family, world, parallel, model_args):
    assert_as_one_process(ranks, world, wide(checkpoint, family), parallel, **MX, **model_args)


@pytest.mark.parametrize("recipe", ["float8", "float8-rowwise"])
def test_one_process_is_transformers_with_torchao(ranks, checkpoint, recipe):
    path, batches = wide(checkpoint, "llama"), text_batches(1, 1, length=16)
    torchaos(recipe, (model := zoo.plain(path)).model.layers)
    assert_parity(
        ranks(1).run(plain_step, path, batches, quant_recipe_name=recipe), reference_step(model, batches)
    )


@pytest.mark.grid
@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        ("llama", {"tp_size": 2, "sequence_parallel": True, "param_dtype": "bf16"}),
        ("llama", {"cp_size": 2, "cp_type": "ring", "param_dtype": "fp16"}),
        ("gpt_oss", {"tp_size": 2}),
        ("llama", {"pp_size": 2, "pp_schedule": "interleaved", "param_dtype": "fp16"}),
        ("mixtral", {"ep_size": 2, "ep_dispatcher": "eager", "efsdp_shard_placement_fn": "shard_by_dim_1"}),
        ("gpt_oss", {"tp_size": 2, "cp_size": 2, "ep_size": 2, "recompute": True}),
    ],
)
@pytest.mark.parametrize("recipe", RECIPES)
def test_other_axes_stay_within_the_recipes_error(ranks, checkpoint, recipe, family, parallel):
    # Each token takes every expert, so that no rounding sends it elsewhere.
    path = wide(checkpoint, family, **{} if family == "llama" else {"num_experts_per_tok": 4})
    batches, settings = text_batches(data_ranks(4, parallel)), {"count": 1, "quant_recipe_name": recipe}
    exact = reference_step(zoo.plain(path), batches)
    ((_, (alone,)),) = ranks(1).run(steps, path, batches, **settings)
    _, (split,) = with_every_gather(ranks(4), path, batches, parallel, **settings)
    assert 0.5 < distance(split, exact) / distance(alone, exact) < 1.25
    torch.testing.assert_close((split.loss, split.norm), (exact.loss, exact.norm), rtol=0.1, atol=0)


def _bytes_of_a_step(path, parallel, model_args, checkpointing=False):
    engine = ParallelEngine.of(create(path, parallel | {"param_dtype": "bf16"}, **model_args))
    if checkpointing:
        engine.model.gradient_checkpointing_enable()
    with counting_weight_traffic() as counted:
        # Not forward_backward, which keeps the last of these two blocks gathered, as in mode `all`.
        engine.model(**text_batches(1, 1)[0][0], use_cache=False).loss.backward()
    return sum(counted)


@pytest.mark.grid
@pytest.mark.parametrize(
    ("recipe", "mode", "recompute", "least", "most"),
    [
        ("mxfp8", "on-demand", False, 0.5, 0.55),
        ("mxfp8", "on-demand", True, 0.75, 0.8),
        ("mxfp8", "all", False, 1.0, 1.1),
        ("mxfp8-32x32", "all", True, 0.5, 0.55),
        ("float8", "on-demand", True, 0.5, 0.55),
        ("float8-rowwise", "on-demand", False, 0.5, 0.55),
        ("float8-rowwise", "on-demand", True, 0.75, 0.8),
    ],
)
@pytest.mark.parametrize(("family", "parallel"), [("llama", {}), ("mixtral", {"ep_size": 2})])
def test_bytes_at_the_collective(ranks, checkpoint, family, parallel, recipe, mode, recompute, least, most):
    """The unconverted weights are kept out of FSDP, so that the count is of converted ones alone."""
    others = ["*norm", "*embed_tokens", "lm_head", *["*gate"] * bool(parallel)]
    parallel = parallel | {"recompute": recompute, "ignored_modules": others}
    path = wide(checkpoint, family, hidden_size=256, intermediate_size=512)
    settings = {"quant_recipe_name": recipe, "fsdp_low_precision_all_gather_mode": mode}
    ours, in_bf16 = (ranks(4).run(_bytes_of_a_step, path, parallel, own)[0] for own in (settings, {}))
    assert least < ours / in_bf16 <= most


def _step_after(path, change, **model_args):
    engine = ParallelEngine.of(model := create(path, **MX, **model_args))
    (batch,) = text_batches(engine.dp_size + 1, 1)[engine.dp_rank]
    with torch.inference_mode():
        model.generate(batch["input_ids"][:, -4:], max_new_tokens=2)
    if change == "written by hand":
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.data.mul_(1.1)
    elif change == "an error":
        with (
            pytest.raises(ZeroDivisionError),
            model.model.layers[1].mlp.register_forward_hook(lambda *_: 1 / 0),
        ):
            engine.forward_backward([batch])
    elif change == "a checkpoint of one's own":
        mlp = model.model.layers[0].mlp
        mlp.forward = lambda x, own=mlp.forward: torch.utils.checkpoint.checkpoint(
            own, x, use_reentrant=False
        )
    elif change == "read by a hook":
        model.model.layers[1].mlp.register_forward_hook(lambda mlp, _, output: output + mlp.up_proj.weight[0])
    elif change != "called twice":
        model.gradient_checkpointing_enable({"use_reentrant": change == "reentrant"})
    loss = sum(model(**batch, use_cache=False).loss for _ in range(1 + (change == "called twice")))
    loss.backward()
    return finish_step(engine, loss)


@pytest.mark.parametrize(
    "change", ["written by hand", "an error", "called twice", "reentrant", "not reentrant"]
)
def test_each_pass_gets_fresh_copies_of_the_right_kind(ranks, checkpoint, change):
    arguments = (observed, _step_after, wide(checkpoint, "llama"), change)
    on, off = (ranks(2).run(*arguments, **GATHERS[gather])[0] for gather in ("on-demand", "off"))
    assert_identical(vars(on.result), vars(off.result))


def test_a_pass_that_cannot_be_foreseen_is_served_and_pointed_out(ranks, checkpoint):
    arguments = (observed, _step_after, wide(checkpoint, "llama"), "a checkpoint of one's own")
    on_demand, both = (ranks(2).run(*arguments, **GATHERS[gather])[0] for gather in ("on-demand", "all"))
    assert distance(on_demand.result, both.result) < 0.1
    assert [run.log.count("rounded twice") for run in (on_demand, both)] == [1, 0]


def test_a_weight_that_a_hook_reads_is_served_and_pointed_out(ranks, checkpoint):
    arguments = (observed, _step_after, wide(checkpoint, "llama"), "read by a hook")
    on, off = (ranks(2).run(*arguments, **GATHERS[gather])[0] for gather in ("on-demand", "off"))
    assert distance(on.result, off.result) < 0.3  # the recipe's error
    assert [run.log.count("read outside its layer") for run in (on, off)] == [1, 0]


@pytest.mark.slow
def test_a_checkpoint_resumes_bit_for_bit_and_in_high_precision(ranks, checkpoint, tmp_path):
    arguments = (wide(checkpoint, "mixtral"), {"ep_size": 2}, tmp_path)
    expected = ranks(4).run(straight, *arguments, **MX)
    assert_identical(ranks(4).run(resumed, *arguments, **MX), expected)
    assert_identical(ranks(3).run(resumed, arguments[0], {}, tmp_path)[0][0], expected[0][0])


def _export(path, folder):
    engine = ParallelEngine.of(model := create(path, {"reshard_after_forward": False}, **MX))
    model(torch.arange(9)[None])
    model.save_pretrained(folder)
    return full_tensors(engine)


def test_the_export_is_plain_even_while_weights_are_gathered(ranks, checkpoint, tmp_path):
    expected = dict(zoo.plain(path := wide(checkpoint, "mixtral")).named_parameters())
    assert_identical(ranks(3).run(_export, path, tmp_path)[0], expected)
    assert_identical(dict(zoo.plain(tmp_path).named_parameters()), expected)
    assert "quant" not in (tmp_path / "config.json").read_text()


def _train(path, folder, stock, **model_args):
    original = trainers.create
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainers, "create", lambda *args, **kwargs: original(*args, **kwargs, **model_args))
        return trainers.train("sft", path, folder, {}, stock=stock, count=16, gradient_checkpointing=True)


@pytest.mark.slow
@pytest.mark.parametrize("stock", [False, True])
@needs_trainers
def test_trainers(ranks, checkpoint, tmp_path, stock):
    arguments = (_train, wide(checkpoint, "llama"), tmp_path, stock)
    exact, off, on = (ranks(2).run(*arguments, **own)[0] for own in ({}, MX | GATHERS["off"], MX))
    assert_identical(on, off)
    assert 0 < (on[0]["loss"] / exact[0]["loss"] - 1).abs().max() < 0.02
