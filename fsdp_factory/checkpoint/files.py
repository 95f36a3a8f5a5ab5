"""Opening weight files. Tensors are memory maps, so only the slices that are used get read."""

import json
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..boxes import Box
from ..errors import PlanError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ENTRY_FILES = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""In the order in which transformers prefers them."""


class Stored(Protocol):
    """A tensor in a checkpoint, or something that computes slices of one on demand."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, box: Box, /) -> Tensor: ...


def open_weights(path: Path, extra_files: Iterable[str] = ()) -> dict[str, Tensor]:
    """All tensors of a folder, of an index or of one file."""
    candidates = [path / name for name in ENTRY_FILES] if path.is_dir() else [path]
    entry = next((file for file in candidates if file.is_file()), None)
    if entry is None:
        raise PlanError(
            f"no weights at {path}: looked for {', '.join(file.name for file in candidates)}. "
            "To start from random weights, set train_from_scratch=True."
        )
    names = [*files_behind(entry), *(name for name in extra_files if (entry.parent / name).is_file())]
    tensors: dict[str, Tensor] = {}
    for name in names:
        file = entry.parent / name
        if not file.is_file():
            raise PlanError(f"{file} is missing, though {entry.name} lists it. Copy or download it again.")
        found = _open_safetensors(file) if file.suffix == ".safetensors" else _open_pickle(file)
        if twice := found.keys() & tensors.keys():
            raise PlanError(f"{min(twice)} is in {file} and in another file: they are not of one checkpoint.")
        tensors |= found
    return tensors


def files_behind(entry: Path) -> list[str]:
    if entry.suffix != ".json":
        return [entry.name]
    try:
        names = sorted(set(json.loads(entry.read_text(encoding="utf-8"))["weight_map"].values()))
        outside = [name for name in names if PurePath(name).is_absolute() or ".." in PurePath(name).parts]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise PlanError(f"{entry} is damaged: it holds no readable weight_map ({error!r}).") from None
    if outside:
        raise PlanError(f"{entry} names a file outside its folder: {outside[0]!r}.")
    return names


def _open_safetensors(file: Path) -> dict[str, Tensor]:
    try:
        with safe_open(file, framework="pt") as opened:
            return {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise PlanError(f"{file} is cut off or damaged ({error}). Copy or download it again.") from None


def _open_pickle(file: Path) -> dict[str, Tensor]:
    try:
        loaded = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:
        raise PlanError(
            f"{file} is cut off, is damaged, or holds objects other than weights, which are never "
            f"unpickled ({type(error).__name__}). Download it again, or convert it to safetensors."
        ) from error
    if not isinstance(loaded, Mapping):
        raise PlanError(f"{file} holds a {type(loaded).__name__}, not a dict of weights.")
    return {key: value for key, value in loaded.items() if isinstance(value, Tensor)}
