"""A step's time and memory with each kernel switch and FP8 recipe, beside plain transformers.

One rank and one process, so that the sides take turns within seconds. All have the same random weights.
"""

import argparse
import math
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from launch import spread
from meters import HighWater, timed
from transformers import AutoConfig, AutoModelForCausalLM

from fsdp_factory import ModelFactory, ParallelEngine
from fsdp_factory.runtime.ranks import join_ranks

NORM, ROTARY, SWIGLU = "use_fused_rmsnorm", "use_fused_rotary_pos_emb", "use_fused_swiglu"
ATTENTION, GROUPED = "use_flash_attn", "moe_grouped_gemm"
RECIPES = ("float8", "float8-rowwise", "mxfp8")


@dataclass(frozen=True)
class Case:
    model_type: str
    switches: tuple[str, ...]
    config: dict[str, Any] = field(default_factory=dict)
    is_padded: bool = False


def cases(tokens: int) -> dict[str, Case]:
    experts = {"num_local_experts": 16, "num_experts_per_tok": 2}
    return {
        "dense": Case("llama", (NORM, ROTARY, SWIGLU)),
        "padded": Case("llama", (ATTENTION,), is_padded=True),
        "window": Case("mistral", (ATTENTION,), {"sliding_window": tokens // 8}),
        "sinks": Case("gpt_oss", (ATTENTION,), experts),
        "experts": Case("mixtral", (GROUPED,), experts),
        "recipes": Case("llama", RECIPES),
    }


def save_model(case: Case, width: int, path: str) -> None:
    head = min(width // 8, 128)
    config = AutoConfig.for_model(
        case.model_type,
        vocab_size=1024,
        hidden_size=width,
        intermediate_size=width // 2 if "num_local_experts" in case.config else 3 * width,
        num_hidden_layers=2,
        head_dim=head,
        num_attention_heads=width // head,
        num_key_value_heads=width // head // 4,
        **case.config,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(path)


def batch_of(case: Case, tokens: int, device: torch.device) -> dict[str, torch.Tensor]:
    ids = torch.randint(1024, (2, tokens), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(tokens) < torch.tensor([[tokens], [tokens // 2 if case.is_padded else tokens]])
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    return {name: tensor.to(device) for name, tensor in batch.items()}


Step = Callable[[dict[str, torch.Tensor]], list[float]]


def peer(path: str, device: torch.device) -> Step:
    model = AutoModelForCausalLM.from_pretrained(path).to(device).train()
    # Weights in bf16 spare it the casts that mixed precision costs us.
    model.to(torch.float32 if device.type == "cpu" else torch.bfloat16)

    def step(batch: dict[str, torch.Tensor]) -> list[float]:
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        model.zero_grad()
        return [loss.item(), norm.item()]

    return step


def ours(path: str, *switches: str) -> Step:
    recipe = next((switch for switch in switches if switch in RECIPES), None)
    model_args = {"model_name_or_path": path, "quant_recipe_name": recipe}
    engine = ParallelEngine.of(
        ModelFactory.create(model_args, None, {s: True for s in switches if s != recipe})
    )

    def step(batch: dict[str, torch.Tensor]) -> list[float]:
        loss, norm = engine.forward_backward([batch]), engine.clip_grad_norm_(1.0)
        engine.model.zero_grad()
        return [loss.item(), norm.item()]

    return step


def measure(name: str, case: Case, args: argparse.Namespace, device: torch.device) -> None:
    with tempfile.TemporaryDirectory() as path:
        save_model(case, args.width, path)
        sides = {"peer": peer(path, device), "none": ours(path)}
        sides |= {switch: ours(path, switch) for switch in case.switches}
        if len(case.switches) > 1 and case.switches != RECIPES:
            sides["all of these"] = ours(path, *case.switches)
    batch = batch_of(case, args.tokens, device)
    tolerance = 1e-3 if device.type == "cpu" and case.switches != RECIPES else 5e-2
    expected = sides["peer"](batch)
    for side, step in sides.items():
        if not all(math.isclose(a, b, rel_tol=tolerance) for a, b in zip(step(batch), expected, strict=True)):
            sys.exit(f"{side} and the peer disagree on the loss or gradient norm of {name}")
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    peaks: dict[str, list[float]] = {side: [] for side in sides}
    for turn in range(args.rounds):
        for side in list(sides)[:: -1 if turn % 2 else 1]:
            memory = HighWater(device)
            seconds[side].append(timed(lambda side=side: sides[side](batch), device)[1])
            peaks[side].append(memory.bytes())
    for side in list(sides)[1:]:
        time = spread([a / b for a, b in zip(seconds["peer"], seconds[side], strict=True)])
        memory_ratio = statistics.median(peaks["peer"]) / statistics.median(peaks[side])
        milliseconds = 1e3 * statistics.median(seconds[side])
        print(f"| {name} | {side} | {milliseconds:.1f} | {time} | {memory_ratio:.2f} |", flush=True)


def main() -> None:
    device = join_ranks()
    is_host = device.type == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048 if is_host else 8192, help="in each of two rows")
    parser.add_argument("--width", type=int, default=256 if is_host else 4096)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--cases", nargs="+", choices=list(cases(0)), default=list(cases(0)))
    args = parser.parse_args()
    print("| Case | Switch | ms | Time, peer / ours (range) | Memory, peer / ours |\n" + "|---" * 5 + "|")
    for name in args.cases:
        measure(name, cases(args.tokens)[name], args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
