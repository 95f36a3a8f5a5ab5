"""Constructing a model without its weights, and first values for tensors that no checkpoint provides.

Each block is drawn on the CPU from a seed of its own, so that the result is the same on every rank, device
and layout. Initialising shards in place would give equal shards, or unequal replicas. The init of large
weights is deferred, unless the model's `_init_weights` needs their values; then the block is drawn in full.
"""

import copy
import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedConfig, PreTrainedModel

from fsdp_factory._base.compat import hf_models
from fsdp_factory._base.compat.hf_models import init_weights
from fsdp_factory._base.compat.torch_internals import put, writes_to
from fsdp_factory._base.errors import PlanError, abridge
from .deferred_init import DeferredInit, DeferredTensor, NeedsValues, is_worth_deferring
from .hf_files.files import Stored
from .structure import ancestors, enclosing, find_blocks, map_parameters, tensor_at


def construct_on_meta(cls: Any, config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"), hf_models.meta_device_safe_creation_ops():
        model = hf_models.construct(cls, copy.deepcopy(config))
    if not all(parameter.is_meta for parameter in model.parameters()):
        drop_parameters(model)  # a few factories, such as torch.normal, ignore the default device
    return model


def drop_parameters(model: nn.Module) -> None:
    map_parameters(
        model, lambda parameter: torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
    )


def constructor_values(model: PreTrainedModel, names: Collection[str]) -> dict[str, Tensor]:
    """The values that a new instance gives these tensors. Of its parameters, only these get memory."""
    # A parameter has no name while it is being registered, so a first run finds out its turn.
    turns: dict[int, int] = {}
    wanted: set[int] = set()
    if parameter_names := set(names) & dict(model.named_parameters(remove_duplicate=False)).keys():
        trial, turns = _construct_keeping(model, lambda turn: False)
        wanted = {
            turns[id(p)] for n, p in trial.named_parameters(remove_duplicate=False) if n in parameter_names
        }
    twin, _ = _construct_keeping(model, wanted.__contains__)
    values = {}
    for name in names:
        try:
            values[name] = tensor_at(twin, name).detach()
        except AttributeError:  # added after construction
            continue
    return values


def _construct_keeping(
    model: PreTrainedModel, keep: Callable[[int], bool]
) -> tuple[PreTrainedModel, dict[int, int]]:
    turns: dict[int, int] = {}
    seen: list[nn.Parameter] = []  # keeps the ids in `turns` taken

    def register(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if id(parameter) not in turns:
            if not keep(len(seen)):
                parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
            turns[id(parameter)] = len(seen)
            seen.append(parameter)
        return parameter

    with register_module_parameter_registration_hook(register):  # type: ignore[arg-type]
        return hf_models.construct(type(model), copy.deepcopy(model.config)), turns


def initial_values(model: PreTrainedModel, names: Collection[str], seed: int) -> Iterator[tuple[str, Stored]]:
    """Yields the tensors, holding one block's at a time. `model` is unsharded, on meta, and left as it is."""
    blocks = set(find_blocks(model))
    scopes: dict[str, list[str]] = {}
    for name in names:
        scopes.setdefault(enclosing(name, blocks) or next(ancestors(name)), []).append(name)
    small_leftovers = []
    for scope, members in scopes.items():
        with _seeded(seed, scope):
            try:
                values = _run_init_weights(model, scope, members, _deferred_inits(model, members, seed))
            except (
                Exception
            ):  # reading a deferred tensor's values fails in many ways, and a real fault comes again
                values = _run_init_weights(model, scope, members, {})
            leftovers = [name for name in members if name not in values]
            parameters = [name for name in leftovers if isinstance(tensor_at(model, name), nn.Parameter)]
            values |= _from_constructor(model, parameters)
        small_leftovers += [name for name in leftovers if name not in values]
        while values:
            yield values.popitem()
    with _seeded(seed, "buffers"):
        buffers = _from_constructor(model, small_leftovers)
    yield from buffers.items()


def derive_seed(seed: int, purpose: object) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:8])


@contextmanager
def _seeded(seed: int, scope: str) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(derive_seed(seed, scope))
        yield


def _deferred_inits(model: PreTrainedModel, names: list[str], seed: int) -> dict[str, DeferredInit]:
    tensors = {name: tensor_at(model, name) for name in names}
    return {n: DeferredInit(t, derive_seed(seed, n)) for n, t in tensors.items() if is_worth_deferring(t)}


def _run_init_weights(
    model: PreTrainedModel, scope: str, names: list[str], inits: Mapping[str, DeferredInit]
) -> dict[str, Stored]:
    """Returns the tensors that `_init_weights` fills. Writes to all others land on meta and do nothing."""
    originals = {name: tensor_at(model, name) for name in names}
    blanks = {name: _blank_like(tensor, inits.get(name)) for name, tensor in originals.items()}
    try:
        for name, blank in blanks.items():
            put(model, name, blank)
        # Children first, then every ancestor, since a parent may rescale what its children drew.
        for path in (*_children_first(scope, model.get_submodule(scope)), *ancestors(scope)):
            chain = (model.get_submodule(outer) for outer in (path, *ancestors(path)))
            init_weights(next(m for m in chain if isinstance(m, PreTrainedModel)), model.get_submodule(path))
        results = {name: tensor_at(model, name) for name in names}
    finally:
        for name, tensor in originals.items():
            put(model, name, tensor)
    if any(results[name] is not blanks[name] for name in inits):
        raise NeedsValues
    return {
        name: inits.get(name) or tensor.detach()
        for name, tensor in results.items()
        if (inits[name].is_filled if name in inits else _is_filled(tensor, blanks[name]))
    }


def _children_first(path: str, module: nn.Module) -> Iterator[str]:
    for name, child in module.named_children():
        yield from _children_first(f"{path}.{name}" if path else name, child)
    yield path


def _blank_like(tensor: Tensor, init: DeferredInit | None) -> Tensor:
    blank: Tensor
    if init:
        blank = DeferredTensor.of(init)
    elif not tensor.is_floating_point():
        blank = torch.empty(tensor.shape, dtype=tensor.dtype)
    else:
        blank = torch.full(tensor.shape, torch.nan, dtype=tensor.dtype)
    return nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank


def _is_filled(tensor: Tensor, blank: Tensor) -> bool:
    if tensor.is_meta:
        return False
    if tensor.is_floating_point():
        return not tensor.isnan().any()
    return tensor is not blank or writes_to(tensor) > 0


def _from_constructor(model: PreTrainedModel, names: list[str]) -> dict[str, Tensor]:
    """For what only the model's `__init__` sets."""
    if not names:
        return {}
    values = constructor_values(model, names)
    if unset := [name for name in names if name not in values or values[name].is_meta]:
        raise PlanError(
            f"{abridge(unset)} would stay uninitialised: no checkpoint provides it, and neither the "
            f"constructor of {type(model).__name__} nor its _init_weights sets it. Set it in _init_weights."
        )
    return values
