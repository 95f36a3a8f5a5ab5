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

_ROUNDS, _FINALISTS = 9, 4
_WORTH_A_TRY, _SURELY = 1.15, 1.1
"""Times the cap, and under it: estimates beyond these are taken not to fit, and to fit."""
_HOPELESS = 2.5
"""A first step that takes this many times the best so far gets no second."""


def model_args(case, folder):
    AutoConfig.for_model(
        case.model, **planner_cases.MODELS[case.model] | (case.config or {})
    ).save_pretrained(folder)
    task = "image-text-to-text" if "images" in (case.step or {}) else "causal-lm"
    return {"model_name_or_path": folder, "task": task, "train_from_scratch": True} | (case.model_args or {})


def batches_for(case, model):
    generator = torch.Generator().manual_seed(ParallelEngine.of(model).dp_rank)
    rows = torch.randint(3, 2000, (case.micro_batches, case.rows, case.length), generator=generator)
    return [
        {"input_ids": tokens, "labels": tokens} | images_for(case, tokens, model.config) for tokens in rows
    ]


def images_for(case, tokens, config):
    """As Qwen2.5-VL's processor gives them. Their tokens are written into the rows."""
    if not (count := (case.step or {}).get("images")):
        return {}
    side = case.step["image_size"] // config.vision_config.patch_size
    for index in range(count):
        tokens[:, 2 + index * (side**2 // 4 + 2) :][:, : side**2 // 4] = config.image_token_id
    return {
        "pixel_values": torch.randn(
            len(tokens) * count * side**2, 3 * 2 * config.vision_config.patch_size**2
        ),
        "image_grid_thw": torch.tensor([[1, side, side]] * len(tokens) * count),
        "mm_token_type_ids": (tokens == config.image_token_id).long(),
    }


def measured(model, batches, **options):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, steady_step(model, batches, **options))
    return {name: max(own[name] for own in everyones) for name in everyones[0]}


def memory(case, args):
    gc.collect()
    model, step = ModelFactory.create(args, case.parallel), case.step or {}
    engine, options = ParallelEngine.of(model), {name: step[name] for name in step if "image" not in name}
    busiest = measured(model, batches_for(case, model), **options)
    if dist.get_rank():
        return None
    sizes = {
        "fsdp_size": engine.config.fully_shard_parallel_size,
        "ep_fsdp_size": engine.config.expert_fully_shard_parallel_size,
    }
    whole = dict(ParallelArguments(**sizes | case.parallel, auto=step))
    work = {"seq_len": case.length, "micro_batch": case.rows, "micro_batches": case.micro_batches}
    (layout,) = fsdp_factory.plan(args, whole, memory="1TiB", world_size=case.ranks, **work).layouts
    return {"measured": busiest, "predicted": layout.memory._asdict() | {"peak": layout.peak_bytes}}


class Contender:
    def __init__(self, case, args, parallel):
        self.model = ModelFactory.create(args, parallel)
        self.engine = ParallelEngine.of(self.model)
        self.optimizer, auto = torch.optim.AdamW(self.model.parameters(), lr=1e-6), self.engine.auto
        self.batches = batches_for(
            case._replace(rows=auto.micro_batch, micro_batches=auto.micro_batches), self.model
        )

    def seconds(self):
        """Rank 0's, so that all ranks decide alike."""
        work = lambda: (self.engine.forward_backward(self.batches), self.optimizer.step())  # noqa: E731
        taken = [timed(work, self.engine.device)[1]]
        self.optimizer.zero_grad()
        dist.broadcast_object_list(taken)
        return taken[0]

    def peak(self):
        return measured(self.model, self.batches)["peak"]


def auto(case, args):
    """Each layout that could be fastest takes two steps. Then the best that fit take turns with auto's."""
    step = case.step | {"seq_len": case.length}
    ours = Contender(case, args, {"auto": step})
    listed = [
        own
        for own in fsdp_factory.plan(args, {"auto": step}).layouts
        if own.peak_bytes <= _WORTH_A_TRY * step["memory"]
    ]
    tried, surely_fit = [], []
    for layout in sorted(listed, key=lambda own: (_recomputed(own.choice), -own.micro_batch)):
        if not any(_does_more(layout.choice, own) for own in surely_fit):
            own, best = (
                Contender(case, args, layout.parallel),
                min((seconds for seconds, _ in tried), default=1e9),
            )
            first = own.seconds()
            tried.append((first if first > _HOPELESS * best else min(first, own.seconds()), layout))
            surely_fit += [layout.choice] * (layout.peak_bytes * _SURELY <= step["memory"])
    finalists = {}
    for _, layout in sorted(tried, key=lambda own: own[0]):
        if (
            len(finalists) < _FINALISTS
            and (own := Contender(case, args, layout.parallel)).peak() <= step["memory"]
        ):
            finalists[_name(layout)] = own
    _, *rounds = ([own.seconds() for own in (ours, *finalists.values())] for _ in range(1 + _ROUNDS))
    chosen = next(own for own in listed if own.parallel == ours.engine.auto.parallel)
    first, *others = (
        {"name": name, "rounds": own}
        for name, own in zip((_name(chosen), *finalists), zip(*rounds, strict=True), strict=True)
    )
    return {
        "layouts": [
            {"name": _name(own), "seconds": seconds, "predicted": own.step_seconds} for seconds, own in tried
        ],
        "finalists": [first, min(others, key=lambda own: statistics.median(own["rounds"]))],
        "peak": ours.peak(),
    }


def _recomputed(choice):
    return choice.recompute * (1 + (choice.recompute_policy == "full"))


def _does_more(choice, other):
    """It is the same but for recomputing more, or gathering the weights for more micro-batches."""
    same = other._replace(recompute=choice.recompute, recompute_policy=choice.recompute_policy)
    if choice.pp_size == 1 and choice.micro_batch < other.micro_batch:
        same = same._replace(micro_batch=choice.micro_batch)
    return choice == same and _recomputed(choice) >= _recomputed(other)


def _name(layout):
    return f"{layout.choice}, {layout.micro_batches} x {layout.micro_batch}"


if __name__ == "__main__":
    group, *indices, output = sys.argv[1:]
    results = {}
    for index in indices:
        case = getattr(planner_cases, group)[int(index)]
        with tempfile.TemporaryDirectory() as folder:
            results[index] = (auto if group == "AUTO" else memory)(case, model_args(case, folder))
    if dist.get_rank() == 0:
        Path(output).write_text(json.dumps(results))
