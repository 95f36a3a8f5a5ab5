"""Accumulation, low precision and loss scaling."""

import pytest
import torch
from torch.distributed.tensor import DTensor

from fsdp_factory import ParallelEngine
from fsdp_factory.training.gradients import LossScaler
from ..support import zoo
from ..support.parity import (
    assert_identical,
    assert_parity,
    assert_tensors_close,
    create,
    finish_step,
    full_tensors,
    lean_step,
    reference_step,
    text_batches,
)


def _gradients_between_micro_batches(path):
    model, seen = create(path), []
    stored = list(model.parameters())
    model.register_forward_pre_hook(
        lambda *_: seen.append(
            {isinstance(p.grad, DTensor) and p.grad.placements[0].is_shard() for p in stored}
        )
    )
    ParallelEngine.of(model).forward_backward(text_batches(2, 3)[0])
    return seen


def test_gradients_are_sharded_after_every_micro_batch(ranks, checkpoint):
    assert (
        ranks(2).run(_gradients_between_micro_batches, checkpoint("llama")) == [[{False}, {True}, {True}]] * 2
    )


def _once_and_twice(path, parallel):
    engine = ParallelEngine.of(create(path, parallel))
    results = []
    for _ in range(2):
        engine.forward_backward(text_batches(2)[engine.dp_rank])
        results.append(full_tensors(engine, grad=True))
    return results


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_a_second_call_adds_to_the_gradients(ranks, checkpoint, dtype):
    for once, twice in ranks(2).run(_once_and_twice, checkpoint("llama"), {"param_dtype": dtype}):
        assert_identical(twice, {name: 2 * grad for name, grad in once.items()})


def scaled_step(path, batches, parallel):
    """In fp16, a backward of one's own must be scaled."""
    engine = ParallelEngine.of(create(path, parallel))
    (1024 * (loss := engine.model(**batches[engine.dp_rank][0]).loss)).backward()
    for parameter in engine.model.parameters():
        parameter.grad /= 1024
    return finish_step(engine, loss)


@pytest.mark.grid
@pytest.mark.parametrize(("step", "micro_batches"), [(lean_step, 2), (scaled_step, 1)])
@pytest.mark.parametrize("family", ["llama", "phi"])
@pytest.mark.parametrize(
    ("param", "reduce", "coarsest"),
    [
        ("bf16", "fp32", torch.bfloat16),
        ("fp32", "bf16", torch.bfloat16),
        ("fp16", "fp32", torch.float16),
        ("fp16", "fp16", torch.float16),
    ],
)
def test_low_precision_is_near_but_not_equal(
    ranks, checkpoint, param, reduce, coarsest, family, step, micro_batches
):
    path, batches = checkpoint(family), text_batches(2, micro_batches)
    parallel = {
        "param_dtype": param,
        "reduce_dtype": reduce,
        "ignored_modules": ["*.1.mlp"],
        "recompute": True,
    }
    steps, expected = ranks(2).run(step, path, batches, parallel), reference_step(zoo.plain(path), batches)
    assert_parity(steps, expected, tolerance=10 * torch.finfo(coarsest).eps)
    with pytest.raises(AssertionError, match="is off by"):
        assert_tensors_close(steps[0].gradients, expected.gradients)


def _tiny_updates(path):
    model = create(path, {"param_dtype": "bf16"})
    engine = ParallelEngine.of(model)
    optimizer, before = torch.optim.AdamW(model.parameters(), lr=1e-5), full_tensors(engine)
    engine.forward_backward(text_batches(2)[engine.dp_rank])
    optimizer.step()
    tensors = [t for p in model.parameters() for t in (p, p.grad, optimizer.state[p]["exp_avg"])]
    moved = (engine.full_tensor("model.norm.weight") != before["model.norm.weight"]).all()
    return {tensor.dtype for tensor in tensors}, bool(moved)


def test_master_weights_are_fp32_even_from_a_bf16_file(ranks, tmp_path):
    zoo.build("llama").bfloat16().save_pretrained(tmp_path)
    assert ranks(2).run(_tiny_updates, tmp_path) == [({torch.float32}, True)] * 2


def _overflow_on_one_rank(path, batches):
    model = create(path, {"param_dtype": "fp16"})
    engine = ParallelEngine.of(model)

    def overflow(module, args, output):
        output.register_hook(lambda grad: grad * (1e9 if engine.dp_rank == 0 else 1))

    with model.model.layers[0].mlp.register_forward_hook(overflow):
        engine.forward_backward(batches[engine.dp_rank])
    assert engine.clip_grad_norm_(1.0) == torch.inf
    assert all(parameter.grad is None for parameter in model.parameters())
    assert engine._run.scaler.scale == LossScaler().scale / 2
    return finish_step(engine, engine.forward_backward(batches[engine.dp_rank]))


def test_an_overflow_drops_the_step_on_all_ranks(ranks, checkpoint):
    path, batches = checkpoint("llama"), text_batches(2)
    steps = ranks(2).run(_overflow_on_one_rank, path, batches)
    assert_parity(
        steps, reference_step(zoo.plain(path), batches), tolerance=10 * torch.finfo(torch.float16).eps
    )


def _largest_gradient_seen(path, dtype):
    model, seen = create(path, {"param_dtype": dtype}), []

    def watch(module, args, output):
        output.register_hook(lambda grad: seen.append(grad.abs().max().item()))

    model.model.norm.register_forward_hook(watch)
    ParallelEngine.of(model).forward_backward(text_batches(1, 1)[0])
    return seen[0]


def test_fp16_backward_runs_scaled(ranks, checkpoint):
    (half,), (full,) = (
        ranks(1).run(_largest_gradient_seen, checkpoint("llama"), d) for d in ("fp16", "fp32")
    )
    assert half / full == pytest.approx(LossScaler().scale, rel=0.01)


def test_the_scale_grows_only_after_a_calm_stretch():
    scaler = LossScaler(scale=8)
    for overflowed in [False] * 999 + [True] + [False] * 999:
        scaler.update(overflowed)
    assert scaler.scale == 4
    scaler.update(False)
    assert scaler.scale == 8
