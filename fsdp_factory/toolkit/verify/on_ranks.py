"""The ranks' part. Each compares what it sees with a file, so a replica that strays is caught too."""

import functools
import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base import log
from fsdp_factory._base.compat.torch_autograd import among_users
from fsdp_factory._base.compat.torch_internals import tensors_in
from fsdp_factory._base.scoped import overridden
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.engine.engine import ParallelEngine
from fsdp_factory.factory import ModelFactory
from fsdp_factory.models.adapters.wrappers import inner_model
from fsdp_factory.models.classes import ModelRegistry
from fsdp_factory.models.structure import silence_noise
from fsdp_factory.parallel.forward_context import current_context
from .batches import Batch, Round
from .reference import Errors, gradient_errors, one_document_a_row, relative_error, step_errors, value_errors

Outputs = dict[str, tuple[bool, Tensor]]
"""By module, in the order in which they end: whether it has a row for each token, and the tensor."""


@torch.no_grad()
def record_outputs(model: nn.Module, batch: Batch, is_packed: bool) -> Outputs:
    inputs, outputs = one_document_a_row(model, batch) if is_packed else batch, Outputs()

    def record(name: str, output: Tensor) -> None:
        if (by_token := _by_token(output, inputs)) is not None:
            laid_out = by_token.new_zeros(len(_real(batch)), by_token.shape[1])
            laid_out[_real(batch)] = by_token[_real(inputs)]
            outputs[name] = True, laid_out
        elif not is_packed:
            outputs[name] = False, output.clone()

    with _watching(model, record):
        model(**inputs)
    return outputs


@torch.no_grad()
def first_departure(model: nn.Module, batch: Batch, expected: Outputs, tolerance: float) -> str | None:
    """Passes over outputs of which this rank has only some features."""
    departed = []

    def compare(name: str, output: Tensor) -> None:
        is_by_token, wanted = expected[name]
        output, counted = output.cpu(), torch.ones(len(wanted), dtype=torch.bool)
        if is_by_token:
            counted, state = _real(batch), current_context().cp
            if (by_token := _by_token(output, batch)) is not None:
                output = by_token
            elif state and len(state.sharding.own) in (len(output), output.shape[:2].numel()):
                wanted, counted = (state.sharding.shard(t) for t in (wanted, counted))
                output = output.reshape(len(wanted), -1)
        if output.shape == wanted.shape and relative_error(output[counted], wanted[counted]) > tolerance:
            departed.append(name)

    with _watching(model, lambda name, output: compare(name, output) if name in expected else None):
        model(**batch)
    return next(iter(departed), None)


@contextmanager
def _watching(model: nn.Module, on_output: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Shows the first tensor of each module's first call."""
    seen = set()

    def hook(name: str, module: nn.Module, args: Any, output: Any) -> None:
        tensor = next((t for t in tensors_in(output) if t.is_floating_point() and t.ndim > 1), None)
        if tensor is not None and name not in seen:
            seen.add(name)
            on_output(name, tensor)

    with ExitStack() as stack:
        for name, module in model.named_modules():
            if any(True for _ in module.parameters()):  # a rotary embedding's calls may come in any order
                stack.enter_context(module.register_forward_hook(among_users(functools.partial(hook, name))))
        yield


def _by_token(output: Tensor, batch: Batch) -> Tensor | None:
    if (tokens := batch.get("input_ids")) is None:
        return None
    is_by_token = output.shape[:2] == tokens.shape or len(output) == tokens.numel()
    return output.reshape(tokens.numel(), -1) if is_by_token else None


def _real(batch: Batch) -> Tensor:
    return batch.get("attention_mask", torch.ones_like(batch["input_ids"])).flatten().bool()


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
