import inspect
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory._base.compat.torch_backports import ALL_GATHER
from fsdp_factory._base.compat.torch_internals import fsdp_parameters
from ..support import custom, zoo
from ..support.parity import (
    assert_identical,
    assert_parity,
    assert_tensors_close,
    create,
    finish_step,
    full_tensors,
    joined,
    lean_step,
    plain_step,
    reference_step,
    text_batches,
)

LISTED_APART = ["model.layers.{*}", "model.embed_tokens", "lm_head"]
OPTIONS = {
    "embedding and head listed apart": {"fsdp_modules": LISTED_APART},
    "nested units": {
        "fsdp_modules": ["model", "model.layers.{1-1}", "*.self_attn", "*.mlp"],
        "recompute": True,
    },
    "ignored": {"ignored_modules": ["*norm", "model.layers.0.mlp"], "recompute": True},
    "ignored head, replicas": {"ignored_modules": ["lm_head"], "fsdp_size": 2},
    "all ignored": {"ignored_modules": ["*"]},
    "no shards": {"fsdp_size": 1},
    "kept gathered": {"reshard_after_forward": False, "fsdp_modules": LISTED_APART},
    "second dim": {"shard_placement_fn": "shard_by_dim_1", "fsdp_modules": LISTED_APART},
    "no prefetch": {"num_to_forward_prefetch": 0, "num_to_backward_prefetch": 0},
    "deep prefetch": {"num_to_forward_prefetch": 3, "num_to_backward_prefetch": 3},
    "offload": {"cpu_offload": True, "fsdp_size": 2},
    "recompute by pattern": {"recompute": True, "recompute_modules": ["*.mlp", "*.0.self_attn", "lm_head"]},
}


@pytest.mark.grid
@pytest.mark.parametrize(("step", "micro_batches"), [(lean_step, 2), (plain_step, 1)])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_has_parity(ranks, checkpoint, option, family, step, micro_batches):
    path, batches = checkpoint(family), text_batches(4, micro_batches)
    assert_parity(
        ranks(4).run(step, path, batches, OPTIONS[option]), reference_step(zoo.plain(path), batches)
    )


@pytest.mark.parametrize("recompute", [False, True])
def test_scalar_shared_and_rarely_used_weights(ranks, tmp_path, recompute):
    reference, batches = custom.handmade(tmp_path), text_batches(3)
    batches[1][0]["input_ids"][0, 5:] = reference.RARE_TOKEN
    expected = reference_step(reference, batches)
    assert expected.gradients["stack.0.rare.weight"].any()
    assert_parity(ranks(3).run(lean_step, tmp_path, batches, {"recompute": recompute}), expected)


def _describe(path, parallel):
    model = create(path, parallel)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return {
        "class": str(type(model)),
        "signature": list(inspect.signature(model.forward).parameters),
        "keys": list(model.state_dict()),
        "tied": model.lm_head.weight is model.model.embed_tokens.weight,
        "training": model.training,
        "units": [name for name, module in model.named_modules() if isinstance(module, FSDPModule)],
        "shapes": {name: tuple(p.to_local().shape) for name, p in model.named_parameters()},
    }


def test_the_model_is_still_itself_and_is_really_sharded(ranks, checkpoint):
    parallel = {"recompute": True, "ignored_modules": ["model.norm"], "shard_placement_fn": "shard_by_dim_1"}
    plain = zoo.plain(checkpoint("llama"))
    first, _ = ranks(2).run(_describe, checkpoint("llama"), parallel)
    shapes = first.pop("shapes")
    assert first == {
        "class": str(type(plain)),
        "signature": list(inspect.signature(plain.forward).parameters),
        "keys": list(plain.state_dict()),
        "tied": True,
        "training": True,
        "units": ["", "model.layers.0", "model.layers.1"],
    }
    assert shapes["model.embed_tokens.weight"] == (34, 32)
    assert shapes["model.layers.0.mlp.up_proj.weight"] == (40, 16)
    assert shapes["model.layers.0.input_layernorm.weight"] == (16,)
    assert shapes["model.norm.weight"] == (32,)


def _trace(path, parallel):
    """One step's events: `g` a gather, `f` a block's forward, `b` a block's backward."""
    model, events, gather = create(path, parallel), [], getattr(dist, ALL_GATHER)

    def on_forward(module, args, output):
        events.append("f")
        output.register_hook(lambda _: events.append("b"))

    for layer in model.model.layers:
        layer.self_attn.o_proj.register_forward_hook(on_forward)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, ALL_GATHER, lambda *a, **k: events.append("g") or gather(*a, **k))
        ParallelEngine.of(model).forward_backward(text_batches(2, 1)[0])
    return "".join(events)


@pytest.mark.parametrize(
    ("parallel", "expected"),
    [
        ({}, "gggfgff" + "gbgbb"),
        ({"num_to_forward_prefetch": 0, "num_to_backward_prefetch": 0}, "ggfgfgf" + "bgbgb"),
        ({"num_to_forward_prefetch": 2, "num_to_backward_prefetch": 2}, "ggggfff" + "ggbbb"),
        ({"reshard_after_forward": False}, "gggfgff" + "bbb"),
        ({"recompute": True}, "gggfgff" + "gfbgfbfb"),
    ],
)
def test_options_change_what_runs_when(ranks, checkpoint, parallel, expected):
    assert ranks(2).run(_trace, checkpoint("llama", num_hidden_layers=3), parallel) == [expected] * 2


