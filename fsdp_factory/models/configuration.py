"""Reading a model's config and applying the user's changes to it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from fsdp_factory._base.compat.hf_models import attention_of
from fsdp_factory._base.errors import PlanError, Problems, did_you_mean, shorten, show
from fsdp_factory.config import limits
from fsdp_factory.config.arguments import ModelArguments
from fsdp_factory.config.reading import read_json
from .hf_files.files import CONFIG_FILE
from .hf_files.hub import GENERATION_FILE, ModelSource


def read_settings(source: ModelSource) -> dict[str, Any]:
    settings = read_json(file := source.folder / CONFIG_FILE, limits.SETTINGS_BYTES)
    for name, kind in (("model_type", str), ("auto_map", dict)):
        if not isinstance(settings.get(name), kind | None):
            raise PlanError(f"{file} is damaged: {name}={show(settings[name])} is no {kind.__name__}.")
    return settings


def read_config(args: ModelArguments, source: ModelSource, model_cls: Any) -> PreTrainedConfig:
    """The checkpoint's config as it is stored, in the config class of `model_cls` if that is given."""
    settings = read_settings(source)
    model_type, is_remote = settings.get("model_type"), "AutoConfig" in (settings.get("auto_map") or ())
    if (generation := source.folder / GENERATION_FILE).is_file():
        read_json(generation, limits.SETTINGS_BYTES)  # transformers reads it later, with no limits
    if config_class := getattr(model_cls, "config_class", None):
        config = _stored_config(config_class, source)
        if config_class.model_type in CONFIG_MAPPING and model_type not in CONFIG_MAPPING:
            vars(config).pop("model_type", None)  # transformers finds the checkpoint's conversions by it
    elif is_remote and args.trust_remote_code:
        config = AutoConfig.from_pretrained(source.name, trust_remote_code=True, **source.hub_options)
    elif model_type in CONFIG_MAPPING:
        config = _stored_config(AutoConfig, source, trust_remote_code=False)
    else:
        fix = (
            "It comes with its own code: read that, then set trust_remote_code=True."
            if is_remote
            else "Name a type that it is built as in model_id, register its class, or upgrade transformers."
        )
        raise PlanError(
            f"transformers does not know the model_type {show(model_type)} of {source.name}. {fix}"
        )
    if not (args.trust_remote_code or args.attn_implementation):
        _refuse_hub_kernels(config, source)
    config.name_or_path = source.name
    return config


def _stored_config(cls: Any, source: ModelSource, **options: Any) -> PreTrainedConfig:
    try:
        return cls.from_pretrained(source.folder, **options)
    except Exception as error:  # each config class checks its values in its own way
        raise PlanError(
            f"{source.folder / CONFIG_FILE} is no valid config: {shorten(str(error), 400)}"
        ) from error


def _refuse_hub_kernels(config: PreTrainedConfig, source: ModelSource) -> None:
    """transformers takes an attention named `owner/repository` for code to fetch from the Hub."""
    for attention in map(attention_of, all_configs(config)):
        if "/" in str(attention):
            raise PlanError(
                f"the config of {source.name} asks for the attention {show(attention)}, which is code from "
                "the Hub. Read that, then set trust_remote_code=True; or set attn_implementation='sdpa'."
            )


def apply_changes(config: PreTrainedConfig, args: ModelArguments) -> None:
    problems = Problems()
    try:
        _override(config, args.config_overrides, "config_overrides", problems)
        if args.vocab_size is not None:
            _set_vocabulary(config.get_text_config(), args.vocab_size, problems)
        if args.config_overrides:
            config.validate()  # as saving will, hours from now
    except Exception as error:
        reason = shorten(str(error), 400)
        problems.append(f"config_overrides={show(args.config_overrides)} make an invalid config: {reason}")
    problems.raise_if_any()


def all_configs(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), PreTrainedConfig):
            yield from all_configs(inner)


def _override(config: PreTrainedConfig, values: Mapping[str, Any], path: str, problems: Problems) -> None:
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in values.items():
        if not hasattr(config, name):
            known = [*config.to_dict(), *config.attribute_map, "num_labels"]
            problems.append(f"{path}: {type(config).__name__} has no {name!r}. {did_you_mean(name, known)}")
        elif isinstance(current := getattr(config, name), PreTrainedConfig) and isinstance(value, Mapping):
            _override(current, value, f"{path}.{name}", problems)
        elif name == "id2label" and any(isinstance(label, bool | None) for label in value.values()):
            problems.append(
                f"{path}: id2label={show(value)}. In YAML, put yes, no, on, off and None in quotes."
            )
        elif name == "id2label":
            config.id2label = {int(index): label for index, label in value.items()}
            config.label2id = values.get("label2id") or {label: i for i, label in config.id2label.items()}
        else:
            setattr(config, name, _like(current, value))
    if layers != getattr(config, "num_hidden_layers", None):
        _refit_layer_lists(config, layers, keep=values)


def _like(current: Any, value: Any) -> Any:
    """A number or a switch in quotes means the same as without, where the config holds one."""
    if isinstance(current, dict) and isinstance(value, dict):
        return {key: _like(current.get(key), item) for key, item in value.items()}
    if isinstance(current, int | float) and isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value.lower())
    return value


def _refit_layer_lists(config: PreTrainedConfig, old_count: Any, keep: Mapping[str, Any]) -> None:
    """Lists such as `layer_types` have one entry per layer: cut them, or repeat them."""
    for name, value in list(vars(config).items()):
        if (
            name.endswith("_types")
            and name not in keep
            and isinstance(value, list)
            and len(value) == old_count
        ):
            setattr(config, name, [value[index % old_count] for index in range(config.num_hidden_layers)])


def _set_vocabulary(config: PreTrainedConfig, size: int, problems: Problems) -> None:
    if not hasattr(config, "vocab_size"):
        problems.append(f"vocab_size={size}, but {type(config).__name__} has no vocabulary. Leave it out.")
    elif isinstance(pad := getattr(config, "pad_token_id", None), int) and pad >= size:
        problems.append(f"vocab_size={size} would cut off pad_token_id={pad}. Use at least {pad + 1}.")
    else:
        # Some models keep the size twice, as Marian does in decoder_vocab_size.
        twins = [
            n for n, value in vars(config).items() if n.endswith("_vocab_size") and value == config.vocab_size
        ]
        for name in ("vocab_size", *twins):
            setattr(config, name, size)
