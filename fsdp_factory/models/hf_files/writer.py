"""Writing safetensors files a tensor at a time, into a folder that never looks complete while it is not."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

from fsdp_factory._base import log
from fsdp_factory._base.errors import PlanError
from .files import CONFIG_FILE, ENTRY_FILES, INDEX_FILE

STAGING = ".unfinished-save"
_SHARD_FILE = re.compile(r"(model|pytorch_model)-[0-9]{5,}-of-[0-9]{5,}\.(safetensors|bin)")


class FileNames(NamedTuple):
    config: str
    entries: tuple[str, ...]
    """Where readers look for weights. We write the first, unless the weights fill several files."""
    can_be_several: bool


MODEL = FileNames(CONFIG_FILE, ENTRY_FILES, True)
ADAPTER = FileNames("adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin"), False)


@contextmanager
def staged(folder: Path, names: FileNames) -> Iterator[Path]:
    """Gives a place to write, whose files move into `folder` only if the block succeeds.

    Other files in the folder, such as a tokenizer's, stay.
    """
    if names is MODEL and (folder / ADAPTER.config).exists():
        raise PlanError(
            f"{folder} holds an adapter, which transformers would load on top. Pick another folder."
        )
    if names is ADAPTER and (folder / MODEL.config).exists():
        log.warning(f"{folder} also holds a model, on top of which transformers will load this adapter.")
    staging = folder / STAGING
    folder.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(staging, ignore_errors=True)  # left by a killed save
    staging.mkdir()
    try:
        yield staging
        for file in staging.iterdir():
            flush(file)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    _publish(staging, folder, names)


def _publish(staging: Path, folder: Path, names: FileNames) -> None:
    """Readers start from the config and an entry file, so these go first and come back last."""
    openers = (*names.entries, names.config)
    for name in reversed(openers):
        (folder / name).unlink(missing_ok=True)
    for file in list(folder.iterdir()):
        if names.can_be_several and _SHARD_FILE.fullmatch(file.name):
            file.unlink()
    for file in sorted(staging.iterdir(), key=lambda file: (file.name == names.config, file.name in openers)):
        file.replace(folder / file.name)
    staging.rmdir()
    flush(folder)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


_DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class WeightWriter:
    """Lays out all files from shapes and dtypes, then takes the tensors in any order."""

    def __init__(
        self, folder: Path, expected: Mapping[str, Tensor], names: FileNames, max_shard_size: int | str
    ) -> None:
        split = split_state_dict_into_shards_factory(
            dict(expected),
            get_storage_size=lambda tensor: tensor.nbytes,
            filename_pattern=names.entries[0].replace(".", "{suffix}."),
            max_shard_size=max_shard_size if names.can_be_several else sys.maxsize,
        )
        self._expected = expected
        self._places: dict[str, tuple[Path, int]] = {}
        for filename, keys in split.filename_to_tensors.items():
            self._start_file(folder / filename, keys)
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", "utf-8")

    def write(self, key: str, tensor: Tensor) -> None:
        path, offset = self._places.pop(key)
        data = tensor.to("cpu", self._expected[key].dtype).contiguous()
        with path.open("r+b") as file:
            file.seek(offset, os.SEEK_SET)
            file.write(data.view(-1).view(torch.uint8).numpy().data)

    def _start_file(self, path: Path, keys: list[str]) -> None:
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        offsets, end = {}, 0
        # Wide dtypes first, so that every tensor is aligned for readers that map the file.
        for key in sorted(keys, key=lambda key: -self._expected[key].itemsize):
            tensor = self._expected[key]
            offsets[key], end = end, end + tensor.nbytes
            header[key] = {
                "dtype": _DTYPE_CODES[tensor.dtype],
                "shape": list(tensor.shape),
                "data_offsets": [offsets[key], end],
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        self._places |= {key: (path, 8 + len(text) + offset) for key, offset in offsets.items()}
