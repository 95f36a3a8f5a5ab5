"""What is converted, what is listed, and what is refused."""

import pytest
import torch
from torch import nn

from fsdp_factory import ParallelEngine, ParallelEngineConfig, PlanError, QuantConverter, QuantRecipe
from fsdp_factory.parallel.fp8 import converters
from fsdp_factory.parallel.layout import resolve_layout
from ..support import zoo
from ..support.low_precision import WIDTHS, wide
from ..support.parity import assert_identical, create, lean_step, text_batches
from ..support.switches import observed


def resolved(family, tp_size=1, widths=None, **plan):
    config = ParallelEngineConfig(
        quantization_plan={"recipe_name": "mxfp8"} | plan, tensor_parallel_size=tp_size
    )
    model = zoo.build(family, num_hidden_layers=1, **WIDTHS[family] if widths is None else widths)
    layout = resolve_layout(config, model, tp_size, "cpu")
    return [name.rpartition(".")[2] for name in layout.fp8.converted], "\n".join(layout.warnings)


ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def test_patterns_and_converters_choose():
    assert resolved("mixtral") == ([*ATTENTION, "experts"], "")
    assert resolved("mixtral", quant_converters=["quantize.linear.mx"])[0] == ATTENTION
    assert resolved("llama", apply_modules=["*.o_proj", "*.mlp"], ignored_modules=["*.up_proj"])[0] == [
        "o_proj",
        "gate_proj",
        "down_proj",
    ]
    assert "Did you mean" in resolved("llama", ignored_modules=["model.layers.{*}.mpl"])[1]


def test_what_could_surprise_is_pointed_out():
    assert "experts: no converter takes a Llama4TextExperts" in resolved("llama4")[1]
    assert "dt_proj.weight" in resolved("mamba")[1]


def test_what_does_not_fit_is_listed_with_its_reason():
    names, warnings = resolved("llama", widths={"hidden_size": 128}, apply_modules=["*"], ignored_modules=[])
    assert names == ATTENTION
    assert all(
        text in warnings for text in ("mlp.down_proj: a width of 40 is no multiple of 32", "lm_head: the")
    )
    names, warnings = resolved("llama", tp_size=4)
    assert (names, "slice's width of 48" in warnings) == (ATTENTION, True)
    assert len(resolved("llama", tp_size=4, recipe_name="float8")[0]) == 7


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"recipe_name": "mxfp-8"}, "Did you mean 'mxfp8'"),
        ({"block_size": 256}, "converts nothing.* no multiple of 256"),
        ({"ignored_modules": ["*"]}, "converts nothing"),
        ({"quant_converters": ["quantize.moe.mx"]}, "converts nothing with quantize.moe.mx"),
        ({"apply_modules": ["*.mlp", "decoder.{*}"]}, "quant_apply_modules: the pattern 'decoder"),
        ({"quant_converters": ["quantize.linear"]}, "Did you mean 'quantize.linear.mx'"),
        ({"quant_converters": ["quantize.linear.float8"]}, "is for other recipes"),
        ({"format": "HIF8"}, "Use hif8_pertensor"),
        ({"format": "E2M1"}, "E4M3"),
        ({"recipe_name": "hif8_pertensor", "format": "E5M2"}, "always in HIF8"),
        ({"recipe_name": "float8", "block_size": 64}, "has no blocks"),
    ],
)
def test_refusals(plan, message):
    with pytest.raises(PlanError, match=message):
        resolved("llama", **plan)


def test_hifloat8_is_refused_off_ascend(ranks, checkpoint):
    path = wide(checkpoint, "llama")
    messages = ranks(2, "cpu").refusals(PlanError, create, path, quant_recipe_name="hif8_pertensor")
    assert all("needs an Ascend 950" in message for message in messages)


def _repeated_from_its_plan(path):
    engine = ParallelEngine.of(create(path, quant_recipe_name="float8", quant_format="e5m2"))
    plan = ParallelEngineConfig.model_validate_json(engine.config.model_dump_json())
    return [
        own.model(torch.arange(9)[None]).logits for own in (engine, ParallelEngine(plan, zoo.plain(path)))
    ]


def test_a_stored_plan_repeats_the_run_and_emulation_is_said_once(ranks, checkpoint):
    run = ranks(2, "cpu").run(observed, _repeated_from_its_plan, wide(checkpoint, "llama"))[0]
    assert_identical(*run.result)
    assert run.log.count("float8 is emulated") == 1
    assert "float8, emulated, gathered in FP8 (on-demand): " in run.log
    assert "(14)" in run.log


class PlainLinear(QuantConverter):
    def weights(self, module):
        return {"weight": -1} if isinstance(module, nn.Linear) else {}

    def convert(self, module, multiply):
        module.forward = lambda inputs: multiply("weight", inputs)


def _with_own_recipe(path, **model_args):
    QuantRecipe.register("mine", QuantRecipe(weights="row", activations="row", power_of_2_scales=True))
    QuantConverter.register("my.linear", PlainLinear())
    return vars(lean_step(path, text_batches(2), {"tp_size": 2}, **model_args))


def test_users_add_recipes_and_converters(ranks, checkpoint):
    arguments = (_with_own_recipe, wide(checkpoint, "llama"))
    assert_identical(
        ranks(4).run(*arguments, quant_recipe_name="mine", quant_converters="my.linear"),
        ranks(4).run(*arguments, quant_recipe_name="float8-rowwise"),
    )


def test_a_converted_router_is_pointed_out(monkeypatch):
    monkeypatch.setitem(converters._converters, "any linear", PlainLinear())
    plan = {"quant_converters": ["any linear"], "ignored_modules": ["*.o_proj"]}
    assert (
        "may be a router"
        in resolved("llama4", widths=WIDTHS["llama4"] | {"num_local_experts": 32}, **plan)[1]
    )


def test_bad_registrations(monkeypatch):
    for name, recipe, message in [
        ("mxfp8", QuantRecipe(weights="row", activations="row"), "another recipe"),
        ("mixed", QuantRecipe(weights="block", activations="row"), "or neither"),
        ("loose", {"weights": "row"}, "must be a QuantRecipe"),
    ]:
        with pytest.raises(PlanError, match=message):
            QuantRecipe.register(name, recipe)
    with pytest.raises(PlanError, match="an instance"):
        QuantConverter.register("a class", PlainLinear)
    monkeypatch.setitem(converters._converters, "clumsy", clumsy := PlainLinear())
    clumsy.weights = lambda module: {"kernel": 0} if isinstance(module, nn.Linear) else {}
    with pytest.raises(PlanError, match="must name a parameter"):
        resolved("llama", quant_converters=["clumsy"])
