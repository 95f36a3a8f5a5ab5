"""Someone else's `forward` is kept, wherever and whenever it is set, or else it is refused by name."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint as torch_checkpoint

from fsdp_factory import Feature, FeatureAdaptor, ParallelEngine, ParallelEngineConfig, PlanError
from fsdp_factory._base.chain import chain
from fsdp_factory.features import plugins
from ..support import zoo
from ..support.parity import assert_parity, create, finish_step, reference_step, text_batches

TP, SP, CP, EP = {"tp_size": 2}, {"tp_size": 2, "sequence_parallel": True}, {"cp_size": 2}, {"ep_size": 2}
DOWN, EXPERTS = "model.layers.1.mlp.down_proj", "model.layers.1.mlp.experts"


def squash(module):
    """Not linear, so it is wrong on a rowwise layer's partial sums."""
    inner = module.forward
    module.forward = lambda *args, **kwargs: (20 * inner(*args, **kwargs)).tanh()


def normalize(module):
    """Wrong on a shard of the features."""
    module.forward = lambda inputs, inner=module.forward: F.normalize(inner(inputs), dim=-1)


def cap_inputs(module):
    """Wrong on a shard of the features, but only for values that a dry run does not have."""
    inner = module.forward
    module.forward = lambda x: inner(x * (3 * x.norm(dim=-1, keepdim=True)).clamp(max=1))


def mix_tokens(module):
    module.forward = lambda inputs, inner=module.forward: inner(inputs).cumsum(-2)


def bypass(module):
    module.forward = lambda inputs: 2 * F.linear(inputs, module.weight)


def swap_class(module):
    own = type(module)
    module.__class__ = type("Doubled", (own,), {"forward": lambda self, x: 2 * own.forward(self, x)})


def recompute(module):
    module.forward = lambda x, inner=module.forward: torch_checkpoint(inner, x, use_reentrant=False)


def _with_feature(path, parallel, change, name, optimization=None, requires=()):
    class Changing(Feature):
        def patch_model(self, model, args):
            change(model.get_submodule(name))

    feature = Changing("changing")
    feature.requires = requires
    with mock.patch.dict(plugins.registered_features):
        FeatureAdaptor.register(feature)
        FeatureAdaptor.execute(["--changing", *(f"--{other}" for other in requires)])
        try:
            return create(path, parallel, optimization)
        finally:
            FeatureAdaptor.remove()


def _before_create(path, parallel, change, name):
    change((model := zoo.plain(path)).get_submodule(name))
    sizes = {
        "tensor_parallel_size": parallel.get("tp_size", 1),
        "expert_parallel_size": parallel.get("ep_size", 1),
    }
    return ParallelEngine(ParallelEngineConfig(**sizes, fsdp_plan={"param_dtype": "fp32"}), model).model


def _after_create(path, parallel, change, name):
    change((model := create(path, parallel)).get_submodule(name))
    return model


def _step(when, path, parallel, change, name, *options):
    engine = ParallelEngine.of(when(path, parallel, change, name, *options))
    step = finish_step(engine, engine.forward_backward(text_batches(engine.dp_size)[engine.dp_rank]))
    return step, engine.dp_size, str(chain(engine.model.get_submodule(name)))


def assert_kept(ranks, when, path, parallel, change, name, *options):
    """Returns the module's chain."""
    steps, (dp_size, _), (printed, _) = zip(
        *ranks(2).run(_step, when, path, parallel, change, name, *options), strict=True
    )
    change((model := zoo.plain(path)).get_submodule(name))
    assert_parity(steps, reference_step(model, text_batches(dp_size)))
    return printed


@pytest.mark.parametrize("parallel", [TP, SP | {"recompute": True}], ids=["tp", "sp"])
def test_a_features_wrapper_sees_full_tensors(ranks, checkpoint, parallel):
    printed = assert_kept(ranks, _with_feature, checkpoint("qwen3"), parallel, squash, DOWN)
    assert printed == "squash.<locals>.<lambda> > tp.all_gather > Linear.forward"


@pytest.mark.parametrize(
    ("when", "family", "parallel", "change", "name"),
    [
        (_with_feature, "qwen3", TP, normalize, "model.layers.1.mlp.up_proj"),
        (_with_feature, "qwen3", TP, cap_inputs, DOWN),
        (_with_feature, "qwen3", TP, bypass, DOWN),
        (_with_feature, "qwen3", TP, swap_class, DOWN),
        (_with_feature, "qwen3", TP, normalize, "model.embed_tokens"),
        (_with_feature, "qwen3", TP, normalize, "lm_head"),
        (_with_feature, "llama", TP, bypass, "lm_head"),
        (_with_feature, "qwen3", {}, squash, "lm_head"),
        (_with_feature, "qwen3", CP, squash, "model.layers.1"),
        (_with_feature, "qwen3", SP, recompute, "model.layers.1.mlp"),
        (_with_feature, "mixtral", EP, squash, EXPERTS),
        (_with_feature, "mixtral", TP, squash, EXPERTS),
        (_before_create, "qwen3", TP, squash, DOWN),
        (_before_create, "qwen3", TP, normalize, "model.embed_tokens"),
        (_before_create, "qwen3", {}, squash, "lm_head"),
        (_before_create, "mixtral", TP, squash, EXPERTS),
        (_after_create, "qwen3", TP, squash, DOWN),
        (_after_create, "qwen3", TP, normalize, "lm_head"),
        (_after_create, "qwen3", SP, recompute, "model.layers.1.mlp"),
        (_after_create, "mixtral", EP, squash, EXPERTS),
    ],
)
def test_it_is_kept(ranks, checkpoint, when, family, parallel, change, name):
    assert_kept(ranks, when, checkpoint(family), parallel, change, name)


