"""Trainers for a sharded model."""

from .trainer import ParallelTrainer, ParallelTrainerMixin

__all__ = ["ParallelTrainer", "ParallelTrainerMixin"]
