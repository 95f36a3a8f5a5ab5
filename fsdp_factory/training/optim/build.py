"""From an optimizer's name and options to its groups, and refusing those that would depend on the layout."""

import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fsdp_factory._base.compat.torch_dtensor import local_of
from fsdp_factory._base.errors import PlanError, Problems, did_you_mean
from fsdp_factory.config.patterns import ModulePattern, generalize
from fsdp_factory.models.adapters.wrappers import bare_names, inner_model
from fsdp_factory.models.structure import ancestors
from fsdp_factory.parallel.fsdp.tensor import ShardedTensor
from ..checkpoint.record import Run
from .adafactor import Adafactor
from .adamw_8bit import AdamW8bit
from .base import has_fused_adamw
from .muon import INTERLEAVED, Muon
from .roles import ParameterRole, roles_of

OPTIMIZERS: dict[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adamw_8bit": AdamW8bit,
    "adafactor": Adafactor,
    "muon": Muon,
}
_OF_MUONS_GROUPS = ("adamw_lr", "adamw_modules", "split")
_RANGES = {"lr": math.inf, "adamw_lr": math.inf, "weight_decay": math.inf, "momentum": 1, "betas": 1}


def build_optimizer(
    run: Run, name: str, decay: Callable[[str], bool] | None, options: dict[str, Any]
) -> Optimizer:
    if str(name).lower() not in OPTIMIZERS:
        raise PlanError(f"the optimizer {name!r} is unknown. Use one of {', '.join(OPTIMIZERS)}.")
    name, model = name.lower(), inner_model(run.model)
    cls = OPTIMIZERS[name]
    _check_options(name, options)
    if not (decay is None or callable(decay)):
        raise PlanError("decay must be a function that says by a parameter's name whether it decays.")
    roles, outer_names = roles_of(model), {own: name for name, own in run.model.named_parameters()}
    trained = {name: own for name, own in run.shards.parameters.items() if own.requires_grad}
    if not trained:
        raise PlanError("all of this model's parameters are frozen, so there is nothing to optimize.")
    of_groups = {own: options.pop(own) for own in _OF_MUONS_GROUPS if own in options}
    forms = _muon_forms(model, trained, roles, **of_groups) if cls is Muon else {}
    groups = defaultdict[Any, list[Any]](list)
    for own, parameter in trained.items():
        decays = decay(outer_names[parameter]) if decay else roles[own] is not ParameterRole.VECTOR
        groups[tuple((forms.get(own, {}) | ({} if decays else {"weight_decay": 0.0})).items())].append(
            parameter
        )
    listed = [{"params": parameters, **dict(settings)} for settings, parameters in groups.items()]
    if name == "adamw":
        is_fused = has_fused_adamw(local_of(next(iter(trained.values()))).device) and not options.get(
            "foreach"
        )
        return cls(listed, **{"fused": is_fused or None} | options)
    return cls(listed, run.mesh, **options)


def _check_options(name: str, options: Mapping[str, Any]) -> None:
    known = inspect.signature(OPTIMIZERS[name]).parameters.keys() - {"params", "groups", "mesh"}
    known |= set(_OF_MUONS_GROUPS if name == "muon" else ())
    problems = Problems(
        f"{name} has no option {n!r}. {did_you_mean(n, known)}" for n in options if n not in known
    )
    for option in filter(options.__contains__, _RANGES):
        values = (
            options[option]
            if option == "betas" and isinstance(options[option], Sequence)
            else [options[option]]
        )
        is_number = all(
            isinstance(own, int | float | torch.Tensor) and 0 <= own < _RANGES[option] for own in values
        )
        if not is_number or len(values) != 1 + (option == "betas"):
            kind = "two numbers" if option == "betas" else "a number"
            problems.append(f"{option}={options[option]!r} must be {kind} from 0 to below {_RANGES[option]}.")
    problems.extend(
        f"{own}={options[own]!r} must be True or False."
        for own in ("nesterov", "relative_step")
        if not isinstance(options.get(own, True), bool)
    )
    if name == "adafactor" and not isinstance(options.get("eps", ()), Sequence):
        problems.append("adafactor's eps must be two numbers, as in torch.")
    problems.raise_if_any()


def _muon_forms(
    model: Any,
    trained: Mapping[str, Any],
    roles: Mapping[str, ParameterRole],
    adamw_lr: float | None = None,
    adamw_modules: Iterable[str] | str = (),
    split: Mapping[str, int | Sequence[int]] = {},
) -> dict[str, dict[str, Any]]:
    """Each parameter's settings."""
    in_bare = bare_names(model)
    places = {name: [in_bare.get(name, name), *ancestors(in_bare.get(name, name))] for name in trained}

    def matching(option: str, pattern: str) -> list[str]:
        if found := [name for name, own in places.items() if ModulePattern(pattern).select(own[:-1])]:
            return found
        hint = did_you_mean(pattern, generalize({own for chain in places.values() for own in chain[:2]}))
        raise PlanError(f"{option}: the pattern {pattern!r} matches nothing that trains. {hint}")

    patterns = [adamw_modules] if isinstance(adamw_modules, str) else adamw_modules
    left = {name for pattern in patterns for name in matching("adamw_modules", pattern)}
    forms: dict[str, dict[str, Any]] = {
        name: {"use_muon": False} | ({} if adamw_lr is None else {"lr": adamw_lr}) for name in trained
    }
    for name in trained.keys() - left:
        if roles[name].is_matrix:
            forms[name] = {"use_muon": True, "is_transposed": roles[name] is ParameterRole.TRANSPOSED_MATRIX}
    if not isinstance(split, Mapping):
        raise PlanError("split must give each pattern its parts, as in split={'*.gate_up_proj': 2}.")
    for pattern, parts in split.items():
        for name in matching("split", pattern):
            if forms[name].get("use_muon") and ".lora_A." not in name:
                outputs = trained[name].shape[-1 if forms[name]["is_transposed"] else -2]
                forms[name]["split"] = _sizes(parts, outputs, name)
    return forms


def _sizes(parts: Any, outputs: int, name: str) -> tuple[int, ...] | str:
    if parts == INTERLEAVED and outputs % 2 == 0:
        return INTERLEAVED
    sizes = (outputs // parts,) * parts if type(parts) is int and 0 < parts <= outputs else parts
    if (
        not isinstance(sizes, Sequence)
        or not all(type(n) is int and n > 0 for n in sizes)
        or sum(sizes) != outputs
    ):
        raise PlanError(
            f"split cannot cut the {outputs} outputs of {name} into {parts!r}. Give a number of equal "
            f"parts, sizes that add up, or {INTERLEAVED!r}."
        )
    return tuple(sizes)


@functools.cache
def refuse_blockwise_optimizers() -> None:
    """They round their state in blocks of a rank's own shard. Any other sees the full tensors."""

    def check(optimizer: Optimizer, *_: object) -> None:
        if any(
            own.__module__.startswith(("torchao.optim", "bitsandbytes.optim"))
            for own in type(optimizer).__mro__
        ):
            parameters = (own for group in optimizer.param_groups for own in group["params"])
            if any(isinstance(own, ShardedTensor) and not own.placement.is_whole for own in parameters):
                raise PlanError(
                    f"{type(optimizer).__name__} rounds its state in blocks of each rank's shard, so its "
                    "update would depend on the layout. Use engine.optimizer('adamw_8bit')."
                )

    register_optimizer_step_pre_hook(check)
