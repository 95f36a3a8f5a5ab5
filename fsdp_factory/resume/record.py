"""The files in a checkpoint's state folder, and the one that says what model and layout wrote them."""

from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from .store import Checkpoint, Damaged

RECORD, VALUES, CONFIG, MODEL, OPTIMIZER = "run.json", "values.pt", "config", "model", "optimizer"


def rank_file(rank: int) -> str:
    return f"ranks/{rank}.pt"


class SourceTensor(BaseModel):
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "SourceTensor":
        return cls(dtype=str(tensor.dtype).removeprefix("torch."), shape=tuple(tensor.shape))

    def on_meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=getattr(torch, self.dtype), device="meta")


class Record(BaseModel):
    model_class: str
    plan: dict[str, Any]
    world_size: int
    dp_size: int
    source: dict[str, SourceTensor]
    """What `save_pretrained` would write of the model without its adapter, by key."""
    adapter_keys: dict[str, str] | None
    """For each key of the adapter's file, the tensor."""

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Record":
        try:
            return cls.model_validate_json(checkpoint.file(RECORD).read_bytes())
        except ValidationError:
            raise Damaged(checkpoint.folder, f"{RECORD} is not one that save_checkpoint wrote") from None
