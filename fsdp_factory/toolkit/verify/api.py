"""From arguments to a verdict. They change as little as a comparison in fp32 on this machine needs."""

import itertools
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.errors import PlanError, Problems, did_you_mean
from fsdp_factory.cluster.host import available_memory
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.config.sizes import Grid, Sizes, divisors
from fsdp_factory.engine.defaults import plan_for
from fsdp_factory.models.adapters.inject import adapt
from fsdp_factory.models.adapters.wrappers import inner_model
from fsdp_factory.models.copies import weightless_copy
from fsdp_factory.models.hf_files.hub import ModelSource
from fsdp_factory.models.loader import build_skeleton
from fsdp_factory.parallel.layout import resolve_layout
from fsdp_factory.parallel.pipeline.resolve import STAGES_A_RANK
from fsdp_factory.parallel.selection import select
from fsdp_factory.planner.auto import is_settled
from fsdp_factory.runtime.backends import BACKENDS
from fsdp_factory.runtime.workers.pool import WorkerPool
from .batches import MakeBatch
from .model_under_test import ModelUnderTest
from .result import Verification
from .trial import TOLERANCE, Trial


def comparable(args: Arguments, notes: list[str]) -> Arguments:
    model: dict[str, Any] = {}
    parallel: dict[str, Any] = {"param_dtype": "fp32", "reduce_dtype": "fp32", "auto": None}
    if args.parallel.auto and not is_settled(args):
        raise PlanError(
            "verify checks one layout, and auto leaves it open. Verify the file that `fsdp-factory plan "
            "--out` or engine.auto.save writes."
        )
    if {args.parallel.param_dtype, args.parallel.reduce_dtype} - {None, "fp32"}:
        notes.append("In fp32: 16 bits round too coarsely to show a fault.")
    if args.model.quantize_frozen:
        model["quantize_frozen"] = None
        notes.append("Without quantize_frozen, which plain transformers does not have.")
    if args.model.quant_recipe_name not in (None, "none"):
        fields = type(args.model).model_fields
        model |= {name: field.default for name, field in fields.items() if name.startswith("quant_")}
        notes.append(f"Without {args.model.quant_recipe_name}, whose ops `verify --kernels` checks.")
    if "flash" in (args.model.attn_implementation or ""):
        model["attn_implementation"] = None
        notes.append(f"Without {args.model.attn_implementation}, which has no fp32.")
    if args.parallel.ep_dispatcher == "mc2":
        parallel["ep_dispatcher"] = "fused"
        notes.append("With the fused dispatcher: mc2 needs an NPU and 16 bits.")
    return args._replace(
        model=args.model.model_copy(update=model), parallel=args.parallel.model_copy(update=parallel)
    )


def with_sizes(args: Arguments, sizes: Sizes) -> Arguments:
    changes = {"tp_size": sizes.tp, "cp_size": sizes.cp, "fsdp_size": sizes.dense.shards, "pp_size": sizes.pp}
    if sizes.experts:
        changes |= {"ep_size": sizes.experts.degree, "ep_fsdp_size": sizes.experts.shards}
    return args._replace(parallel=args.parallel.model_copy(update=changes))


def without_lost_patterns(section: Any, tiny: nn.Module, notes: list[str]) -> Any:
    """A pattern may name only layers that shrinking has taken away."""
    changes = {}
    for name, patterns in section:
        if name.endswith(("_modules", "wise")) and patterns:
            kept = [pattern for pattern in patterns if select(tiny, pattern)]
            if lost := [pattern for pattern in patterns if pattern not in kept]:
                changes[name] = kept or None
                notes.append(f"In {name}, nothing in the shrunk model matches {', '.join(lost)}.")
    return section.model_copy(update=changes)


def axes_of(sizes: Sizes) -> dict[str, int]:
    dense, experts = sizes.dense, sizes.experts or Grid(1, 1)
    return {
        "ranks": sizes.world,
        "dp": sizes.dp,
        "fsdp": dense.shards,
        "replicas": dense.replicas,
        "tp": sizes.tp,
        "cp": sizes.cp,
        "ep": experts.degree,
        "ep_fsdp": experts.shards,
        "ep_replicas": experts.replicas,
    } | ({"pp": sizes.pp} if sizes.pp > 1 else {})


