"""What can be told from a batch alone."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..errors import PlanError
from ..models.labels import IGNORE_INDEX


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
