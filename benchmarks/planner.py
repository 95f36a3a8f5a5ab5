"""How near the planner's memory and ranking come to real runs, and how long it takes on a 671B model."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import combinations

import planner_cases
from launch import on_ranks, spread

_STATE = ("weights", "gradients", "optimizer")
_ONE_LAYOUT = {
    "fsdp_size": 512,
    "tp_size": 2,
    "cp_size": 1,
    "ep_size": 64,
    "ep_fsdp_size": 16,
    "recompute": True,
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
        state = "exact" if all(measured[name] == predicted[name] for name in _STATE) else "WRONG"
        batch = f"{case.rows} x {case.length}" + (f", {case.micro_batches} times" * (case.micro_batches > 1))
        words = [f"{name}={value}" for name, value in case.parallel.items()] + ["LoRA"] * bool(
            case.model_args
        )
        print(
            f"| {case.model} | {case.ranks} | {batch} | {', '.join(words)} | {state} "
            f"| {measured['peak'] / 2**20:.1f} | {predicted['peak'] / measured['peak'] - 1:+.1%} |"
        )


def ranking():
    print(
        "| model | ranks | layouts | pairs in order | the pick's speed / the fastest's "
        "| predicted / measured speed |\n|---|---|---|---|---|---|"
    )
    for case, layouts in results_of("TIME"):
        measured = [layout["measured"] for layout in layouts]  # in the predicted order
        in_order = statistics.mean(first > second for first, second in combinations(measured, 2))
        ratios = [layout["predicted"] / layout["measured"] for layout in layouts]
        print(
            f"| {case.model} | {case.ranks} | {len(layouts)} | {in_order:.0%} "
            f"| {measured[0] / max(measured):.2f} | {spread(ratios)} |"
        )


def scale():
    from transformers import DeepseekV3Config

    print("| DeepSeek-V3 on 1,024 ranks | layouts | seconds | peak GiB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"]).save_pretrained(folder)
        command = [sys.executable, "-m", "fsdp_factory", "plan", folder, "--json", "--device=h100"]
        command += ["--world-size=1024", "--seq-len=4096"]
        for name, given in (("all sizes open", {}), ("one layout", _ONE_LAYOUT)):
            flags = [f"--parallel.{field}={value}" for field, value in given.items()]
            seconds, peaks, counts = zip(*(_run([*command, *flags]) for _ in range(3)), strict=True)
            print(f"| {name} | {counts[0]:,} | {spread(seconds)} | {max(peaks) / 2**30:.2f} |")


def _run(command):
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        printed = process.stdout.read()
        peak = os.wait4(process.pid, 0)[2].ru_maxrss * 1024
    return time.perf_counter() - start, peak, len(json.loads(printed)["layouts"])


PARTS = {
    "memory": memory,
    "ranking": ranking,
    "scale": scale,
    "accelerator": lambda: memory("ON_ONE_ACCELERATOR"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["memory", "ranking", "scale"])
    for part in parser.parse_args().parts:
        PARTS[part]()
        print(flush=True)
