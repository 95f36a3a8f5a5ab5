"""Rows that fill a batch and carry no loss."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..models.labels import IGNORE_INDEX


@dataclass(frozen=True)
class Fillers:
    """What a model allows: -100 means "no target" for tokens and classes, but not for pixels or scores."""

    generates: bool = False
    classifies: bool = False
    balances_routers: bool = False

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Fillers":
        config = model.config
        return cls(
            generates=model.can_generate(),
            classifies=config.num_labels > 1 and config.problem_type in (None, "single_label_classification"),
            balances_routers=getattr(config.get_text_config(), "output_router_logits", False),
        )

    def targets(self, batch: Any) -> list[str]:
        """The batch's fields of labels, if every one of them can be blanked."""
        if not isinstance(batch, MutableMapping):
            return []
        names = [name for name in batch if "label" in str(name)]
        return names if all(self._can_blank(batch[name], batch.get("input_ids")) for name in names) else []

    def fill(self, batch: Any, real_rows: int, rows: int) -> bool:
        """Blanks all rows after the real ones. False if they cannot be, or the collator has joined them."""
        targets = self.targets(batch)
        if can_fill := bool(targets) and (not real_rows or all(len(batch[name]) == rows for name in targets)):
            self.blank(batch, first_filler=real_rows)
        return can_fill

    def blank(self, batch: MutableMapping[str, Any], first_filler: int) -> None:
        blanks = dict.fromkeys(self.targets(batch), IGNORE_INDEX)
        if self.balances_routers and "input_ids" in batch:
            batch.setdefault("attention_mask", torch.ones_like(batch["input_ids"]))
            blanks["attention_mask"] = 0  # the balance loss counts every token that is attended to
        for name, blank in blanks.items():
            batch[name] = batch[name].clone()  # labels are often the very tensor of the inputs
            batch[name][first_filler:] = blank

    def _can_blank(self, labels: Any, tokens: Any) -> bool:
        if not isinstance(labels, Tensor) or labels.dtype not in (torch.int32, torch.int64):
            return False
        is_per_token = isinstance(tokens, Tensor) and labels.shape == tokens.shape
        return self.generates or is_per_token or (labels.ndim == 1 and self.classifies)
