"""Batches for any model: what it reads, and labels of the shape that its loss takes."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.configuration import all_configs
from fsdp_factory.models.inputs import IGNORE_INDEX, Media, media_for, signal_shape
from .shrinking import Role, role_of

Batch = dict[str, Tensor]
MakeBatch = Callable[[int], Batch]

ROWS, LENGTH = 2, 19
_NO_LOSS = "{} gives no loss. Name a task for a model with no head, or give make_batch with its labels."
_DOCUMENTS = ((5, 11, 3), (19,), (2, 14), (1, 1, 17), (9, 9))
"""The lengths in a packed row. Padding fills the rest."""
_BRANCHES = ("abc", "abd", "e", "af", "ab", "abcg")
_STRETCHES = dict(zip("abcdefg", (5, 3, 4, 6, 9, 1, 2), strict=True))
"""Documents that share prefixes, and the lengths of the stretches that they are made of."""


@dataclass(frozen=True)
class Round:
    """One step's batches."""

    name: str
    batches: list[list[Batch]]
    """By data rank and micro-batch."""
    is_packed: bool = False
    is_a_call: bool = False
    """Whether it is run as `model(**batch).loss.backward()`, and not by `forward_backward`."""


class Inputs:
    """Raises a `PlanError` for a model whose inputs or labels it cannot make."""

    def __init__(self, model: PreTrainedModel, make_batch: MakeBatch | None = None) -> None:
        self._model, self._config, self._make_batch = model, model.config, make_batch
        self._takes = inspect.signature(model.forward).parameters.keys()
        self._generator = torch.Generator().manual_seed(0)
        self._has_text, self._has_spans = "input_ids" in self._takes, "start_positions" in self._takes
        self._images: Media | None = None
        self.notes: list[str] = []
        if make_batch:
            return
        if self._has_text and "pixel_values" in self._takes:
            try:
                self._images, _ = media_for(model, "pixel_values", self._words(1, LENGTH)[0])
            except Exception:
                self.notes.append("Text only: no image could be made for this model. Give make_batch.")
        with torch.no_grad():
            output = model(**self._features(0, False), **self._first_decoder_input())
        self._logits = getattr(output, "logits", None)
        if self._logits is None and not self._has_spans:
            raise PlanError(_NO_LOSS.format(type(model).__name__))

    @property
    def are_drawn(self) -> bool:
        """Whether `rounds` gives other batches each time."""
        return self._make_batch is None

    def check(self) -> None:
        """That the model trains on them at all."""
        if (loss := getattr(self._model.train()(**self._batch(0, 0, 1)), "loss", None)) is None:
            raise PlanError(_NO_LOSS.format(type(self._model).__name__))
        loss.backward()
        if not all(p.grad is None or p.grad.isfinite().all() for p in self._model.parameters()):
            raise ArithmeticError("its gradients are not finite")
        self._model.zero_grad()

    def rounds(self, ranks: int, share_prefixes: bool = False) -> Iterator[Round]:
        def batches(make: Callable[[int, int, int], Batch], turns: Sequence[int]) -> list[list[Batch]]:
            return [[make(rank, turn, ranks) for turn in turns] for rank in range(ranks)]

        yield Round("one call", batches(self._batch, [2]), is_a_call=True)
        is_causal = self._model.can_generate() and not self._config.is_encoder_decoder
        if self._has_text and is_causal and not self._make_batch:
            yield Round("packed", batches(self._packed, [0, 1]), is_packed=True)
            if share_prefixes:
                rows, packed = (functools.partial(self._branching, count) for count in (1, 2))
                yield Round("shared prefixes, one call", batches(rows, [2]), is_a_call=True)
                yield Round("shared prefixes", batches(rows, [0, 1]))
                yield Round("shared prefixes, packed", batches(packed, [0, 1]), is_packed=True)
        yield Round("accumulated", batches(self._batch, [0, 1]))

    def _batch(self, rank: int, turn: int, ranks: int) -> Batch:
        if self._make_batch:
            return dict(self._make_batch(turn * ranks + rank))
        # Some ranks have an image while others have none, and at times nobody has one.
        batch = self._features(rank + turn, has_image=turn != 1 and (rank + turn // 2) % 2 == (ranks > 1))
        is_idle = turn == 1 and rank == ranks - 1 and ranks > 1
        return batch | self._labels(batch, share=0 if is_idle else 0.9 / (1 + (rank + turn) % 3))

    def _features(self, index: int, has_image: bool) -> Batch:
        if not self._has_text:
            name, shape = self._model.main_input_name, signal_shape(self._model)
            if shape is None:
                raise PlanError(
                    f"{type(self._model).__name__} reads {name}, of unknown shape. Give make_batch."
                )
            return {name: self._random(ROWS, *shape)}
        tokens = self._words(ROWS, LENGTH + (self._images.tokens if self._images else 0))
        mask = torch.ones_like(tokens)
        mask[1, -1 - index % 4 :] = 0
        # A loss over spans reads the outputs of padding too, and on the left those are undefined.
        if not self._has_spans:
            mask[0, : index % 3] = 0
        batch = {"input_ids": tokens.where(mask == 1, self._padding()), "attention_mask": mask}
        if self._images:
            batch = self._images.added_to(batch, self._random if has_image else None)
        return {name: value for name, value in batch.items() if name in self._takes}

    def _labels(self, batch: Batch, share: float) -> Batch:
        if self._has_spans:
            return {name: self._below(LENGTH - 4, ROWS) for name in ("start_positions", "end_positions")}
        assert self._logits is not None
        classes = self._logits.shape[-1]
        if self._logits.ndim == 2:
            kind = getattr(self._config, "problem_type", None)
            if kind == "multi_label_classification":
                return {"labels": self._below(2, ROWS, classes).float()}
            is_regression = classes == 1 or kind == "regression"
            return {"labels": self._random(ROWS, classes) if is_regression else self._below(classes, ROWS)}
        if self._config.is_encoder_decoder:
            labels = self._words(ROWS, LENGTH - 6)
            labels[:, max(int(share * labels.shape[1]), 1) :] = IGNORE_INDEX
            return {"labels": labels}
        labels = self._below(classes, *batch.get("input_ids", self._logits[..., 0]).shape)
        counts = torch.rand(labels.shape, generator=self._generator) < share
        if (mask := batch.get("attention_mask")) is not None:
            counts &= (mask == 1) & (mask.cumsum(1) > 1)  # a first token is predicted from nothing
        return {"labels": labels.where(counts, IGNORE_INDEX)}

    def _packed(self, rank: int, turn: int, ranks: int) -> Batch:
        # No token twice: where keys are chosen by their token alone, a tie goes by the row's padding.
        usual = self._usual_tokens()
        turns = torch.arange(LENGTH) % len(usual)
        tokens = torch.stack(
            [usual[torch.randperm(len(usual), generator=self._generator)[turns]] for _ in range(ROWS)]
        )
        positions, mask = torch.zeros_like(tokens), torch.zeros_like(tokens)
        for row in range(ROWS):
            lengths = _DOCUMENTS[(row + 2 * (rank + turn)) % len(_DOCUMENTS)]
            positions[row, : sum(lengths)] = torch.cat([torch.arange(length) for length in lengths])
            mask[row, : sum(lengths)] = 1
        batch = {"input_ids": tokens.where(mask == 1, self._padding()), "attention_mask": mask}
        return batch | {"position_ids": positions} | self._labels(batch, share=0.9 / (1 + rank % 2))

    def _branching(self, documents_a_row: int, rank: int, turn: int, ranks: int) -> Batch:
        usual, count = self._usual_tokens(), sum(_STRETCHES.values())
        words = usual[torch.randperm(len(usual), generator=self._generator)[torch.arange(count) % len(usual)]]
        stretches = dict(zip(_STRETCHES, words.split(list(_STRETCHES.values())), strict=True))
        documents = [torch.cat([stretches[name] for name in own]) for own in _BRANCHES]
        shape = (len(documents) // documents_a_row, LENGTH + 7 * (documents_a_row - 1))
        tokens, mask, positions = (torch.full(shape, value) for value in (self._padding(), 0, 0))
        for row in range(len(tokens)):
            own = documents[row * documents_a_row :][:documents_a_row]
            left = (row % 3 == 1 and rank + turn + 1) % 4 if documents_a_row == 1 else 0
            text = slice(left, left + sum(map(len, own)))
            tokens[row, text], mask[row, text] = torch.cat(own), 1
            positions[row, text] = torch.cat([torch.arange(len(document)) for document in own])
        batch = {"input_ids": tokens, "attention_mask": mask}
        labels = self._labels(batch, share=0.9 / (1 + rank % 2))["labels"]
        batch = {name: own for name, own in batch.items() if name in self._takes or documents_a_row > 1}
        batch |= {"position_ids": positions} if documents_a_row > 1 else {}
        # As a rule, rows agree on a shared token's label.
        is_own = torch.rand(shape, generator=self._generator) < 0.3
        return batch | {"labels": labels.where(is_own | (labels == IGNORE_INDEX), tokens)}

    def _first_decoder_input(self) -> Batch:
        is_wanted = self._config.is_encoder_decoder and self._model.can_generate()
        return {"decoder_input_ids": self._words(ROWS, 2)} if is_wanted else {}

    def _usual_tokens(self) -> Tensor:
        special = [
            token
            for config in all_configs(self._config)
            for name, value in vars(config).items()
            if role_of(name) is Role.TOKEN
            for token in (value if isinstance(value, list) else [value])
        ]
        count = min(self._config.get_text_config().vocab_size, 2000)
        return torch.tensor([token for token in range(3, count) if token not in special])

    def _words(self, rows: int, length: int) -> Tensor:
        """No special tokens, but an end of text that a classifier may look for."""
        usual, text = self._usual_tokens(), self._config.get_text_config()
        words = usual[self._below(len(usual), rows, length)]
        if self._config.is_encoder_decoder and isinstance(end := getattr(text, "eos_token_id", None), int):
            words[:, length // 2] = end
        return words

    def _padding(self) -> int:
        padding: Any = getattr(self._config.get_text_config(), "pad_token_id", None)
        return max(padding, 0) if isinstance(padding, int) else 0

    def _below(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)
