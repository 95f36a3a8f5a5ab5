"""`fsdp-factory export` writes what the model's own `save_pretrained` would have."""

import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from fsdp_factory import ParallelEngine
from fsdp_factory.toolkit.cli import main
from .support import custom, zoo
from .support.launch import ROOT
from .support.parity import assert_identical, create

LORA = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}


def _save_both_ways(path, parallel, folder, **model_args):
    model = create(path, parallel, **model_args)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.5)
    ParallelEngine.of(model).save_checkpoint(folder / "run/step-1")
    model.save_pretrained(folder / "direct")
    if "peft_config" in model_args:
        model.save_pretrained(folder / "direct--merge", merge=True)


def contents(folder):
    return {
        file.name: load_file(file)
        if file.suffix == ".safetensors"
        else torch.tensor(sorted(file.read_bytes()))
        for file in folder.iterdir()
    }


@pytest.mark.parametrize(
    ("family", "parallel", "model_args"),
    [
        ("llama", {}, {"vocab_size": 70}),
        ("phi3", {"tp_size": 2}, {}),
        ("mixtral", {"ep_size": 2}, {}),
        ("gemma3_vision", {}, {}),
        ("deepseek_v3", {"pp_size": 2}, {}),
        ("nomic_bert", {}, {}),
        ("bert", {}, {"task": "sequence-classification", "config_overrides": {"num_labels": 3}}),
        ("qwen3_moe", {"ep_size": 2}, {"peft_config": LORA}),
        ("llama", {"tp_size": 2}, {"peft_config": LORA | {"modules_to_save": ["lm_head"]}}),
    ],
)
def test_export_needs_no_ranks_and_no_source(ranks, tmp_path, family, parallel, model_args):
    zoo.build(family).to(torch.bfloat16).save_pretrained(source := tmp_path / "source")
    ranks(2).run(_save_both_ways, source, parallel, tmp_path, **model_args)
    shutil.rmtree(source)
    for flags in ([], ["--merge"]) if "peft_config" in model_args else ([],):
        main(["export", str(tmp_path / "run"), str(out := tmp_path / f"out{len(flags)}"), *flags])
        assert_identical(contents(out), contents(tmp_path / "".join(["direct", *flags])))


@pytest.mark.slow
def test_the_command_with_a_class_of_ones_own(ranks, tmp_path):
    model = custom.handmade(tmp_path)
    ranks(2).run(_save_both_ways, tmp_path, {}, tmp_path)
    flags = ["--import", "tests.support.custom", "--max-shard-size", "4KB", "--dtype", "fp16"]
    command = [sys.executable, "-m", "fsdp_factory", "export", tmp_path / "run", tmp_path / "out", *flags]
    subprocess.run(command, cwd=ROOT, check=True)
    files = [load_file(file) for file in (tmp_path / "out").glob("model-*.safetensors")]
    assert len(files) > 1
    expected = {name: (tensor * 1.5).half() for name, tensor in model.state_dict().items()}
    assert_identical({key: tensor for file in files for key, tensor in file.items()}, expected)


def test_refusals_write_nothing(ranks, checkpoint, tmp_path):
    ranks(2).run(_save_both_ways, checkpoint("llama"), {}, tmp_path)
    for arguments, cause in ((["run", "--merge"], "no adapter to merge"), (["direct"], "is no checkpoint")):
        with pytest.raises(SystemExit, match=cause):
            main(["export", str(tmp_path / arguments[0]), str(tmp_path / "out"), *arguments[1:]])
    assert not (tmp_path / "out").exists()


def test_help_imports_no_torch():
    code = (
        "import sys, fsdp_factory.toolkit.cli as c\n"
        "try: c.main(['-h'])\nfinally: assert 'torch' not in sys.modules"
    )
    assert b"export" in subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
