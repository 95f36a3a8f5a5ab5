"""An adapter's files, as PEFT writes them."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.files import open_weights
from ...checkpoint.staging import ADAPTER
from ...errors import PlanError, abridge
from ..structure import tensor_at

PREFIX = "base_model.model."
"""What a `PeftModel` puts before the inner model's names."""


def stored_keys(outer: Any, with_embeddings: bool) -> dict[str, str]:
    """For each key that PEFT would write, the inner model's tensor. Asks PEFT, with numbers for tensors."""
    from peft import get_peft_model_state_dict

    names = list(outer.get_base_model().state_dict())
    numbered = {f"{PREFIX}{name}": torch.tensor(number) for number, name in enumerate(names)}
    chosen = get_peft_model_state_dict(
        outer, numbered, outer.active_adapter, save_embedding_layers=with_embeddings
    )
    return {key: names[int(number)] for key, number in chosen.items()}


def read_adapter(outer: Any, folder: Path) -> dict[str, Tensor]:
    """By name in the inner model. The tensors are memory maps."""
    if not (file := next(filter(Path.is_file, map(folder.joinpath, ADAPTER.entries)), None)):
        raise PlanError(f"peft_config={str(folder)!r} holds no {ADAPTER.entries[0]}.")
    stored, names, model = open_weights(file), stored_keys(outer, True), outer.get_base_model()
    faults = {
        "lacks": stored_keys(outer, False).keys() - stored.keys(),
        "has no place for": stored.keys() - names.keys(),
        "has another shape for": {
            key for key in stored.keys() & names if stored[key].shape != tensor_at(model, names[key]).shape
        },
    }
    if found := [f"{fault} {abridge(sorted(keys), 2)}" for fault, keys in faults.items() if keys]:
        raise PlanError(f"{file} is not an adapter of this {type(model).__name__}: it {'; '.join(found)}.")
    return {names[key]: tensor for key, tensor in stored.items()}


def save_config(outer: Any, folder: Path) -> None:
    config, cls = copy.deepcopy(outer.active_peft_config), type(outer.get_base_model())
    config.inference_mode = True
    # With no task, this is how AutoPeftModel finds the base model's class.
    mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else mapping)
