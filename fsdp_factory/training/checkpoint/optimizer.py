"""An optimizer's and a scheduler's state by parameter name, so that it fits any layout and any grouping."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_factory._base.boxes import full_box
from fsdp_factory._base.compat.torch_internals import LAST_RATES_KEY
from fsdp_factory._base.errors import PlanError, abridge
from fsdp_factory.parallel.fsdp.shards import Shards
from fsdp_factory.parallel.mesh import Mesh
from fsdp_factory.runtime.ranks import from_all_ranks, together
from .tensors import LocalChunks, StoredTensors

RETIRED = "_fsdp_factory_retired"
"""Marks a parameter that a change of adapters has deleted, or frozen and replaced."""
_OF_THIS_RUN = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
"""Settings of a group that say how to compute, not what."""
_BY_GROUP = (
    "base_lrs",
    LAST_RATES_KEY,
    "lr_lambdas",
    "min_lrs",
    "max_lrs",
    "base_momentums",
    "max_momentums",
)
"""Where torch's schedulers keep an entry for each group."""


SplitStates = tuple[list[dict[str, Any]], dict[str, LocalChunks]]
"""For each optimizer what all ranks have alike, and this rank's part of all tensors, as `parameter/entry`."""


def split_states(optimizers: Sequence[Any], shards: Shards, mesh: Mesh) -> SplitStates:
    """A tensor that is not sharded as its weight is must be the same on all ranks. The first writes it."""
    with together(mesh.device):
        groups = [_names_by_group(optimizer, shards) for optimizer in optimizers]
        counts = Counter(name for own in groups for group in own for name in group)
        if twice := [name for name, count in counts.items() if count > 1]:
            raise PlanError(f"{abridge(twice, 2)} is in several optimizers. Give each parameter to one.")
    commons, parts, checksums = [], dict[str, LocalChunks](), dict[str, int]()
    for optimizer, names in zip(optimizers, groups, strict=True):
        commons.append(common := _common(optimizer, names))
        for name in (name for group in names for name in group):
            for entry, value in _state_of(optimizer, parameter := shards.parameters[name]).items():
                key = f"{name}/{entry}"
                if _is_sharded_like(value, parameter):
                    parts[key] = LocalChunks(shards.shape(name), shards.chunks(name, value, True))
                elif not isinstance(value, Tensor) or not (value.ndim or isinstance(value, DTensor)):
                    common["state"].setdefault(name, {})[entry] = value
                else:
                    common["whole"][key] = isinstance(value, DTensor)
                    whole = (value.full_tensor() if isinstance(value, DTensor) else value).detach().cpu()
                    parts[key] = LocalChunks(
                        tuple(whole.shape), [(full_box(whole.shape), whole)] * (mesh.rank == 0)
                    )
                    checksums[key] = zlib.crc32(whole.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    first, *others = from_all_ranks(checksums)
    if odd := [key for own in others for key in {**first, **own} if own.get(key) != first.get(key)]:
        raise PlanError(
            f"an optimizer keeps {odd[0]} for each rank by itself, so it cannot move between layouts. "
            "Compute its state from the parameters themselves, and not from their to_local()."
        )
    return commons, parts


def _common(optimizer: Any, names: list[list[str]]) -> dict[str, Any]:
    groups = [
        _settings(group) | {"params": own} for group, own in zip(optimizer.param_groups, names, strict=True)
    ]
    return {"class": _kind(optimizer), "groups": groups, "state": {}, "whole": {}}


def _state_of(optimizer: Any, parameter: Any) -> Mapping[str, Any]:
    own = unwrapped(optimizer)
    return own.whole_state(parameter) if hasattr(own, "whole_state") else own.state.get(parameter, {})


class OptimizerRestore:
    """Construction checks all that can be wrong, and changes nothing."""

    def __init__(
        self, optimizer: Any, saved: Mapping[str, Any], stored: StoredTensors, shards: Shards
    ) -> None:
        self._optimizer, self._saved, self._stored, self._shards = optimizer, saved, stored, shards
        self._names = _names_by_group(optimizer, shards)
        if saved["class"] != _kind(optimizer):
            raise PlanError(
                f"the checkpoint's optimizer is {saved['class']}, and this one {_kind(optimizer)}."
            )
        group_of = {name: index for index, group in enumerate(saved["groups"]) for name in group["params"]}
        trained = {name for group in self._names for name in group}
        if odd := sorted(n for n in trained ^ group_of.keys() if shards.parameters[n].requires_grad):
            raise PlanError(f"only one of this optimizer and the checkpoint's trains {abridge(odd)}.")
        self.origins = [self._origin(index, group_of) for index in range(len(self._names))]
        """For each group, the saved one whose settings it takes."""

    def run(self) -> None:
        optimizer, parameters = self._optimizer, self._shards.parameters
        index_of = {name: index for index, name in enumerate(n for group in self._names for n in group)}
        state = {index_of[name]: dict(own) for name, own in self._saved["state"].items() if name in index_of}
        optimizer.state.clear()  # before its successor takes memory
        destinations = {}
        for key, meta in self._stored.metas.items():
            name, _, entry = key.rpartition("/")
            if name in index_of and key in self._saved.get("whole", ()):
                whole = self._stored.full_tensor(key)
                if self._saved["whole"][key]:  # it was a DTensor, and is to meet others
                    whole = (
                        parameters[name]
                        .new_empty(whole.shape, dtype=whole.dtype)
                        .copy_(whole.to(parameters[name].device))
                    )
                state.setdefault(index_of[name], {})[entry] = whole
            elif name in index_of:
                tensor = torch.zeros_like(parameters[name], dtype=meta.dtype)
                state.setdefault(index_of[name], {})[entry] = tensor
                destinations[key] = self._shards.chunks(name, tensor)
        self._stored.read_into(destinations)
        groups = [
            group | _settings(self._saved["groups"][origin])
            for group, origin in zip(optimizer.state_dict()["param_groups"], self.origins, strict=True)
        ]
        optimizer.load_state_dict({"state": state, "param_groups": groups})

    def _origin(self, index: int, group_of: Mapping[str, int]) -> int:
        groups = self._saved["groups"]
        first, *others = [group_of[n] for n in self._names[index] if n in group_of] or [
            min(index, len(groups) - 1)
        ]
        ours = _settings(groups[first])
        if odd := sorted(
            {n for other in set(others) for n, v in _settings(groups[other]).items() if ours.get(n) != v}
        ):
            raise PlanError(
                f"the optimizer's group {index} joins parameters that have different settings in the "
                f"checkpoint: {', '.join(odd)}. Build it with the groups and options that it had."
            )
        return first


def regrouped(state: Any, origins: list[int]) -> Any:
    """A scheduler's state for the groups of the optimizer that it now serves."""
    if isinstance(state, list):
        return [regrouped(item, origins) for item in state]
    if type(state) is not dict:
        return state
    return {
        key: [value[origin] for origin in origins] if key in _BY_GROUP else regrouped(value, origins)
        for key, value in state.items()
    }


def _names_by_group(optimizer: Any, shards: Shards) -> list[list[str]]:
    name_of = {id(parameter): name for name, parameter in shards.parameters.items()}

    def named(group: Mapping[str, Any]) -> Iterator[str]:
        for parameter in group["params"]:
            if id(parameter) not in name_of:
                raise PlanError(
                    f"the optimizer has a parameter of shape {list(parameter.shape)} that is not this "
                    "model's. Build it from model.parameters(), and save other state in extra."
                )
            yield name_of[id(parameter)]

    for group in optimizer.param_groups:
        for parameter in filter(lambda own: hasattr(own, RETIRED), group["params"]):
            optimizer.state.pop(parameter, None)
        group["params"] = [own for own in group["params"] if not hasattr(own, RETIRED)]
    return [list(named(group)) for group in optimizer.param_groups]


def _is_sharded_like(value: object, parameter: Any) -> bool:
    return isinstance(value, DTensor) and all(
        getattr(value, aspect) == getattr(parameter, aspect)
        for aspect in ("shape", "placements", "device_mesh")
    )


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _OF_THIS_RUN}


def unwrapped(optimizer: Any) -> Any:
    return getattr(optimizer, "optimizer", optimizer)  # accelerate wraps it


def _kind(optimizer: Any) -> str:
    """Our Adafactor and Muon have other groups than their namesakes."""
    own = type(unwrapped(optimizer))
    return (
        f"engine.optimizer's {own.__name__}" if own.__module__.startswith("fsdp_factory.") else own.__name__
    )
