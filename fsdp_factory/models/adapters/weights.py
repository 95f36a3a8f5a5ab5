"""The values of a model with adapters: its base's from their source, and the adapters' from themselves."""

from collections.abc import Callable, Mapping

import torch
from transformers import PreTrainedModel

from fsdp_factory._base.errors import PlanError, abridge

from ..hf_files.read import Destination, copy_chunks
from ..origin import origin_of
from ..structure import first_names, state_aliases, tensor_at
from ..weights import NewWeights, Weights, fill_from_first_rank
from .wrappers import adapted_names, bare, copied_from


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
