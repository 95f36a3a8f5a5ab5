"""Half precision on CPU ranks."""

from unittest import mock

import pytest
import torch

from fsdp_factory._base import log
from fsdp_factory.parallel import collectives
from fsdp_factory.parallel.fsdp import apply
from ..support.parity import assert_identical, create, lean_step, text_batches


def _sent_narrow_and_wide(path, batches, parallel):
    # With several, torch 2.16 would send the head's fp32 sum over chunks unrounded, on the wide side alone.
    one_chunk = {"chunk_loss_size": 4096}
    with (
        mock.patch.object(collectives, "_CACHED", 1000),
        mock.patch.object(apply, "reduce_scatter", wraps=collectives.reduce_scatter) as spy,
    ):
        narrow = lean_step(path, batches, parallel, optimization=one_chunk)
    with mock.patch.object(apply, "sent_dtype", return_value=torch.float32):
        wide = lean_step(path, batches, parallel, optimization=one_chunk)
    return (
        narrow.gradients,
        wide.gradients,
        {tuple(t.dtype for t in call.args[:2]) for call in spy.call_args_list},
    )


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize(("world", "shards"), [(3, 3), (4, 2)])
def test_gradients_travel_as_they_are_and_are_summed_in_fp32(ranks, checkpoint, world, shards, name, dtype):
    arguments = checkpoint("qwen3"), text_batches(world, 1), {"param_dtype": name, "fsdp_size": shards}
    for narrow, wide, dtypes in ranks(world, "cpu").run(_sent_narrow_and_wide, *arguments):
        assert dtypes == {(torch.float32, dtype)}
        assert all(gradient.any() for gradient in narrow.values())
        assert_identical(narrow, wide)


def _warnings(path, dtype, has_it):
    with (
        mock.patch.object(
            torch.cpu, "get_capabilities", return_value={"avx2": True, "avx512_bf16": has_it}, create=True
        ),
        mock.patch.object(log, "warning") as warn,
    ):
        create(path, {"param_dtype": dtype})
    return [call.args[0] for call in warn.call_args_list]


@pytest.mark.parametrize(
    ("dtype", "has_it", "count"), [("bf16", False, 1), ("bf16", True, 0), ("fp32", False, 0)]
)
def test_bf16_without_its_instructions_is_warned_of(ranks, checkpoint, dtype, has_it, count):
    (warnings,) = ranks(1, "cpu").run(_warnings, checkpoint("llama"), dtype, has_it)
    assert sum("no bf16 instructions" in warning for warning in warnings) == count
