import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory.models.hf_files.writer import MODEL, STAGING, WeightWriter, staged
from ..support import zoo
from ..support.parity import assert_identical, create, full_tensors, state_of, text_batches


def tensors_in(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def save(path, out, parallel=None, model_args=None, **options):
    create(path, parallel, **model_args or {}).save_pretrained(out, **options)


@pytest.mark.parametrize("meta", [True, False])
@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "mixtral", "granitemoe", "qwen3_moe", "t5", "nomic_bert"]
)
def test_saving_straight_back_gives_the_source(ranks, tmp_path, family, meta):
    model = zoo.build(family).to(torch.bfloat16)
    kept_in_fp32 = next(parameter for parameter in model.parameters() if parameter.ndim == 1)
    kept_in_fp32.data = torch.rand(kept_in_fp32.shape)
    model.save_pretrained(tmp_path / "in")
    ranks(3).run(
        save, tmp_path / "in", tmp_path / "out", {"recompute": True}, {"init_model_with_meta_device": meta}
    )
    assert_identical(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "in"))
    configs = [json.loads((tmp_path / name / "config.json").read_text()) for name in ("in", "out")]
    assert configs[0] == configs[1]


@pytest.mark.parametrize("family", ["qwen3_moe", "nomic_bert"])
def test_a_source_in_the_models_own_form_stays_so(ranks, tmp_path, family):
    zoo.build(family).save_pretrained(tmp_path / "in", save_original_format=False)
    ranks(4).run(
        save, tmp_path / "in", tmp_path / "out", {"fsdp_size": 2, "shard_placement_fn": "shard_by_dim_1"}
    )
    assert_identical(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "in"))


@pytest.mark.parametrize(
    ("family", "per_expert", "parallel"),
    [
        ("phi3", True, {"tp_size": 4}),
        ("gpt2", True, {"tp_size": 2, "shard_placement_fn": "shard_by_dim_1"}),
        ("gpt_oss", True, {"tp_size": 4}),
        ("qwen3_moe", True, {"tp_size": 2}),
        ("qwen3_moe", True, {"ep_size": 2, "efsdp_shard_placement_fn": "shard_by_dim_1"}),
        ("qwen3_moe", False, {"tp_size": 2, "ep_size": 4}),
    ],
    ids=str,
)
def test_slices_save_back_as_the_source(ranks, tmp_path, family, per_expert, parallel):
    zoo.build(family).bfloat16().save_pretrained(tmp_path / "in", save_original_format=per_expert)
    ranks(4).run(save, tmp_path / "in", tmp_path / "out", parallel)
    assert_identical(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "in"))
    assert (tmp_path / "out/config.json").read_text() == (tmp_path / "in/config.json").read_text()


def _train_and_save(path, out, model_args):
    model = create(path, {"ignored_modules": ["*norm"]}, **model_args)
    engine = ParallelEngine.of(model)
    engine.forward_backward(text_batches(2)[engine.dp_rank])
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    model.save_pretrained(out, max_shard_size="20KB")
    return full_tensors(engine) | dict(model.named_buffers())


@pytest.mark.parametrize("model_args", [{}, {"train_from_scratch": True}, {"vocab_size": 70}])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_plain_transformers_opens_a_trained_model(ranks, checkpoint, tmp_path, family, model_args):
    trained, _ = ranks(2).run(_train_and_save, checkpoint(family), tmp_path, model_args)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert tensors_in(tmp_path).keys() == tensors_in(checkpoint(family)).keys()
    assert_identical(state_of(zoo.plain(tmp_path)), trained)


def test_another_dtype_on_request(ranks, checkpoint, tmp_path):
    ranks(2).run(save, checkpoint("llama"), tmp_path, dtype="bfloat16")
    assert_identical(
        tensors_in(tmp_path), {k: v.bfloat16() for k, v in tensors_in(checkpoint("llama")).items()}
    )
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"


def test_saving_replaces_the_old_model_and_nothing_else(ranks, checkpoint, tmp_path):
    zoo.build("llama").save_pretrained(tmp_path, max_shard_size="20KB")
    (tmp_path / "tokenizer.json").write_text("kept")
    ranks(2).run(save, tmp_path, tmp_path)
    assert contents(tmp_path).keys() == contents(checkpoint("llama")).keys() | {"tokenizer.json"}
    assert_identical(tensors_in(tmp_path), tensors_in(checkpoint("llama")))


def _save_to_a_full_disk(path, out):
    written, write = [], WeightWriter.write

    def failing(self, key, tensor):
        if len(written) == 5:
            raise OSError(28, "No space left on device")
        written.append(write(self, key, tensor))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WeightWriter, "write", failing)
        save(path, out)


def test_a_failed_save_reaches_all_ranks_and_leaves_the_old_model(ranks, checkpoint, tmp_path):
    zoo.build("gpt2").save_pretrained(tmp_path)
    before = contents(tmp_path)
    for message in ranks(3).refusals(OSError, _save_to_a_full_disk, checkpoint("llama"), tmp_path):
        assert "No space left" in message
    assert contents(tmp_path) == before


def test_the_folder_never_looks_whole_while_it_is_mixed(tmp_path, monkeypatch):
    names = [
        "config.json",
        "model.safetensors.index.json",
        *(f"model-0000{n}-of-00002.safetensors" for n in "12"),
    ]
    for name in names:
        (tmp_path / name).write_text("old")
    moments = []

    def watched(operation):
        def run(*args, **kwargs):
            operation(*args, **kwargs)
            moments.append(
                {file.name: file.read_text() for file in tmp_path.iterdir() if file.name != STAGING}
            )

        return run

    monkeypatch.setattr(Path, "replace", watched(Path.replace))
    monkeypatch.setattr(Path, "unlink", watched(Path.unlink))
    with staged(tmp_path, MODEL) as staging:
        for name in names:
            (staging / name).write_text("new")
    assert moments[-1] == dict.fromkeys(names, "new")
    assert not any("config.json" in moment for moment in moments[:-1])


@pytest.mark.parametrize(
    ("options", "words"), [({"push_to_hub": True}, "push_to_hub"), ({"dtype": "int8"}, "int8")]
)
def test_what_cannot_be_done_is_refused(ranks, checkpoint, tmp_path, options, words):
    for message in ranks(2).refusals(PlanError, save, checkpoint("llama"), tmp_path / "out", **options):
        assert words in message
    assert not (tmp_path / "out").exists()
