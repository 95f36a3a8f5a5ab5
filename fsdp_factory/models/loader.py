"""From model arguments to an unsharded model."""

import copy
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from fsdp_factory._base.boxes import full_box
from fsdp_factory._base.compat.hf_models import extra_files, set_attention
from fsdp_factory._base.compat.names import CORE, require_names
from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.arguments import Arguments, ModelArguments
from .adapters.inject import adapt
from .classes import checkpoint_class, requested_class
from .configuration import all_configs, apply_changes, read_config, read_settings
from .hf_files.files import check_quantization
from .hf_files.hub import CUSTOM_GENERATE, GENERATION_FILE, ModelSource
from .initialize import construct_on_meta
from .origin import origin_of
from .structure import map_parameters, state_aliases, tensor_at
from .weights import NewWeights

InitDevice = Literal["cpu", "meta"]


def check_init_device(init_device: object) -> None:
    if init_device not in ("cpu", "meta"):
        raise PlanError(f"init_device={init_device!r} is unknown. Use 'cpu' or 'meta'.")


class ModelLoader:
    """Builds the model that `ParallelEngine` shards. Needs no process group."""

    def __init__(self, model_args: object, init_device: InitDevice = "cpu") -> None:
        check_init_device(init_device)
        self.model_args = Arguments.parse(model_args).model
        self.init_device = init_device

    def create_model(self, model_cls: type | None = None) -> tuple[PreTrainedModel, str | None]:
        """Returns the model, and the folder of the weights that are still to be read, if any.

        On `cpu` the model is whole and loaded, in fp32. On `meta` it has no weights yet. With a
        `peft_config` it is a `PeftModel`.
        """
        source = ModelSource(self.model_args)
        model = build_skeleton(self.model_args, source, model_cls)
        path = obtain_weights(model, self.model_args, source, self.init_device)
        outer = adapt(model, self.model_args)
        if self.init_device == "cpu":
            for name, tensor in origin_of(model).adapter_values.items():
                tensor_at(model, name).detach().copy_(tensor)
            origin_of(model).adapter_values = {}
        return outer, path


def build_skeleton(args: ModelArguments, source: ModelSource, cls: Any = None) -> PreTrainedModel:
    """The model on meta. Downloads no weights."""
    require_names(*CORE)
    cls = cls or requested_class(args, read_settings(source))
    config = read_config(args, source, cls)
    cls = cls or checkpoint_class(args, config, source)
    found = [vars(part).pop("quantization_config", None) for part in all_configs(config)]
    quantization = next(filter(None, found), None)
    if not args.train_from_scratch:
        check_quantization(quantization)
    stored = copy.deepcopy(config)
    apply_changes(config, args)
    if cls.config_class is type(config.get_text_config()):  # a text head for a multimodal checkpoint
        config = config.get_text_config()
    if args.attn_implementation:
        set_attention(config, args.attn_implementation)
    if hasattr(cls, "register_patches"):
        cls.register_patches(args)
    model = _construct(cls, config, args)
    if model.can_generate():
        _read_generation_settings(model, args, source)

    if not args.train_from_scratch:
        _unfreeze(model)

    origin = origin_of(model)
    origin.seed, origin.files.quantization, origin.config = args.seed, quantization, stored
    origin.has_new_labels = config.num_labels != stored.num_labels
    if args.vocab_size is not None:
        origin.vocabulary_change = (stored.get_text_config().vocab_size, args.vocab_size)
        origin.files.has_same_vocabulary = False
    return model


def obtain_weights(
    model: PreTrainedModel, args: ModelArguments, source: ModelSource, init_device: InitDevice
) -> str | None:
    """Downloads the weights and, on `cpu`, reads them. Returns their folder if they are still to be read."""
    path = None if args.train_from_scratch else source.fetch_weights(extra_files(model.config))
    if init_device == "meta":
        return str(path) if path else None
    _load_full(model, path)
    return None


def _read_generation_settings(model: PreTrainedModel, args: ModelArguments, source: ModelSource) -> None:
    if (source.folder / GENERATION_FILE).is_file():
        model.generation_config = GenerationConfig.from_pretrained(source.folder)
    else:  # older models have them in the config's file, from which the config class drops them
        settings, generation = read_settings(source), model.generation_config
        for name in settings.keys() & vars(generation).keys():
            if getattr(generation, name) is None and not hasattr(model.config, name):
                setattr(generation, name, settings[name])
    if args.trust_remote_code and source.has(CUSTOM_GENERATE):

        def refuse(*_: object, **__: object) -> NoReturn:
            raise PlanError(
                f"{source.name} has a {CUSTOM_GENERATE} of its own, which would not keep ranks in step. "
                "Generate from a saved model, or create this one without trust_remote_code."
            )

        model.generate = refuse


def _construct(cls: Any, config: PreTrainedConfig, args: ModelArguments) -> PreTrainedModel:
    try:
        return construct_on_meta(cls, config)
    except (ValueError, ImportError, AssertionError) as error:
        changes = args.model_dump(include={"attn_implementation", "config_overrides"}, exclude_defaults=True)
        raise PlanError(f"{cls.__name__} cannot be built with {changes or 'its config'}: {error}") from error


def _unfreeze(model: PreTrainedModel) -> None:
    """`from_pretrained` trains every weight, whatever the constructor froze, and it is the yardstick."""
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())


def _load_full(model: PreTrainedModel, path: Path | None) -> None:
    weights = NewWeights(model, path)
    map_parameters(model, lambda parameter: torch.empty_like(parameter, device="cpu"))
    tensors = {name: tensor_at(model, name).detach() for name in state_aliases(model)}
    weights.fill({name: [(full_box(tensor.shape), tensor)] for name, tensor in tensors.items()})
