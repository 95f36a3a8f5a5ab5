"""What every case is given."""

import gc
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from fsdp_factory import ModelFactory, ParallelEngine
from fsdp_factory.features.plugins import KERNELS
from .results import Results, Row

Cases = dict[str, Callable[[], Row]]
SWITCHES = {kernel.name: True for kernel in KERNELS}


@dataclass(frozen=True)
class Bench:
    part: str
    out: Path
    device: torch.device
    is_small: bool

    @property
    def results(self) -> Results:
        return Results(self.out / f"{self.part}.json")

    def scratch(self, name: str) -> Path:
        """Timed parts run one after another, and share their large models."""
        is_shared = dist.get_world_size() == 1 and not self.is_small
        return Path(os.environ["ACCELERATOR_SCRATCH"], "" if is_shared else self.part, name)

    def model(self, name: str, settings: Row, adjust: Callable[[Any], None] | None = None) -> Path:
        """A folder with random weights, which every side loads."""
        folder = self.scratch(name)
        if dist.get_rank() == 0 and not folder.exists():
            torch.manual_seed(0)
            with self.device:
                model = AutoModelForCausalLM.from_config(
                    AutoConfig.for_model(**settings), dtype=torch.bfloat16
                )
            if adjust:
                adjust(model.requires_grad_(False))
            model.save_pretrained(unfinished := folder.with_suffix(".new"))
            unfinished.rename(folder)
            del model
            gc.collect()
        dist.barrier()
        return folder

    def engine(
        self, path: Path, parallel: Row | None = None, optimization: Row | None = None, **model_args: Any
    ) -> ParallelEngine:
        model = ModelFactory.create({"model_name_or_path": path, **model_args}, parallel, optimization)
        engine = ParallelEngine.of(model)
        assert engine.device == self.device, f"the model is on {engine.device}"
        return engine


def verdict(holds: object, **figures: Any) -> Row:
    return {"status": "ok" if holds else "FAILED", **figures}
