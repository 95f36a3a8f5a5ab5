"""What must hold on a device, beside parity."""

import functools
import importlib.util
import time
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from fsdp_factory import ParallelEngine
from fsdp_factory.toolkit.verify.kernels import check_kernels
from .bench import Bench, Cases, verdict
from .parity import TOLERANCES, batches, closeness, step, tiny
from .results import Row

_FP32 = {"param_dtype": "fp32"}


def kernels(bench: Bench) -> Cases:
    def check() -> Row:
        results = list(check_kernels(bench.device))
        failed = [f"{result.case} in {result.dtype}" for result in results if result.status == "FAILED"]
        skipped = [f"{result.case} {result.detail}" for result in results if result.status == "skipped"]
        words = {"error": "; ".join(failed), "needs": "; ".join(skipped)}
        return verdict(not failed, ops=list(map(asdict, results)), **words)

    return {"verify --kernels": check}


def life_cycle(bench: Bench) -> Cases:
    checks = {"recomputed dropout": _dropout, "resuming": _resuming, "export": _export, "generate": _generate}
    return {name: functools.partial(check, bench) for name, check in checks.items()}


def eight_bits(bench: Bench) -> Cases:
    recipes = ("float8", "float8-rowwise", "mxfp8")
    return {f"FP8 gather, {recipe}": functools.partial(_gather, bench, recipe) for recipe in recipes}


def failing(bench: Bench) -> Cases:
    def fail() -> Row:
        """The driver times how long rank 0 takes to end, while the other waits for it in a collective."""
        engine = _engine(bench)
        _step(bench, engine)
        if dist.get_rank() == 0:
            bench.results.write([row | {"raised_at": time.time()} for row in bench.results.read()])
            raise MemoryError("on purpose")
        try:
            _step(bench, engine)
        finally:
            time.sleep(3600)  # so that only rank 0 can end the job
        raise AssertionError

    return {"a rank that fails alone": fail}


def _engine(bench: Bench, parallel: Row = _FP32, model: str = "dense", **model_args: Any) -> ParallelEngine:
    return bench.engine(tiny(bench, model), parallel, **model_args)


def _step(bench: Bench, engine: ParallelEngine) -> dict[str, torch.Tensor]:
    return step(engine, batches(bench, engine.dp_size)[engine.dp_rank])


def _weights(engine: ParallelEngine) -> dict[str, torch.Tensor]:
    return {name: engine.full_tensor(name).cpu() for name, _ in engine.model.named_parameters()}


def _dropout(bench: Bench) -> Row:
    def with_dropout(parallel: Row) -> dict[str, torch.Tensor]:
        engine = _engine(bench, _FP32 | parallel, config_overrides={"attention_dropout": 0.2})
        torch.manual_seed(0)
        return _step(bench, engine)

    recomputed = with_dropout({"recompute": True, "recompute_modules": ["*.self_attn"]})
    return closeness(recomputed, with_dropout({}), TOLERANCES["fp32"])


def _resuming(bench: Bench) -> Row:
    """A save in the background, loaded into another layout, leads to the same next weights."""

    def run(parallel: Row, resumes: bool) -> dict[str, torch.Tensor]:
        engine = _engine(bench, _FP32 | parallel, "experts")
        # A large eps, or Adam would turn the rounding of tiny gradients into whole steps.
        optimizer = torch.optim.AdamW(engine.model.parameters(), lr=0.1, eps=1e-2)

        def update() -> None:
            engine.forward_backward(batches(bench, 1)[0])
            optimizer.step()
            optimizer.zero_grad()

        if resumes:
            engine.load_checkpoint(bench.scratch("checkpoint"), optimizer)
            update()
        else:
            update()
            saving = engine.save_checkpoint(bench.scratch("checkpoint"), optimizer, asynchronous=True)
            update()
            saving.result()
        return _weights(engine)

    expected = run({"ep_size": 2}, resumes=False)
    return closeness(run({"tp_size": 2}, resumes=True), expected, TOLERANCES["fp32"])


def _export(bench: Bench) -> Row:
    _engine(bench, _FP32 | {"ep_size": 2}, "experts").model.save_pretrained(bench.scratch("exported"))
    paths = bench.scratch("exported"), tiny(bench, "experts")
    return closeness(
        *(AutoModelForCausalLM.from_pretrained(p, dtype=torch.float32).state_dict() for p in paths), 0
    )


def _generate(bench: Bench) -> Row:
    """The ranks ask for unequally many tokens."""
    plain = AutoModelForCausalLM.from_pretrained(tiny(bench, "dense"), dtype=torch.float32)
    options = {
        "max_new_tokens": 4 + 3 * dist.get_rank(),
        "do_sample": False,
        "cache_implementation": "static",
    }
    prompt = torch.arange(3, 12)[None] + dist.get_rank()
    actual, expected = (
        {"tokens": model.generate(prompt, **options).cpu().float()}
        for model in (_engine(bench).model.eval(), plain)
    )
    return closeness(actual, expected, 0)


def _gather(bench: Bench, recipe: str) -> Row:
    """Weights that travel in FP8 give the numbers of those that are quantized where they arrive."""
    if bench.device.type == "cuda" and not importlib.util.find_spec("torchao"):
        return {"status": "skipped", "needs": "needs torchao"}
    options = {"parallel": {"param_dtype": "bf16"}, "quant_recipe_name": recipe}
    actual, expected = (
        _step(bench, _engine(bench, enable_fsdp_low_precision_all_gather=gathers, **options))
        for gathers in (True, False)
    )
    return closeness(actual, expected, 2**-7)  # attention's backward adds atomically, in bf16
