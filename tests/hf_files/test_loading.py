import json
import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

from fsdp_factory import ModelLoader, PlanError
from fsdp_factory.models.hf_files import keymap
from ..support import zoo
from ..support.parity import assert_identical, create, loaded_state, state_of

EXPERT = "model.layers.1.mlp.experts.10.up_proj.weight"


def edited(source, folder, edit=None, **config_changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    if edit:
        tensors = load_file(source / "model.safetensors")
        edit(tensors)
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    return folder


def assert_loads_as_plain(pool, path, *args, **kwargs):
    expected = state_of(zoo.plain(path))
    for state in pool.run(loaded_state, path, *args, **kwargs):
        assert_identical(state, expected)


@pytest.mark.parametrize("meta", [True, False])
@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt_neo", "qwen3_moe", "gpt_oss", "t5", "nomic_bert"])
def test_weights_and_buffers_are_exact(ranks, checkpoint, family, meta):
    assert_loads_as_plain(ranks(3), checkpoint(family), init_model_with_meta_device=meta)


@pytest.mark.parametrize("per_expert", [True, False])
@pytest.mark.parametrize("placement", ["shard_by_dim_0", "shard_by_dim_1"])
def test_experts_load_from_either_file_layout_on_either_dim(ranks, tmp_path, per_expert, placement):
    zoo.build("qwen3_moe").save_pretrained(tmp_path, save_original_format=per_expert, max_shard_size="40KB")
    assert (EXPERT in (tmp_path / "model.safetensors.index.json").read_text()) == per_expert
    assert_loads_as_plain(ranks(4), tmp_path, {"shard_placement_fn": placement})


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights(ranks, tmp_path, zipped):
    model = zoo.build("gpt2")
    model.config.architectures = ["GPT2LMHeadModel"]
    model.config.save_pretrained(tmp_path)
    torch.save(
        model.transformer.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )
    try:
        torch.load(tmp_path / "pytorch_model.bin", weights_only=True)
    except pickle.UnpicklingError:  # newer releases no longer read the old format safely
        assert "too old for this torch" in ranks(2).refusals(PlanError, create, tmp_path)[0]
    else:
        assert_loads_as_plain(ranks(2), tmp_path)


class _RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_runs_no_code(checkpoint, tmp_path):
    shutil.copy(checkpoint("llama") / "config.json", tmp_path)
    torch.save({"x": _RunsCode(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(PlanError, match="other than weights"):
        ModelLoader({"model_name_or_path": tmp_path}).create_model()
    assert not (tmp_path / "ran").exists()


def test_a_head_stored_apart_stays_apart(ranks, checkpoint, tmp_path):
    path = edited(checkpoint("qwen3"), tmp_path, tie_word_embeddings=True)
    assert "lm_head.weight" in state_of(zoo.plain(path))
    assert_loads_as_plain(ranks(2), path)


def test_a_tie_is_filled_from_either_name(ranks, checkpoint, tmp_path):
    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    assert_loads_as_plain(ranks(2), edited(checkpoint("llama"), tmp_path, rename))


def _elements_read(path, parallel):
    counts, original = [], keymap._read_parts

    class Counting:
        def __init__(self, tensor):
            self.tensor = tensor

        def __getitem__(self, box):
            counts.append(self.tensor[box].numel())
            return self.tensor[box]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            keymap, "_read_parts", lambda d, a, s: original(d, a, {k: Counting(v) for k, v in s.items()})
        )
        model = create(path, parallel)
    return sum(counts), sum(parameter.to_local().numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    "parallel", [{}, {"tp_size": 4}, {"ep_size": 4}, {"tp_size": 2, "ep_size": 2}], ids=str
)
def test_a_rank_reads_only_what_it_holds(ranks, checkpoint, parallel):
    for elements, held in ranks(4).run(_elements_read, checkpoint("qwen3_moe"), parallel):
        assert elements == held


def _drop(key):
    return lambda tensors: tensors.pop(key)


def _replace(key, change):
    return lambda tensors: tensors.update({key: change(tensors[key]).contiguous()})


@pytest.mark.parametrize("meta", [True, False])
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (_drop("model.norm.weight"), "missing model.norm.weight"),
        (_drop("lm_head.weight"), "missing lm_head.weight"),
        (_drop(EXPERT), f"missing {EXPERT}"),
        (_replace(EXPERT, lambda tensor: tensor[1:]), EXPERT),
        (_replace("model.norm.weight", lambda tensor: tensor[1:]), "model.norm.weight the shape [31]"),
        (_replace("lm_head.weight", lambda tensor: tensor[1:]), "lm_head.weight the shape [66, 32]"),
        (_replace(EXPERT, lambda tensor: tensor.to(torch.float8_e4m3fn)), "no scales"),
        (_replace("lm_head.weight", lambda tensor: tensor.to(torch.int8)), "no scales"),
    ],
)
def test_a_wrong_tensor_is_an_error_on_all_ranks(ranks, checkpoint, tmp_path, edit, words, meta):
    path = edited(checkpoint("qwen3_moe"), tmp_path, edit)
    for message in ranks(2).refusals(PlanError, create, path, init_model_with_meta_device=meta):
        assert words in message


def _create_own(paths):
    create(paths[dist.get_rank()])


def test_a_file_that_is_cut_off_on_one_host_stops_all_ranks(ranks, checkpoint, tmp_path):
    file = edited(checkpoint("llama"), tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    for message in ranks(2).refusals(PlanError, _create_own, [checkpoint("llama"), tmp_path]):
        assert f"{file} is cut off" in message


@pytest.mark.parametrize(
    ("weight_map", "words"),
    [({"a": "gone.safetensors"}, "gone.safetensors is missing"), ({"a": "../x"}, "outside"), (3, "damaged")],
)
def test_a_bad_index_is_named(checkpoint, tmp_path, weight_map, words):
    shutil.copy(checkpoint("llama") / "config.json", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(PlanError, match=words):
        ModelLoader({"model_name_or_path": tmp_path}).create_model()


def test_fp8_is_read_with_its_scales(ranks, checkpoint, tmp_path):
    block = (8, 12)  # leaves partial blocks

    def quantize(tensors, keep_scales):
        generator = torch.Generator().manual_seed(0)
        for key in [key for key in tensors if key.endswith("proj.weight")]:
            rows, columns = tensors[key].shape
            scales = torch.rand(-(-rows // block[0]), -(-columns // block[1]), generator=generator) + 0.5
            values = tensors[key].to(torch.float8_e4m3fn)
            if keep_scales:
                tensors |= {key: values, f"{key}_scale_inv": scales}
            else:
                tensors[key] = values.float() * torch.kron(scales, torch.ones(block))[:rows, :columns]

    source, settings = checkpoint("qwen3_moe"), {"quant_method": "fp8", "weight_block_size": block}
    quantized = edited(source, tmp_path / "fp8", lambda t: quantize(t, True), quantization_config=settings)
    expected = state_of(zoo.plain(edited(source, tmp_path / "fp32", lambda t: quantize(t, False))))
    for state in ranks(3).run(loaded_state, quantized):
        assert_identical(state, expected)


@pytest.mark.parametrize("placement", ["shard_by_dim_0", "shard_by_dim_1"])
def test_mxfp4_is_read_as_transformers_dequantizes_it(ranks, checkpoint, tmp_path, placement):
    def quantize(tensors):
        torch.manual_seed(0)
        for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, inputs, outputs = tensors.pop(key).shape
            shape = (experts, outputs, inputs // 32)
            tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(118, 126, shape, dtype=torch.uint8)

    path = edited(checkpoint("gpt_oss"), tmp_path, quantize, quantization_config={"quant_method": "mxfp4"})
    expected = transformers.GptOssForCausalLM.from_pretrained(
        path, dtype=torch.float32, quantization_config=transformers.Mxfp4Config(dequantize=True)
    ).float()  # older releases dequantize to bf16, which holds these values exactly
    for state in ranks(2).run(loaded_state, path, {"shard_placement_fn": placement}):
        assert_identical(state, state_of(expected))


def test_other_quantization_is_refused(ranks, checkpoint, tmp_path):
    path = edited(checkpoint("llama"), tmp_path, quantization_config={"quant_method": "gptq"})
    for message in ranks(2).refusals(PlanError, create, path):
        assert "'gptq'" in message
