"""From a checkpoint to Hugging Face files, in one process and one tensor at a time."""

import functools
from pathlib import Path

import torch
from torch import Tensor, nn

from fsdp_factory._base.compat.torch_internals import put
from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.arguments import ModelArguments
from fsdp_factory.models.adapters.export import choose_export
from fsdp_factory.models.adapters.inject import adapter_on_meta
from fsdp_factory.models.hf_files.hub import CONFIG_FILE, ModelSource
from fsdp_factory.models.hf_files.keymap import map_keys
from fsdp_factory.models.hf_files.save import Saver
from fsdp_factory.models.hf_files.writer import ADAPTER
from fsdp_factory.models.loader import build_skeleton
from fsdp_factory.models.structure import first_names, parameter_aliases, state_aliases

from .loading import newest_whole
from .record import CONFIG, MODEL, Record
from .tensors import StoredTensors

_HOST = torch.device("cpu")


def checkpoint_saver(path: Path, model_id: str | None, trust_remote_code: bool) -> Saver:
    """What the model's own `save_pretrained` would have written at that moment."""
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
    if f"{CONFIG}/{ADAPTER.config}" in checkpoint.manifest.files:
        outer = adapter_on_meta(model, configs)
    for _, *others in parameter_aliases(model).values():
        for name in stored.metas.keys() & others:  # the run's source held them apart
            put(model, name, nn.Parameter(torch.empty_like(model.get_parameter(name))))
    first_name = first_names(state_aliases(model))

    def gather(name: str, dtype: torch.dtype | None) -> Tensor:
        return stored.full_tensor(first_name[name], dtype)

    choose = functools.partial(choose_export, outer, model, keymap, gather, record.adapter_keys)
    return Saver(choose, _HOST)
