import pytest
import torch
import transformers

from fsdp_factory import ModelLoader, ModelRegistry, PlanError
from fsdp_factory.models.head import examine_head
from fsdp_factory.models.structure import find_blocks
from ..support import custom, zoo
from ..support.custom import as_remote_code
from ..support.parity import assert_identical, create, state_of


def skeleton(path, **model_args):
    return ModelLoader({"model_name_or_path": path, **model_args}, "meta").create_model()[0]


def test_on_cpu_the_model_is_loaded_and_on_meta_it_is_not(checkpoint):
    args = {"model_name_or_path": checkpoint("llama")}
    model, weights_path = ModelLoader(args, "cpu").create_model()
    assert weights_path is None
    assert_identical(state_of(model), state_of(zoo.plain(checkpoint("llama"))))
    model, weights_path = ModelLoader(args, "meta").create_model(custom.LlamaWithValueHead)
    assert (type(model), weights_path) == (custom.LlamaWithValueHead, str(checkpoint("llama")))
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize(
    ("model_args", "class_name"),
    [
        ({}, "LlamaForCausalLM"),
        ({"model_id": "llama"}, "LlamaForCausalLM"),
        ({"task": "base"}, "LlamaModel"),
        ({"task": "TOKEN_CLASSIFICATION"}, "LlamaForTokenClassification"),
        ({"model_id": "with-value-head"}, "LlamaWithValueHead"),
    ],
)
def test_choice_of_class(checkpoint, model_args, class_name):
    assert type(skeleton(checkpoint("llama"), **model_args)).__name__ == class_name


def test_a_class_registers_its_patches(checkpoint, monkeypatch):
    monkeypatch.setattr(custom.LlamaWithValueHead, "patched_for", None)
    assert skeleton(checkpoint("llama"), model_id="with-value-head").patched_for == "with-value-head"


def test_registry_knows_model_types_and_entry_points(tmp_path, monkeypatch):
    assert ModelRegistry.get_model_class("qwen3_moe") is transformers.Qwen3MoeForCausalLM
    assert ModelRegistry.get_model_class("t5") is transformers.T5ForConditionalGeneration
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fsdp_factory.models]\nplugged = transformers:GPT2Model\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert ModelRegistry.get_model_class("plugged") is transformers.GPT2Model
    with pytest.raises(PlanError, match="PreTrainedModel"):
        ModelRegistry.register("linear", torch.nn.Linear)


@pytest.mark.parametrize(
    ("model_args", "words"),
    [
        ({"model_id": "lama"}, "Did you mean 'llama'"),
        ({"model_id": "gpt2"}, "is of type 'llama'"),
        ({"task": "casual-lm"}, "Did you mean 'causal-lm'"),
        ({"task": "image-classification"}, "no llama model"),
        ({"config_overrides": {"num_hiden_layers": 1}}, "Did you mean 'num_hidden_layers'"),
        ({"config_overrides": {"hidden_size": "wide"}}, "hidden_size"),
        ({"attn_implementation": "fastest"}, "fastest"),
    ],
)
def test_bad_model_arguments_are_refused(checkpoint, model_args, words):
    with pytest.raises(PlanError, match=words):
        skeleton(checkpoint("llama"), **model_args)


def test_fewer_layers_shorten_the_lists_that_go_with_them(checkpoint):
    model = skeleton(
        checkpoint("gemma2"), config_overrides={"num_hidden_layers": 1}, attn_implementation="eager"
    )
    assert (len(model.model.layers), model.config.layer_types) == (1, ["sliding_attention"])
    assert model.config._attn_implementation == "eager"


def _resave(path, out):
    model = create(path, trust_remote_code=True)
    model.save_pretrained(out)
    return type(model).__name__


def test_remote_code_runs_only_when_trusted_and_is_saved_along(ranks, checkpoint, tmp_path):
    path = as_remote_code(checkpoint("llama"), tmp_path / "remote")
    with pytest.raises(PlanError, match="trust_remote_code=True"):
        skeleton(path)
    assert ranks(1).run(_resave, path, tmp_path / "out") == ["FarForCausalLM"]
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert_identical(state_of(saved), state_of(zoo.plain(checkpoint("llama"))))


@pytest.mark.parametrize(
    ("family", "lists"),
    [
        ("gpt2", ["transformer.h"]),
        ("opt", ["model.decoder.layers"]),
        ("mamba", ["backbone.layers"]),
        ("t5", ["encoder.block", "decoder.block"]),
    ],
)
def test_blocks_are_found_by_structure(family, lists):
    assert find_blocks(zoo.build(family)) == [f"{name}.{index}" for name in lists for index in (0, 1)]


def test_blocks_inside_stages():
    model = transformers.SwinModel(transformers.SwinConfig(depths=[1, 2], num_heads=[1, 1], embed_dim=8))
    model._no_split_modules = {"SwinLayer"}
    assert [type(model.get_submodule(name)).__name__ for name in find_blocks(model)] == ["SwinLayer"] * 3


@pytest.mark.parametrize("family", [*zoo.CAUSAL, "cohere", "gemma3", "gpt_oss"])
def test_heads_that_allow_the_chunked_loss(checkpoint, family):
    assert examine_head(skeleton(checkpoint(family))).output_layer == "lm_head"


@pytest.mark.parametrize(
    ("family", "words"),
    [("bamba", "logits whole"), ("bart_decoder", "itself"), ("bert_classifier", "not the causal")],
)
def test_heads_that_do_not(checkpoint, family, words):
    head = examine_head(skeleton(checkpoint(family)))
    assert head.output_layer is None
    assert words in head.why_not
