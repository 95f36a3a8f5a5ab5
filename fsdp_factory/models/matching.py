"""Matching a checkpoint to a model, whose vocabulary may have another size, before anything is read."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fsdp_factory._base.boxes import Box, full_box, shape_of, with_span
from fsdp_factory._base.compat.hf_models import ORIGIN_KEY, extra_files, may_be_missing, never_saved
from fsdp_factory._base.compat.torch_internals import put
from fsdp_factory._base.errors import PlanError, Problems, abridge
from .classes import named_class
from .hf_files.files import Stored, dequantized, open_weights, refuse_raw
from .hf_files.keymap import Assembly, KeyMap, map_keys
from .initialize import construct_on_meta
from .origin import origin_of
from .structure import ancestors, contains, state_aliases, tensor_at

_ROWS_AT_A_TIME = 1024


@dataclass(frozen=True)
class Resized:
    """Old entries as they are. New ones are their mean, which gives new tokens an ordinary probability."""

    stored: Stored
    shape: torch.Size
    dim: int

    @classmethod
    def if_vocabulary(cls, stored: Stored, shape: torch.Size, change: tuple[int, int]) -> "Resized | None":
        pairs = list(zip(stored.shape, shape, strict=False))
        differing = [dim for dim, (old, new) in enumerate(pairs) if old != new]
        if len(stored.shape) == len(shape) and [pairs[dim] for dim in differing] == [change]:
            return cls(stored, shape, differing[0])
        return None

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    def __getitem__(self, box: Box, /) -> Tensor:
        span, old_size = box[self.dim], self.stored.shape[self.dim]
        if span.stop <= old_size:
            return self.stored[box]
        total = torch.zeros(shape_of(with_span(box, self.dim, 0, 1)))
        for start in range(0, old_size, _ROWS_AT_A_TIME):
            rows = self.stored[with_span(box, self.dim, start, min(start + _ROWS_AT_A_TIME, old_size))]
            total += rows.double().sum(self.dim, keepdim=True)  # exact enough not to depend on the box
        kept = self.stored[with_span(box, self.dim, min(span.start, old_size), old_size)]
        added = with_span(box, self.dim, max(span.start, old_size), span.stop)
        return torch.cat((kept.float(), (total / old_size).expand(shape_of(added))), self.dim)


_MOST_PROBLEMS = 8


@dataclass(frozen=True)
class CheckpointMatch:
    stored: dict[str, Stored]
    keymap: KeyMap
    provided: dict[str, str]
    """For each tensor's first name, the name under which the checkpoint has it; they differ by a tie."""


def match_checkpoint(model: PreTrainedModel, path: Path) -> CheckpointMatch:
    """Raises unless the checkpoint has every tensor in the right shape, or the tensor is a new head's."""
    origin = origin_of(model)
    tensors = open_weights(path, extra_files(model.config))
    stored = dequantized(tensors, origin.files.quantization)
    origin.files.extra_files = extra_files(model.config)
    if len(stored) < len(tensors):
        origin.notes.append("dequantized; saving writes plain bf16")
    keymap = map_keys(model, stored)
    _fit_changed_sizes(model, keymap, stored)
    _untie_if_stored_apart(model, keymap, stored)

    shapes, heads = keymap.shapes(), _NewHeads(model, keymap)
    provided = {}
    new: list[str] = []
    missing: list[str] = []
    for name, tied in state_aliases(model).items():
        if found := next((alias for alias in tied if alias in shapes), None):
            provided[name] = found
        else:
            (new if heads.is_new(name) else missing).append(name)
    _check(model, keymap, missing, path)

    for name in set(new) - never_saved(model):
        keymap.assembled[name] = Assembly.single(name, tensor_at(model, name).shape)
    keymap.assembled = dict(sorted(keymap.assembled.items()))
    if new:
        origin.notes.append(f"newly initialised: {abridge(new, limit=8)}")
    if keymap.routes.unused:
        origin.notes.append(f"in the checkpoint but unused: {abridge(keymap.routes.unused)}")
        origin.files.unloaded = list(keymap.routes.unused) if _is_as_stored(model) else []
    return CheckpointMatch(stored, keymap, provided)


def _is_as_stored(model: PreTrainedModel) -> bool:
    """What a model with fewer layers, another head or other tokens leaves out, it is meant to leave out."""
    origin, name = origin_of(model), type(model).__name__
    if (config := origin.config) is None or name not in (config.architectures or [name]):
        return False
    if origin.vocabulary_change or type(config) is not type(model.config):
        return False
    ours, theirs = (own.to_dict() | {ORIGIN_KEY: ""} for own in (model.config, config))
    return (
        ours == theirs
        or construct_on_meta(type(model), config).state_dict().keys() == model.state_dict().keys()
    )


