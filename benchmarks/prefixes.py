"""A step on eight answers to one prompt, with and without `share_prefixes`, and on rows that share nothing.

One process, on the real SmolLM2. The peers are plain transformers, and this package without the switch.
"""

import argparse
import sys
import time

import torch
import transformers
from launch import spread
from tensor_peak import TensorPeak

from fsdp_factory import ModelFactory, ParallelEngine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def batches(rows: int, prompt: int, answer: int) -> dict[str, dict[str, torch.Tensor]]:
    tokens = torch.randint(1000, 20000, (rows, prompt + answer), generator=torch.Generator().manual_seed(0))
    tokens[:, 0] = 1  # as a tokenizer begins each row
    shared = torch.cat([tokens[:1, :prompt].expand(rows, -1), tokens[:, prompt:]], 1)
    is_answer = torch.arange(prompt + answer) >= prompt
    # Shorter rows make whatever the search costs a larger share, and allow more rounds.
    cases = {"one prompt": shared, "nothing shared": tokens[:, :: rows // 2].contiguous()}
    targets = {"one prompt": is_answer, "nothing shared": is_answer[:: rows // 2]}
    return {name: {"input_ids": own, "labels": own.where(targets[name], -100)} for name, own in cases.items()}


def step_of(side: str):
    if side == "transformers":
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    else:
        model = ModelFactory.create(MODEL, {"param_dtype": "fp32"}, {"share_prefixes": side == "shared"})

    def step(batch):
        if side == "transformers":
            (loss := model(**batch, use_cache=False).loss).backward()
            norm = torch.stack([own.grad.double().norm() for own in model.parameters()]).norm()
        else:
            engine = ParallelEngine.of(model)
            loss, norm = engine.forward_backward([batch]), engine.clip_grad_norm_(torch.inf)
        model.zero_grad()
        return torch.tensor([loss.item(), norm.item()])

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    steps = {side: step_of(side) for side in ("shared", "separate", "transformers")}
    print("| Batch | Side | Seconds | Time / ours (range) | Peak MB |\n" + "|---" * 5 + "|")
    for case, batch in batches(8, 512, 64).items():
        sides, peaks, results = list(steps)[: 3 if case == "one prompt" else 2], {}, {}
        for side in sides:
            with TensorPeak() as meter:
                results[side] = steps[side](batch)
            peaks[side] = meter.peak
            if not results[side].allclose(results["shared"], rtol=1e-3):
                sys.exit(f"{side} and shared disagree on the loss or gradient norm: {results}")
        seconds = {side: [] for side in sides}
        for turn in range(args.rounds * (1 if case == "one prompt" else 3)):
            for side in sides[:: (-1) ** turn]:
                start = time.perf_counter()
                steps[side](batch)
                seconds[side].append(time.perf_counter() - start)
        for side in sides:
            ratios = spread([own / ours for own, ours in zip(seconds[side], seconds["shared"], strict=True)])
            print(
                f"| {case} | {side} | {spread(seconds[side])} | {ratios} | {peaks[side] / 1e6:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
