"""An adapter's files as PEFT writes them, and what saving writes: the model, its adapter, or both merged."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base.compat.torch_internals import put
from fsdp_factory._base.errors import PlanError, abridge
from fsdp_factory.config import limits
from fsdp_factory.config.reading import read_json
from ..hf_files.files import open_weights
from ..hf_files.keymap import KeyMap, map_keys
from ..hf_files.save import Export, ExportStep, Gather, export_of, outputs_of, plan_export, save_configs
from ..hf_files.writer import ADAPTER
from ..origin import origin_of
from ..structure import enclosing, parameter_aliases, tensor_at, unrounded_meta
from .wrappers import (
    adapted_names,
    bare,
    copied_from,
    find_wrappers,
    inner_model,
    is_auxiliary,
    is_peft_model,
)

PREFIX = "base_model.model."
"""What a `PeftModel` puts before the inner model's names."""
DEFAULT = "default"
"""PEFT's name for an adapter that was given none."""


def adapter_names(outer: Any) -> list[str]:
    """The active one first."""
    return sorted(outer.peft_config, key=lambda name: name != outer.active_adapter)


def keys_to_save(outer: Any, adapter: str) -> dict[str, str]:
    """PEFT's own, and whatever else the source cannot give back. PEFT loads those too."""
    model = outer.get_base_model()
    origin, renamed = origin_of(model), adapted_names(model)
    keys = _pefts_keys(outer, adapter, with_embeddings=origin.vocabulary_change is not None)
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    changed = {renamed.get(name, name) for name in origin.beyond_source} | trained
    replaced = {renamed[name] for own, name in copied_from(model).items() if f".{adapter}." in own}
    of_base = changed.intersection(renamed.values()) - replaced - set(keys.values())
    return keys | {PREFIX + name: name for name in sorted(of_base)}


def _pefts_keys(outer: Any, adapter: str, with_embeddings: bool) -> dict[str, str]:
    """For each key that PEFT would write, the inner model's tensor. Asks PEFT, with numbers for tensors."""
    from peft import get_peft_model_state_dict

    names = list(outer.get_base_model().state_dict())
    numbered = {f"{PREFIX}{name}": torch.tensor(number) for number, name in enumerate(names)}
    chosen = get_peft_model_state_dict(outer, numbered, adapter, save_embedding_layers=with_embeddings)
    return {key: names[int(number)] for key, number in chosen.items()}


def read_adapter_settings(folder: Path) -> dict[str, Any]:
    try:
        return read_json(folder / ADAPTER.config, limits.SETTINGS_BYTES)
    except PlanError as error:
        raise PlanError(
            f"peft_config={str(folder)!r} is no folder with a readable {ADAPTER.config}: {error}"
        ) from None


def read_adapter(outer: Any, adapter: str, folder: Path) -> dict[str, Tensor]:
    """By name in the inner model. The tensors are memory maps."""
    if not (file := next(filter(Path.is_file, map(folder.joinpath, ADAPTER.entries)), None)):
        raise PlanError(f"peft_config={str(folder)!r} holds no {ADAPTER.entries[0]}.")
    stored, model, own = open_weights(file), outer.get_base_model(), _pefts_keys(outer, adapter, False)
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


def check_same_scale(config: Any, file: Path) -> None:
    """These change what an adapter's weights mean, but not their shapes."""
    saved = read_json(file, limits.SETTINGS_BYTES)
    for name in ("lora_alpha", "alpha", "alpha_pattern", "use_rslora"):
        if name in saved and saved[name] != (own := getattr(config, name, None)):
            raise PlanError(f"the checkpoint's adapter has {name}={saved[name]!r}, and this one {own!r}.")


def save_config(outer: Any, adapter: str, folder: Path) -> None:
    config, cls = copy.deepcopy(outer.peft_config[adapter]), type(outer.get_base_model())
    config.inference_mode = True
    # With no task, this is how AutoPeftModel finds the base model's class.
    mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else mapping)


