"""Turning a model's tensors back into those of its source checkpoint, one at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .keymap import Computed, KeyMap
from .parts import Assembly


@dataclass(frozen=True)
class ExportStep:
    names: tuple[str, ...]
    """The model tensors that it needs, whole."""
    convert: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
    outputs: dict[str, Tensor]
    """What `convert` gives, on meta, in the dtypes to be written."""


def plan_export(keymap: KeyMap, dtype: torch.dtype | None) -> Iterator[ExportStep]:
    def step(names: tuple[str, ...], convert: Callable[..., dict[str, Tensor]]) -> ExportStep:
        inputs = {name: keymap.routes.model.tensors[name] for name in names}
        outputs = {key: value.to(dtype_for(key, value)) for key, value in convert(inputs).items()}
        return ExportStep(names, convert, outputs)

    def dtype_for(key: str, value: Tensor) -> torch.dtype:
        if not value.is_floating_point():
            return keymap.dtypes.get(key, value.dtype)
        source = keymap.dtypes.get(key, keymap.main_dtype)
        return dtype or (source if source.is_floating_point else keymap.main_dtype)

    for name, assembly in keymap.assembled.items():
        yield step((name,), partial(_take_apart, name, assembly))
    for group in keymap.computed:
        yield step(tuple(group.shapes), partial(_convert_back, keymap, group))


def outputs_of(keymap: KeyMap) -> dict[str, Tensor]:
    """All that an export in the source's dtypes would write, on meta."""
    return {key: tensor for step in plan_export(keymap, None) for key, tensor in step.outputs.items()}


def _take_apart(name: str, assembly: Assembly, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {part.key: tensors[name][part.box].reshape(part.shape) for part in assembly.parts}


def _convert_back(keymap: KeyMap, group: Computed, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    # transformers restores all of a key but for the base model's prefix, which the source may lack or add.
    prefix = f"{keymap.routes.model.base_model_prefix}."
    source_keys = {key.removeprefix(prefix): key for key in group.conversion.keys}
    reverted = keymap.routes.revert(tensors)
    return {source_keys.get(key.removeprefix(prefix), key): value for key, value in reverted.items()}
