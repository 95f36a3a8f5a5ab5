"""What a release stored opens in every later one. The folders here are never written again."""

import io
import pickle
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import TensorProperties

from fsdp_factory import ParallelEngine
from fsdp_factory._base.compat.torch_checkpoint import read_metadata
from fsdp_factory.toolkit.cli import main
from ..support import zoo
from ..support.loop import Loop
from ..support.parity import assert_identical, create, full_tensors

VERSION_1 = Path(__file__).with_name("checkpoint-1")
"""A `Loop` on two ranks after two steps, with its `state()` as `extra`."""
TINY = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def _load(path, parallel, stored):
    loop = Loop(path, parallel)
    expected, state = loop.load(VERSION_1), loop.state()
    # The last bit of a root differs from one processor to another, so the squares are compared, as stored.
    del expected["root of exp_avg_sq"], state["root of exp_avg_sq"]
    assert_identical(state, expected)
    for parameter, own in loop.optimizer.state.items():
        parameter.grad = own["exp_avg_sq"]
    squares = {name: stored[f"{name}/exp_avg_sq"] for name in expected["weights"]}
    assert_identical(full_tensors(loop.engine, grad=True), squares)
    return expected["weights"]


def test_version_1_resumes_and_exports(ranks, tmp_path):
    zoo.build("llama", **TINY).save_pretrained(tmp_path)
    dcp_to_torch_save(next(VERSION_1.glob("*/optimizer")), tmp_path / "optimizer.pt")
    weights = ranks(2).run(_load, tmp_path, {"tp_size": 2}, torch.load(tmp_path / "optimizer.pt"))[0]
    main(["export", str(VERSION_1), str(tmp_path / "out")])
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), weights, rtol=0, atol=0)


VERSION_2 = Path(__file__).with_name("checkpoint-2")
"""`run_of_version_2` on two ranks with `trainable_only`, after one step. `extra` is the next's result."""


def run_of_version_2(parallel):
    adapters = {
        "first": {"r": 2, "target_modules": ["v_proj"]},
        "second": {"r": 1, "target_modules": ["up_proj"]},
    }
    model = create(VERSION_2.with_name("source-2"), parallel, peft_config=adapters, quantize_frozen="nf4")
    engine, ids = ParallelEngine.of(model), torch.arange(3, 19).view(2, 8)
    optimizers = [engine.optimizer("adafactor")]

    def step():
        engine.forward_backward([{"input_ids": ids, "labels": ids}])
        optimizers[0].step()
        model.zero_grad()
        return {name: own for name, own in full_tensors(engine).items() if "lora" in name}

    return engine, optimizers, step


def _go_on_from_version_2():
    engine, optimizers, step = run_of_version_2({"tp_size": 2})
    expected = engine.load_checkpoint(VERSION_2, optimizers)
    torch.testing.assert_close(step(), expected)


def test_version_2_resumes_and_exports(ranks, tmp_path):
    ranks(2).run(_go_on_from_version_2)
    main(["export", str(VERSION_2), str(tmp_path / "adapters")])
    assert sorted(own.parent.name for own in tmp_path.rglob("adapter_model.safetensors")) == [
        "first",
        "second",
    ]
    main(
        [
            "export",
            str(VERSION_2),
            str(tmp_path / "merged"),
            "--merge",
            "--source",
            str(VERSION_2.with_name("source-2")),
        ]
    )
    assert zoo.plain(tmp_path / "merged").dtype == torch.float32


def test_metadata_in_which_a_newer_torch_has_more_fields(monkeypatch):
    usual, properties = TensorProperties.__getstate__, TensorProperties(torch.bfloat16)
    monkeypatch.setattr(TensorProperties, "__getstate__", lambda self: (*usual(self), None, None))
    assert read_metadata(io.BytesIO(pickle.dumps(properties))).dtype == torch.bfloat16