def _check(model: PreTrainedModel, keymap: KeyMap, missing: list[str], path: Path) -> None:
    problems = Problems()
    if missing:
        unused = keymap.routes.unused
        hint = f"It has {abridge(unused)}, which the model does not use. " if unused else ""
        problems.append(
            f"the checkpoint at {path} is missing {abridge(missing)}. {hint}Check that its files are "
            "complete and that the config, with your overrides, is theirs."
        )
    state = model.state_dict()
    for name, shape in keymap.shapes().items():
        if name in state and shape != state[name].shape:
            problems.append(
                f"{abridge(keymap.keys_of(name), limit=2)}: the checkpoint gives {name} the shape "
                f"{list(shape)}, and the config asks for {list(state[name].shape)}. Sizes can only change "
                "with vocab_size, num_labels or train_from_scratch."
            )
    with problems.collect():
        for name, assembly in keymap.assembled.items():
            for part in assembly.parts if state[name].is_floating_point() else ():
                refuse_raw(part.key, keymap.dtypes[part.key])
        for key in (key for group in keymap.computed for key in group.conversion.keys):
            refuse_raw(key, keymap.dtypes[key])
    if (more := len(problems) - _MOST_PROBLEMS) > 0:
        raise PlanError(*problems[:_MOST_PROBLEMS], f"and {more} more of the kind.")
    problems.raise_if_any()


def _fit_changed_sizes(model: PreTrainedModel, keymap: KeyMap, stored: dict[str, Stored]) -> None:
    """A vocabulary that the user resized is read in part; a classifier for other labels is not read."""
    origin = origin_of(model)
    for name, key in keymap.routes.renamed.items():
        shape = tensor_at(model, name).shape
        if stored[key].shape == shape:
            continue
        change = origin.vocabulary_change
        if change and (resized := Resized.if_vocabulary(stored[key], shape, change)):
            stored[key], keymap.assembled[name] = resized, Assembly.single(key, shape)
        elif origin.has_new_labels and _is_head(model, name) and shape[0] == model.config.num_labels:
            del keymap.assembled[name]


def _untie_if_stored_apart(model: PreTrainedModel, keymap: KeyMap, stored: dict[str, Stored]) -> None:
    """As transformers does: weights that differ in the checkpoint stay apart, whatever the config says."""
    for tied in state_aliases(model).values():
        names = [name for name in tied if name in keymap.routes.renamed and name in keymap.assembled]
        for name in names[1:]:
            a, b = (stored[keymap.routes.renamed[n]] for n in (names[0], name))
            tensor = tensor_at(model, name)
            if isinstance(tensor, nn.Parameter) and not torch.equal(
                a[full_box(a.shape)], b[full_box(b.shape)]
            ):
                put(model, name, nn.Parameter(torch.empty_like(tensor), tensor.requires_grad))
                model.all_tied_weights_keys.pop(name, None)
                origin_of(model).notes.append(f"{name} is not tied: it differs from {names[0]} in the files")


def _is_head(model: PreTrainedModel, name: str) -> bool:
    return model.base_model is not model and not contains(model.base_model_prefix, name)


class _NewHeads:
    """Tells a tensor that the checkpoint never had from one that it has lost."""

    def __init__(self, model: PreTrainedModel, keymap: KeyMap) -> None:
        self._model, self._keymap = model, keymap

    def is_new(self, name: str) -> bool:
        model = self._model
        if may_be_missing(model, name) or name in never_saved(model) or name.endswith("num_batches_tracked"):
            return True
        if name in self._keymap.routes.renamed:  # a classifier for other labels
            return True
        if self._written is not None:
            return self._without_prefix(name) not in self._written
        # The class that wrote the checkpoint is unknown: only a head that is absent as a whole is new.
        if type(model).__name__ in (model.config.architectures or ()) or not _is_head(model, name):
            return False
        head = name.partition(".")[0]
        is_output_layer = model.get_submodule(next(ancestors(name))) is model.get_output_embeddings()
        return not is_output_layer and not any(contains(head, found) for found in self._keymap.shapes())

    @cached_property
    def _written(self) -> set[str] | None:
        """The tensors of the class that wrote the checkpoint."""
        cls = named_class(self._model.config)
        if cls is None:
            return None
        writer = self._model if cls is type(self._model) else construct_on_meta(cls, self._model.config)
        return set(map(self._without_prefix, writer.state_dict()))

    def _without_prefix(self, name: str) -> str:
        return name.removeprefix(f"{self._model.base_model_prefix}.")
