"""Opening weight files. Tensors are memory maps, so only the slices that are used get read."""

import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fsdp_factory._base.boxes import Box
from fsdp_factory._base.errors import PlanError, show
from fsdp_factory.config import limits
from fsdp_factory.config.reading import read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ENTRY_FILES = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""In the order in which transformers prefers them."""
_LONGEST_NAME = 255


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
    """The files that an index lists, none of them outside its folder. They need not exist yet."""
    if entry.suffix != ".json":
        return [entry.name]
    weight_map = read_json(entry, limits.INDEX_BYTES).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise PlanError(f"{entry} is damaged: it holds no readable weight_map.")
    if len(names := set(weight_map.values())) > limits.INDEX_FILES:
        raise PlanError(f"{entry} lists more than the limit of {limits.INDEX_FILES:,} files.")
    homes = _homes(entry)
    for name in sorted(names):
        if not name.isprintable() or len(name.encode()) > _LONGEST_NAME:
            raise PlanError(f"{entry} is damaged: {show(name)} is no file name.")
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise PlanError(f"{entry} names a file outside its folder: {show(name)}.")
        if not any(map(_real(entry.parent / name).is_relative_to, homes)):
            raise PlanError(
                f"{entry} names {show(name)}, a link that leads outside its folder. "
                "Copy the file in, or link the index along with it."
            )
    return sorted(names)


def _homes(index: Path) -> set[Path]:
    """Where an index's files may really lie: beside it, or among the blobs of the Hub cache that it is in."""
    folder, real_folder = _real(index.parent), _real(index).parent
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"][:1]
    repositories += [real_folder.parent] * (real_folder.name == "blobs")
    # A repository's large blobs are themselves links, into a store that the whole cache shares.
    blobs = (root / "blobs" for repository in repositories for root in (repository, repository.parent))
    return {folder, real_folder, *blobs}


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, it does not raise on a loop of links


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
            f"{file} is cut off, is damaged, is too old for this torch, or holds objects other than "
            f"weights, which are never unpickled ({type(error).__name__}). Download it again, or "
            "convert it to safetensors."
        ) from error
    if not isinstance(loaded, Mapping):
        raise PlanError(f"{file} holds a {type(loaded).__name__}, not a dict of weights.")
    return {key: value for key, value in loaded.items() if isinstance(value, Tensor)}
