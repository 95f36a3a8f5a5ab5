"""One rank of `planner.py`."""

import gc
import json
import statistics
import sys
import tempfile
from pathlib import Path

import planner_cases
import torch
import torch.distributed as dist
from meters import timed
from tensor_peak import steady_step
from transformers import AutoConfig

import fsdp_factory
from fsdp_factory import ModelFactory, ParallelArguments, ParallelEngine

_ROUNDS = 5


def model_args(case, folder):
    AutoConfig.for_model(case.model, **planner_cases.MODELS[case.model]).save_pretrained(folder)
    return {"model_name_or_path": folder, "task": "causal-lm", "train_from_scratch": True} | (
        case.model_args or {}
    )


def batches_for(case, model):
    generator = torch.Generator().manual_seed(ParallelEngine.of(model).dp_rank)
    shape = (case.micro_batches, case.rows, case.length)
    rows = torch.randint(3, model.config.vocab_size, shape, generator=generator)
    return [{"input_ids": tokens, "labels": tokens} for tokens in rows]


def planned(case, args, parallel, **cluster):
    work = {"seq_len": case.length, "micro_batch": case.rows, "micro_batches": case.micro_batches}
    return fsdp_factory.plan(args, parallel, memory="1TiB", **work, **cluster)


def memory(case, args):
    gc.collect()
    model = ModelFactory.create(args, case.parallel)
    engine = ParallelEngine.of(model)
    everyones = [None] * case.ranks
    dist.all_gather_object(everyones, steady_step(model, batches_for(case, model)))
    if dist.get_rank():
        return None
    sizes = {
        "fsdp_size": engine.config.fully_shard_parallel_size,
        "ep_fsdp_size": engine.config.expert_fully_shard_parallel_size,
    }
    whole = dict(ParallelArguments(**sizes | case.parallel))
    (layout,) = planned(case, args, whole, world_size=case.ranks).layouts
    return {
        "measured": {name: max(own[name] for own in everyones) for name in everyones[0]},
        "predicted": layout.memory._asdict() | {"peak": layout.peak_bytes},
    }


def time(case, args):
    """The layouts take turns, so that a noisy minute hits all alike."""
    layouts = planned(case, args, case.parallel).layouts
    models = [ModelFactory.create(args, layout.parallel) for layout in layouts]
    optimizers = [torch.optim.AdamW(model.parameters(), lr=1e-6) for model in models]

    def seconds(model, optimizer):
        engine, batches = ParallelEngine.of(model), batches_for(case, model)
        taken = timed(lambda: (engine.forward_backward(batches), optimizer.step()), engine.device)[1]
        optimizer.zero_grad()
        return taken

    _, *rounds = (list(map(seconds, models, optimizers)) for _ in range(1 + _ROUNDS))
    return [
        {
            "parallel": layout.settings(),
            "predicted": layout.tokens_per_second,
            "measured": layout.tokens_per_second * layout.step_seconds / statistics.median(own),
        }
        for layout, own in zip(layouts, zip(*rounds, strict=True), strict=True)
    ]


if __name__ == "__main__":
    group, *indices, output = sys.argv[1:]
    results = {}
    for index in indices:
        case = getattr(planner_cases, group)[int(index)]
        with tempfile.TemporaryDirectory() as folder:
            results[index] = (time if group == "TIME" else memory)(case, model_args(case, folder))
    if dist.get_rank() == 0:
        Path(output).write_text(json.dumps(results))
