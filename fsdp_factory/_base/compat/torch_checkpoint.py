"""What torch's distributed checkpoint keeps in its `.metadata`, which is a pickle."""

import pickle
from typing import IO, Any

import torch
from torch.distributed.checkpoint import Metadata
from torch.distributed.checkpoint.metadata import TensorProperties

METADATA_FILE = ".metadata"

_HARMLESS = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


class _Properties(TensorProperties):
    def __setstate__(self, state: Any) -> None:
        """Newer releases of torch append fields, which we leave empty, and on which older ones fail."""
        super().__setstate__(state[:5])


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _HARMLESS.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is never run")
        return _Properties if name == "TensorProperties" else super().find_class(module, name)


def read_metadata(stream: IO[bytes]) -> Metadata:
    """torch's own reader would run whatever the file names."""
    return _Unpickler(stream).load()


def data_files(metadata: Metadata) -> set[str]:
    if any(place.transform_descriptors for place in metadata.storage_data.values()):
        raise pickle.UnpicklingError("it asks for a stream extension, which is never loaded")
    return {place.relative_path for place in metadata.storage_data.values()}


def files_of(rank: int) -> str:
    """A glob for the data files that a rank writes."""
    return f"__{rank}_*"