def choose_exports(
    outer: Any,
    unsharded: Callable[[], Any],
    keymap: KeyMap,
    gather: Gather,
    recorded_keys: Mapping[str, Mapping[str, str]] | None,
    dtype: torch.dtype | None,
    merge: bool,
    selected: Sequence[str] | None,
) -> dict[str, Export]:
    """By subfolder. `unsharded` makes the inner model on meta, without passes. `gather` goes by its names."""
    names = adapter_names(outer) if is_peft_model(outer) else []
    if selected is not None and (merge or isinstance(selected, str) or not set() < {*selected} <= {*names}):
        raise PlanError(
            f"selected_adapters={selected!r} must be a list of some of {names}. With merge=True, choose with "
            "model.set_adapter."
        )
    if not names:
        if merge:
            raise PlanError("there is no adapter to merge. Leave merge out.")
        return {"": export_of(outer, keymap, gather, dtype)}
    model = inner_model(outer)
    if merge:
        return {"": _merged(model, unsharded(), keymap, gather, dtype)}

    def export(adapter: str) -> Export:
        steps = [
            ExportStep((name,), functools.partial(_renamed, key), {key: _as_stored(model, name, dtype)})
            for key, name in (
                recorded_keys[adapter] if recorded_keys else keys_to_save(outer, adapter)
            ).items()
        ]
        return Export(steps, gather, functools.partial(save_config, outer, adapter), ADAPTER)

    chosen = (name for name in names if selected is None or name in selected)
    return {"" if name == DEFAULT or len(names) == 1 else name: export(name) for name in chosen}


def _renamed(key: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    (tensor,) = tensors.values()
    return {key: tensor}


def _as_stored(model: nn.Module, name: str, dtype: torch.dtype | None) -> Tensor:
    tensor = unrounded_meta(tensor_at(model, name))
    return tensor.to(dtype or torch.float32) if tensor.is_floating_point() else tensor


def _merged(model: Any, twin: Any, keymap: KeyMap, gather: Gather, dtype: torch.dtype | None) -> Export:
    wrappers, names = find_wrappers(twin), adapted_names(twin)
    biased = (p for p, w in wrappers.items() if any(map(getattr(w, "lora_bias", {}).get, w.active_adapters)))
    if lacking := [path for path in biased if wrappers[path].bias is None]:
        raise PlanError(f"lora_bias cannot be merged into {lacking[0]}, which has no bias. Save the adapter.")
    with bare(twin):
        was_tied = _untie(twin, wrappers)
        if was_tied:
            absent = [name for name in was_tied if name not in keymap.shapes()]
            keymap = map_keys(
                twin, outputs_of(keymap) | {n: _as_stored(twin, n, keymap.main_dtype) for n in absent}
            )

    @functools.lru_cache(maxsize=1)
    def merged_layer(path: str) -> nn.Module:
        """PEFT's own arithmetic, on a full copy of one wrapper."""
        wrapper = wrappers[path]
        full = {
            id(tensor): gather(f"{path}.{name}", None)
            for name, tensor in wrapper.state_dict(keep_vars=True).items()
        }
        full |= {id(p): nn.Parameter(full[id(p)].float(), False) for p in wrapper.parameters()}
        wrapper = copy.deepcopy(wrapper, full)
        if is_auxiliary(wrapper) and not wrapper.active_adapters:  # it is another adapter's
            return wrapper.original_module
        if hasattr(type(wrapper), "unload_and_optionally_merge_module"):
            return wrapper.unload_and_optionally_merge_module(
                merge=True, safe_merge=False, adapter_names=None
            )
        wrapper.merge()
        return wrapper.get_base_layer()

    def gather_merged(name: str, dtype: torch.dtype | None) -> Tensor:
        if path := enclosing(name, wrappers):
            return tensor_at(merged_layer(path), name.removeprefix(f"{path}.")).to(dtype=dtype)
        return gather(names[name], dtype)

    def describe(folder: Path) -> None:
        save_configs(model, folder, dtype or keymap.main_dtype, untie=bool(was_tied))

    return Export(list(plan_export(keymap, dtype)), gather_merged, describe)


def _untie(model: Any, wrappers: Mapping[str, nn.Module]) -> list[str]:
    """An adapter on one user of a tied weight makes the two differ. Returns their names."""
    groups = [tied for tied in parameter_aliases(model).values() if len(tied) > 1]
    if not any(enclosing(name, wrappers) for tied in groups for name in tied):
        return []
    names = [name for tied in groups for name in tied]
    for name in names:
        put(model, name, nn.Parameter(torch.empty_like(model.get_parameter(name))))
    return names
