"""Tokens per second, MFU and peak memory on one device, beside plain transformers and Liger.

All sides load the same weights, keep what they train in fp32, compute in bf16, clip, and use fused AdamW.
They run one after another, since no device holds them all.
"""

import functools
import importlib.util
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModelForCausalLM

from fsdp_factory.models.structure import is_experts, projection_names
from fsdp_factory.parallel.fsdp.shards import local
from fsdp_factory.runtime.timing import matmul_flops
from .bench import Bench, Cases, verdict
from .profiling import profile
from .results import Row
from .workloads import LLAMA_1B, LLAMA_8B, QWEN3_30B, Batch, Target, Workload, packed, padded, plain

PEAKS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "B200": 2250e12,
}
"""Dense bf16, from the data sheets. Other devices get what a large matmul reaches."""
LORA = {"r": 8, "lora_alpha": 32, "target_modules": "all-linear"}
_NONE, _TUNED = {"optimization_level": 0}, {"compile": True}
OURS = {
    "default": ({}, {}),
    "no switches": (_NONE, {}),
    "no switches, no cuDNN": (_NONE, {}),
    "tuned": (_TUNED, {}),
    "tuned, float8": (_TUNED, {"quant_recipe_name": "float8"}),
}
NEMO_AUTOMODEL = 12_473
"""Tokens per second on one H100, as its performance summary has them."""
WORKLOADS = {
    "dense": [
        Workload(
            "Llama 1B",
            LLAMA_1B,
            plain,
            ("transformers", "default", "no switches", "tuned", "tuned, float8", "Liger"),
            (Target("tuned", "Liger", 1.15),),
        )
    ],
    "uneven": [
        Workload(
            "padded", LLAMA_1B, padded, ("transformers", "default", "no switches", "no switches, no cuDNN")
        ),
        Workload("packed", LLAMA_1B, packed, ("transformers", "default")),
        Workload("packed, padded", LLAMA_1B, functools.partial(packed, padding=30), ("default",)),
    ],
    "experts": [
        Workload(
            "Qwen3 30B x 4",
            QWEN3_30B,
            plain,
            ("transformers", "default", "no switches", "tuned"),
            (Target("tuned", "transformers", 1.3),),
        )
    ],
    "lora": [
        Workload(
            "Llama 8B, LoRA",
            LLAMA_8B,
            plain,
            ("default", "tuned", "tuned, float8"),
            (Target("tuned", NEMO_AUTOMODEL, 1.0), Target("tuned, float8", "tuned", 1.2)),
            has_adapter=True,
        )
    ],
}
_WARM_STEPS, _NEW_TOKENS = 2, 16


@dataclass(frozen=True)
class Side:
    model: Any
    passes: Callable[[Batch], Tensor]
    """Forward, backward and clipping. Returns the loss."""

    def fingerprint(self) -> list[float]:
        """Some of the first block's gradient, on which all blocks bear. A random model's loss says little."""
        trained = [p for name, p in self.model.named_parameters() if "layers.0.self_attn.v_proj" in name]
        return local(trained[-1].grad).flatten()[:256].tolist()


def cases(workloads: Sequence[Workload], bench: Bench) -> Cases:
    found = Cases()
    for workload in (own.small() if bench.is_small else own for own in workloads):
        for side in workload.sides:
            found[f"{workload.name}: {side}"] = functools.partial(_measure, bench, workload, side)
        for target in workload.targets:
            name = f"{workload.name}: {target.side} beside {target.peer}"
            found[name] = functools.partial(_beside_target, bench, workload, target)
    return found


def _beside_target(bench: Bench, workload: Workload, target: Target) -> Row:
    """Above 1 we are ahead. A target that is missed is a figure, and no failure."""
    rows = {row["case"]: row for row in bench.results.read() if row["status"] == "ok"}
    ours, peer = (rows.get(f"{workload.name}: {side}") for side in target[:2])
    peer = {"tokens_per_second": target.peer} if isinstance(target.peer, int) else peer
    if not (ours and peer):
        return {"status": "skipped", "needs": "needs both sides"}
    row = {"speedup": ours["tokens_per_second"] / peer["tokens_per_second"], "target": target.speedup}
    if "peak_gib" in peer:
        row["peer_memory_over_ours"] = peer["peak_gib"] / ours["peak_gib"]
    return verdict(True, **row)


def _unmet(bench: Bench, workload: Workload, side: str) -> str | None:
    is_cuda = bench.device.type == "cuda"
    if not is_cuda and (side == "Liger" or "cuDNN" in side):
        return "CUDA"
    packages = {
        "liger_kernel": side == "Liger",
        "peft": workload.has_adapter,
        "torchao": is_cuda and "float8" in side,
    }
    return next(
        (name for name, used in packages.items() if used and not importlib.util.find_spec(name)), None
    )


