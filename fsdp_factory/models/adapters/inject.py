"""Applying `peft_config` and `freeze_modules` to a model that may have no weights yet, and filling it."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from fsdp_factory._base.compat.torch_internals import put
from fsdp_factory._base.errors import PlanError, Problems, abridge, did_you_mean
from fsdp_factory.config.arguments import ModelArguments
from fsdp_factory.config.patterns import ModulePattern, generalize
from ..hf_files.keymap import Destination, copy_chunks
from ..initialize import drop_parameters
from ..origin import origin_of
from ..structure import ancestors, first_names, map_parameters, parameter_aliases, state_aliases, tensor_at
from ..weights import NewWeights, Weights, fill_from_first_rank, materialize_buffers
from .files import read_adapter, read_adapter_settings
from .wrappers import adapted_names, bare, copied_from

_TYPES = ("LORA", "IA3", "LOHA", "LOKR")
"""Those that live wholly in wrappers of single layers, and treat each token by itself."""
_DRAWN = (None, True, False, "gaussian", "orthogonal")
"""Values of `init_lora_weights` that neither read nor change the model's weights."""
_WHOLE_FIRST = "Set init_model_with_meta_device=False, so that every rank loads them first."


def adapt(model: PreTrainedModel, args: ModelArguments) -> Any:
    """Returns the model, or the `PeftModel` around it."""
    frozen, outer = _to_freeze(model, args.freeze_modules or ()), model
    if (given := args.peft_config) is not None:
        folder = Path(given).expanduser() if isinstance(given, str) else None
        settings = _saved_settings(folder) if folder else given
        assert not isinstance(settings, str)
        outer = _inject(model, _parse(settings), args.seed, is_saved=folder is not None)
        if folder:
            origin_of(model).adapter_values = read_adapter(outer, folder)
            origin_of(model).beyond_source.update(origin_of(model).adapter_values)
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    return outer


def adapter_on_meta(model: PreTrainedModel, folder: Path) -> Any:
    """The `PeftModel` of a saved config, on meta, for its structure alone."""
    settings = _saved_settings(folder)
    kept = {
        name: settings[name] for name in ("init_lora_weights", "base_model_name_or_path") if name in settings
    }
    outer = _inject(
        model, _parse({n: value for n, value in settings.items() if n not in kept}), 0, is_saved=True
    )
    vars(outer.active_peft_config).update(kept)
    drop_parameters(model)
    return outer


def check_adapter_configs(configs: Iterable[Any]) -> None:
    for config in configs:
        _known_type(config.peft_type)
        for field in ("alora_invocation_tokens", "layer_replication", "megatron_config", "arrow_config"):
            if getattr(config, field, None):
                raise PlanError(f"peft_config: {field} cannot be used with a sharded model. Leave it out.")


def _known_type(given: object) -> str:
    if (kind := str(getattr(given, "value", given)).upper()) not in _TYPES:
        raise PlanError(f"peft_type={kind!r} cannot be sharded. Use one of {', '.join(_TYPES)}.")
    return kind


def _to_freeze(model: nn.Module, patterns: Iterable[str]) -> list[str]:
    names, problems = [name for name, _ in model.named_modules() if name], Problems()
    chosen = {pattern: ModulePattern(pattern).select(names) for pattern in patterns}
    problems.extend(
        f"freeze_modules: the pattern {pattern!r} matches no module of {type(model).__name__}. "
        + did_you_mean(pattern, generalize(names))
        for pattern, found in chosen.items()
        if not found
    )
    problems.raise_if_any()
    found = {name for own in chosen.values() for name in own}
    # The outermost ones, since names inside a wrapper change.
    return [name for name in found if found.isdisjoint(ancestors(name))]


def _saved_settings(folder: Path) -> dict[str, Any]:
    return read_adapter_settings(folder) | {"inference_mode": False}


def _parse(settings: Mapping[str, Any]) -> Any:
    try:
        from peft import PEFT_TYPE_TO_CONFIG_MAPPING as classes
    except ImportError:
        raise PlanError("peft_config needs PEFT. Install fsdp-factory[peft].") from None
    kind = _known_type(settings.get("peft_type") or "LORA")
    fields = {field.name: field.init for field in dataclasses.fields(classes[kind])}
    if unknown := [name for name in settings if name not in fields]:
        raise PlanError(*(f"peft_config has no field {n!r}. {did_you_mean(n, fields)}" for n in unknown))
    own = {name: value for name, value in settings.items() if fields[name]}
    try:
        config = classes[kind](**copy.deepcopy(own) | {"base_model_name_or_path": None})
    except (ValueError, TypeError) as error:
        raise PlanError(f"peft_config: {error}") from error
    check_adapter_configs([config])
    return config


