"""The user's arguments and sizes, changed as little as a comparison in fp32 on this machine needs."""

import itertools
import math
from typing import Any

from torch import nn

from fsdp_factory.config.arguments import Arguments
from fsdp_factory.config.sizes import Grid, Sizes, divisors
from fsdp_factory.parallel.selection import select


def comparable(args: Arguments, notes: list[str]) -> Arguments:
    model: dict[str, Any] = {}
    parallel: dict[str, Any] = {"param_dtype": "fp32", "reduce_dtype": "fp32"}
    if {args.parallel.param_dtype, args.parallel.reduce_dtype} - {None, "fp32"}:
        notes.append("In fp32: 16 bits round too coarsely to show a fault.")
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
    changes = {"tp_size": sizes.tp, "cp_size": sizes.cp, "fsdp_size": sizes.dense.shards}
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
    }


def scaled_down(sizes: Sizes, most_ranks: int) -> Sizes:
    """The layout itself if it has no more ranks than that, and otherwise its smallest likeness."""
    if sizes.world <= most_ranks:
        return sizes
    wanted = axes_of(sizes)
    for world in range(1, sizes.world):
        # Divisors of the real sizes divide whatever those did.
        for tp, ep in itertools.product(*(divisors(math.gcd(wanted[axis], world)) for axis in ("tp", "ep"))):
            for cp, shards, expert_shards in itertools.product(
                divisors(world // tp), divisors(world // tp), divisors(world // ep)
            ):
                experts = Grid(world // ep // expert_shards, expert_shards, ep) if ep > 1 else None
                small = Sizes(Grid(world // tp // shards, shards, tp), experts, cp)
                if all((size > 1) == (wanted[axis] > 1) for axis, size in axes_of(small).items()):
                    return small
    return sizes
