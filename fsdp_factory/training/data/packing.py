"""A collator that lays documents end to end instead of padding each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.inputs import IGNORE_INDEX, is_media
from .media import as_tensor, joined_media, media_of

Document = dict[str, Tensor]


@dataclass(frozen=True)
class PackingCollator:
    """Packs tokenised samples, and marks where each begins by `position_ids` that restart at 0.

    A sample has `input_ids`, and `labels` unless all its tokens are targets. Its other fields are packed
    along if they have a number for each token. Images, video and audio, as a processor gives them, are joined
    in the order of their documents. The rest is dropped.
    """

    max_length: int | None = None
    """The most tokens in a row. With None, all samples share one row and nothing is padded."""
    pad_token_id: int = 0
    causal: bool = True
    """False for a head that labels each token itself, so that a document's first keeps its label."""

    def __post_init__(self) -> None:
        if self.max_length is not None and (type(self.max_length) is not int or self.max_length < 1):
            raise PlanError(f"max_length={self.max_length!r} must be a whole number of at least 1, or None.")
        if type(self.pad_token_id) is not int or self.pad_token_id < 0:
            raise PlanError(
                f"pad_token_id={self.pad_token_id!r} must be a token's id. Any will do: it is masked."
            )

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        parsed = [
            (_as_document(sample, self.causal), media_of(sample)) for sample in map(_unbatched, samples)
        ]
        parsed = [(document, media) for document, media in parsed if len(document["input_ids"])]
        documents = [document for document, _ in parsed]
        token_types = {name for document in documents for name in document if name.endswith("token_type_ids")}
        if any(media for _, media in parsed):  # a processor gives plain text no token types
            for document in (document for document, media in parsed if not media):
                document |= dict.fromkeys(
                    token_types - document.keys(), torch.zeros_like(document["input_ids"])
                )
        if not documents:
            raise PlanError("there is nothing to pack: no sample has a token.")
        if odd := next(
            (d.keys() ^ documents[0].keys() for d in documents if d.keys() != documents[0].keys()), None
        ):
            raise PlanError(f"only some samples have {min(odd)} for each token. Give it to all, or to none.")
        rows = self._rows([len(document["input_ids"]) for document in documents])
        padding = {"input_ids": self.pad_token_id, "labels": IGNORE_INDEX}
        batch = {
            name: pad_sequence(
                [torch.cat([documents[index][name] for index in row]) for row in rows],
                batch_first=True,
                padding_value=padding.get(name, 0),
            )
            for name in documents[0]
        }
        batch |= joined_media([parsed[index][1] for row in rows for index in row])
        is_packed = ((batch["position_ids"] == 0) * batch["attention_mask"]).sum() > len(rows)
        if not is_packed and any(name.endswith("grid_thw") for name in batch):
            del batch["position_ids"]  # the model would take them for its images' own
        return batch

    def _rows(self, lengths: list[int]) -> list[list[int]]:
        capacity = self.max_length or sum(lengths)
        if max(lengths) > capacity:
            raise PlanError(
                f"a sample has {max(lengths)} tokens, and max_length={capacity}. Truncate it, or raise that."
            )
        return first_fit(lengths, capacity)


def first_fit(lengths: list[int], capacity: int) -> list[list[int]]:
    """The samples of each row, longest first. Those that end up alone keep their order, as padding needs."""
    # A binary tree over the rows, in which each node has the most room of any row below it.
    leaves = 1 << len(lengths).bit_length()
    room, rows = [capacity] * (2 * leaves), defaultdict[int, list[int]](list)
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        node = 1
        while node < leaves:
            node = 2 * node + (room[2 * node] < lengths[index])
        rows[node].append(index)
        room[node] -= lengths[index]
        while node := node // 2:
            room[node] = max(room[2 * node], room[2 * node + 1])
    return sorted(map(sorted, rows.values()))


def _unbatched(sample: Mapping[str, Any]) -> dict[str, Any]:
    """A processor returns a batch of one row."""
    fields = dict(sample) if isinstance(sample, Mapping) else {}
    if (tokens := as_tensor(fields.get("input_ids"))) is None or tokens.ndim != 2 or len(tokens) != 1:
        return fields
    rows = {name: as_tensor(value) for name, value in fields.items() if not is_media(name)}
    return fields | {
        name: own[0] for name, own in rows.items() if own is not None and own.shape == tokens.shape
    }


def _as_document(sample: Mapping[str, Any], is_causal: bool) -> Document:
    fields = {name: _as_vector(value) for name, value in sample.items() if not is_media(name)}
    if (tokens := fields.get("input_ids")) is None:
        raise PlanError(
            "a sample to pack needs input_ids, as a flat list of tokens. Tokenise the texts first."
        )
    document = {
        name: vector for name, vector in fields.items() if vector is not None and len(vector) == len(tokens)
    }
    for name in sample.keys() & {"labels", "attention_mask", "position_ids"} - document.keys():
        raise PlanError(f"a sample has {len(tokens)} tokens, and its {name} do not have one entry for each.")
    is_real = document.get("attention_mask", torch.ones_like(tokens)).bool()
    document = {name: vector[is_real] for name, vector in document.items()}
    tokens = document["input_ids"] = document["input_ids"].long()
    positions = document.setdefault("position_ids", torch.arange(len(tokens))).long()
    if len(positions) and positions[0]:
        raise PlanError(f"a sample's position_ids start at {int(positions[0])}. A document starts at 0.")
    labels = document.get("labels", tokens).long().masked_fill((positions == 0) & is_causal, IGNORE_INDEX)
    return document | {"position_ids": positions, "labels": labels, "attention_mask": torch.ones_like(tokens)}


def _as_vector(value: object) -> Tensor | None:
    tensor = as_tensor(value)
    return tensor if tensor is not None and tensor.ndim == 1 else None
