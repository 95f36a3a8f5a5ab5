"""Folders that transformers reads in another way than the usual one, or not at all."""

import json
import shutil

import pytest
import torch

import fsdp_factory
from fsdp_factory import ModelLoader, ParallelEngine, PlanError
from ..support import zoo
from ..support.parity import assert_identical, create


def copied(source, folder, **settings):
    shutil.copytree(source, folder := folder / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def loaded(folder, **model_args):
    return ModelLoader({"model_name_or_path": folder, **model_args}).create_model()[0]


def _export(path, out):
    create(path).save_pretrained(out)


def test_the_config_names_the_weights(ranks, checkpoint, tmp_path):
    folder = copied(checkpoint("qwen3"), tmp_path, transformers_weights="tuned.safetensors")
    (tuned := zoo.plain(checkpoint("qwen3"))).lm_head.weight.data.mul_(2)
    tuned.save_pretrained(tmp_path / "tuned")
    shutil.copy(tmp_path / "tuned/model.safetensors", folder / "tuned.safetensors")
    ranks(2).run(_export, folder, tmp_path / "out")
    for model in (zoo.plain(folder), loaded(folder), zoo.plain(tmp_path / "out")):
        assert_identical(model.state_dict(), tuned.state_dict())


@pytest.mark.parametrize("name", ["../tuned.safetensors", "/tuned.safetensors", "tuned.bin", 3])
def test_it_cannot_name_a_file_elsewhere_or_a_pickle(checkpoint, tmp_path, name):
    with pytest.raises(PlanError, match="must name a safetensors file or index beside the config"):
        loaded(copied(checkpoint("qwen3"), tmp_path, transformers_weights=name))


def test_quantization_inside_the_text_config(checkpoint, tmp_path):
    text = json.loads((checkpoint("llava") / "config.json").read_text())["text_config"]
    text["quantization_config"] = {"quant_method": "compressed-tensors"}
    folder = copied(checkpoint("llava"), tmp_path, text_config=text)
    with pytest.raises(PlanError, match="quantized with quant_method='compressed-tensors'"):
        fsdp_factory.plan(str(folder), world_size=2, device="h100", seq_len=8)


def test_a_known_model_under_another_type(checkpoint, tmp_path):
    folder = copied(checkpoint("deepseek_v3"), tmp_path, model_type="kimi_k2")
    with pytest.raises(PlanError, match="in model_id"):
        loaded(folder)
    model = loaded(folder, model_id="deepseek_v3")
    assert_identical(model.state_dict(), zoo.plain(checkpoint("deepseek_v3")).state_dict())


def test_shards_with_no_index(tmp_path):
    zoo.build("qwen3").save_pretrained(tmp_path, max_shard_size="40kB")
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(PlanError, match=r"but not their model\.safetensors\.index\.json"):
        loaded(tmp_path)


def test_the_files_of_transformers_own_ranks(checkpoint, tmp_path):
    (
        (folder := copied(checkpoint("qwen3"), tmp_path)) / "shard-00001-model-00001-of-00001.safetensors"
    ).touch()
    with pytest.raises(PlanError, match="reads in place of any others"):
        loaded(folder)


def test_generation_settings_in_the_config(checkpoint, tmp_path):
    folder = copied(checkpoint("qwen3"), tmp_path, repetition_penalty=1.5, num_beams=2)
    (folder / "generation_config.json").unlink()
    for model in (zoo.plain(folder), loaded(folder)):
        assert (model.generation_config.repetition_penalty, model.generation_config.num_beams) == (1.5, 2)


def test_a_generate_of_its_own_is_not_passed_over(checkpoint, tmp_path):
    (own := copied(checkpoint("qwen3"), tmp_path) / "custom_generate").mkdir()
    (own / "generate.py").touch()
    with pytest.raises(PlanError, match="would not keep ranks in step"):
        loaded(own.parent, trust_remote_code=True).generate(torch.ones(1, 2, dtype=torch.long))


def test_an_adapter_beside_the_weights_is_not_left_out(checkpoint, tmp_path):
    ((folder := copied(checkpoint("qwen3"), tmp_path)) / "adapter_config.json").write_text("{}")
    with pytest.raises(PlanError, match="Give this folder as peft_config"):
        loaded(folder)


def _checkpoint_as_the_model(path, folder):
    ParallelEngine.of(create(path)).save_checkpoint(folder)
    create(folder)


def test_a_checkpoint_given_as_the_model(ranks, checkpoint, tmp_path):
    for message in ranks(2).refusals(PlanError, _checkpoint_as_the_model, checkpoint("qwen3"), tmp_path):
        assert "engine.load_checkpoint" in message


def _save_in_fp16(path, folder):
    engine = ParallelEngine.of(create(path))
    engine.set_full_tensor("model.norm.weight", torch.full([32], 70_000.0))
    engine.model.save_pretrained(folder, dtype="FP16")


def test_a_weight_beyond_fp16_is_not_saved_as_inf(ranks, checkpoint, tmp_path):
    for message in ranks(2).refusals(PlanError, _save_in_fp16, checkpoint("qwen3"), tmp_path / "out"):
        assert "model.norm.weight has values that fp16 cannot hold" in message
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == []
