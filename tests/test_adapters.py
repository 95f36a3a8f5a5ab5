"""Adapters and freezing, against plain PEFT in one process."""

import peft
import pytest
import torch
import transformers

from fsdp_factory import ModelFactory, ModelLoader, ParallelEngine, ParallelEngineConfig, PlanError
from .support import zoo
from .support.parity import (
    assert_identical,
    assert_parity,
    create,
    finish_step,
    full_tensors,
    lean_step,
    plain_model,
    plain_step,
    reference_step,
    text_batches,
)

DRAWN = {"r": 4, "lora_alpha": 6, "init_lora_weights": False}
LINEAR = DRAWN | {"target_modules": "all-linear"}
EXPERTS = DRAWN | {"target_modules": ["q_proj", "o_proj"]}
EXPERTS |= {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
LAYOUTS = {
    "fsdp3": (3, {}),
    "tp2 x dp2": (4, {"tp_size": 2}),
    "tp4": (4, {"tp_size": 4}),
    "sp2 x cp2": (4, {"tp_size": 2, "sequence_parallel": True, "cp_size": 2, "recompute": True}),
    "ep2 x fsdp2": (4, {"ep_size": 2, "recompute": True}),
    "tp2 x ep4": (4, {"tp_size": 2, "ep_size": 4}),
}


def check(ranks, path, layout, config, step=lean_step, **model_args):
    world, parallel = LAYOUTS[layout]
    data_ranks = world // parallel.get("tp_size", 1) // parallel.get("cp_size", 1)
    batches = text_batches(data_ranks, 2 if step is lean_step else 1)
    steps = ranks(world).run(step, path, batches, parallel, peft_config=config, **model_args)
    assert_parity(steps, reference_step(plain_model(path, config), batches))


@pytest.mark.grid
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("layout", list(LAYOUTS)[:4])
@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2", "opt"])
def test_lora_on_every_linear_layer(ranks, checkpoint, family, layout):
    check(ranks, checkpoint(family), layout, LINEAR)


@pytest.mark.grid
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("family", "step"), [("qwen3_moe", lean_step), ("gpt_oss", plain_step)])
def test_lora_on_fused_experts(ranks, checkpoint, family, step, layout):
    check(ranks, checkpoint(family), layout, EXPERTS, step)


