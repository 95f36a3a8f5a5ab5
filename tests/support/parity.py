"""Comparing a step on real ranks with plain transformers in one process."""

import math
from dataclasses import dataclass

import peft
import torch

from fsdp_factory import ModelFactory, ParallelEngine
from . import zoo

TOLERANCE = 2e-5
"""Of a tensor's largest entry: fp32 rounding, with sums taken in another order."""
LENGTH = 11


def text_batches(ranks, micro_batches=2, vocab=zoo.VOCAB, length=LENGTH):
    """`[rank][micro-batch]`, padded on either side, with uneven label counts and a last rank with none."""
    generator = torch.Generator().manual_seed(ranks)

    def batch(rank):
        ids = torch.randint(3, vocab, (2, length), generator=generator)
        left, right = torch.randint(1, 5, (2,), generator=generator)
        mask = torch.ones_like(ids)
        mask[0, :left] = mask[1, -right:] = 0
        # A token after padding is predicted from nothing, so it is no target.
        labelled = (mask == 1) & (mask.roll(1, 1) == 1) | (torch.arange(length) == 0) & (mask == 1)
        labelled &= torch.rand(ids.shape, generator=generator) < 0.9 / (1 + rank)
        if rank > 0 and rank == ranks - 1:
            labelled[:] = False
        return {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.where(labelled, -100)}

    return [[batch(rank) for _ in range(micro_batches)] for rank in range(ranks)]


def data_ranks(world, parallel):
    return world // math.prod(parallel.get(size, 1) for size in ("pp_size", "cp_size", "tp_size"))


def joined(batches):
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


@dataclass
class Step:
    loss: torch.Tensor
    norm: torch.Tensor
    gradients: dict


def reference_step(model, batches, max_norm=0.05):
    model.zero_grad()
    output = model(**joined([batch for own in batches for batch in own]))
    loss = output.loss
    if getattr(output, "aux_loss", None) is not None:
        # The balance loss pools the i-th micro-batch of all ranks, and is averaged over micro-batches.
        by_turn = [model(**joined(same_turn)).aux_loss for same_turn in zip(*batches, strict=True)]
        loss = loss + model.config.router_aux_loss_coef * (torch.stack(by_turn).mean() - output.aux_loss)
    return finish_reference(model, loss, max_norm)


def finish_reference(model, loss, max_norm=0.05):
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    assert norm > max_norm, "the step would not test clipping"
    return Step(loss.detach(), norm, {name: p.grad for name, p in model.named_parameters()})


def plain_model(path, peft_config=None):
    model = zoo.plain(path)
    torch.manual_seed(42)
    return peft.get_peft_model(model, peft.LoraConfig(**peft_config)) if peft_config else model


def create(path, parallel=None, optimization=None, **model_args):
    model_args = {"model_name_or_path": path, **model_args}
    parallel = {"param_dtype": "fp32"} | (parallel or {})
    return ModelFactory.create(model_args, parallel, {"chunk_loss_size": 5} | (optimization or {}))


def finish_step(engine, loss, max_norm=0.05):
    norm = engine.clip_grad_norm_(max_norm)
    return Step(loss.detach(), norm, full_tensors(engine, grad=True))


def full_tensors(engine, grad=False):
    return {name: engine.full_tensor(name, grad=grad) for name, _ in engine.model.named_parameters()}


def lean_step(path, batches, parallel=None, **model_args):
    engine = ParallelEngine.of(create(path, parallel, **model_args))
    return finish_step(engine, engine.forward_backward(batches[engine.dp_rank]))


def plain_step(path, batches, parallel=None, **model_args):
    model = create(path, parallel, **model_args)
    engine = ParallelEngine.of(model)
    (batch,) = batches[engine.dp_rank]
    loss = model(**batch).loss
    loss.backward()
    return finish_step(engine, loss)


def watch(module, note):
    """`note` gets the module's first input and its output as this rank has them, unlike a hook."""
    forward = module.forward

    def watched(first, *args, **kwargs):
        note(first, output := forward(first, *args, **kwargs))
        return output

    module.forward = watched


def loaded_state(path, parallel=None, **model_args):
    model = create(path, parallel, **model_args)
    return full_tensors(ParallelEngine.of(model)) | dict(model.named_buffers())


def state_of(model):
    return {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_tensors_close(actual, expected, tolerance=TOLERANCE):
    assert actual.keys() == expected.keys()
    # A gradient that is zero in theory, as a key bias's is, holds only the rounding of larger terms.
    floor = 1e-2 * max(tensor.abs().max() for tensor in expected.values() if tensor is not None)
    for name, wanted in expected.items():
        if wanted is None:
            assert actual[name] is None or not actual[name].any(), name
        else:
            error = (actual[name] - wanted).abs().max() / wanted.abs().max().clamp(min=floor)
            assert error <= tolerance, f"{name} is off by {error:.2e} of its largest entry"


def assert_parity(steps, expected, tolerance=TOLERANCE):
    for step in steps:
        assert_identical((step.loss, step.norm), (steps[0].loss, steps[0].norm))
        torch.testing.assert_close(step.loss, expected.loss, rtol=tolerance, atol=0)
        torch.testing.assert_close(step.norm, expected.norm, rtol=tolerance, atol=0)
        assert_tensors_close(step.gradients, expected.gradients, tolerance)
