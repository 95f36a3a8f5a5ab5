"""Which modules compute in FP8, which weights are gathered so, and why the others are not."""

import dis
import functools
import inspect
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType

from torch import nn
from transformers import PreTrainedModel

from fsdp_factory._base.compat.names import require_names
from fsdp_factory._base.errors import PlanError, Problems, abridge
from fsdp_factory.config.patterns import generalize
from fsdp_factory.config.plans import QuantizeConfig
from fsdp_factory.models.adapters.wrappers import adapted_names, bare, find_wrappers, is_auxiliary
from fsdp_factory.models.structure import ancestors, enclosing, find_blocks, is_experts, parameter_aliases
from fsdp_factory.ops.fp8.recipes import Scheme
from ..placement import Placement
from ..selection import as_patterns, no_match, select
from .converters import QuantConverter, converter_named, usual_converters

ROUTERS = ("*gate", "*router")
"""A rounding there sends a token to another expert."""
USUALLY_IGNORED = ("*lm_head", *ROUTERS)


@dataclass(frozen=True)
class Conversion:
    converter: QuantConverter
    input_dims: Mapping[str, int]
    """By the module's own name for each weight."""


@dataclass(frozen=True)
class FP8Layout:
    plan: QuantizeConfig
    scheme: Scheme | None = None
    converted: dict[str, Conversion] = field(default_factory=dict)
    """By module of the model without its adapters."""
    weights: tuple[str, ...] = ()
    gathered: dict[str, int] = field(default_factory=dict)
    """Those of the weights that travel in FP8, each with its dimension of inputs."""
    warnings: tuple[str, ...] = ()
    is_traced: bool = False
    """Whether the compiler sees its linear layers. Ascend's ops and MX's blocks run between graphs."""


def resolve_fp8(
    plan: QuantizeConfig,
    model: PreTrainedModel,
    placements: Mapping[str, Placement],
    output_layer: str | None,
    compiled: Collection[str],
    device_type: str,
) -> FP8Layout:
    if plan.recipe_name is None:
        return FP8Layout(plan)
    scheme, renamed, adapted = Scheme.of(plan), adapted_names(model), read_by_adapters(model)
    with bare(model):
        plan = _completed(plan, model, scheme, device_type)
        own_placements = {name: placements[own] for name, own in renamed.items() if own in placements}
        converted, left = _choose(plan, model, scheme, own_placements, output_layer)
        dims = {
            f"{name}.{leaf}": dim for name, own in converted.items() for leaf, dim in own.input_dims.items()
        }
        read = [
            name for name in dims if name.rpartition(".")[0] in adapted or is_read_by_the_model(model, name)
        ]
        warnings = [*(f"Left in high precision: {line}." for line in left), *_doubts(plan, model, converted)]
    if read:
        warnings.append(
            f"The model or an adapter also reads {_listed(read)} directly. Those uses, and the gather, "
            "stay in high precision."
        )
    travelling: Collection[str] = dims.keys() - read if plan.enable_fsdp_low_precision_all_gather else ()
    # A graph takes plain weights, and quantizes them in kernels that the compiler has fused.
    is_traced = bool(compiled) and device_type != "npu" and not scheme.is_mx
    travelling = [name for name in travelling if not (is_traced and enclosing(name, compiled))]
    gathered = {renamed[name]: dims[name] for name in travelling if own_placements[name].grid.shards > 1}
    if gathered:
        require_names("gather")
    return FP8Layout(
        plan, scheme, converted, tuple(map(renamed.__getitem__, dims)), gathered, tuple(warnings), is_traced
    )


def _completed(
    plan: QuantizeConfig, model: PreTrainedModel, scheme: Scheme, device_type: str
) -> QuantizeConfig:
    applied = plan.apply_modules or as_patterns(model, find_blocks(model)) or ("*",)
    ignored = USUALLY_IGNORED if plan.ignored_modules is None else plan.ignored_modules
    linear, experts = usual_converters(scheme.is_mx)
    # There, experts in FP8 run one by one, which takes several times as long as a grouped GEMM in bf16.
    names = plan.quant_converters or ((linear,) if device_type == "cuda" else (linear, experts))
    problems = Problems(f"quant_apply_modules: {no_match(model, p)}" for p in applied if not select(model, p))
    for name in names:
        with problems.collect():
            converter_named(name, scheme.is_mx)
    problems.raise_if_any()
    return plan.model_copy(
        update={"apply_modules": applied, "ignored_modules": ignored, "quant_converters": names}
    )


