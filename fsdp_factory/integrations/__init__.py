"""Trainers for a sharded model."""

from fsdp_factory._base.compat.names import explaining_moved_names, require_names
from fsdp_factory.runtime.backends import explaining_torch_npu

with explaining_torch_npu(), explaining_moved_names():
    from .trainer import ParallelTrainer, ParallelTrainerMixin

    require_names("trainer")

__all__ = ["ParallelTrainer", "ParallelTrainerMixin"]
