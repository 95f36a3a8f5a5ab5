"""Sharding a model whose weights are shards already: a copy of it, or itself with other adapters."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base.chain import naming_conflicts
from fsdp_factory._base.errors import PlanError, abridge
from fsdp_factory.models.adapters.wrappers import adapted_names, copied_from, inner_model, is_peft_model
from fsdp_factory.models.copies import restored, weightless_copy
from fsdp_factory.models.hf_files.keymap import Destination, copy_chunks
from fsdp_factory.models.origin import origin_of
from fsdp_factory.models.structure import first_names, map_parameters, parameter_aliases
from fsdp_factory.models.weights import fill_from_first_rank
from fsdp_factory.parallel.layout import Layout, resolve_layout
from fsdp_factory.runtime.ranks import together
from fsdp_factory.training.checkpoint.optimizer import RETIRED
from fsdp_factory.training.checkpoint.record import Run
from .agreement import require_same_config
from .build import Parts, apply_passes, assemble, require_same_layout


def frozen_copy(parts: Parts, dtype: torch.dtype | None) -> Parts:
    """It has the same layout, so each rank copies its own shards."""
    run, layout = parts.run, parts.layout
    with together(run.mesh.device):
        run.sharded.require_idle("frozen_copy")
        with parts.changes.undone():
            outer = weightless_copy(run.model, copy.copy(origin_of(inner_model(run.model))))
    for module in outer.requires_grad_(False).modules():
        module.training = False  # `eval` would have transformers look for kernels for the meta device
    stored = {
        name: dtype if dtype and own.is_floating_point and name not in layout.kept_in_fp32 else own
        for name, own in layout.stored_dtypes.items()
    }
    applied = apply_passes(outer, replace(layout, stored_dtypes=stored), run.mesh.device)
    weights = _HeldWeights(parts, applied.layout, {name: name for name in layout.placements}, {})
    return assemble(applied, weights, parts.asked, parts.features)


def rebuild(
    parts: Parts, change: Callable[[Any], Any], needs_weights: bool = False, in_fp32: bool = False
) -> Parts:
    """`change` gets the model without its passes, on meta unless it `needs_weights`, and returns it.

    The model is then sharded as if `create` had made it so. Its parameters stay the very same objects, unless
    they are frozen and now stored otherwise. After an error it is as it was.
    """
    run, old = parts.run, parts.run.shards
    model, device = inner_model(run.model), run.mesh.device
    with together(device):
        run.sharded.require_idle("adding or deleting an adapter")
        parts.changes.require_unwrapped()
    run.frozen.note_changes()
    trained = set[str]() if is_peft_model(run.model) else _trained(run)
    places = {_place(model, name): name for name in old.parameters}
    values = {name: old.full_tensor(name).cpu() for name in old.parameters if needs_weights}
    with restored(run.model, only_after_errors=True), naming_conflicts(model):
        with together(device):
            put_back, names = parts.changes.undo(), {own: name for name, own in model.named_parameters()}
            map_parameters(model, lambda own: values.pop(names[own], own).to(own.dtype))
            outer = change(run.model)
            layout = resolve_layout(parts.asked, model, run.mesh.sizes.world, device.type)
            held = {n: places[own] for n in layout.placements if (own := _place(model, n)) in places}
            # No bit is lost: only a first adapter rounds weights, and only those that the source has.
            finer = (name for name, own in held.items() if old.parameters[own].dtype == torch.float32)
            exact = [name for name in finer if outer is run.model or held[name] in trained]
            exact += [n for n, own in layout.stored_dtypes.items() if in_fp32 and own.is_floating_point]
            layout = replace(
                layout,
                stored_dtypes=layout.stored_dtypes | dict.fromkeys(exact, torch.float32),
                quantized={name: layout.quantized[name] for name in layout.quantized.keys() - exact},
            )
            kept = _kept(parts, layout, model, held)
        require_same_config(outer)
        require_same_layout(outer, layout)
        weights = _weights_after(parts, layout, model, held, kept)
        applied = apply_passes(outer, layout, device, kept)
    rebuilt = assemble(applied, weights, parts.asked, parts.features, run.scaler)
    run.sharded.is_replaced = True
    origin_of(model).beyond_source |= trained
    for parameter in set(old.parameters.values()).difference(kept.values()):
        setattr(parameter, RETIRED, True)
    put_back()
    return rebuilt


def _trained(run: Run) -> set[str]:
    """The parameters that training has taken away from the source, which an adapter's file must then hold."""
    names = {name for name, own in run.shards.parameters.items() if own.requires_grad}
    if origin_of(run.model).files.folder:
        return names.difference(run.frozen.in_source(names))
    return names if run.sharded.has_had_backward else set()


def _place(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Unlike a parameter's name, it stays when PEFT wraps the layer."""
    path, _, leaf = name.rpartition(".")
    return model.get_submodule(path), leaf


def _kept(parts: Parts, layout: Layout, model: nn.Module, held: Mapping[str, str]) -> dict[str, nn.Parameter]:
    old, before = parts.run.shards.parameters, parts.layout
    kept = {
        name: old[own]
        for name, own in held.items()
        if (layout.stored(name), layout.stored_dtypes[name]) == (before.stored(own), old[own].dtype)
    }
    trained = (
        n for n, own in held.items() if old[own].requires_grad and model.get_parameter(n).requires_grad
    )
    if moved := [name for name in trained if name not in kept]:
        raise PlanError(
            f"this adapter would change how {abridge(moved, 2)} is split, which an optimizer may hold. Give "
            "all adapters as peft_config in the model arguments."
        )
    return kept


def _weights_after(
    parts: Parts, layout: Layout, model: Any, held: Mapping[str, str], kept: Mapping[str, nn.Parameter]
) -> "_HeldWeights":
    first_name, of_bare = first_names(parameter_aliases(model)), adapted_names(model)
    copies = {n: held[first_name[of_bare[own]]] for n, own in copied_from(model).items() if n in first_name}
    given = {name: own.detach() for name, own in model.named_parameters() if not own.is_meta}
    saved, origin_of(model).adapter_values = origin_of(model).adapter_values, {}
    given |= {first_name[name]: own.float() for name, own in saved.items() if name in first_name}
    sources = {name: own for name, own in (copies | dict(held)).items() if name not in {*given, *kept}}
    return _HeldWeights(parts, layout, sources, given)


class _HeldWeights:
    """`sources` has the names in the earlier model, and `given` the full values of what is new."""

    def __init__(
        self, parts: Parts, layout: Layout, sources: Mapping[str, str], given: dict[str, Tensor]
    ) -> None:
        self.keymap, self._run, self._sources, self._given = parts.run.keymap, parts.run, sources, given
        self._alike = {
            name
            for name, own in sources.items()
            if layout.stored(name) == parts.layout.stored(own)
            and (name in layout.quantized) == (own in parts.layout.quantized)
        }

    @torch.no_grad()
    def fill(self, destinations: Mapping[str, Destination]) -> None:
        old = self._run.shards
        for name, source in self._sources.items():
            if name in self._alike:
                chunks = old.chunks(source, old.parameters[source])
                targets = getattr(destinations[name], "stored", destinations[name])
                for (_, target), (_, chunk) in zip(targets, chunks, strict=True):
                    target.copy_(chunk)
            else:
                copy_chunks(destinations[name], old.full_tensor(source))
        fill_from_first_rank(self._given, destinations, self._run.mesh.device)
