"""Where a model's values come from: a checkpoint, a seed, or the model itself.

Each source is prepared while the model is still whole, and later fills whatever chunks a rank holds.
"""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from fsdp_factory._base.boxes import full_box
from fsdp_factory._base.compat.hf_models import never_saved
from fsdp_factory._base.compat.torch_internals import put
from .hf_files.keymap import Destination, KeyMap, copy_chunks, default_keymap, read_into
from .initialize import drop_parameters, initial_values
from .matching import match_checkpoint
from .origin import origin_of
from .structure import aliases, parameter_aliases, state_aliases, tensor_at


class Weights(Protocol):
    """After construction, the model has its buffers, and its parameters may be dropped."""

    keymap: KeyMap

    def fill(self, destinations: Mapping[str, Destination]) -> None: ...


class NewWeights:
    """Read from `path`; what is not there, or everything if there is no path, is drawn from the seed."""

    def __init__(self, model: PreTrainedModel, path: Path | None) -> None:
        origin = origin_of(model)
        self._seed = origin.seed
        self._match = match_checkpoint(model, path) if path else None
        origin.files.folder = str(path.absolute()) if path else ""
        drop_parameters(model)
        self.keymap = origin.keymap = self._match.keymap if self._match else _own_keymap(model)
        provided = self._match.provided if self._match else {}
        self._to_draw = [name for name in parameter_aliases(model) if name not in provided]
        origin.beyond_source.update(self._to_draw)
        self._unsharded = copy.deepcopy(model, {id(origin): origin}) if self._to_draw else None
        materialize_buffers(model, provided, self._seed)

    def fill(self, destinations: Mapping[str, Destination]) -> None:
        if match := self._match:
            wanted = {source: destinations[name] for name, source in match.provided.items()}
            read_into(wanted, match.keymap, match.stored)
        if self._unsharded:
            for name, tensor in initial_values(self._unsharded, self._to_draw, self._seed):
                copy_chunks(destinations[name], tensor)


class ExistingWeights:
    """Taken from a model in memory. Rank 0's count, in case the ranks built theirs from different seeds."""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        recorded = origin_of(model).keymap
        self.keymap = recorded if recorded and _still_fits(recorded, model) else _own_keymap(model)
        if not recorded and Path(model.name_or_path).is_dir() and model.name_or_path:
            origin_of(model).files.folder = str(Path(model.name_or_path).absolute())
        self._device = device
        self._tensors = {name: tensor_at(model, name).detach() for name in state_aliases(model)}

    def fill(self, destinations: Mapping[str, Destination]) -> None:
        fill_from_first_rank(self._tensors, destinations, self._device)


def fill_from_first_rank(
    tensors: dict[str, Tensor], destinations: Mapping[str, Destination], device: torch.device
) -> None:
    """Empties `tensors` as it goes."""
    for name in list(tensors):
        tensor = tensors.pop(name).to(device).contiguous()
        dist.broadcast(tensor, src=0)
        copy_chunks(destinations[name], tensor)


def _own_keymap(model: PreTrainedModel) -> KeyMap:
    return default_keymap(model, state_aliases(model).keys() - never_saved(model))


def _still_fits(keymap: KeyMap, model: PreTrainedModel) -> bool:
    """The user may have changed the model since it was loaded."""
    shapes, state = keymap.shapes(), model.state_dict()
    covered = all(
        shapes.keys() & set(tied) or name in never_saved(model) for name, tied in state_aliases(model).items()
    )
    return covered and all(name in state and state[name].shape == shape for name, shape in shapes.items())


def materialize_buffers(model: PreTrainedModel, provided: Mapping[str, str], seed: int) -> None:
    """Buffers, and tensors kept as plain attributes, are whole on every rank."""
    plain = [
        (f"{path}.{name}" if path else name, value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    ]
    named = [*model.named_buffers(remove_duplicate=False), *plain]
    on_meta = aliases((name, tensor) for name, tensor in named if tensor.is_meta)
    values = dict(initial_values(model, [name for name in on_meta if name not in provided], seed))
    for name, tied in on_meta.items():
        # What the checkpoint will fill starts as ones, since planning may run the model before that.
        like = tensor_at(model, name)
        value = (
            values[name][full_box(values[name].shape)]
            if name in values
            else torch.ones_like(like, device="cpu")
        )
        for alias in tied:
            put(model, alias, value)
