"""Plain values and small tensors, in files that are read without running code."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from fsdp_factory._base.compat.torch_internals import map_leaves, tensors_in
from fsdp_factory._base.errors import PlanError

from .store import Checkpoint, Damaged


def encode(values: dict[str, Any]) -> bytes:
    """Refuses now what could not be loaded later."""
    values = map_leaves(lambda leaf: leaf.item() if isinstance(leaf, np.generic) else leaf, values)
    for name, value in values.items():
        try:
            if any(isinstance(tensor, DTensor) for tensor in tensors_in(value)):
                raise TypeError("it holds a sharded tensor")
            torch.load(io.BytesIO(_dumps(value)), map_location="cpu", weights_only=True)
        except (pickle.PickleError, TypeError, AttributeError) as error:
            raise PlanError(
                f"{name} cannot be saved ({_cause(error)}). Since loading runs no code, it may hold only "
                "tensors, numbers, text, None, and lists, tuples and dicts of those."
            ) from None
    return _dumps(values)


def read_values(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    try:
        return {**torch.load(checkpoint.file(name), map_location="cpu", weights_only=True)}
    except (pickle.PickleError, RuntimeError, EOFError, TypeError) as error:
        raise Damaged(checkpoint.folder, f"{name} cannot be read ({_cause(error)})") from None


def _dumps(value: object) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _cause(error: Exception) -> str:
    """Without torch's advice on how to allow the class."""
    before, found, after = str(error).partition("GLOBAL ")
    return f"it holds a {after.split()[0]}" if found else before.splitlines()[0]
