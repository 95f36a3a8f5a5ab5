"""An optimizer's and a scheduler's state by parameter name, so that it fits any layout and any grouping."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_factory._base.compat.torch_internals import LAST_RATES_KEY
from fsdp_factory._base.errors import PlanError, abridge
from fsdp_factory.parallel.fsdp.shards import Shards
from .tensors import LocalChunks, StoredTensors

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


def split_state(optimizer: Any, shards: Shards) -> tuple[dict[str, Any], dict[str, LocalChunks]]:
    """What every rank has alike, and this rank's part of the rest, under `parameter/entry`."""
    names, parts = _names_by_group(optimizer, shards), {}
    common: dict[str, dict[str, Any]] = {}
    for name in (name for group in names for name in group):
        parameter = shards.parameters[name]
        for entry, value in optimizer.state.get(parameter, {}).items():
            if _is_sharded_like(value, parameter):
                parts[f"{name}/{entry}"] = LocalChunks(shards.shape(name), shards.chunks(name, value, True))
            elif isinstance(value, DTensor) or (isinstance(value, Tensor) and value.ndim):
                raise PlanError(
                    f"{_kind(optimizer)} keeps {entry} of {name} in another form than the weight, so it "
                    "cannot move between layouts. Use one with state for each element, such as AdamW."
                )
            else:
                common.setdefault(name, {})[entry] = value
    groups = [
        _settings(group) | {"params": own} for group, own in zip(optimizer.param_groups, names, strict=True)
    ]
    return {"class": _kind(optimizer), "groups": groups, "state": common}, parts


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
            if name in index_of:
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
        if any(_settings(groups[other]) != _settings(groups[first]) for other in set(others)):
            raise PlanError(
                f"the optimizer's group {index} joins parameters that have different settings in the "
                "checkpoint. Group them as they were."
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

    return [list(named(group)) for group in optimizer.param_groups]


def _is_sharded_like(value: object, parameter: Any) -> bool:
    return isinstance(value, DTensor) and all(
        getattr(value, aspect) == getattr(parameter, aspect)
        for aspect in ("shape", "placements", "device_mesh")
    )


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _OF_THIS_RUN}


def _kind(optimizer: Any) -> str:
    return type(getattr(optimizer, "optimizer", optimizer)).__name__  # accelerate wraps it