def scaled_down(sizes: Sizes, most_ranks: int) -> Sizes:
    """The layout itself if it has no more ranks than that, and otherwise its smallest likeness."""
    if sizes.world <= most_ranks:
        return sizes
    wanted, pp = axes_of(sizes), min(sizes.pp, 2)
    for world in range(1, sizes.dense.world + (pp < sizes.pp)):
        # Divisors of the real sizes divide whatever those did.
        for tp, ep in itertools.product(*(divisors(math.gcd(wanted[axis], world)) for axis in ("tp", "ep"))):
            for cp, shards, expert_shards in itertools.product(
                divisors(world // tp), divisors(world // tp), divisors(world // ep)
            ):
                experts = Grid(world // ep // expert_shards, expert_shards, ep) if ep > 1 else None
                small = Sizes(Grid(world // tp // shards, shards, tp), experts, cp, pp)
                if all((size > 1) == (wanted[axis] > 1) for axis, size in axes_of(small).items()):
                    return small
    return sizes


_BYTES_A_RANK = 600 * 2**20
"""With torch and transformers imported."""
_BYTES_A_PARAMETER = 20
"""Weights and gradients in one process and on the ranks, and the export."""


def verify(
    model_args: object,
    parallel_args: object = None,
    optimization_args: object = None,
    *,
    nproc: int = 2,
    full: bool = False,
    device: str = "cpu",
    max_ranks: int | None = None,
    make_batch: MakeBatch | None = None,
    setup: Callable[[], object] | None = None,
    tolerance: float = TOLERANCE,
    timeout: float = 600,
) -> Verification:
    """Trains on `nproc` ranks that it starts itself, and compares with plain transformers in one process.

    The first three are the arguments of `create`; `model_args` may be just a name or folder. Unless `full`,
    the model is shrunk and gets random weights. A layout of more than `max_ranks` is scaled down.
    `make_batch(index)` gives a micro-batch of your own, and `setup()` runs on each rank before `create`.
    What `create` would refuse raises its `PlanError`.
    """
    given = Arguments.parse(model_args, parallel_args, optimization_args)
    _check_options(nproc, max_ranks, device, tolerance, timeout)
    notes: list[str] = []
    args = comparable(given, notes)
    with undisturbed(), tempfile.TemporaryDirectory(prefix="fsdp-factory-verify-") as name:
        folder, real = Path(name), build_skeleton(args.model, ModelSource(args.model))
        wanted = _resolve(weightless_copy(real), args, nproc, device)
        sizes = _fit(wanted, real if full else None, device, max_ranks)
        if sizes != wanted:
            axes = ", ".join(f"{axis} {size}" for axis, size in axes_of(wanted).items() if size > 1)
            notes.append(f"Scaled down to fit this machine, with every axis kept, from {axes}.")
        with WorkerPool(sizes.world, device, timeout) as pool:
            subject = ModelUnderTest(args.model, real)
            if not full:
                degree = (sizes.tp, sizes.experts.degree if sizes.experts else 1)
                stages = sizes.pp * (STAGES_A_RANK if args.parallel.pp_schedule == "interleaved" else 1)
                subject = ModelUnderTest.shrunk(
                    args.model, real, degree, make_batch, folder / "model", stages
                )
                subject = replace(subject, args=without_lost_patterns(subject.args, subject.skeleton, notes))
                args = args._replace(parallel=without_lost_patterns(args.parallel, subject.skeleton, notes))
            if args.parallel.pp_cuts and not (full and sizes.pp == wanted.pp):
                args = args._replace(parallel=args.parallel.model_copy(update={"pp_cuts": None}))
                notes.append("With balanced cuts: pp_cuts is for the real depth and pp_size.")
            if args.model.peft_config is not None:
                subject = subject.with_random_adapter(folder / "adapter")
            trial = Trial(pool, subject, folder, make_batch, tolerance)
            result = trial.run(with_sizes(args, sizes), axes_of(sizes), setup)
    result.notes[:0] = notes
    return result


@contextmanager
def undisturbed() -> Iterator[None]:
    """The same verdict whatever the caller's modes and seeds, which stay as they are, and no chatter."""
    hf_log = transformers.logging
    verbosity, had_bars = hf_log.get_verbosity(), hf_log.is_progress_bar_enabled()
    hf_log.set_verbosity_error()
    hf_log.disable_progress_bar()
    try:
        with log.quiet(), torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            yield
    finally:
        hf_log.set_verbosity(verbosity)
        if had_bars:
            hf_log.enable_progress_bar()


def _resolve(real: PreTrainedModel, args: Arguments, world: int, device: str) -> Sizes:
    """At the real sizes of both, since the small model and layout could pass where those do not."""
    plan = plan_for(real, args, device)
    if isinstance(args.model.peft_config, str) or args.model.init_model_with_meta_device:
        real = inner_model(adapt(real, args.model))
    if not any(parameter.requires_grad for parameter in real.parameters()):
        raise PlanError("all weights are frozen, so there are no gradients to verify. Freeze less.")
    return resolve_layout(plan, real, world, device).sizes


def _fit(wanted: Sizes, model: PreTrainedModel | None, device: str, max_ranks: int | None) -> Sizes:
    """`model` is one that runs at its real size."""
    needed = _BYTES_A_PARAMETER * sum(p.numel() for p in model.parameters()) if model else 0
    free = available_memory()
    room = max(free - needed, 0) // _BYTES_A_RANK
    if device != "cpu":
        room = min(room, torch.accelerator.device_count())
    sizes = scaled_down(wanted, max_ranks or min(room, max(os.cpu_count() or 1, 4)))
    if model and needed + _BYTES_A_RANK * sizes.world > free:
        raise PlanError(
            f"the real weights need about {(needed + _BYTES_A_RANK * sizes.world) / 2**30:.0f} GiB of memory "
            f"here, and {free / 2**30:.0f} GiB are free. Leave out --full."
        )
    if sizes.world <= (max_ranks or room):
        return sizes
    raise PlanError(
        f"with all its axes, this layout takes at least {sizes.world} ranks, and there is room for "
        f"{max_ranks or room}. Raise max_ranks, or verify fewer axes at a time."
    )


def _check_options(nproc: object, max_ranks: object, device: str, tolerance: object, timeout: object) -> None:
    problems = Problems()
    for name, count in {"nproc": nproc, "max_ranks": 1 if max_ranks is None else max_ranks}.items():
        if type(count) is not int or count < 1:
            problems.append(f"{name}={count!r} must be a whole number, 1 or more.")
    for name, number in {"tolerance": tolerance, "timeout": timeout}.items():
        if not (isinstance(number, int | float) and 0 < number < math.inf):
            problems.append(f"{name}={number!r} must be a number above 0.")
    present = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
    if device not in BACKENDS:
        problems.append(f"device={device!r} is unknown. {did_you_mean(str(device), BACKENDS)}")
    elif device not in ("cpu", present):
        problems.append(f"device={device!r}, but this machine has none. Use 'cpu'.")
    if int(os.environ.get("WORLD_SIZE") or 1) > 1:
        problems.append(
            "verify starts its own ranks. Run it without torchrun, and give their number as nproc."
        )
    problems.raise_if_any()
