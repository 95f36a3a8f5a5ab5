"""An adapter's files, as PEFT writes them."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdp_factory._base.errors import PlanError, abridge
from fsdp_factory.config import limits
from fsdp_factory.config.reading import read_json
from ..hf_files.files import open_weights
from ..hf_files.writer import ADAPTER
from ..origin import origin_of
from ..structure import tensor_at
from .wrappers import adapted_names, copied_from

PREFIX = "base_model.model."
"""What a `PeftModel` puts before the inner model's names."""


def keys_to_save(outer: Any) -> dict[str, str]:
    """PEFT's own, and whatever else the source cannot give back. PEFT loads those too."""
    model = outer.get_base_model()
    origin, renamed = origin_of(model), adapted_names(model)
    keys = _pefts_keys(outer, with_embeddings=origin.vocabulary_change is not None)
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    changed = {renamed.get(name, name) for name in origin.beyond_source} | trained
    replaced = {renamed[name] for name in copied_from(model).values()}
    of_base = changed.intersection(renamed.values()) - replaced - set(keys.values())
    return keys | {PREFIX + name: name for name in sorted(of_base)}


def _pefts_keys(outer: Any, with_embeddings: bool) -> dict[str, str]:
    """For each key that PEFT would write, the inner model's tensor. Asks PEFT, with numbers for tensors."""
    from peft import get_peft_model_state_dict

    names = list(outer.get_base_model().state_dict())
    numbered = {f"{PREFIX}{name}": torch.tensor(number) for number, name in enumerate(names)}
    chosen = get_peft_model_state_dict(
        outer, numbered, outer.active_adapter, save_embedding_layers=with_embeddings
    )
    return {key: names[int(number)] for key, number in chosen.items()}


def read_adapter_settings(folder: Path) -> dict[str, Any]:
    try:
        return read_json(folder / ADAPTER.config, limits.SETTINGS_BYTES)
    except PlanError as error:
        raise PlanError(
            f"peft_config={str(folder)!r} is no folder with a readable {ADAPTER.config}: {error}"
        ) from None


def read_adapter(outer: Any, folder: Path) -> dict[str, Tensor]:
    """By name in the inner model. The tensors are memory maps."""
    if not (file := next(filter(Path.is_file, map(folder.joinpath, ADAPTER.entries)), None)):
        raise PlanError(f"peft_config={str(folder)!r} holds no {ADAPTER.entries[0]}.")
    stored, model, own = open_weights(file), outer.get_base_model(), _pefts_keys(outer, False)
    names = {PREFIX + name: name for name in adapted_names(model).values()} | own
    faults = {
        "lacks": own.keys() - stored.keys(),
        "has no place for": stored.keys() - names.keys(),
        "has another shape for": {
            key for key in stored.keys() & names if stored[key].shape != tensor_at(model, names[key]).shape
        },
    }
    if found := [f"{fault} {abridge(sorted(keys), 2)}" for fault, keys in faults.items() if keys]:
        raise PlanError(f"{file} is not an adapter of this {type(model).__name__}: it {'; '.join(found)}.")
    return {names[key]: tensor for key, tensor in stored.items()}


def check_same_scale(outer: Any, file: Path) -> None:
    """These change what an adapter's weights mean, but not their shapes."""
    saved, config = read_json(file, limits.SETTINGS_BYTES), outer.active_peft_config
    for name in ("lora_alpha", "alpha", "alpha_pattern", "use_rslora"):
        if name in saved and saved[name] != (own := getattr(config, name, None)):
            raise PlanError(f"the checkpoint's adapter has {name}={saved[name]!r}, and this one {own!r}.")


def save_config(outer: Any, folder: Path) -> None:
    config, cls = copy.deepcopy(outer.active_peft_config), type(outer.get_base_model())
    config.inference_mode = True
    # With no task, this is how AutoPeftModel finds the base model's class.
    mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else mapping)
