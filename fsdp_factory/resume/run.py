"""What a checkpoint is taken of."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..checkpoint.keymap import KeyMap
from ..config.plans import ParallelEngineConfig
from ..errors import PlanError
from ..models.adapters.wrappers import inner_model
from ..parallel.mesh import Mesh
from ..parallel.sharded import FullySharded
from ..parallel.shards import Shards
from ..training.scaler import LossScaler


@dataclass(frozen=True)
class Run:
    model: Any
    plan: ParallelEngineConfig
    keymap: KeyMap
    mesh: Mesh
    sharded: FullySharded
    shards: Shards
    scaler: LossScaler | None

    def buffers(self) -> dict[str, Tensor]:
        """The persistent ones."""
        model = inner_model(self.model)
        persistent = model.state_dict().keys()
        return {name: buffer for name, buffer in model.named_buffers() if name in persistent}


class Companions(NamedTuple):
    optimizer: Any = None
    scheduler: Any = None
    dataloader: Any = None

    def given(self) -> dict[str, bool]:
        for name, value in self._asdict().items():
            if value is not None and not hasattr(value, "load_state_dict"):
                hint = " Use engine.dataloader." * (name == "dataloader")
                raise PlanError(f"{name} is a {type(value).__name__}, which has no state_dict.{hint}")
        return {name: value is not None for name, value in self._asdict().items()}
