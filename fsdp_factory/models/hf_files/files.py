"""Opening weight files as memory maps. FP8 and MXFP4 ones are dequantized slice by slice as they are read."""

import math
import os
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fsdp_factory._base.boxes import Box
from fsdp_factory._base.errors import PlanError, show
from fsdp_factory.config import limits
from fsdp_factory.config.reading import read_json

CONFIG_FILE = "config.json"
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
    candidates = [path / name for name in entry_files(path)] if path.is_dir() else [path]
    entry = next((file for file in candidates if file.is_file()), None)
    if path.is_dir() and (shard := next(path.glob("shard-*-model-*-of-*.safetensors"), None)):
        raise PlanError(
            f"{path} has ranks' files such as {shard.name}, which transformers reads in place of any others. "
            "Open it with from_pretrained, and save it to a new folder in one process."
        )
    if entry is None and (shard := next(path.glob("*-of-*.safetensors"), None)):
        raise PlanError(f"{path} has shards such as {shard.name}, but not their {INDEX_FILE}. Copy that too.")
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


def entry_files(folder: Path) -> Sequence[str]:
    """Those that may hold or list the weights. A config can name another than the usual ones."""
    config = folder / CONFIG_FILE
    name = read_json(config, limits.SETTINGS_BYTES).get("transformers_weights") if config.is_file() else None
    if name is None:
        return ENTRY_FILES
    if not (isinstance(name, str) and re.fullmatch(r"[\w .-]{1,200}\.safetensors(\.index\.json)?", name)):
        raise PlanError(
            f"{config} has transformers_weights={show(name)}. It must name a safetensors file or index "
            "beside the config."
        )
    return [name]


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


_METHODS = ("fp8", "mxfp4")
_DEQUANTIZE_FIRST = "Dequantize the checkpoint first, or start from its unquantized release."
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MX_BLOCK = 32


def check_quantization(settings: Mapping[str, Any] | None) -> None:
    if settings and settings.get("quant_method") not in _METHODS:
        raise PlanError(
            f"the checkpoint is quantized with quant_method={settings.get('quant_method')!r}; only "
            f"{' and '.join(_METHODS)} can be read. {_DEQUANTIZE_FIRST}"
        )


def dequantized(tensors: Mapping[str, Tensor], settings: Mapping[str, Any] | None) -> dict[str, Stored]:
    """The tensors with each quantized weight and its scales replaced by one readable weight."""
    check_quantization(settings)
    result: dict[str, Stored] = dict(tensors)
    for key, tensor in tensors.items():
        if (scale_key := f"{key}_scale_inv") in tensors:
            result[key] = _Fp8.checked(
                key, tensor, tensors[scale_key], (settings or {}).get("weight_block_size")
            )
            del result[scale_key]
        elif key.endswith("_blocks") and (scale_key := key.removesuffix("blocks") + "scales") in tensors:
            result[key.removesuffix("_blocks")] = _Mxfp4.checked(key, tensor, tensors[scale_key])
            del result[key], result[scale_key]
    return result


def refuse_raw(key: str, dtype: torch.dtype) -> None:
    """For a tensor that is about to fill a floating-point weight."""
    if dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex):
        raise PlanError(f"{key} is stored as {dtype} with no scales that can be read. {_DEQUANTIZE_FIRST}")


def _as_float(scales: Tensor) -> Tensor:
    """Scales of one byte are exponents."""
    return torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()


@dataclass(frozen=True)
class _Fp8:
    """One scale per block of the last two dimensions; the last blocks may be partial."""

    values: Tensor
    scales: Tensor
    block: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16

    @classmethod
    def checked(cls, key: str, values: Tensor, scales: Tensor, block: Sequence[int] | None) -> "_Fp8":
        if values.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2) or values.ndim < 2:
            raise PlanError(f"{key} has scales but is no FP8 matrix ({values.dtype}). {_DEQUANTIZE_FIRST}")
        if scales.numel() == 1:
            return cls(values, scales.reshape([1] * values.ndim), tuple(values.shape))
        sizes = (*[1] * (values.ndim - 2), *(block or values.shape[-2:]))
        if scales.shape != tuple(math.ceil(n / size) for n, size in zip(values.shape, sizes, strict=True)):
            raise PlanError(
                f"{key} of shape {list(values.shape)} has scales of shape {list(scales.shape)}, which do "
                f"not fit the config's weight_block_size={block}. {_DEQUANTIZE_FIRST}"
            )
        return cls(values, scales, sizes)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def __getitem__(self, box: Box, /) -> Tensor:
        scales = _as_float(self.scales)
        for dim, (span, size) in enumerate(zip(box, self.block, strict=True)):
            scales = scales.index_select(dim, torch.arange(span.start, span.stop) // size)
        return self.values[box].float().mul_(scales)


@dataclass(frozen=True)
class _Mxfp4:
    """Experts as `[expert, out, in / 32, 16]` pairs of E2M1 values; the model has `[expert, in, out]`."""

    pairs: Tensor
    scales: Tensor
    dtype: torch.dtype = torch.bfloat16

    @classmethod
    def checked(cls, key: str, pairs: Tensor, scales: Tensor) -> "_Mxfp4":
        is_bytes = pairs.dtype == scales.dtype == torch.uint8
        if not is_bytes or scales.ndim != 3 or pairs.shape != (*scales.shape, _MX_BLOCK // 2):
            raise PlanError(f"{key} and its scales are not laid out as MXFP4 experts. {_DEQUANTIZE_FIRST}")
        return cls(pairs, scales)

    @property
    def shape(self) -> torch.Size:
        experts, outputs, blocks = self.scales.shape
        return torch.Size((experts, blocks * _MX_BLOCK, outputs))

    def __getitem__(self, box: Box, /) -> Tensor:
        experts, inputs, outputs = box
        table = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
        matrices = []
        for pairs, scales in zip(self.pairs[experts, outputs], self.scales[experts, outputs], strict=True):
            codes = torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)
            values = table[codes.int()].mul_(_as_float(scales).unsqueeze(-1))
            matrices.append(values.flatten(-2).T[inputs].to(self.dtype))
        return torch.stack(matrices)
