"""Samples in tables of `datasets`: read, tokenized, held out, mixed and packed."""

import hashlib
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.inputs import IGNORE_INDEX
from fsdp_factory.training.data.chat import shared_length
from fsdp_factory.training.data.encoding import Encoded, text_tokens
from fsdp_factory.training.data.packing import first_fit
from fsdp_factory.training.data.samples import Sample
from .setup import Setup
from .sources import DataSource

Columns = dict[str, list[Any]]

_TEXT, _COUNT = datasets.Value("string"), datasets.Value("int64")
_TOKENS = datasets.List(datasets.Value("int32"))
RECORD = datasets.Features(place=_TEXT, sample=datasets.Value("large_string"))
COUNTS = {"place": _TEXT, "dropped": _TEXT, "cut": _COUNT, "length": _COUNT, "targets": _COUNT}
TOKEN_COLUMNS = {
    "pt": ("input_ids",),
    "sft": ("input_ids", "labels"),
    "dpo": ("prompt_ids", "chosen_ids", "rejected_ids"),
}


@dataclass
class RowTally:
    """What became of a source's rows."""

    rows: int = 0
    tokens: int = 0
    targets: int = 0
    longest: int = 0
    changes: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, str] = field(default_factory=dict)

    def add(self, columns: Columns) -> None:
        for place, dropped, cut, length, targets in zip(*map(columns.__getitem__, COUNTS), strict=True):
            if change := f"dropped for {dropped}" if dropped else "cut to cutoff_len" * (cut > 0):
                self.changes[change] += 1
                self.firsts.setdefault(change, place)
            if not dropped:
                self.rows, self.tokens, self.targets = (
                    self.rows + 1,
                    self.tokens + length,
                    self.targets + targets,
                )
                self.longest = max(self.longest, length)

    def describe(self, name: str) -> str:
        changes = (
            f" {count:,} row{'s' * (count > 1)} {change} (first: {self.firsts[change]})."
            for change, count in self.changes.items()
        )
        text = f"{name}: {self.rows:,} samples, {self.tokens:,} tokens, {self.targets:,} targets."
        if not self.rows:
            raise PlanError(f"{name} leaves nothing to train on.{''.join(changes) or ' It has no rows.'}")
        return text + "".join(changes)


def records(source: DataSource, stage: str, limit: int | None) -> Iterator[dict[str, str]]:
    return ({"place": own.place, "sample": own.to_json()} for own in islice(source.samples(stage), limit))


def encode(setup: Setup, batch: Columns) -> Columns:
    stage, collator = setup.arguments.training.stage, setup.collator
    samples = list(map(Sample.from_json, batch["place"], batch["sample"]))
    if stage == "pt":
        texts = [own.text or "" for own in samples]
        tokens = text_tokens(collator.tokenizer, texts, setup.arguments.data.ends_documents)
        rows = [
            _counted(Encoded(own, own) if text.strip() and own else Encoded.nothing("no text"))
            for text, own in zip(texts, tokens, strict=True)
        ]
    else:
        rows = [_pair(setup, own) if stage == "dpo" else _counted(collator.encode(own)) for own in samples]
    for sample, row in zip(samples, rows, strict=True):
        row["place"] = sample.place
        if (highest := max(max(row[name], default=0) for name in TOKEN_COLUMNS[stage])) >= setup.vocabulary:
            raise PlanError(
                f"{sample.place}: the token {highest} is outside the model's vocabulary of "
                f"{setup.vocabulary:,}. Use the model's own tokenizer, or set model.resize_vocab."
            )
    return {name: [row[name] for row in rows] for name in (*COUNTS, *TOKEN_COLUMNS[stage])}


def _counted(encoded: Encoded) -> dict[str, Any]:
    labels = encoded.labels
    return encoded._asdict() | {"length": len(labels), "targets": len(labels) - labels.count(IGNORE_INDEX)}


def _pair(setup: Setup, sample: Sample) -> dict[str, Any]:
    """As TRL's collator takes it."""
    chosen, rejected = setup.collator.encode_pair(sample)
    is_tie = chosen.input_ids == rejected.input_ids
    tie = "equal answers" + " within the length limit" * (chosen.cut + rejected.cut > 0)
    if dropped := chosen.dropped or rejected.dropped or tie * is_tie:
        return dict.fromkeys(COUNTS, 0) | {name: [] for name in TOKEN_COLUMNS["dpo"]} | {"dropped": dropped}
    targets = [np.flatnonzero(np.array(own.labels) != IGNORE_INDEX) for own in (chosen, rejected)]
    start = shared_length(chosen.input_ids[: targets[0][0]], rejected.input_ids[: targets[1][0]])
    lengths = [int(own[-1]) + 1 for own in targets]
    return {
        "prompt_ids": chosen.input_ids[:start],
        "chosen_ids": chosen.input_ids[start : lengths[0]],
        "rejected_ids": rejected.input_ids[start : lengths[1]],
        "dropped": "",
        "cut": chosen.cut + rejected.cut,
        "length": sum(lengths),
        "targets": sum(lengths) - 2 * start,
    }


