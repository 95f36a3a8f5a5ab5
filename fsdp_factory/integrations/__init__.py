"""Trainers for a sharded model."""

from ..devices.cann import explaining_torch_npu

with explaining_torch_npu():
    from .trainer import ParallelTrainer, ParallelTrainerMixin

__all__ = ["ParallelTrainer", "ParallelTrainerMixin"]
