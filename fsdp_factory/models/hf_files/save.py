"""`save_pretrained` for a sharded model: all ranks gather one tensor at a time, and rank 0 writes it."""

import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.boxes import full_box
from fsdp_factory._base.compat.hf_models import save_remote_code
from fsdp_factory._base.errors import PlanError, abridge
from fsdp_factory.runtime.device import DTYPES
from fsdp_factory.runtime.ranks import together
from fsdp_factory.runtime.watchdog import on_all_ranks
from .files import Stored, open_weights
from .hub import GENERATION_FILE
from .keymap import Assembly, Computed, KeyMap
from .source import SourceFiles
from .writer import MODEL, FileNames, WeightWriter, staged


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


Gather = Callable[[str, torch.dtype | None], Tensor]
"""Gives a model tensor whole on every rank, in a dtype if one is named."""

_DEFAULTS_OF_TRANSFORMERS = {
    "safe_serialization": True,
    "save_original_format": True,
    "push_to_hub": False,
    "state_dict": None,
    "variant": None,
}


@dataclass(frozen=True)
class Export:
    steps: Sequence[ExportStep]
    gather: Gather
    describe: Callable[[Path], None]
    """Writes the configs."""
    files: FileNames = MODEL


def export_of(model: PreTrainedModel, keymap: KeyMap, gather: Gather, dtype: torch.dtype | None) -> Export:
    describe = functools.partial(save_configs, model, dtype=dtype or keymap.main_dtype)
    return Export(list(plan_export(keymap, dtype)), gather, describe)


class Source(NamedTuple):
    """Frozen weights are held in the compute dtype. Their files still have the bits that this dropped."""

    folder: str
    held_as: torch.dtype

    @classmethod
    def if_finer(cls, folder: str, keymap: KeyMap, held: Iterable[Tensor]) -> "Source | None":
        coarse = next((own.dtype for own in held if own.dtype in (torch.bfloat16, torch.float16)), None)
        is_finer = set(DTYPES.values()).intersection(keymap.dtypes.values()) - {coarse}
        return cls(folder, coarse) if folder and coarse and is_finer else None

    def open(self) -> dict[str, Tensor]:
        try:
            return open_weights(Path(self.folder))
        except (PlanError, OSError):  # which is no reason to lose the trained weights
            log.warning(
                f"{self.folder} can no longer be read, so frozen weights are saved rounded to {self.held_as}."
            )
            return {}

    def unrounded(self, tensor: Tensor, stored: Tensor) -> Tensor:
        """An entry that was changed since, or that the file has changed in, stays as it is held."""
        is_finer = stored.dtype != self.held_as and tensor.dtype in (stored.dtype, torch.float32)
        if not (is_finer and stored.is_floating_point() and stored.ndim == tensor.ndim):
            return tensor
        if not tensor.to(self.held_as).to(tensor.dtype).equal(tensor):  # it is trained, or merged
            return tensor
        common = tuple(map(slice, map(min, tensor.shape, stored.shape)))  # a vocabulary may be resized
        tensor, source = tensor.to("cpu", copy=True), stored[common].to(tensor.dtype)
        is_unchanged = source.to(self.held_as).to(tensor.dtype) == tensor[common]
        tensor[common] = source.where(is_unchanged, tensor[common])
        return tensor


