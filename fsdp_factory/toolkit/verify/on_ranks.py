"""The ranks' part. Each compares what it sees with a file, so a replica that strays is caught too."""

import functools
import gc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdp_factory._base import log
from fsdp_factory._base.scoped import overridden
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.engine.engine import ParallelEngine
from fsdp_factory.engine.factory import ModelFactory
from fsdp_factory.models.adapters.wrappers import inner_model
from fsdp_factory.models.classes import ModelRegistry
from fsdp_factory.models.structure import silence_noise

from .batches import Batch, Round
from .errors import Errors, gradient_errors, relative_error, step_errors, value_errors
from .outputs import first_departure

_engines: list[ParallelEngine] = []
"""The one under test, between calls."""


def create(
    args: Arguments, classes: Mapping[str, type], setup: Callable[[], object] | None, training: bool
) -> list[str]:
    """Returns the engine's warnings."""
    _engines.clear()
    gc.collect()
    for model_id, cls in classes.items():
        ModelRegistry.register(model_id, cls)
    if setup:
        setup()
    warnings: list[str] = []
    with overridden(log, "warning", warnings.append):
        _engines.append(ParallelEngine.of(model := ModelFactory.create(*args)))
    silence_noise(inner_model(model.train(training)))
    return warnings


def compare_state(expected: Path) -> Errors:
    return value_errors(_tensor, _read(expected))


def backward(step: Round, loss: Tensor, expected: Path) -> tuple[float, Errors]:
    (engine,) = _engines
    engine.model.zero_grad()
    own = step.batches[engine.dp_rank]
    if step.is_a_call:
        (actual := engine.model(**own[0]).loss).backward()
    else:
        actual = engine.forward_backward(own)
    gradient = functools.partial(engine.full_tensor, grad=True)
    return relative_error(actual, loss), gradient_errors(gradient, _read(expected))


def clip_and_step(norm: Tensor, rate: float, moves: Errors, expected: Path) -> tuple[float, Errors]:
    (engine,) = _engines
    actual = engine.clip_grad_norm_(float(norm) / 2)
    torch.optim.SGD(engine.model.parameters(), rate).step()
    return relative_error(actual, norm), step_errors(_tensor, _read(expected), moves)


def export(folder: Path) -> None:
    _engines[0].model.save_pretrained(folder, dtype="fp32")


def locate(batches: list[Batch], expected: Path, tolerance: float) -> str | None:
    (engine,) = _engines
    model, rank = inner_model(engine.model), engine.dp_rank
    return first_departure(model, batches[rank], _read(expected)[rank], tolerance)


def _tensor(name: str) -> Tensor | None:
    (engine,) = _engines
    model = inner_model(engine.model)
    path, _, leaf = name.rpartition(".")
    is_parameter = isinstance(tensor := getattr(model.get_submodule(path), leaf, None), torch.nn.Parameter)
    return engine.full_tensor(name) if is_parameter else tensor


def _read(path: Path) -> Any:
    return torch.load(path, mmap=True)
