"""What a release stored opens in every later one. The folders here are never written again."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from fsdp_factory.cli import main

from ..support import zoo
from ..support.loop import Loop
from ..support.parity import assert_identical

VERSION_1 = Path(__file__).with_name("checkpoint-1")
"""A `Loop` on two ranks after two steps, with its `state()` as `extra`."""
TINY = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def _load(path, parallel):
    loop = Loop(path, parallel)
    expected = loop.load(VERSION_1)
    assert_identical(loop.state(), expected)
    return expected["weights"]


def test_version_1_resumes_and_exports(ranks, tmp_path):
    zoo.build("llama", **TINY).save_pretrained(tmp_path)
    weights = ranks(2).run(_load, tmp_path, {"tp_size": 2})[0]
    main(["export", str(VERSION_1), str(tmp_path / "out")])
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), weights, rtol=0, atol=0)
