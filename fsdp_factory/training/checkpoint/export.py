"""From a checkpoint to a model's files, in one process."""

import copy
import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base.boxes import full_box
from fsdp_factory._base.compat.hf_models import extra_files
from fsdp_factory._base.compat.torch_internals import put
from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.arguments import ModelArguments
from fsdp_factory.config.sizes import Grid
from fsdp_factory.models.adapters.files import choose_exports
from fsdp_factory.models.adapters.inject import adapters_on_meta
from fsdp_factory.models.hf_files.files import CONFIG_FILE
from fsdp_factory.models.hf_files.hub import ModelSource
from fsdp_factory.models.hf_files.keymap import map_keys, read_tensor
from fsdp_factory.models.hf_files.save import Saver, Source
from fsdp_factory.models.hf_files.source import SourceFiles
from fsdp_factory.models.loader import build_skeleton
from fsdp_factory.models.structure import first_names, parameter_aliases, state_aliases
from fsdp_factory.ops.quantized import BlockFormat
from fsdp_factory.parallel.placement import Placement
from fsdp_factory.parallel.quantized import QuantizedWeight
from fsdp_factory.runtime.device import DTYPES
from . import frozen
from .loading import newest_whole
from .record import CONFIG, MODEL, Record
from .tensors import StoredTensors

_HOST = torch.device("cpu")


def checkpoint_saver(
    path: Path, model_id: str | None, trust_remote_code: bool, source: Path | None = None
) -> Saver:
    """What the model's own `save_pretrained` would have written then. Its `source` may have moved since."""
    checkpoint = newest_whole(path, _HOST, with_optimizer=False)
    record, stored = Record.read(checkpoint), StoredTensors(checkpoint, MODEL)
    configs = checkpoint.file(f"{CONFIG}/{CONFIG_FILE}").parent
    args = ModelArguments(
        model_name_or_path=str(configs), model_id=model_id, trust_remote_code=trust_remote_code
    )
    outer = model = build_skeleton(args, ModelSource(args))
    if type(model).__name__ != record.model_class:
        raise PlanError(
            f"the checkpoint is of a {record.model_class}, and its config "
            f"leads to a {type(model).__name__}. Give its --model-id, and --import what registers it."
        )
    keymap = map_keys(model, {key: tensor.on_meta() for key, tensor in record.source.items()})
    if adapters := record.adapters():
        outer = adapters_on_meta(
            model, {name: checkpoint.file(file).parent for name, (file, _) in adapters.items()}
        )
    for _, *others in parameter_aliases(model).values():
        for name in {*stored.metas, *record.left_to_source}.intersection(
            others
        ):  # the run's source held them apart
            put(model, name, nn.Parameter(torch.empty_like(model.get_parameter(name))))
    first_name = first_names(state_aliases(model))

    files = SourceFiles(record.source_folder, record.source_quantization, extra_files(model.config))
    files = replace(files, unloaded=record.unloaded, has_same_vocabulary=record.has_same_vocabulary)
    if source and not source.is_dir():
        raise PlanError(f"--source {source} is no folder.")
    files.folder, left_out = str(source or files.folder), set(record.left_to_source)
    files.tokenizer_folder, files.is_needed = str(checkpoint.folder), bool(left_out)
    held = torch.empty(0, dtype=DTYPES[record.plan["fsdp_plan"]["param_dtype"] or "fp32"], device=_HOST)
    in_source, quantized = (
        frozen.names_in_source(model, keymap),
        BlockFormat(record.plan.get("quantize_frozen", "")),
    )

    @functools.cache
    def of_source() -> dict[str, Any]:
        if frozen.fingerprint(files, model, keymap, left_out) != record.source_fingerprint:
            raise frozen.refusal(checkpoint.folder, record.source_folder, files, "Give a copy as --source.")
        return files.open()

    def gather(alias: str, dtype: torch.dtype | None) -> Tensor:
        shape = record.quantized.get(name := first_name[alias])
        if name in left_out:
            tensor = torch.empty(model.get_parameter(name).shape, device=_HOST)
            read_tensor([(full_box(tensor.shape), tensor)], in_source[name], keymap, of_source())
        else:
            tensor = stored.full_tensor(name, None if shape else dtype)
        if shape is None:
            return tensor.to(held.dtype if name in left_out else tensor.dtype).to(dtype=dtype)
        packed = quantized.quantize(tensor) if name in left_out else tensor
        return QuantizedWeight(quantized, Placement(shape, Grid(1, 1))).values(packed, dtype or held.dtype)

    keys = {name: own for name, (_, own) in adapters.items()}
    choose = functools.partial(choose_exports, outer, lambda: copy.deepcopy(model), keymap, gather, keys)
    return Saver(
        choose,
        _HOST,
        files,
        Source.if_finer(files.folder, keymap, [*stored.metas.values(), *[held] * bool(left_out)]),
    )
