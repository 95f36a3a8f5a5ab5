"""Applying `peft_config` and `freeze_modules` to a model that may have no weights yet, and filling it."""

import copy
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from fsdp_factory._base.compat.torch_internals import put
from fsdp_factory._base.errors import PlanError, Problems, abridge, did_you_mean
from fsdp_factory.config.arguments import ModelArguments
from fsdp_factory.config.fields import comma_separated
from fsdp_factory.config.patterns import ModulePattern, generalize
from ..hf_files.keymap import Destination, copy_chunks
from ..initialize import drop_parameters
from ..origin import origin_of
from ..structure import ancestors, first_names, map_parameters, parameter_aliases, state_aliases, tensor_at
from ..weights import NewWeights, Weights, fill_from_first_rank, materialize_buffers
from .files import DEFAULT, read_adapter, read_adapter_settings
from .wrappers import adapted_names, bare, copied_from, inner_model, is_peft_model

_TYPES = ("LORA", "IA3", "LOHA", "LOKR")
"""Those that live wholly in wrappers of single layers, and treat each token by itself."""
_DRAWN = (None, True, False, "gaussian", "orthogonal")
"""Values of `init_lora_weights` that neither read nor change the model's weights."""
_WHOLE_FIRST = "Set init_model_with_meta_device=False, so that every rank loads them first."


def adapt(model: PreTrainedModel, args: ModelArguments) -> Any:
    """Returns the model, or the `PeftModel` around it."""
    frozen, outer = _to_freeze(model, args.freeze_modules or ()), model
    if (given := args.peft_config) is not None:
        materialize_buffers(model, {}, args.seed)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(args.seed)
            for name, settings in adapters_by_name(given).items():
                if args.quantize_frozen and isinstance(settings, Mapping) and settings.get("use_dora"):
                    raise PlanError(
                        "DoRA would take its magnitudes from the weights before they are quantized. Create "
                        "the model with freeze_modules=['*'], and give the config to engine.add_adapter."
                    )
                outer = add_adapter(outer, name, settings)
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    return outer


def add_adapter(outer: Any, name: str, given: Mapping[str, Any] | str) -> Any:
    """To a model or a `PeftModel`, from settings or a folder. Returns the `PeftModel`."""
    folder = Path(given).expanduser() if isinstance(given, str) else None
    outer = _inject(outer, name, settings_of(given), is_saved=folder is not None)
    if folder:
        origin, values = origin_of(inner_model(outer)), read_adapter(outer, name, folder)
        origin.adapter_values |= values
        origin.beyond_source.update(values)
    return outer


def settings_of(given: Mapping[str, Any] | str) -> Mapping[str, Any]:
    return _saved_settings(Path(given).expanduser()) if isinstance(given, str) else given


def starts_from_weights(settings: Mapping[str, Any]) -> bool:
    is_computed = settings.get("init_lora_weights") not in _DRAWN
    return bool(is_computed or settings.get("use_dora") or settings.get("trainable_token_indices"))


def adapters_on_meta(model: PreTrainedModel, folders: Mapping[str, Path]) -> Any:
    """The `PeftModel` of some saved configs, on meta, for its structure alone. The first is active."""
    outer = model
    materialize_buffers(model, {}, 0)
    for name, folder in folders.items():
        settings = _saved_settings(folder)
        kept = {
            own: settings.pop(own)
            for own in {"init_lora_weights", "base_model_name_or_path"} & settings.keys()
        }
        with torch.random.fork_rng(devices=[]):
            outer = _inject(outer, name, settings, is_saved=True)
        vars(outer.peft_config[name]).update(kept)
    drop_parameters(model)
    return outer


def check_adapter_configs(configs: Mapping[str, Any]) -> None:
    for name, config in configs.items():
        if not (isinstance(name, str) and re.fullmatch(r"[\w -]+", name)):
            raise PlanError(
                f"an adapter's name is its folder's too. Use letters, digits, - and _, not {name!r}."
            )
        _known_type(config.peft_type)
        for field in ("alora_invocation_tokens", "layer_replication", "megatron_config", "arrow_config"):
            if getattr(config, field, None):
                raise PlanError(f"peft_config: {field} cannot be used with a sharded model. Leave it out.")


def adapters_by_name(given: Any) -> Mapping[str, Any]:
    """Those of PEFT's own fields that hold a dict are named for what they hold."""
    are_dicts = isinstance(given, Mapping) and all(isinstance(own, Mapping) for own in given.values())
    are_several = are_dicts and not all(name.endswith(("_pattern", "_config", "_indices")) for name in given)
    return given if are_several else {DEFAULT: given}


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
    if isinstance(own.get("modules_to_save"), str):  # PEFT would take each letter for a name
        own["modules_to_save"] = comma_separated(own["modules_to_save"])
    try:
        config = classes[kind](**copy.deepcopy(own) | {"base_model_name_or_path": None})
    except (ValueError, TypeError) as error:
        raise PlanError(f"peft_config: {error}") from error
    return config


def _inject(outer: Any, name: str, settings: Mapping[str, Any], is_saved: bool) -> Any:
    """PEFT draws the adapters itself. Weights that are still to be read look like NaN, and take no memory."""
    model, config = inner_model(outer), _parse(settings)
    check_adapter_configs({name: config})
    from peft import get_peft_model

    asked, on_meta = copy.deepcopy(config), [own for own, p in model.named_parameters() if p.is_meta]
    map_parameters(model, lambda own: torch.tensor(torch.nan).expand(own.shape) if own.is_meta else own)
    unread = set(map(model.get_parameter, on_meta))
    try:
        with torch.device("cpu"):
            if is_peft_model(outer):
                config.base_model_name_or_path = outer.active_peft_config.base_model_name_or_path
                type(outer).add_adapter(outer, name, config)
            else:
                outer = get_peft_model(model, config, name)
    except (ValueError, TypeError, RuntimeError, re.error) as error:
        reads_weights = bool(unread) and config.to_dict().get("init_lora_weights") not in _DRAWN
        hint = f" This init_lora_weights may need the model's weights. {_WHOLE_FIRST}" * reads_weights
        raise PlanError(f"peft_config does not fit {type(model).__name__}: {error}{hint}") from error
    if not (is_saved or (settings.get("base_model_name_or_path") and len(outer.peft_config) > 1)):
        _refuse_unmatched(outer, name, asked)
    if unread:
        _back_to_meta(model, config, unread, is_saved)
    return outer


def _refuse_unmatched(outer: Any, adapter: str, asked: Any) -> None:
    """PEFT is content if any one name matches."""
    final, tuner, problems = outer.peft_config[adapter], outer.base_model, Problems()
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


def _back_to_meta(model: PreTrainedModel, config: Any, unread: set[nn.Parameter], is_saved: bool) -> None:
    to_be_read = {*adapted_names(model).values(), *copied_from(model)}
    if getattr(config, "init_lora_weights", None) not in _DRAWN:
        raise PlanError(f"init_lora_weights={config.init_lora_weights!r} needs the weights. {_WHOLE_FIRST}")
    for name, tied in parameter_aliases(model).items():
        parameter = model.get_parameter(name)
        if name in to_be_read or parameter in unread:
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
