"""What a checkpoint is taken of, RNG states included, and the file that says what layout wrote it."""

import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.plans import ParallelEngineConfig
from fsdp_factory.models.adapters.files import DEFAULT
from fsdp_factory.models.adapters.wrappers import inner_model
from fsdp_factory.models.hf_files.keymap import KeyMap
from fsdp_factory.models.hf_files.writer import ADAPTER
from fsdp_factory.parallel.fsdp.lifecycle import FullySharded
from fsdp_factory.parallel.fsdp.shards import Shards
from fsdp_factory.parallel.mesh import Mesh
from ..gradients import LossScaler
from .frozen import FrozenWeights
from .store import Checkpoint, Damaged


@dataclass(frozen=True)
class Run:
    model: Any
    plan: ParallelEngineConfig
    keymap: KeyMap
    mesh: Mesh
    sharded: FullySharded
    shards: Shards
    scaler: LossScaler | None
    frozen: FrozenWeights

    def buffers(self) -> dict[str, Tensor]:
        """The persistent ones."""
        model = inner_model(self.model)
        persistent = model.state_dict().keys()
        return {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


class Companions(NamedTuple):
    """The first two may be lists."""

    optimizer: Any = None
    scheduler: Any = None
    dataloader: Any = None

    def given(self) -> dict[str, bool]:
        named = [(name, own) for name in ("optimizer", "scheduler") for own in as_list(getattr(self, name))]
        for name, value in (*named, ("dataloader", self.dataloader)):
            if value is not None and not hasattr(value, "load_state_dict"):
                hint = " Use engine.dataloader." * (name == "dataloader")
                raise PlanError(f"{name} is a {type(value).__name__}, which has no state_dict.{hint}")
        return {name: value is not None for name, value in self._asdict().items()}


RECORD, VALUES, CONFIG, MODEL, OPTIMIZER = "run.json", "values.pt", "config", "model", "optimizer"


def adapter_folder(turn: int) -> str:
    """For the config of each in `Record.adapters`."""
    return f"adapter-{turn}" if turn else CONFIG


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
    adapter_name: str = DEFAULT
    """Of that adapter, which was the active one."""
    other_adapters: dict[str, dict[str, str]] = {}
    """As `adapter_keys`, by name."""
    source_folder: str = ""
    """From which the model was read, and where an export finds frozen weights unrounded."""
    source_quantization: dict[str, Any] | None = None
    unloaded: list[str] = []
    """As `SourceFiles` has them."""
    has_same_vocabulary: bool = True
    left_to_source: list[str] = []
    """The frozen weights that the checkpoint does not hold."""
    source_fingerprint: str = ""
    """Of those."""
    quantized: dict[str, tuple[int, ...]] = {}
    """The shapes of the weights that are held as bytes, in the format of the plan's `quantize_frozen`."""

    def adapters(self) -> dict[str, tuple[str, dict[str, str]]]:
        """Each one's config file and keys, the active one first."""
        keys = (
            {} if self.adapter_keys is None else {self.adapter_name: self.adapter_keys} | self.other_adapters
        )
        return {
            name: (f"{adapter_folder(turn)}/{ADAPTER.config}", own)
            for turn, (name, own) in enumerate(keys.items())
        }

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Record":
        try:
            return cls.model_validate_json(checkpoint.file(RECORD).read_bytes())
        except ValidationError:
            raise Damaged(checkpoint.folder, f"{RECORD} is not one that save_checkpoint wrote") from None


def capture_rng(device: torch.device) -> dict[str, Any]:
    numpy: Any = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:]),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state()
    return state


def restore_rng(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type])
