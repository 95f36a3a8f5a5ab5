"""Writing safetensors files as a stream. The library's own writer wants a whole file's tensors at once."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

from .files import INDEX_FILE
from .staging import FileNames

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