def test_it_is_kept_among_kernels(ranks, checkpoint):
    switches, required = {"use_fused_swiglu": True}, ["use_fused_rotary_pos_emb", "use_fused_rmsnorm"]
    assert_kept(ranks, _with_feature, checkpoint("qwen3"), TP, squash, DOWN, switches, required)


@pytest.mark.parametrize(
    ("when", "family", "parallel", "change", "name", "cause"),
    [
        (_with_feature, "qwen3", SP, mix_tokens, "model.layers.1.input_layernorm", "each token by itself"),
        (_with_feature, "qwen3", CP, mix_tokens, "model.norm", "mixes tokens"),
        (_before_create, "mixtral", EP, squash, EXPERTS, rf"{EXPERTS}: .* ep.dispatch .* drop squash"),
        (_after_create, "qwen3", TP, bypass, DOWN, rf"{DOWN}: .* bypass.* leaves out tp.rowwise"),
        (_after_create, "qwen3", TP, bypass, "lm_head", "lm_head: .* leaves out tp.all_gather"),
    ],
)
def test_it_is_refused(ranks, checkpoint, when, family, parallel, change, name, cause):
    for message in ranks(2).refusals(PlanError, _step, when, checkpoint(family), parallel, change, name):
        assert re.search(cause, message)


def _loss_after_a_refusal(path, batch):
    squash((model := zoo.plain(path)).get_submodule(EXPERTS))
    before = model(**batch).loss, [dict(vars(module)) for module in model.modules()]
    with pytest.raises(PlanError):
        ParallelEngine(ParallelEngineConfig(expert_parallel_size=2, tensor_parallel_size=2), model)
    assert [vars(module).keys() for module in model.modules()] == [own.keys() for own in before[1]]
    return model(**batch).loss.item(), before[0].item()


def test_a_refusal_leaves_the_model_as_it_was(ranks, checkpoint):
    for after, before in ranks(2, "cpu").run(
        _loss_after_a_refusal, checkpoint("mixtral"), text_batches(1)[0][0]
    ):
        assert after == before


def _with_a_forward_for_one_call(path, batch):
    model = create(path, TP)
    usual = model.forward

    def once(**inputs):
        model.forward = usual
        return {"doubled": 2 * model.forward(**inputs).logits}

    model.forward = once
    return model(**batch)["doubled"], model(**batch).logits, model.forward is usual


def test_a_forward_that_takes_itself_away_stays_away(ranks, checkpoint):
    for doubled, logits, is_usual in ranks(2).run(
        _with_a_forward_for_one_call, checkpoint("llama"), text_batches(1)[0][0]
    ):
        assert is_usual
        assert doubled.equal(2 * logits)


def test_two_passes_cannot_both_replace_a_forward():
    own = chain(layer := torch.nn.Linear(1, 1))
    own.replace("fp8", abs)
    with pytest.raises(PlanError, match=r"both fp8 and batch_norm"):
        own.replace("batch_norm", abs)
    own.wrap("tp.all_gather", lambda forward, x: forward(x) + 1)
    own.wrap("recompute", lambda forward, x: forward(x) * 2)
    own.replace("tp.rowwise", int, supersedes=["fp8"])
    assert (str(own), layer(-3.5)) == ("recompute > tp.all_gather > tp.rowwise", -4)
    with pytest.raises(PlanError, match="only once"):
        own.wrap("recompute", abs)


def _printed(path):
    return ParallelEngine.of(create(path, SP | CP | EP | {"recompute": True})).forward_chains()


def test_the_order(ranks, checkpoint):
    lines = ranks(4).run(_printed, checkpoint("mixtral"))[0].splitlines()
    assert [line.split(None, 1)[1] for line in lines if " > " in line] == [
        "reentry > context > hooks > batch.check > batch.input_grads > rng > routing > tp.stored > tp.check"
        " > sp.decide > cp.inputs > hooks.outputs > loss > later > MixtralForCausalLM.forward",
        "cp.backbone > MixtralModel.forward",
        "tp.embedding > Embedding.forward",
        "recompute > hf.checkpointing > cp.resume > MixtralDecoderLayer.forward",
        "sp.sublayer > MixtralAttention.forward",
        "sp.sublayer > MixtralSparseMoeBlock.forward",
        "recompute > hf.checkpointing > cp.resume > MixtralDecoderLayer.forward",
        "loss.defer > tp.all_gather > Linear.forward",
    ]
    assert "FSDPState._pre_forward" in lines[1]
