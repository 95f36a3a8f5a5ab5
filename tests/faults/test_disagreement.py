import json
import shutil

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

from fsdp_factory import ModelLoader, ParallelEngine, ParallelEngineConfig, PlanError
from fsdp_factory.models.hf_files import source
from ..support import zoo
from ..support.parity import (
    assert_identical,
    assert_parity,
    create,
    lean_step,
    loaded_state,
    reference_step,
    text_batches,
)

KEY = "model.layers.1.mlp.up_proj.weight"


def _create_with(path, ours, last_ranks):
    create(path, **last_ranks if dist.get_rank() == dist.get_world_size() - 1 else ours)


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        ({}, {"parallel": {"tp_size": 3}}, "rank 0 has tp_size=1 and rank 2 has tp_size=3"),
        ({}, {"init_model_with_meta_device": False}, "rank 2 has init_model_with_meta_device=False"),
        ({}, {"train_from_scratch": True, "seed": 1}, "train_from_scratch=True; rank 0 has seed=42"),
        ({}, {"config_overrides": {"rms_norm_eps": 0.1}}, "rank 0 has no config_overrides.rms_norm_eps"),
        ({}, {"optimization": {"use_flash_attn": True}}, "rank 2 has use_flash_attn=True"),
        ({}, {"peft_config": {}}, "rank 2 has adapter=True"),
        ({"peft_config": {"lora_alpha": 4}}, {"peft_config": {"lora_alpha": 8}}, "default.lora_alpha=8"),
        ({}, {"parallel": {"tp_size": 0}}, "tp_size=0"),
    ],
)
def test_other_arguments_are_shown(ranks, checkpoint, ours, theirs, words):
    for message in ranks(3).refusals(PlanError, _create_with, checkpoint("llama"), ours, theirs):
        assert words in message


def _create_with_another_version(path):
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank():
            patch.setattr(transformers, "__version__", "5.0.0")
        create(path)


def test_other_versions_are_shown(ranks, checkpoint):
    for message in ranks(3).refusals(PlanError, _create_with_another_version, checkpoint("llama")):
        assert f"transformers='{transformers.__version__}' and rank 1 has transformers='5.0.0'" in message
        assert "see rank 2" in message


def change_config(folder):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rms_norm_eps": 0.5}))


def change_one_value(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors[KEY][-1, -1] += 1e-3
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def lose_the_weights(folder):
    (folder / "model.safetensors").unlink()


def _from_own_copy(paths, function, *args, **kwargs):
    return function(paths[dist.get_rank()], *args, **kwargs)


def _by_hand(path):
    model, weights_path = ModelLoader(path, "meta").create_model()
    ParallelEngine(ParallelEngineConfig(), model, "meta", weights_path)


@pytest.mark.parametrize("build", [create, _by_hand])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (change_config, "rank 2 has config.rms_norm_eps=0.5"),
        (change_one_value, f"rank 2 has {KEY}='float32"),
        (lose_the_weights, "no weights at"),
    ],
)
def test_other_files_are_shown(ranks, checkpoint, tmp_path, change, words, build):
    change(copy := shutil.copytree(path := checkpoint("llama"), tmp_path / "copy"))
    assert all(words in m for m in ranks(3).refusals(PlanError, _from_own_copy, [path, path, copy], build))


def test_equal_copies_may_lie_anywhere_and_be_cut_differently(ranks, checkpoint, tmp_path):
    model, batches = zoo.plain(path := checkpoint("llama")), text_batches(2)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    steps = ranks(2).run(_from_own_copy, [path, tmp_path], lean_step, batches)
    assert_parity(steps, reference_step(model, batches))
    assert_identical(*ranks(2).run(_from_own_copy, [path, tmp_path], loaded_state))


def test_a_large_checkpoint_is_sampled_in_every_tensor(monkeypatch):
    monkeypatch.setattr(source, "_BYTES_COMPARED", 2**20)
    tensors = {"large": torch.zeros(2**22), "small": torch.zeros((), dtype=torch.bfloat16)}
    before = source.digests(tensors)
    tensors["large"][2**21 :] = tensors["small"][...] = 1
    assert all(before[key] != digest for key, digest in source.digests(tensors).items())