def train(path, batches, parallel, evaluation, optimizer_options):
    model = create(path, parallel)
    engine = ParallelEngine.of(model)
    with evaluation():
        model(**batches[engine.dp_rank][0])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, **optimizer_options)
    for batch in batches[engine.dp_rank]:
        engine.forward_backward([batch])
        optimizer.step()
        optimizer.zero_grad()
    return full_tensors(engine)


@pytest.mark.parametrize(
    ("parallel", "evaluation", "optimizer_options"),
    [
        ({}, torch.enable_grad, {}),
        ({"ignored_modules": ["*norm"], "fsdp_size": 2}, torch.inference_mode, {"foreach": True}),
        ({"ignored_modules": ["*norm"], "reshard_after_forward": False}, torch.no_grad, {"fused": True}),
    ],
)
def test_an_optimizer_built_after_evaluation_trains_everything(
    ranks, checkpoint, parallel, evaluation, optimizer_options
):
    path, batches = checkpoint("llama"), text_batches(4, 3)
    model = zoo.plain(path)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
    for same_turn in zip(*batches, strict=True):
        model(**joined(same_turn)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    results = ranks(4).run(train, path, batches, parallel, evaluation, optimizer_options)
    for weights in results:
        assert_identical(weights, results[0])
        assert_tensors_close(weights, dict(model.named_parameters()))


def _step_after_an_interrupt(path, batches, phase):
    model = create(path, {"ignored_modules": ["*norm"]})
    engine = ParallelEngine.of(model)
    own = batches[engine.dp_rank]

    def interrupt(*_):
        raise KeyboardInterrupt

    def arm(module, args, output):
        output.register_hook(interrupt) if phase.endswith("backward") else interrupt()

    if phase == "gathering":  # between two parameters of one unit
        hook = mock.patch.object(fsdp_parameters(model.model.layers[1])[1], "to_unsharded", interrupt)
    elif phase == "plain hooks":  # once FSDP has gathered the root, and before the model's forward
        hook = model.register_forward_pre_hook(interrupt)
    else:
        hook = model.model.layers[0].self_attn.o_proj.register_forward_hook(arm)
    with hook, pytest.raises(KeyboardInterrupt):
        model(**own[0]).loss.backward() if phase.startswith("plain") else engine.forward_backward(own)
    return finish_step(engine, engine.forward_backward(own))


@pytest.mark.parametrize(
    "phase", ["gathering", "plain hooks", "plain forward", "plain backward", "forward", "backward"]
)
def test_the_step_after_an_interrupt_is_exact(ranks, checkpoint, phase):
    path, batches = checkpoint("llama"), text_batches(2)
    assert_parity(
        ranks(2).run(_step_after_an_interrupt, path, batches, phase), reference_step(zoo.plain(path), batches)
    )


def test_layerdrop_is_refused(ranks, checkpoint):
    for message in ranks(2).refusals(
        PlanError, create, checkpoint("opt"), config_overrides={"layerdrop": 0.1}
    ):
        assert "layerdrop=0.1" in message


def _edit_logits_in_place(model, batch):
    logits = model(input_ids=batch["input_ids"]).logits
    logits /= 2
    logits.square().mean().backward()


def _gradients_after_editing(path):
    engine = ParallelEngine.of(create(path))
    _edit_logits_in_place(engine.model, text_batches(1)[0][0])
    return full_tensors(engine, grad=True)


@pytest.mark.parametrize("family", ["phi", "bert"])
def test_logits_that_are_a_view_can_be_edited_in_place(ranks, checkpoint, family):
    _edit_logits_in_place(model := zoo.plain(checkpoint(family)), text_batches(1)[0][0])
    for gradients in ranks(2).run(_gradients_after_editing, checkpoint(family)):
        assert_tensors_close(gradients, {name: p.grad for name, p in model.named_parameters()})


def _step_and_buffers(path, batches, parallel):
    engine = ParallelEngine.of(create(path, parallel))
    return finish_step(engine, engine.forward_backward(batches[engine.dp_rank])), dict(
        engine.model.named_buffers()
    )


@pytest.mark.parametrize(
    ("dtype", "further"),
    [
        ("fp32", {}),
        ("bf16", {}),
        ("fp32", {"ignored_modules": ["resnet.embedder"]}),
        ("fp32", {"pp_size": 2}),
    ],
)
def test_batch_norm_sees_the_rows_of_all_ranks(ranks, tmp_path, dtype, further):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic"
    )
    zoo.randomized(transformers.ResNetForImageClassification(config)).save_pretrained(tmp_path)
    batches = [
        [{"pixel_values": torch.randn(n, 3, 32, 32), "labels": torch.randint(2, (n,))}] for n in (3, 5)
    ]
    expected = reference_step(model := zoo.plain(tmp_path), batches)
    parallel = {"recompute": True, "param_dtype": dtype} | further
    results = ranks(2 * further.get("pp_size", 1)).run(_step_and_buffers, tmp_path, batches, parallel)
    assert_identical(results[0][1], results[-1][1])
    if dtype == "fp32":
        assert_parity([step for step, _ in results], expected)
        torch.testing.assert_close(results[0][1], dict(model.named_buffers()))
    else:
        torch.testing.assert_close(results[0][0].loss, expected.loss, rtol=0.02, atol=0)
