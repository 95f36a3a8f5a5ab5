"""The step that is planned: its rows, how they can be dealt to micro-batches, and a batch like them."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fsdp_factory._base.compat.torch_internals import map_tensors
from fsdp_factory._base.errors import PlanError, shorten
from fsdp_factory.config.arguments import AutoArguments
from fsdp_factory.config.sizes import divisors
from fsdp_factory.models.inputs import Media, media_for
from fsdp_factory.parallel.dry_run.run import DryRun
from .trace import Untraceable

_IMAGE_SIZE = 896
_MOST_TOKENS = 2**24
"""In a micro-batch. Its token ids are real."""
_ONE_LABEL_A_ROW = ("ForSequenceClassification",)
_OWN_BATCH = "Give fsdp_factory.plan one of your own micro-batches as `batch`."


@dataclass(frozen=True)
class Workload:
    step: AutoArguments
    """With no `batch_size`, every data rank runs `micro_batches`, or else each rank adds a micro-batch."""
    model: PreTrainedModel
    own_batch: Mapping[str, Any] | None = None
    image: Media | None = None

    @classmethod
    def of(cls, step: AutoArguments, batch: object, dry_run: DryRun) -> "Workload":
        model = dry_run.model
        if batch is not None:
            own = _checked(batch)
            rows = len(next(value for value in (own.get("input_ids", ()), *own.values()) if _has_rows(value)))
            return cls(step.model_copy(update={"micro_batch": rows}), model, own)
        if "input_ids" not in inspect.signature(model.forward).parameters:
            raise PlanError(
                f"{type(model).__name__} takes no input_ids, so seq_len says nothing. {_OWN_BATCH}"
            )
        work = cls(step, model, image=_image(step, dry_run) if step.images else None)
        if (tokens := work.tokens(step.micro_batch or 1)) > _MOST_TOKENS:
            raise PlanError(
                f"a micro-batch of {tokens:,} tokens is past the planner's limit of {_MOST_TOKENS:,}."
            )
        return work

    def on(self, data_ranks: int) -> "Workload":
        """With one global batch for all layouts, the widest of which has that many data ranks."""
        step = self.step
        if step.batch_size:
            return self
        rows = step.micro_batch or 1
        changes = {"micro_batch": rows, "batch_size": None if step.micro_batches else rows * data_ranks}
        return replace(self, step=step.model_copy(update=changes))

    def splits(self, dp_size: int) -> list[tuple[int, int]]:
        """The rows of a micro-batch and the number of those, smallest rows first."""
        step = self.step
        if not step.batch_size:
            return [(step.micro_batch or 1, step.micro_batches or 1)]
        own, left = divmod(step.batch_size, dp_size)
        sizes = [] if left else divisors(own, _MOST_TOKENS // self.tokens(1))
        return [
            (rows, own // rows)
            for rows in sizes
            if step.micro_batch in (None, rows) and step.micro_batches in (None, own // rows)
        ]

    def tokens(self, rows: int) -> int:
        """Or its rows, if it has no text."""
        if self.own_batch is None:
            return rows * (1 + self.step.pairs) * (self.step.seq_len or 1)
        return rows * self.own_batch["input_ids"][0].numel() if self._has_text else rows

    def batch(self, rows: int) -> Mapping[str, Any]:
        """Without padding, and with a target for every token."""
        if self.own_batch is not None:
            return self.own_batch
        model, rows = self.model, rows * (1 + self.step.pairs)
        special = {
            value
            for config in (model.config, model.config.get_text_config())
            for name, value in vars(config).items()
            if "token_i" in name and isinstance(value, int)
        }
        token = next(token for token in range(len(special) + 1) if token not in special)
        tokens = torch.full((rows, self.step.seq_len or 1), token)
        labels = tokens if model.can_generate() else torch.zeros_like(tokens)
        if type(model).__name__.endswith(_ONE_LABEL_A_ROW):
            labels = torch.zeros(rows, dtype=torch.float32 if model.config.num_labels == 1 else torch.long)
        batch = {"input_ids": tokens}
        if self.image:
            takes = inspect.signature(model.forward).parameters
            batch = {k: v for k, v in self.image.in_each_row(batch, self.step.images).items() if k in takes}
        return batch | {"labels": labels}

    @property
    def _has_text(self) -> bool:
        return self.own_batch is None or self.own_batch.get("input_ids") is not None

    def __str__(self) -> str:
        step = self.step
        rows = f"{step.batch_size:,}" if step.batch_size else f"{step.micro_batches} x {step.micro_batch}"
        text = f"{rows} {'pair' if step.pairs else 'row'}(s)"
        text += f" of {self.tokens(1) // (1 + step.pairs):,} tokens" * self._has_text
        if self.image:
            text += f" with {step.images} image(s) of {self.image.tokens:,} tokens"
        return f"{text} a step" + " on each data rank" * (not step.batch_size)


def _has_rows(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and len(value) > 0


def _checked(batch: object) -> dict[str, Any]:
    if not (isinstance(batch, Mapping) and any(map(_has_rows, batch.values()))):
        raise PlanError("`batch` must be one micro-batch: a dict of tensors, as forward_backward takes them.")
    return map_tensors(lambda tensor: tensor.detach().cpu(), dict(batch))


def _image(step: AutoArguments, dry_run: DryRun) -> Media:
    name = type(dry_run.model).__name__
    if "pixel_values" not in dry_run.modalities:
        raise PlanError(f"images={step.images}, but {name} takes no pixel_values. Leave it out.")
    try:
        proxy, known = dry_run.proxy, dry_run.conventions.get("pixel_values")
        usual, _ = known or media_for(proxy.model, "pixel_values", proxy.tokens()[0])  # again, for the cause
    except Exception as error:
        cause = shorten(f"{type(error).__name__}: {error}", 200)
        raise Untraceable(
            f"no image could be made from the config of {name} ({cause}). {_OWN_BATCH}"
        ) from error
    image = usual.at_size(step.image_size or _IMAGE_SIZE, dry_run.model.config.vision_config)
    if step.image_size and image is usual:
        raise PlanError(
            f"{name} cuts images into tiles of one size. Leave image_size out, and count each tile in "
            "`images`."
        )
    if (needed := step.images * (image.tokens + 1) + 1) > (step.seq_len or 0):
        raise PlanError(
            f"{step.images} image(s) take {needed:,} tokens, and seq_len={step.seq_len} must include them. "
            "Raise it, or lower images or image_size."
        )
    return image