def _choose(
    plan: QuantizeConfig,
    model: nn.Module,
    scheme: Scheme,
    placements: Mapping[str, Placement],
    output_layer: str | None,
) -> tuple[dict[str, Conversion], list[str]]:
    """Also returns a line for each reason for which modules were left."""
    names = plan.quant_converters or ()
    converters = [converter_named(name, scheme.is_mx) for name in names]
    tied = {name for aliases in parameter_aliases(model).values() if len(aliases) > 1 for name in aliases}
    ignored, converted, left = _within(model, plan.ignored_modules), {}, defaultdict(list)
    for name, module in _within(model, plan.apply_modules).items():
        if name in ignored:
            continue
        offers = (Conversion(converter, converter.weights(module)) for converter in converters)
        if (conversion := next((offer for offer in offers if offer.input_dims), None)) is None:
            if is_experts(module):
                left[f"quant_converters lacks {usual_converters(scheme.is_mx)[1]}"].append(name)
            elif _has_matrices(module, scheme.alignment):
                left[f"no converter takes a {type(module).__name__}"].append(name)
            continue
        weights = _weights_of(name, module, conversion)
        if name == output_layer:
            left["the loss computes the output layer itself"].append(name)
        elif tied.intersection(weights):
            left["the weight is tied to another"].append(name)
        elif misfit := _misfit(map(placements.__getitem__, weights), scheme.alignment):
            left[misfit].append(name)
        else:
            converted[name] = conversion
    lines = [f"{_listed(modules)}: {reason}" for reason, modules in left.items()]
    if not converted:
        raise PlanError(
            f"quant_recipe_name={plan.recipe_name!r} converts nothing with {abridge(names)}: "
            f"{'; '.join(lines) or 'no layer is left by the patterns'}. "
            "Check quant_apply_modules, quant_ignored_modules and quant_converters."
        )
    return converted, lines


def _doubts(plan: QuantizeConfig, model: nn.Module, converted: Iterable[str]) -> Iterator[str]:
    for pattern in plan.ignored_modules or ():
        if pattern not in USUALLY_IGNORED and not select(model, pattern):
            yield f"quant_ignored_modules: {no_match(model, pattern)}"
    if routers := [name for name in _within(model, ROUTERS) if name in converted]:
        yield f"{_listed(routers)} may be a router, and is converted. Add {ROUTERS} to quant_ignored_modules."


def _within(model: nn.Module, patterns: Sequence[str] | None) -> dict[str, nn.Module]:
    matched = {name for pattern in patterns or () for name in select(model, pattern)}
    return {
        name: own for name, own in model.named_modules() if matched.intersection((name, *ancestors(name)))
    }


def _has_matrices(module: nn.Module, alignment: int) -> bool:
    shapes = (parameter.shape for parameter in module.parameters(recurse=False))
    return any(len(shape) in (2, 3) and min(shape[-2:]) >= alignment for shape in shapes)


def _weights_of(name: str, module: nn.Module, conversion: Conversion) -> list[str]:
    """The converter may be a user's."""
    matrices = {leaf for leaf, own in module.named_parameters(recurse=False) if own.ndim in (2, 3)}
    for leaf, dim in conversion.input_dims.items():
        if leaf not in matrices or dim not in (-1, -2):
            raise PlanError(
                f"{type(conversion.converter).__name__}.weights gave {leaf!r} and {dim} for {name}. "
                "It must name a parameter of that module with two or three dimensions, and -1 or -2."
            )
    return [f"{name}.{leaf}" for leaf in conversion.input_dims]


def _misfit(placements: Iterable[Placement], alignment: int) -> str | None:
    for placement in placements:
        slices = (placement.unsharded_shape(tp_rank) for tp_rank in range(placement.grid.degree))
        for what, shapes in (("a width", [placement.shape]), ("a tensor-parallel slice's width", slices)):
            if odd := [size for shape in shapes for size in shape[-2:] if size % alignment or not size]:
                return f"{what} of {odd[0]} is no multiple of {alignment}"
    return None


def _listed(names: Iterable[str]) -> str:
    return ", ".join(generalize(names))


_METADATA = ("dtype", "device", "shape", "size", "requires_grad")
_ADAPTERS_THAT_ONLY_CALL = ("peft.tuners.lora.", "peft.tuners.ia3.")


def is_read_by_the_model(model: nn.Module, name: str) -> bool:
    """As Mamba's `self.dt_proj.weight` is. This goes by the code, since a run takes only some branches."""
    *_, layer, leaf = name.split(".")
    around: list[type] = [type(model.get_submodule(outer)) for outer in ancestors(name)]
    return any((layer, leaf) in _reads(cls) for cls in around if not issubclass(cls, PreTrainedModel))


def read_by_adapters(model: nn.Module) -> set[str]:
    """The layers, such as DoRA's, whose weight an adapter computes with."""
    return {
        name
        for name, wrapper in find_wrappers(model).items()
        if not is_auxiliary(wrapper)
        and (
            getattr(wrapper, "lora_variant", None)
            or not wrapper.__module__.startswith(_ADAPTERS_THAT_ONLY_CALL)
        )
    }


@functools.cache
def _reads(cls: type) -> set[tuple[str, str]]:
    """Each `.first.second` in the methods that may run in a pass."""
    methods = (
        inspect.unwrap(own) for name, own in inspect.getmembers(cls, inspect.isfunction) if "init" not in name
    )
    return {pair for method in methods if inspect.isfunction(method) for pair in _pairs(method.__code__)}


def _pairs(code: CodeType) -> Iterator[tuple[str, str]]:
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    names = [step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for step in steps]
    for first, second, third in zip(names, names[1:], names[2:], strict=False):
        if first and second and third not in _METADATA:
            yield first, second
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _pairs(inner)
