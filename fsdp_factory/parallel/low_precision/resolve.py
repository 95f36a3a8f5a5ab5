"""Which modules are converted, and why the others are not."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from transformers import PreTrainedModel

from ...config.patterns import generalize
from ...config.plans import QuantizeConfig
from ...errors import PlanError, Problems, abridge
from ...models.structure import ancestors, find_blocks, parameter_aliases
from ...quantization.recipes import Scheme
from ..placement import Placement
from ..selection import as_patterns, no_match, select
from .converters import QuantConverter, converter_named, usual_converters

USUALLY_IGNORED = ("*lm_head", "*gate", "*router")
"""Routers, since a rounding there sends a token to another expert."""


@dataclass(frozen=True)
class Conversion:
    converter: QuantConverter
    input_dims: Mapping[str, int]
    """By the module's own name for each weight."""


@dataclass(frozen=True)
class LowPrecisionLayout:
    plan: QuantizeConfig
    scheme: Scheme | None = None
    converted: dict[str, Conversion] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


def resolve_low_precision(
    plan: QuantizeConfig,
    model: PreTrainedModel,
    placements: Mapping[str, Placement],
    output_layer: str | None,
) -> LowPrecisionLayout:
    """For the model without its adapters."""
    if plan.recipe_name is None:
        return LowPrecisionLayout(plan)
    scheme, problems = Scheme.of(plan), Problems()
    applied = plan.apply_modules or as_patterns(model, find_blocks(model)) or ("*",)
    ignored = USUALLY_IGNORED if plan.ignored_modules is None else plan.ignored_modules
    names, converters = plan.quant_converters or usual_converters(scheme.is_mx), []
    for name in names:
        with problems.collect():
            converters.append(converter_named(name, scheme.is_mx))
    problems.extend(f"quant_apply_modules: {no_match(model, p)}" for p in applied if not select(model, p))
    problems.raise_if_any()

    inside, outside = (
        {name for p in patterns for name in select(model, p)} for patterns in (applied, ignored)
    )
    shared = {name for tied in parameter_aliases(model).values() if len(tied) > 1 for name in tied}
    converted, unfit = dict[str, Conversion](), dict[str, list[str]]()
    for name, module in model.named_modules():
        lineage = {name, *ancestors(name)}
        if inside.isdisjoint(lineage) or not outside.isdisjoint(lineage):
            continue
        offers = (Conversion(converter, converter.weights(module)) for converter in converters)
        if (conversion := next((offer for offer in offers if offer.input_dims), None)) is None:
            continue
        weights = _checked(name, conversion, placements, shared)
        if name == output_layer:
            reason: str | None = "the loss computes the output layer itself"
        elif shared.intersection(weights):
            reason = "the weight is tied to another"
        else:
            reason = _misfit((placements[weight] for weight in weights), scheme.alignment)
        if reason:
            unfit.setdefault(reason, []).append(name)
        else:
            converted[name] = conversion

    reasons = [f"{', '.join(generalize(modules))}: {reason}" for reason, modules in unfit.items()]
    if not converted:
        raise PlanError(
            f"quant_recipe_name={plan.recipe_name!r} converts nothing: "
            + (
                "; ".join(reasons)
                or f"{abridge(names)} found no layer in {abridge(applied)} that is not ignored"
            )
            + ". Check quant_apply_modules, quant_ignored_modules and quant_converters."
        )
    dead = (p for p in ignored if p not in USUALLY_IGNORED and not select(model, p))
    return LowPrecisionLayout(
        plan.model_copy(
            update={"apply_modules": applied, "ignored_modules": ignored, "quant_converters": names}
        ),
        scheme,
        converted,
        (
            *(f"quant_ignored_modules: {no_match(model, pattern)}" for pattern in dead),
            *(f"Left in high precision: {reason}." for reason in reasons),
        ),
    )


def _checked(
    module: str, conversion: Conversion, placements: Mapping[str, Placement], shared: set[str]
) -> list[str]:
    """The full names of the weights. The converter may be a user's."""
    dims = {f"{module}.{leaf}": dim for leaf, dim in conversion.input_dims.items()}
    for name, dim in dims.items():
        is_matrix = name in shared or (name in placements and len(placements[name].shape) in (2, 3))
        if not is_matrix or dim not in (-1, -2):
            raise PlanError(
                f"{type(conversion.converter).__name__}.weights gave {name} with dimension {dim}. "
                "It must name a parameter of two or three dimensions, with -1 or -2."
            )
    return list(dims)


def _misfit(placements: Iterable[Placement], alignment: int) -> str | None:
    for placement in placements:
        slices = (placement.slice_shape(way) for way in range(placement.grid.ways))
        for what, shapes in (("a width", [placement.shape]), ("a tensor-parallel slice's width", slices)):
            if odd := [size for shape in shapes for size in shape[-2:] if size % alignment or not size]:
                return f"{what} of {odd[0]} is no multiple of {alignment}"
    return None
