"""The positions of packed documents in a model that gives images positions on several axes (M-RoPE)."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fsdp_factory._base.errors import PlanError
from fsdp_factory.runtime.transfer import to_device, to_host
from .documents import POSITIONS, Documents


def lacks_axes(inputs: Mapping[str, Any]) -> bool:
    return inputs[POSITIONS].ndim < 3 and any(
        n.endswith("grid_thw") and inputs[n] is not None for n in inputs
    )


def rope_index_of(model: nn.Module, inputs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's own function, and those of the inputs that it takes."""
    owner: Any = next((own for own in model.modules() if hasattr(type(own), "get_rope_index")), None)
    takes = inspect.signature(owner.get_rope_index).parameters if owner else {}
    given = {name: value for name, value in inputs.items() if name in takes and value is not None}
    needed = (n for n, p in takes.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD)
    if missing := next((name for name in needed if name not in given), None):
        raise PlanError(f"the positions of packed images need {missing}. The model's processor returns it.")
    if "input_ids" not in given:
        raise PlanError(
            "this model may give images positions on several axes, and has no get_rope_index that finds them "
            "from input_ids. Give position_ids as [axes, rows, tokens]."
        )
    return owner.get_rope_index, given


def positions_with_axes(model: nn.Module, inputs: Mapping[str, Any], documents: Documents) -> Tensor:
    """Each document's, as if it had a row of its own. They keep their order, and so their images do."""
    rope_index, given = rope_index_of(model, inputs)
    rows = pad_sequence([own for own in documents.members if documents.is_real[own[0]]], True, -1)
    given = {name: to_host(own) if isinstance(own, Tensor) else own for name, own in given.items()}
    given |= {name: own.flatten()[rows] for name, own in given.items() if name.endswith("_ids")}
    by_row, _ = rope_index(**given | {"attention_mask": (rows >= 0).long()})
    positions = torch.zeros(len(by_row), len(documents), dtype=by_row.dtype)
    positions[:, rows[rows >= 0]] = by_row[:, rows >= 0]
    return to_device(positions.unflatten(1, documents.shape), inputs[POSITIONS].device)
