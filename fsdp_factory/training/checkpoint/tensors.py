"""Chunks of tensors in and out of torch's distributed checkpoint.

Its default planners go by DTensor placements, which cannot describe a fused QKV. These go by the chunks.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from fsdp_factory._base.boxes import Box, full_box, shape_of
from fsdp_factory._base.compat.torch_checkpoint import METADATA_FILE, data_files, read_metadata
from fsdp_factory.models.hf_files.keymap import Destination
from fsdp_factory.runtime.device import prefer_huge_pages
from .store import Checkpoint, Damaged


@dataclass(frozen=True)
class LocalChunks:
    """What one rank writes of a tensor."""

    shape: tuple[int, ...]
    chunks: Destination

    def copied(self) -> "LocalChunks":
        """To host memory, so that training can go on."""
        chunks = [
            (box, torch.empty(chunk.shape, dtype=chunk.dtype, device="cpu")) for box, chunk in self.chunks
        ]
        for (_, copy), (_, chunk) in zip(chunks, self.chunks, strict=True):
            prefer_huge_pages(copy)
            copy.copy_(chunk)
        return LocalChunks(self.shape, chunks)


def write_tensors(folder: Path, parts: Mapping[str, LocalChunks], group: dist.ProcessGroup) -> None:
    """Leaves the files unflushed."""
    # Copying ahead would use the training stream.
    writer = _Writer(folder, sync_files=False, per_thread_copy_ahead=0)
    try:
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(parts), process_group=group)
    except dcp.CheckpointException as failure:
        rank, (error, _) = min(failure.failures.items())
        raise OSError(f"rank {rank} could not write to {folder}: {error}") from error


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """It would record the folder's path."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # torch.save hides a full disk behind an assertion of its own
            raise error.__context__ or error from None


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, parts: Mapping[str, LocalChunks]) -> None:
        super().__init__(flatten_state_dict=False)
        self._parts = parts
        self._chunks = _by_index({name: part.chunks for name, part in parts.items()})

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for name, part in self._parts.items():
            for box, chunk in part.chunks:
                data = TensorWriteData(_chunk(box), TensorProperties(chunk.dtype), torch.Size(part.shape))
                items.append(WriteItem(_index(name, box), WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._chunks[write_item.index]


class StoredTensors:
    """One folder of a checkpoint. Reading needs no other rank."""

    def __init__(self, checkpoint: Checkpoint, folder: str) -> None:
        file = checkpoint.file(f"{folder}/{METADATA_FILE}")
        try:
            with file.open("rb") as stream:
                metadata = read_metadata(stream)
            self._entries: dict[str, Any] = metadata.state_dict_metadata
            self.metas = {name: _meta(name, entry) for name, entry in self._entries.items()}
            """Each tensor, on meta."""
            names = data_files(metadata)
        except Exception as error:
            raise Damaged(checkpoint.folder, f"{folder}/{METADATA_FILE} cannot be read ({error})") from None
        for name in names:
            checkpoint.file(f"{folder}/{name}")
        self._reader = dcp.FileSystemReader(file.parent)
        self._reader.set_up_storage_reader(metadata, is_coordinator=False)

    @torch.no_grad()
    def read_into(self, destinations: Mapping[str, Destination]) -> None:
        items = [
            item
            for name, chunks in destinations.items()
            for item in create_read_items_for_chunk_list(
                name, self._entries[name], [_chunk(box) for box, _ in chunks]
            )
        ]
        self._reader.read_data(dcp.LoadPlan(items), _LoadPlanner(destinations)).wait()

    def full_tensor(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty_like(self.metas[name], dtype=dtype, device="cpu")
        self.read_into({name: [(full_box(tensor.shape), tensor)]})
        return tensor


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, destinations: Mapping[str, Destination]) -> None:
        super().__init__()
        self._chunks = _by_index(destinations)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._chunks[index]


def _meta(name: str, entry: Any) -> Tensor:
    if sum(chunk.sizes.numel() for chunk in entry.chunks) != entry.size.numel():
        raise ValueError(f"it lacks a part of {name}")
    return torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")


def _chunk(box: Box) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(span.start for span in box), torch.Size(shape_of(box)))


def _index(name: str, box: Box) -> MetadataIndex:
    return MetadataIndex(name, [span.start for span in box])


def _by_index(tensors: Mapping[str, Destination]) -> dict[MetadataIndex, Tensor]:
    return {_index(name, box): chunk for name, chunks in tensors.items() for box, chunk in chunks}
