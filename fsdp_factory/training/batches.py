"""What can be told from a batch alone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import PlanError

IGNORE_INDEX = -100


def count_candidates(batch: Mapping[str, Any]) -> list[int]:
    """The usual numbers of targets: the labels after a causal shift, all the labels, and the rows."""
    tensors = [value for value in batch.values() if isinstance(value, Tensor) and value.ndim]
    rows = len(tensors[0]) if tensors else 1
    given = batch.get("shift_labels")
    labels = given if given is not None else batch.get("labels")
    if not isinstance(labels, Tensor):
        return [rows] * 3
    counted = labels != IGNORE_INDEX
    shifted = counted[..., 1:] if given is None and labels.ndim > 1 else counted
    return [int(shifted.sum()), int(counted.sum()), rows]


def check_labels(batch: Mapping[str, Any], vocabulary_size: int) -> None:
    if isinstance(labels := batch.get("labels"), Tensor):
        stray = labels[(labels != IGNORE_INDEX) & ((labels < 0) | (labels >= vocabulary_size))]
        if len(stray):
            raise PlanError(
                f"labels holds {int(stray[0])}, which is outside the vocabulary of {vocabulary_size}. "
                f"Mark tokens that are no target with {IGNORE_INDEX}."
            )


def refuse_packed(batch: Mapping[str, Any]) -> None:
    """transformers keeps packed documents apart only for some masks, caches and models, and never says so."""
    positions, mask = batch.get("position_ids"), batch.get("attention_mask")
    if not isinstance(positions, Tensor) or positions.ndim != 2 or positions.shape[1] < 2:
        return
    if mask is None:
        real = torch.ones_like(positions, dtype=torch.bool)
    elif isinstance(mask, Tensor) and mask.ndim == 2:
        real = mask[:, -positions.shape[1] :].bool()
    else:
        return  # the caller's own mask says who attends to whom
    if ((positions == 0) & real & (real.cumsum(1) > 1)).any():
        raise PlanError(
            "position_ids restart at 0 within a row, which marks packed documents, and packing is not "
            "supported: they could attend to one another. Give each document its own padded row."
        )
