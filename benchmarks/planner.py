"""How near the planner's memory and ranking come to real runs, and how long it takes on large models."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import combinations

import planner_cases
import planner_published
from launch import on_ranks, spread

_STATE = ("weights", "gradients", "optimizer")
_SEARCHES = {
    "Llama 3.1 70B": [],
    "DeepSeek-V3": [],
    "DeepSeek-V4 Flash": [],
    "Qwen3-Next 80B-A3B": [],
    "Llama 4 Scout": ["--images=4"],
    "Kimi K2.5": ["--images=1"],
}


def results_of(group):
    cases, results = getattr(planner_cases, group), {}
    for ranks in {case.ranks for case in cases}:
        indices = (index for index, case in enumerate(cases) if case.ranks == ranks)
        results |= on_ranks(ranks, "planner_worker.py", group, *indices)
    return [(case, results[str(index)]) for index, case in enumerate(cases)]


def memory(group="MEMORY"):
    print(
        "| model | ranks | batch | arguments | state | measured, MiB | predicted |\n"
        "|---|---|---|---|---|---|---|"
    )
    for case, result in results_of(group):
        measured, predicted = result["measured"], result["predicted"]
        error = max(abs(predicted[name] / measured[name] - 1) for name in _STATE)
        state = f"{error:.4%}" if error else "exact"
        batch = f"{case.rows} x {case.length}" + (f", {case.micro_batches} times" * (case.micro_batches > 1))
        given = case.parallel | (case.model_args or {}) | (case.step or {})
        words = ["LoRA" if name == "peft_config" else f"{name}={value}" for name, value in given.items()]
        print(
            f"| {case.model} | {case.ranks} | {batch} | {', '.join(words)} | {state} "
            f"| {measured['peak'] / 2**20:.1f} | {predicted['peak'] / measured['peak'] - 1:+.1%} |"
        )


def auto():
    print(
        "| model | cap, MiB | layouts tried | auto's | its peak, MiB | the fastest | its speed / auto's "
        "(range) | pairs in order |\n|---|---|---|---|---|---|---|---|"
    )
    for case, result in results_of("AUTO"):
        layouts, (ours, best) = result["layouts"], result["finalists"]
        by_prediction = [own["seconds"] for own in sorted(layouts, key=lambda own: own["predicted"])]
        in_order = statistics.mean(first < second for first, second in combinations(by_prediction, 2))
        ratios = [first / second for first, second in zip(ours["rounds"], best["rounds"], strict=True)]
        print(
            f"| {case.model} | {case.step['memory'] / 2**20:.0f} | {len(layouts)} | {ours['name']} "
            f"| {result['peak'] / 2**20:.0f} | {best['name']} | {spread(ratios)} | {in_order:.0%} |"
        )


@contextmanager
def _config_of(name):
    from transformers import AutoConfig
    from transformers.models.auto import modeling_auto

    config = AutoConfig.for_model(**planner_published.CONFIGS[name])
    classes = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    config.architectures = [classes[config.model_type]]
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        yield folder


def published(groups=("CALIBRATED", "HELD_OUT")):
    import fsdp_factory
    from fsdp_factory.planner.choice import Choice

    plain = Choice().settings(with_defaults=True)
    for group in groups:
        print(f"| {group} | GPUs | layout | length | published | predicted |\n|---|---|---|---|---|---|")
        for run in getattr(planner_published, group):
            parallel = plain | run.parallel
            ranks = run.ranks // parallel["pp_size"]
            parallel["fsdp_size"] = ranks // parallel["tp_size"]
            parallel["ep_fsdp_size"] = ranks // parallel["ep_size"] if parallel["ep_size"] > 1 else None
            step = {"seq_len": run.length, "batch_size": run.batch_size, "micro_batch": run.micro_batch}
            with _config_of(run.model) as folder:
                model_args = {"model_name_or_path": folder} | (run.model_args or {})
                cluster = {"world_size": run.ranks, "device": "h100", "memory": "1TiB", "optimizer": "adamw"}
                (layout,) = fsdp_factory.plan(
                    model_args, parallel, {"compile": run.compile}, **step, **cluster
                ).layouts
            more = [
                *["compiled"] * run.compile,
                *("LoRA" if isinstance(v, dict) else v for v in (run.model_args or {}).values()),
            ]
            error = layout.tokens_per_second / run.ranks / run.published - 1
            print(
                f"| {run.model}, {run.source} | {run.ranks:,} | {', '.join([str(layout.choice), *more])} "
                f"| {run.length:,} | {run.published:,} | {error:+.0%} |",
                flush=True,
            )


def scale():
    print("| on 512 H100s | layouts | seconds | the first |\n|---|---|---|---|")
    for name, flags in _SEARCHES.items():
        with _config_of(name) as folder:
            command = [sys.executable, "-m", "fsdp_factory", "plan", folder, "--json", "--device=h100"]
            command += ["--world-size=512", "--seq-len=4096", "--batch-size=2048", *flags]
            seconds, found = zip(*(_run(command) for _ in range(2)), strict=True)
        first = found[0][0]
        assert first == found[-1][0], "a search must give the same each time"
        sizes = ", ".join(
            f"{n}={v}" for n, v in first["parallel"].items() if v is True or (type(v) is int and v > 1)
        )
        print(f"| {name} | {len(found[0]):,} | {spread(seconds)} | {sizes} |", flush=True)


def _run(command):
    start = time.perf_counter()
    printed = subprocess.check_output(command, stderr=subprocess.DEVNULL)
    return time.perf_counter() - start, json.loads(printed)["layouts"]


PARTS = {
    "memory": memory,
    "auto": auto,
    "published": published,
    "scale": scale,
    "accelerator": lambda: memory("ON_ONE_ACCELERATOR"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["memory", "auto", "published", "scale"])
    for part in parser.parse_args().parts:
        PARTS[part]()
        print(flush=True)