VARIANTS = {
    "all of a moe": ("mixtral", "tp2 x ep4", LINEAR),
    "biases": ("phi", "tp2 x dp2", LINEAR | {"bias": "all", "lora_bias": True, "use_rslora": True}),
    "both ends": ("qwen3", "tp2 x dp2", DRAWN | {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
    "copies": ("gemma2", "sp2 x cp2", LINEAR | {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "a task": ("llama", "fsdp3", LINEAR | {"task_type": "CAUSAL_LM"}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(ranks, checkpoint, variant):
    family, layout, config = VARIANTS[variant]
    check(ranks, checkpoint(family), layout, config)


def test_dora_needs_the_weights_first(ranks, checkpoint):
    config = DRAWN | {"target_modules": ["q_proj", "o_proj"], "use_dora": True}
    check(ranks, checkpoint("llama"), "tp2 x dp2", config, init_model_with_meta_device=False)


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(init_ia3_weights=False),
        peft.LoHaConfig(target_modules=["v_proj"], alpha=64, init_weights=False),
        peft.LoKrConfig(target_modules=["o_proj"], init_weights=False),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_methods(ranks, checkpoint, config):
    path, batches = checkpoint("llama"), text_batches(2)
    steps = ranks(4).run(lean_step, path, batches, {"tp_size": 2}, peft_config=config)
    model = zoo.plain(path)
    torch.manual_seed(42)
    assert_parity(steps, reference_step(peft.get_peft_model(model, config), batches, 0.05))


def _step_of_own_peft_model(path, batches):
    engine = ParallelEngine(ParallelEngineConfig(tensor_parallel_size=2), plain_model(path, LINEAR))
    return finish_step(engine, engine.forward_backward(batches[0]))


def test_a_peft_model_that_the_user_built(ranks, checkpoint):
    path, batches = checkpoint("llama"), text_batches(1)
    expected = reference_step(plain_model(path, LINEAR), batches)
    assert_parity(ranks(2).run(_step_of_own_peft_model, path, batches), expected)


def _storage(path, batch, **model_args):
    model = create(path, {"param_dtype": "bf16"}, **model_args)
    optimizer = torch.optim.AdamW(model.parameters())
    ParallelEngine.of(model).forward_backward([batch])
    optimizer.step()
    return {name: (p.dtype, p in optimizer.state) for name, p in model.named_parameters()}


@pytest.mark.parametrize(
    ("model_args", "is_trained"),
    [
        ({"freeze_modules": ["*.embed_tokens", "*.layers.0"]}, lambda n: "s.0" not in n and "embed" not in n),
        ({"peft_config": LINEAR, "freeze_modules": "*.layers.0"}, lambda n: "lora" in n and "s.0" not in n),
    ],
)
def test_what_is_frozen_is_in_the_compute_dtype_with_no_state(ranks, checkpoint, model_args, is_trained):
    stored = ranks(2).run(_storage, checkpoint("llama"), text_batches(1)[0][0], **model_args)[0]
    assert stored == {n: (torch.float32, True) if is_trained(n) else (torch.bfloat16, False) for n in stored}


def _with_dropout(path, batch):
    model = create(path, {"tp_size": 2}, peft_config=LINEAR | {"lora_dropout": 0.5})
    return [model(**batch).logits.detach() for _ in range(2)]


def test_ranks_of_a_batch_stay_in_step_under_lora_dropout(ranks, checkpoint):
    path = checkpoint("gpt2", n_inner=41)  # ranks draw masks of different sizes
    first, second = ranks(2).run(_with_dropout, path, text_batches(1)[0][0])
    assert_identical(first, second)
    assert not torch.equal(*first)


def _save_and_load_back(path, parallel, config, out, batch):
    model = create(path, parallel, peft_config=config)
    engine = ParallelEngine.of(model)
    with torch.no_grad(), model.disable_adapter():
        without = model(**batch).logits
    engine.forward_backward([batch])
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(out / "adapter")
    model.save_pretrained(out / "merged", merge=True)
    again, into = create(path, peft_config=out / "adapter"), create(path, parallel, peft_config=config)
    into.load_adapter(out / "adapter", "default", is_trainable=True)
    for other in (again, into):
        assert_identical(full_tensors(ParallelEngine.of(other)), full_tensors(engine))
    with torch.no_grad():
        return without, model(**batch).logits


@pytest.mark.parametrize(
    ("family", "parallel", "config"),
    [
        ("phi3", {"tp_size": 2}, LINEAR),
        ("qwen3_moe", {"ep_size": 2}, EXPERTS),
        ("llama", {}, LINEAR | {"modules_to_save": ["lm_head"]}),
    ],
)
def test_adapters_save_for_plain_peft_load_back_and_merge(
    ranks, checkpoint, tmp_path, family, parallel, config
):
    path, batch = checkpoint(family), text_batches(1)[0][0]
    without, logits = ranks(2).run(_save_and_load_back, path, parallel, config, tmp_path, batch)[0]
    is_real = batch["attention_mask"].bool()
    adapted, merged = peft.AutoPeftModel.from_pretrained(tmp_path / "adapter"), zoo.plain(tmp_path / "merged")
    for model, expected in ((zoo.plain(path), without), (adapted, logits), (merged, logits)):
        torch.testing.assert_close(model(**batch).logits[is_real], expected[is_real], rtol=1e-4, atol=1e-5)
    loaded, _ = ModelLoader({"model_name_or_path": path, "peft_config": tmp_path / "adapter"}).create_model()
    assert_identical(loaded.state_dict(), adapted.state_dict())


def _save_with_a_new_head(path, out):
    model = create(path, peft_config={"target_modules": ["query"]}, task="sequence-classification")
    norm = model.get_base_model().bert.embeddings.LayerNorm.requires_grad_(True)
    with torch.no_grad():
        norm.weight.mul_(2)
    model.save_pretrained(out / "first")
    create(path, peft_config=out / "first", task="sequence-classification", seed=1).save_pretrained(
        out / "second"
    )
    with torch.no_grad():
        return model(input_ids=torch.tensor([[5, 6, 7]])).logits


def test_an_adapter_keeps_what_its_source_lacks(ranks, checkpoint, tmp_path):
    logits = ranks(2).run(_save_with_a_new_head, checkpoint("bert"), tmp_path)[0]
    base = zoo.plain(checkpoint("bert"), transformers.BertForSequenceClassification)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "second")
    torch.testing.assert_close(model(input_ids=torch.tensor([[5, 6, 7]])).logits, logits)


def test_adapters_that_share_memory_are_refused(ranks, checkpoint):
    config = {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}
    assert (
        "ensure_weight_tying=False"
        in ranks(2).refusals(PlanError, create, checkpoint("llama"), peft_config=config)[0]
    )


@pytest.mark.parametrize(
    ("model_args", "cause"),
    [
        (
            {"peft_config": {"target_modules": ["q_proj", "kproj"]}},
            "in target_modules, kproj matches nothing",
        ),
        ({"peft_config": {"target_modules": ["nothing"]}}, "does not fit LlamaForCausalLM"),
        ({"peft_config": {"lora_alfa": 3}}, "Did you mean 'lora_alpha'"),
        ({"peft_config": {"peft_type": "PROMPT_TUNING"}}, "cannot be sharded. Use one of LORA"),
        ({"peft_config": {"use_dora": True}}, "init_model_with_meta_device=False"),
        ({"peft_config": {"init_lora_weights": "pissa"}}, "init_model_with_meta_device=False"),
        ({"peft_config": "no/such/folder"}, "no folder with a readable adapter_config.json"),
        ({"freeze_modules": ["model.embed_token"]}, "Did you mean 'model.embed_tokens'"),
    ],
)
def test_bad_arguments(checkpoint, model_args, cause):
    with pytest.raises(PlanError, match=cause):
        ModelLoader({"model_name_or_path": checkpoint("llama"), **model_args}, "meta").create_model()


def test_another_models_adapter_is_refused(checkpoint, tmp_path):
    plain_model(checkpoint("llama", hidden_size=16), LINEAR).save_pretrained(tmp_path)
    with pytest.raises(PlanError, match="is not an adapter of this LlamaForCausalLM"):
        ModelLoader(
            {"model_name_or_path": checkpoint("llama"), "peft_config": tmp_path}, "meta"
        ).create_model()


def _change_then_call(path, change):
    model = ModelFactory.create(
        {"model_name_or_path": path, "freeze_modules": "*.norm"}, {"param_dtype": "bf16"}
    )
    if change == "adapter":
        model = peft.get_peft_model(model, peft.LoraConfig())
    elif change == "layer":
        model.lm_head = torch.nn.Linear(32, zoo.VOCAB)
    else:
        model.requires_grad_(True)
    model(input_ids=torch.ones(1, 3, dtype=torch.long))


@pytest.mark.parametrize(
    ("change", "cause"), [("adapter", "lora_A"), ("layer", "lm_head.weight"), ("thaw", "unfrozen or cast")]
)
def test_late_parameters_are_refused(ranks, checkpoint, change, cause):
    assert cause in ranks(2).refusals(PlanError, _change_then_call, checkpoint("qwen3"), change)[1]