class Saver:
    """`choose(dtype, merge, adapters)` says what to write, by subfolder. The active adapter comes first."""

    def __init__(
        self,
        choose: Callable[[torch.dtype | None, bool, Sequence[str] | None], dict[str, Export]],
        device: torch.device,
        files: SourceFiles,
        source: Source | None = None,
        check: Callable[[], object] = tuple,
    ) -> None:
        self._choose, self._device, self._source, self._check = choose, device, source, check
        self._files = files

    def _exports(
        self, dtype: torch.dtype | str | None, merge: bool, adapters: Sequence[str] | None
    ) -> dict[str, Export]:
        self._check()
        exports = self._choose(own := parse_dtype(dtype), merge, adapters)
        if self._files.unloaded and (model := exports.get("")) and model.files is MODEL:
            if not (stored := self._files.open()).keys() >= set(self._files.unloaded):
                log.warning(
                    f"{self._files.folder} can no longer be read, so {abridge(self._files.unloaded)}, "
                    "which the model does not load, is left out."
                )
            kept = (_as_in_source(key, stored.get(key), own) for key in self._files.unloaded)
            exports[""] = replace(model, steps=[*model.steps, *kept])
        return exports

    @on_all_ranks("save_pretrained")
    @torch.no_grad()
    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        *,
        dtype: torch.dtype | str | None = None,
        max_shard_size: int | str = "5GB",
        merge: bool = False,
        selected_adapters: Sequence[str] | None = None,
        **options: object,
    ) -> None:
        """Writes ordinary Hugging Face files, with the source's keys and, unless `dtype` is given, dtypes.

        Of a model with adapters it writes those, or with `merge` a plain model that includes the active one.
        Call it on all ranks. Rank 0 writes, whatever `is_main_process` says.
        """
        with together(self._device):
            _check_request(folder := Path(save_directory).expanduser(), options)
            exports = self._exports(dtype, merge, selected_adapters)
            if any(export.files is MODEL for export in exports.values()):
                self._files.refuse_overwriting(folder)
        for subfolder, export in exports.items():
            self._save(folder / subfolder, export, max_shard_size)

    def named_tensors(self, dtype: torch.dtype | str | None, merge: bool) -> Iterator[tuple[str, Tensor]]:
        """What `save_pretrained` would write, on every rank. Bad arguments raise before the first tensor."""
        with together(self._device):
            export = next(iter(self._exports(dtype, merge, None).values()))
        stored = self._open_source(export)

        def stream() -> Iterator[tuple[str, Tensor]]:
            for step in export.steps:
                self._check()
                yield from self._converted(step, _gathered(step, export.gather), stored)

        return stream()

    def _save(self, folder: Path, export: Export, max_shard_size: int | str) -> None:
        writer, stored = None, dict[str, Tensor]()
        expected = {key: tensor for step in export.steps for key, tensor in step.outputs.items()}
        with ExitStack() as publish:
            with together(self._device):
                if not dist.is_initialized() or dist.get_rank() == 0:
                    staging = publish.enter_context(staged(folder, export.files))
                    export.describe(staging)
                    if export.files is MODEL:
                        self._files.copy_tokenizer(staging, folder)
                    writer = WeightWriter(staging, expected, export.files, max_shard_size)
                    stored = self._open_source(export)
            with log.progress("Saving weights", sum(tensor.nbytes for tensor in expected.values())) as bar:
                for step in export.steps:
                    self._write(step, export.gather, writer, stored)
                    bar.update(sum(tensor.nbytes for tensor in step.outputs.values()))
            with together(self._device):
                publish.close()

    def _write(
        self, step: ExportStep, gather: Gather, writer: WeightWriter | None, stored: Mapping[str, Tensor]
    ) -> None:
        tensors = _gathered(step, gather)
        with together(self._device):
            if writer:
                for key, tensor in self._converted(step, tensors, stored):
                    writer.write(key, tensor)

    def _open_source(self, export: Export) -> dict[str, Tensor]:
        return self._source.open() if self._source and export.files is MODEL else {}

    def _converted(
        self, step: ExportStep, tensors: Mapping[str, Tensor], stored: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        for key, own in step.convert(tensors).items():
            tensor = own.to(step.outputs[key].dtype)
            if tensor.dtype == torch.float16 and tensor.isinf().any():
                raise PlanError(f"{key} has values that fp16 cannot hold. Save with dtype='bf16'.")
            if self._source and key in stored:
                tensor = self._source.unrounded(tensor, stored[key])
            yield key, tensor.to(self._device).contiguous()


def _as_in_source(key: str, stored: Stored | None, dtype: torch.dtype | None) -> ExportStep:
    """Ranks that have lost the file still take the step."""
    if stored is None:
        return ExportStep((), lambda _: {}, {})
    dtype = dtype if dtype and stored.dtype.is_floating_point else stored.dtype
    like = torch.empty(stored.shape, dtype=dtype, device="meta")
    return ExportStep((), lambda _: {key: stored[full_box(like.shape)].clone()}, {key: like})


@torch.no_grad()
def _gathered(step: ExportStep, gather: Gather) -> dict[str, Tensor]:
    # Casting shards before the gather sends and holds fewer bytes.
    dtypes = {tensor.dtype for tensor in step.outputs.values()}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    return {name: gather(name, dtype) for name in step.names}


def _check_request(folder: Path, options: dict[str, object]) -> None:
    if folder.exists() and not folder.is_dir():
        raise PlanError(f"save_pretrained needs a folder, and {folder} is a file.")
    for name, value in options.items():
        if name not in _DEFAULTS_OF_TRANSFORMERS or value is not _DEFAULTS_OF_TRANSFORMERS[name]:
            raise PlanError(
                f"save_pretrained of a sharded model cannot take {name}={value!r:.40}. Its options are "
                "dtype, max_shard_size, merge and selected_adapters; convert or upload the folder afterwards."
            )


def parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None:
        return None
    for name, known in DTYPES.items():
        if str(dtype).lower() in (name, str(known), str(known).removeprefix("torch.")):
            return known
    raise PlanError(f"dtype={dtype!r} cannot hold the weights. Use one of {', '.join(DTYPES)}.")


def save_configs(model: PreTrainedModel, folder: Path, dtype: torch.dtype, untie: bool = False) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
            if untie:
                part.tie_word_embeddings = False
    save_remote_code(model, str(folder), config)
    config.save_pretrained(folder)
    if model.can_generate():
        # Its own save_pretrained refuses odd sampling settings, which must not cost anyone a trained model.
        model.generation_config.to_json_file(folder / GENERATION_FILE, keys_to_pop=["compile_config"])