def _measure(bench: Bench, workload: Workload, name: str) -> Row:
    if unmet := _unmet(bench, workload, name):
        return {"status": "skipped", "needs": f"needs {unmet}"}
    path, batches = bench.model(workload.folder, workload.config), workload.batches()
    memory = None if bench.is_small else torch.get_device_module(bench.device)
    torch.compiler.reset()
    if memory:
        memory.empty_cache()
        memory.reset_peak_memory_stats()
    left_over = memory.memory_allocated() if memory else 0
    side = (_ours if name in OURS else _peer)(bench, workload, path, name)
    optimizer = torch.optim.AdamW((p for p in side.model.parameters() if p.requires_grad), 1e-5, fused=True)

    fingerprint: list[float] = []

    def step(batch: Batch) -> Tensor:
        loss = side.passes(batch)
        if not fingerprint:
            fingerprint.extend(side.fingerprint())
        optimizer.step()
        optimizer.zero_grad()
        return loss

    with ExitStack() as stack:
        if "cuDNN" in name:
            stack.callback(torch.backends.cuda.enable_cudnn_sdp, True)
            torch.backends.cuda.enable_cudnn_sdp(False)
        steps = [_timed(bench, functools.partial(step, batch)) for batch in batches]
    timed, seconds = batches[_WARM_STEPS:], [own for _, own in steps[_WARM_STEPS:]]
    row = {
        "tokens_per_second": sum(map(workload.tokens_in, timed)) / sum(seconds),
        "mfu": sum(map(workload.flops_of, timed)) / sum(seconds) / _peak_flops(bench.device),
        "mean_ms": 1e3 * statistics.mean(seconds),
        "best_ms": 1e3 * min(seconds),
        "worst_ms": 1e3 * max(seconds),
        "first_step_seconds": steps[0][1],
        "peak_tflops": round(_peak_flops(bench.device) / 1e12),
        "fingerprint": fingerprint,
        "losses": [float(loss) for loss, _ in steps],
    }
    if memory:
        row["peak_gib"] = (memory.max_memory_allocated() - left_over) / 2**30
    if name == "tuned" and not workload.has_adapter:
        row |= profile(
            functools.partial(step, batches[-1]), bench.device, bench.out / f"{bench.part}.trace.json.gz"
        )
    if name == "default" and workload.has_adapter:
        row["ms_per_generated_token"] = _generating(bench, side.model.eval())
    return _against_the_first_side(bench, workload, name, row)


def _against_the_first_side(bench: Bench, workload: Workload, name: str, row: Row) -> Row:
    """A time counts only if the work is the same. Unrelated gradients would be 1.4 apart."""
    if name == workload.sides[0]:
        return verdict(all(map(math.isfinite, row["losses"])), **row)
    first = next(
        own for own in bench.results.read() if own["case"] == f"{workload.name}: {workload.sides[0]}"
    )
    if "losses" not in first:
        return verdict(False, **row, error=f"{first['case']} left nothing to compare with")
    distance = math.dist(row["fingerprint"], first["fingerprint"]) / math.hypot(*first["fingerprint"])
    slack, pairs = 2 if "float8" in name else 1, zip(row["losses"], first["losses"], strict=True)
    row |= {"gradient_distance": distance, "speedup_over_first_side": first["mean_ms"] / row["mean_ms"]}
    if distance < 0.3 * slack and all(math.isclose(a, b, rel_tol=5e-3 * slack) for a, b in pairs):
        return verdict(True, **row)
    return verdict(False, **row, error=f"its gradient or losses are not those of {first['case']}")


def _ours(bench: Bench, workload: Workload, path: Path, name: str) -> Side:
    optimization, model_args = OURS[name]
    model_args = model_args | {
        "pack": workload.is_packed,
        "peft_config": LORA if workload.has_adapter else None,
    }
    # On one device a gather is only a cast. With frozen weights, keeping it would double their memory.
    reshards = workload.has_adapter or "tuned" not in name
    engine = bench.engine(
        path, {"param_dtype": "bf16", "reshard_after_forward": reshards}, optimization, **model_args
    )

    def passes(batch: Batch) -> Tensor:
        loss = engine.forward_backward([batch])
        engine.clip_grad_norm_(1.0)
        return loss

    return Side(engine.model, passes)


class _InBf16(torch.nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.bfloat16()


def _peer(bench: Bench, workload: Workload, path: Path, name: str) -> Side:
    loader = AutoModelForCausalLM
    if name == "Liger":  # it patches transformers, so it is the last of its process
        loader = importlib.import_module("liger_kernel.transformers").AutoLigerKernelForCausalLM
    model = loader.from_pretrained(str(path), dtype=torch.bfloat16).to(bench.device).float().train()
    for experts in filter(is_experts, list(model.modules())):  # autocast does not reach their grouped GEMM
        for leaf in projection_names(experts):
            register_parametrization(experts, leaf, _InBf16(), unsafe=True)

    def passes(batch: Batch) -> Tensor:
        with torch.autocast(bench.device.type, torch.bfloat16):
            loss = model(**{key: rows.to(bench.device) for key, rows in batch.items()}, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return loss.detach()

    return Side(model, passes)


def _generating(bench: Bench, model: Any) -> float:
    def seconds(count: int) -> float:
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
        return _timed(bench, lambda: model.generate(input_ids=torch.arange(3, 35)[None], **options))[1]

    _, first, more = map(seconds, (2, 1, 1 + _NEW_TOKENS))
    return 1e3 * (more - first) / _NEW_TOKENS


def _timed(bench: Bench, work: Callable[[], Any]) -> tuple[Any, float]:
    start, result = time.perf_counter(), work()
    torch.get_device_module(bench.device).synchronize()
    return result, time.perf_counter() - start


@functools.cache
def _peak_flops(device: torch.device) -> float:
    name = torch.cuda.get_device_name() if device.type == "cuda" else ""
    return next((peak for chip, peak in PEAKS.items() if chip in name), 0) or matmul_flops(
        device, torch.bfloat16
    )
