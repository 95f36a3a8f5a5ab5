"""The time of a generated token on two ranks, beside a plain model that each rank holds whole."""

import argparse
import functools
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from cases import SMOLLM
from launch import HEADER, on_ranks, row
from meters import timed
from transformers import AutoModelForCausalLM

from fsdp_factory import ModelFactory, ParallelEngine

TOKENS = 64


def on_rank(rounds: int, output: Path) -> None:
    """The first token bears the gather. The sides take turns, and must give the same tokens."""
    ours = ModelFactory.create(SMOLLM, {"param_dtype": "fp32"}).eval()
    device = ParallelEngine.of(ours).device
    sides = {
        "ours": ours,
        "peer": AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).to(device),
    }
    prompt = torch.arange(100, 116, device=device)[None] + dist.get_rank()

    def generate(name: str, count: int) -> tuple[torch.Tensor, float]:
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
        return timed(functools.partial(sides[name].generate, prompt, **options), device)

    times: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    for turn in range(1 + rounds):
        tokens = {}
        for name in list(sides)[:: 1 if turn % 2 else -1]:
            (_, first), (tokens[name], whole) = generate(name, 1), generate(name, 1 + TOKENS)
            times[name] += [(1e3 * first, 1e3 * (whole - first) / TOKENS)] if turn else []
        assert tokens["ours"].equal(tokens["peer"]), "the sides gave other tokens"
    if dist.get_rank() == 0:
        output.write_text(json.dumps(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    times = on_ranks(2, Path(__file__).name, "on-rank", parser.parse_args().rounds)
    print(HEADER)
    for index, name in enumerate(("the first token", f"each of {TOKENS} more")):
        print(row(name, "ms", *([own[index] for own in times[side]] for side in ("ours", "peer"))))


if __name__ == "__main__":
    if sys.argv[1:2] == ["on-rank"]:
        on_rank(int(sys.argv[2]), Path(sys.argv[3]))
    else:
        main()
