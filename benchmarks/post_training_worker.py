"""The ranks of `post_training.py`. The peak is that of live tensors, with the weights and gradients."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from tensor_peak import TensorPeak, streaming_peak

from fsdp_factory import ModelFactory, ParallelEngine


def mean_logprob(scores, _):
    """The other scores count with the weight 0, so that their gradients are computed too."""
    others = (own for own in (scores.entropy, scores.kl, scores.reverse_kl) if own is not None)
    return (0 * sum(others) - scores.logprobs).sum() / scores.num_tokens


def step_of(side, path, engine, batch):
    """Returns the model, and what runs a step of it."""
    if side == "transformers":
        plain = transformers.AutoModelForCausalLM.from_pretrained(path)

        def plain_step():
            (loss := plain(**batch).loss).backward()
            return loss.detach(), torch.stack([own.grad.double().norm() for own in plain.parameters()]).norm()

        return plain, plain_step
    options = {} if side == "cross-entropy" else {"loss_fn": mean_logprob, "entropy": "entropy" in side}
    if "teacher" in side:
        options["teacher"] = engine.frozen_copy()
    return engine.model, lambda: (
        engine.forward_backward([batch], **options),
        engine.clip_grad_norm_(torch.inf),
    )


def measure(model, step):
    with TensorPeak() as meter:
        loss, norm = step()
    model.zero_grad()
    start = time.perf_counter()
    step()
    seconds = time.perf_counter() - start
    model.zero_grad()
    return {"peak": meter.peak, "seconds": seconds, "loss": float(loss), "norm": float(norm)}


def main(path, dtype, tokens, *sides):
    *sides, output = sides
    ranks = int(os.environ["WORLD_SIZE"])
    engine = ParallelEngine.of(ModelFactory.create(path, {"tp_size": ranks, "param_dtype": dtype}))
    ids = torch.randint(
        engine.model.config.vocab_size, (1, int(tokens)), generator=torch.Generator().manual_seed(0)
    )
    results = {
        side: measure(*step_of(side, path, engine, {"input_ids": ids, "labels": ids})) for side in sides
    }
    results["stream"] = streaming_peak(engine)
    if dist.get_rank() == 0:
        Path(output).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
