"""What saving a model writes: its own tensors, its adapter, or the two merged."""

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base.compat.torch_internals import put
from fsdp_factory._base.errors import PlanError
from ..hf_files.keymap import KeyMap, map_keys
from ..hf_files.save import Export, ExportStep, Gather, export_of, outputs_of, plan_export, save_configs
from ..hf_files.writer import ADAPTER
from ..structure import enclosing, parameter_aliases, tensor_at
from . import files
from .wrappers import adapted_names, bare, find_wrappers, inner_model, is_peft_model


def choose_export(
    outer: Any,
    unsharded: Any,
    keymap: KeyMap,
    gather: Gather,
    adapter_keys: Mapping[str, str] | None,
    dtype: torch.dtype | None,
    merge: bool,
) -> Export:
    """`unsharded` is the inner model on meta, as it was before any pass. `gather` goes by its names."""
    if not is_peft_model(outer):
        if merge:
            raise PlanError("there is no adapter to merge. Leave merge out.")
        return export_of(outer, keymap, gather, dtype)
    if merge:
        return _merged(inner_model(outer), copy.deepcopy(unsharded), keymap, gather, dtype)
    steps = [
        ExportStep((name,), functools.partial(_renamed, key), {key: _as_stored(unsharded, name, dtype)})
        for key, name in (adapter_keys or files.keys_to_save(outer)).items()
    ]
    return Export(steps, gather, functools.partial(files.save_config, outer), ADAPTER)


def _renamed(key: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    (tensor,) = tensors.values()
    return {key: tensor}


def _as_stored(model: nn.Module, name: str, dtype: torch.dtype | None) -> Tensor:
    tensor = tensor_at(model, name).detach().to("meta")
    return tensor.to(dtype or torch.float32) if tensor.is_floating_point() else tensor


def _merged(model: Any, twin: Any, keymap: KeyMap, gather: Gather, dtype: torch.dtype | None) -> Export:
    wrappers, names = find_wrappers(twin), adapted_names(twin)
    if lacking := [
        p for p, w in wrappers.items() if any(getattr(w, "lora_bias", {}).values()) and w.bias is None
    ]:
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
        """PEFT's own arithmetic, on a whole copy of one wrapper."""
        wrapper = wrappers[path]
        full = {
            id(tensor): gather(f"{path}.{name}", None)
            for name, tensor in wrapper.state_dict(keep_vars=True).items()
        }
        full |= {id(p): nn.Parameter(full[id(p)].float(), False) for p in wrapper.parameters()}
        wrapper = copy.deepcopy(wrapper, full)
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