def tokenized(
    setup: Setup, source: DataSource, limit: int | None, scratch: Path
) -> tuple[Any, RowTally, str]:
    """The samples that have something to learn, and a digest of all that was read."""
    data, stage = setup.arguments.data, setup.arguments.training.stage
    digest, rows, tally = hashlib.sha256(), records(source, stage, limit), RowTally()
    if (first := next(rows, None)) is None:
        raise PlanError(f"{source.name} has no rows.")

    def read() -> Iterator[dict[str, str]]:
        for row in chain([first], rows):
            digest.update(row["sample"].encode())
            yield row

    try:
        table = datasets.Dataset.from_generator(read, RECORD, str(scratch), fingerprint=secrets.token_hex(8))
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None
    table = table.map(
        partial(encode, setup),
        batched=True,
        batch_size=data.preprocessing_batch_size,
        num_proc=workers if (workers := data.preprocessing_num_workers or 0) > 1 else None,
        remove_columns=["sample"],
        features=datasets.Features(COUNTS | dict.fromkeys(TOKEN_COLUMNS[stage], _TOKENS)),
        new_fingerprint=secrets.token_hex(8),
        desc=f"Tokenizing {Path(source.name).name}",
    )
    is_kept = []
    for columns in table.select_columns(list(COUNTS)).iter(10_000):
        tally.add(columns)
        is_kept += [not own for own in columns["dropped"]]
    return table.select(np.flatnonzero(is_kept)), tally, digest.hexdigest()


def held_out(tables: list[Any], size: float, seed: int) -> tuple[list[Any], Any]:
    """Before any is repeated, or a sample would be on both sides."""
    total = sum(map(len, tables))
    is_held = np.random.default_rng(seed).permutation(total) < held_count(size, total)
    masks = np.split(is_held, np.cumsum(list(map(len, tables)))[:-1])
    sides = [
        [table.select(np.flatnonzero(mask == side)) for table, mask in zip(tables, masks, strict=True)]
        for side in (False, True)
    ]
    if not all(map(len, sides[0])):
        raise PlanError(f"val_size={size:g} leaves a data set with nothing to train on.")
    return sides[0], datasets.concatenate_datasets([own for own in sides[1] if len(own)])


def held_count(size: float, total: int) -> int:
    return int(size) if size >= 1 else max(round(size * total), 1)


def drawn(table: Any, count: int | None, seed: int) -> Any:
    if count is None:
        return table
    return table.select(np.resize(np.random.default_rng(seed).permutation(len(table)), count))


def mixed(tables: Sequence[Any], strategy: str, weights: list[float] | None, seed: int) -> Any:
    """Streams too."""
    if len(tables) == 1 or strategy == "concat":
        return datasets.concatenate_datasets(list(tables))
    return datasets.interleave_datasets(
        list(tables),
        weights and [own / sum(weights) for own in weights],
        seed,
        stopping_strategy="first_exhausted" if strategy == "interleave_under" else "all_exhausted",
    )


def pack(capacity: int, batch: Columns) -> Columns:
    tokens = batch["input_ids"]
    rows = first_fit(list(map(len, tokens)), capacity)
    columns = {
        "input_ids": tokens,
        "labels": batch["labels"],
        "position_ids": [range(len(own)) for own in tokens],
    }
    return {name: [[n for index in row for n in own[index]] for row in rows] for name, own in columns.items()}


def as_rows(setup: Setup, table: Any) -> Any:
    """With the columns that a collator takes."""
    data = setup.arguments.data
    table = table.select_columns(list(TOKEN_COLUMNS[setup.arguments.training.stage]))
    if not data.packs:
        return table
    return table.map(
        partial(pack, setup.cutoff),
        batched=True,
        batch_size=data.preprocessing_batch_size,
        features=datasets.Features(dict.fromkeys((*TOKEN_COLUMNS["sft"], "position_ids"), _TOKENS)),
        new_fingerprint=secrets.token_hex(8),
        desc="Packing",
    )