def _inject(model: PreTrainedModel, config: Any, seed: int, is_saved: bool) -> Any:
    """PEFT draws the adapters itself. Weights that are still to be read look like NaN, and take no memory."""
    from peft import get_peft_model

    asked, has_weights = copy.deepcopy(config), not next(model.parameters()).is_meta
    if not has_weights:
        materialize_buffers(model, {}, seed)
        map_parameters(model, lambda parameter: torch.tensor(torch.nan).expand(parameter.shape))
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            outer = get_peft_model(model, config)
    except (ValueError, TypeError, RuntimeError) as error:
        reads_weights = not has_weights and config.to_dict().get("init_lora_weights") not in _DRAWN
        hint = f" This init_lora_weights may need the model's weights. {_WHOLE_FIRST}" * reads_weights
        raise PlanError(f"peft_config does not fit {type(model).__name__}: {error}{hint}") from error
    if not is_saved:
        _refuse_unmatched(outer, asked)
    if not has_weights:
        _back_to_meta(model, config, is_saved)
    return outer


def _refuse_unmatched(outer: Any, asked: Any) -> None:
    """PEFT is content if any one name matches."""
    final, tuner, problems = outer.active_peft_config, outer.base_model, Problems()
    found = {
        "target_modules": tuner.targeted_module_names,
        "target_parameters": tuner.targeted_parameter_names,
        "modules_to_save": [name.partition(".modules_to_save.")[0] for name in copied_from(tuner.model)],
    }
    for field, names in found.items():
        wanted, kept = (getattr(config, field, None) or () for config in (asked, final))
        if not isinstance(wanted, str) and (
            stray := [t for t in wanted if t in kept and not any(name.endswith(t) for name in names)]
        ):
            problems.append(
                f"peft_config: in {field}, {abridge(sorted(stray))} matches nothing. Take it out."
            )
    problems.raise_if_any()


def _back_to_meta(model: PreTrainedModel, config: Any, is_saved: bool) -> None:
    to_be_read = {*adapted_names(model).values(), *copied_from(model)}
    if getattr(config, "init_lora_weights", None) not in _DRAWN:
        raise PlanError(f"init_lora_weights={config.init_lora_weights!r} needs the weights. {_WHOLE_FIRST}")
    for name, tied in parameter_aliases(model).items():
        parameter = model.get_parameter(name)
        if name in to_be_read:
            on_meta = nn.Parameter(torch.empty(parameter.shape, device="meta"), parameter.requires_grad)
            for alias in tied:
                put(model, alias, on_meta)
        elif parameter.isnan().any() and not is_saved:
            raise PlanError(f"peft_config computes {name} from the model's weights. {_WHOLE_FIRST}")


class AdaptedWeights:
    def __init__(self, model: PreTrainedModel, source: Callable[[], Weights], device: torch.device) -> None:
        with bare(model):
            self._base = source()
            first_name = first_names(state_aliases(model))
        self.keymap, self._device = self._base.keymap, device
        aliases, self._names = state_aliases(model), adapted_names(model)
        copies = copied_from(model) if isinstance(self._base, NewWeights) else {}
        self._copies = {name: first_name[original] for name, original in copies.items() if name in aliases}
        own = aliases.keys() - self._names.values() - copies.keys()
        self._own = {name: tensor_at(model, name).detach() for name in sorted(own)}
        if unset := [name for name, tensor in self._own.items() if tensor.is_meta]:
            raise PlanError(
                f"{abridge(unset)} is on meta and has no values. Give ModelLoader the peft_config."
            )
        saved, origin_of(model).adapter_values = origin_of(model).adapter_values, {}
        self._saved = {name: saved[alias] for name, tied in aliases.items() for alias in saved.keys() & tied}

    def fill(self, destinations: Mapping[str, Destination]) -> None:
        of_base = {name: destinations[own] for name, own in self._names.items() if own in destinations}
        for name, original in self._copies.items():
            of_base[original] = [*of_base[original], *destinations[name]]
        self._base.fill(of_base)
        fill_from_first_rank(self._own, destinations, self._device)
        for name, tensor in self._saved.items():
            copy_chunks(destinations[name], tensor)
