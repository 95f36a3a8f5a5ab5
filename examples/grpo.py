"""Reinforcement learning with GRPO: a small model learns to answer sums correctly, and then to stop.

    torchrun --standalone --nproc-per-node 2 examples/grpo.py

It takes a few minutes on two cores. Any layout works, such as `--parallel.cp_size 2`.
"""

import argparse
import random
import re
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from finetune import positive
from transformers import AutoTokenizer

from fsdp_factory import ModelFactory, ParallelEngine, PlanError, load_arguments

DEFAULTS = ["--model.model_name_or_path", "HuggingFaceTB/SmolLM2-135M-Instruct"]
DEFAULTS += ["--optimization.share_prefixes", "true"]  # a question is computed once for all its answers
PROMPTS, GROUP, NEW_TOKENS = 2, 8, 10
"""For each data rank and step: questions, answers to each, and an answer's most tokens."""
UPDATES, CLIP, KL_WEIGHT = 2, 0.2, 0.02


def reward(answer: str, total: int, has_ended: bool) -> float:
    is_right = re.findall(r"\d+", answer)[-1:] == [str(total)]
    return 0.5 * is_right + 0.5 * (is_right and has_ended)


def rollouts(model, tokenizer, draw: random.Random) -> tuple[dict[str, torch.Tensor], torch.Tensor, str]:
    """A batch whose labels are the sampled tokens, each row's reward, and one row as text."""
    sums = [pair for _ in range(PROMPTS) for pair in [(draw.randint(1, 9), draw.randint(1, 9))] * GROUP]
    texts = [f"<|im_start|>user\nWhat is {a} + {b}?<|im_end|>\n<|im_start|>assistant\n" for a, b in sums]
    prompts = tokenizer(texts, return_tensors="pt", padding=True, padding_side="left")
    tokens = model.generate(**prompts, max_new_tokens=NEW_TOKENS, do_sample=True, top_k=0).cpu()
    answers = tokens[:, prompts.input_ids.shape[1] :]
    is_end = answers == tokenizer.eos_token_id
    is_sampled = is_end.cumsum(1) - is_end.long() == 0
    decoded = tokenizer.batch_decode(answers, skip_special_tokens=True)
    rewards = torch.tensor(list(map(reward, decoded, map(sum, sums), is_end.any(1).tolist())))
    groups = rewards.view(PROMPTS, GROUP)
    batch = {
        "input_ids": tokens,
        "attention_mask": torch.cat([prompts.attention_mask, is_sampled], 1),
        "labels": torch.cat([torch.full_like(prompts.input_ids, -100), answers.where(is_sampled, -100)], 1),
        "advantages": (
            (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
        ).flatten(),
    }
    return batch, rewards, "{} + {}: {!r}".format(*sums[0], decoded[0])


def grpo_loss(scores, batch) -> torch.Tensor:
    ratio, advantages = (scores.logprobs - batch["old_logprobs"]).exp(), batch["advantages"][:, None]
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    drift = batch["reference_logprobs"] - scores.logprobs
    return ((KL_WEIGHT * (drift.exp() - drift - 1) - gain) * scores.mask).sum() / scores.num_tokens


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--output", type=Path, default=Path("out-grpo"))
    parser.add_argument("--steps", type=positive, default=12)
    flags, overrides = parser.parse_known_args()
    args = load_arguments(None, DEFAULTS + overrides)

    model = ModelFactory.create(*args).eval()  # dropout would make the two log-probabilities differ
    engine = ParallelEngine.of(model)
    reference = ParallelEngine.of(engine.frozen_copy())
    tokenizer = AutoTokenizer.from_pretrained(args.model.model_name_or_path)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, weight_decay=0)
    draw = random.Random(engine.dp_rank)
    torch.manual_seed(engine.dp_rank)

    for step in range(1, flags.steps + 1):
        start = time.perf_counter()
        batch, rewards, sample = rollouts(model, tokenizer, draw)
        batch["old_logprobs"] = engine.token_logprobs(batch).logprobs
        batch["reference_logprobs"] = reference.token_logprobs(batch).logprobs
        for _ in range(UPDATES):
            engine.forward_backward([batch], loss_fn=grpo_loss)
            engine.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
        dist.all_reduce(mean := rewards.mean().to(engine.device) / dist.get_world_size())
        if dist.get_rank() == 0:
            seconds = time.perf_counter() - start
            print(f"step {step}/{flags.steps}: reward {mean:.2f}, {seconds:.0f} s, {sample}", flush=True)
    model.save_pretrained(flags.output)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(flags.output)


if __name__ == "__main__":
    try:
        main()
    except PlanError as error:
        sys.exit(f"error: {error}")
