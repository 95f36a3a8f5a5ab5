"""Frozen weights in NF4 and int8, beside a plain model of their values, and checkpoints without them."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torchao.quantization import to_nf4

from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory.ops.quantized import BlockFormat
from fsdp_factory.toolkit.cli import main
from .support import zoo
from .support.parity import (
    assert_identical,
    assert_parity,
    assert_tensors_close,
    create,
    data_ranks,
    finish_step,
    full_tensors,
    reference_step,
    text_batches,
)

TP, EP, BF16 = {"tp_size": 2}, {"ep_size": 2}, {"param_dtype": "bf16"}
LORA = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}
WIDE = {"hidden_size": 96, "intermediate_size": 200}


def rounded(name, values):
    return BlockFormat(name).dequantize(BlockFormat(name).quantize(values))[..., : values.shape[-1]]


def test_nf4_has_torchaos_values():
    values = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    codes = BlockFormat("nf4").quantize(values).view(-1, 34)[:, :32]
    assert (codes.flatten() != to_nf4(values).quantized_data).float().mean() < 1e-3  # ties
    torch.testing.assert_close(
        rounded("nf4", values), to_nf4(values).get_original_weight(), rtol=0.02, atol=0.3
    )


@pytest.mark.parametrize(("name", "error"), [("nf4", 0.1), ("int8", 0.007)])
def test_rounding_is_small_and_happens_once(name, error):
    values = torch.randn(3, 5, 150, generator=torch.Generator().manual_seed(0))
    values[0] = 0
    once = rounded(name, values)
    assert 0 < (once - values).norm() / values.norm() < error
    assert_identical(rounded(name, once.bfloat16()), once)


def _plain(path, name):
    model = zoo.plain(path)
    for key, parameter in model.named_parameters():
        if (
            parameter.ndim > 1
            and (".layers." in key or ".h." in key)
            and not any(map(key.__contains__, ("gate.", "router", "bias")))
        ):
            parameter.data = rounded(name, parameter.detach()).contiguous()
    torch.manual_seed(42)
    return peft.get_peft_model(model, peft.LoraConfig(**LORA))


def _step(path, parallel, batches, out, **model_args):
    model = create(path, parallel, peft_config=LORA, **model_args)
    engine = ParallelEngine.of(model)
    step = finish_step(engine, engine.forward_backward(batches[engine.dp_rank]), 0.001)
    model.save_pretrained(out, merge=True)
    ids = batches[0][0]["input_ids"].clamp(min=3)
    model.add_adapter("later", {"r": 1, "target_modules": "all-linear"})
    assert_identical(engine.frozen_copy()(ids).logits, model.eval()(ids).logits.detach())
    assert {own.dtype for own in model.parameters()} == {torch.uint8, torch.float32}
    return step, model.generate(ids, max_new_tokens=2, do_sample=False)


@pytest.mark.grid
@pytest.mark.parametrize("name", ["nf4", "int8"])
@pytest.mark.parametrize(
    ("family", "world", "parallel", "model_args"),
    [
        ("llama", 1, {}, {}),
        ("llama", 3, {"shard_placement_fn": "shard_by_dim_1"}, {"init_model_with_meta_device": False}),
        ("phi3", 4, TP | {"sequence_parallel": True, "recompute": True}, {}),
        ("gpt2", 4, TP | {"cp_size": 2}, {}),
        ("mixtral", 4, TP, {}),
        ("llama", 4, {"pp_size": 2}, {}),
        ("gpt_oss", 4, EP | {"cpu_offload": True}, {}),
    ],
    ids=str,
)
def test_it_is_the_plain_model_with_rounded_weights(
    ranks, checkpoint, tmp_path, name, family, world, parallel, model_args
):
    path = checkpoint(family, **{"n_embd": 96} if family == "gpt2" else WIDE)
    batches, model = (
        text_batches(data_ranks(world, parallel)),
        _plain(path, name),
    )
    steps, tokens = zip(
        *ranks(world).run(_step, path, parallel, batches, tmp_path, quantize_frozen=name, **model_args),
        strict=True,
    )
    assert_parity(steps, reference_step(model, batches, 0.001))
    assert_identical(
        tokens[0],
        model.eval().generate(batches[0][0]["input_ids"].clamp(min=3), max_new_tokens=2, do_sample=False),
    )
    assert_tensors_close(zoo.plain(tmp_path).state_dict(), model.merge_and_unload().state_dict())


def _saved(path, out, **model_args):
    model = create(path, TP | BF16, peft_config=LORA | {"r": 32}, **model_args)
    engine = ParallelEngine.of(model)
    optimizer = engine.optimizer("adamw", lr=0.01)
    engine.forward_backward(text_batches(1)[0])
    optimizer.step()
    engine.save_checkpoint(out / "early", optimizer, trainable_only=True)
    engine.set_full_tensor("model.norm.weight", torch.ones(model.config.hidden_size))
    engine.save_checkpoint(out / "lean", optimizer, trainable_only=True, asynchronous=True)
    engine.save_checkpoint(out / "whole", optimizer)
    model.save_pretrained(out / "merged", merge=True)
    model.save_pretrained(out / "adapter")
    model.load_state_dict(model.state_dict())
    with pytest.raises(PlanError, match="could no longer be loaded"):
        model.save_pretrained(path, merge=True)
    return full_tensors(engine), 3 * sum(own.numel() * 4 for own in model.parameters() if own.requires_grad)


def _loaded(path, folder, **model_args):
    engine = ParallelEngine.of(create(path, BF16, peft_config=LORA | {"r": 32}, **model_args))
    name = "model.layers.0.mlp.up_proj.base_layer.weight"
    engine.set_full_tensor(name, engine.full_tensor(name) * 2)
    engine.load_checkpoint(folder, engine.optimizer("adamw"))
    return full_tensors(engine)


@pytest.mark.parametrize("model_args", [{}, {"quantize_frozen": "NF4"}], ids=str)
def test_a_checkpoint_leaves_to_the_source_what_that_still_has(
    ranks, checkpoint, tmp_path, capsys, model_args
):
    path = shutil.copytree(checkpoint("llama", hidden_size=256, intermediate_size=512), tmp_path / "source")
    weights, needed = ranks(2).run(_saved, path, tmp_path, **model_args)[0]
    assert sum(file.stat().st_size for file in (tmp_path / "lean").rglob("*")) < 1.2 * needed
    beyond = [key for key in load_file(tmp_path / "adapter/adapter_model.safetensors") if "lora" not in key]
    assert beyond == ["base_model.model.model.norm.weight"]
    moved = path.rename(tmp_path / "moved")
    for kind in ("lean", "whole"):
        assert_identical(ranks(3).run(_loaded, moved, tmp_path / kind, **model_args)[0], weights)
        main(["export", str(tmp_path / kind), str(tmp_path / "out"), "--merge", "--source", str(moved)])
        assert_identical(*(load_file(tmp_path / own / "model.safetensors") for own in ("out", "merged")))

    tensors = load_file(file := moved / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"][5, 5] += 1
    save_file({key: own.clone() for key, own in tensors.items()}, tmp_path / "other", {"format": "pt"})
    (tmp_path / "other").replace(file)
    for message in ranks(2).refusals(PlanError, _loaded, moved, tmp_path / "lean", **model_args):
        assert f"leaves its frozen weights to {path}, and {moved} has others" in message
    with pytest.raises(SystemExit) as caught:
        main(["export", str(tmp_path / "lean"), str(tmp_path / "out"), "--merge"])
    assert "Give a copy as --source" in f"{caught.value}{capsys.readouterr().err}"
    other = {"quantize_frozen": "int8"}
    for message in ranks(2).refusals(PlanError, _loaded, moved, tmp_path / "whole", **other):
        assert "was trained with quantize_frozen=" in message


@pytest.mark.parametrize(
    ("model_args", "cause"),
    [
        ({"quantize_frozen": "nf4"}, "no linear layer of a block is frozen"),
        ({"quantize_frozen": "fp4", "peft_config": LORA}, "'nf4' or 'int8'"),
        ({"quantize_frozen": "nf4", "peft_config": LORA, "quant_recipe_name": "float8"}, "twice"),
        ({"quantize_frozen": "nf4", "peft_config": LORA | {"use_dora": True}}, "engine.add_adapter"),
    ],
)
def test_what_cannot_be_quantized_is_refused(ranks, checkpoint, model_args, cause):
    assert cause in ranks(1).refusals(PlanError, create, checkpoint("llama"), **model_args)[0]


def _exported(path, out, **model_args):
    model = create(path, **model_args)
    model.save_pretrained(out / "saved")
    ParallelEngine.of(model).save_checkpoint(out / "checkpoint")
    return dict(ParallelEngine.of(model).named_full_tensors())


def test_an_export_keeps_the_tokenizer_and_what_the_model_did_not_load(ranks, checkpoint, tmp_path):
    path = shutil.copytree(checkpoint("llama"), tmp_path / "source")
    tensors = load_file(path / "model.safetensors") | {"mtp.fc.weight": torch.randn(4, 8).bfloat16()}
    save_file(
        tensors := {key: own.clone() for key, own in tensors.items()},
        path / "model.safetensors",
        {"format": "pt"},
    )
    transformers.BertTokenizer({f"w{n}": n for n in range(10)}, unk_token="w0").save_pretrained(path)
    (path / "special_tokens_map.json").write_text('{"unk_token": "w3", "eos_token": {"content": "w4"}}')
    (path / "preprocessor_config.json").write_text("{}")
    assert_identical(ranks(2).run(_exported, path, tmp_path)[1], tensors)
    main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "exported")])
    expected = transformers.AutoTokenizer.from_pretrained(path)
    for folder in (tmp_path / "saved", tmp_path / "exported"):
        assert_identical(load_file(folder / "model.safetensors"), tensors)
        assert (folder / "preprocessor_config.json").exists()
        assert (
            transformers.AutoTokenizer.from_pretrained(folder).special_tokens_map
            == expected.special_tokens_map
        )

    expected.eos_token = "w9"
    expected.save_pretrained(tmp_path / "saved")
    shallow = ranks(2).run(_exported, path, tmp_path, config_overrides={"num_hidden_layers": 1})[0]
    assert not [key for key in shallow if "mtp" in key or "layers.1" in key]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").eos_token == "w9"
