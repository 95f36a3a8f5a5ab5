"""A step of the real SmolLM2 on two stages, beside one rank and beside FSDP on the same two ranks.

Each rank has one thread, as it would have one device. The step has eight micro-batches, and its update.
"""

import argparse
import json
import os
import statistics
import sys
from pathlib import Path

from launch import on_ranks, spread

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIDES = {
    "one rank": (1, {}),
    "1f1b": (2, {"pp_size": 2}),
    "interleaved": (2, {"pp_size": 2, "pp_schedule": "interleaved"}),
    "fsdp": (2, {}),
}
MICRO_BATCHES = 8


def work(side: str, tokens: str, output: str) -> None:
    import torch
    from meters import timed

    from fsdp_factory import ModelFactory, ParallelEngine

    engine = ParallelEngine.of(ModelFactory.create(MODEL, SIDES[side][1] | {"param_dtype": "fp32"}))
    optimizer = engine.optimizer("adamw", lr=0.0)
    rows = torch.randint(
        1000, 20000, (MICRO_BATCHES, 1, int(tokens)), generator=torch.Generator().manual_seed(0)
    )
    batches = [{"input_ids": own, "labels": own} for own in rows[engine.dp_rank :: engine.dp_size]]

    def step(batches):
        found = [engine.forward_backward(batches).item(), engine.clip_grad_norm_(1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
        return found

    step(batches[:3])  # enough to fill the pipeline, and so to reach the peak of memory
    numbers, seconds = timed(lambda: step(batches), engine.device)
    if os.environ["RANK"] == "0":
        Path(output).write_text(json.dumps({"seconds": seconds, "numbers": numbers}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--sides", nargs="+", choices=list(SIDES)[1:], default=["1f1b"])
    args = parser.parse_args()
    runs = {side: [] for side in ("one rank", *args.sides)}
    for turn in range(args.rounds):
        for side in list(runs)[:: (-1) ** turn]:
            runs[side].append(
                on_ranks(SIDES[side][0], "pipeline.py", "--rank", side, args.tokens, OMP_NUM_THREADS="1")
            )
    print("| Layout | Seconds | One rank's / these (range) |\n|---|---|---|")
    for side, own in runs.items():
        pairs = list(zip(runs["one rank"], own, strict=True))
        if any(
            abs(x / y - 1) > 1e-3 for a, b in pairs for x, y in zip(a["numbers"], b["numbers"], strict=True)
        ):
            sys.exit(f"{side} and one rank disagree on the loss or gradient norm")
        seconds = statistics.median(run["seconds"] for run in own)
        print(f"| {side} | {seconds:.1f} | {spread([a['seconds'] / b['seconds'] for a, b in pairs])} |")


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--rank"] else main()
