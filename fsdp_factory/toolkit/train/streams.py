"""`streaming`: rows that are read as training needs them, in one order for all ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import datasets
import numpy as np
from torch.utils.data import IterableDataset

from fsdp_factory._base.errors import PlanError
from fsdp_factory.training.data.encoding import padded_batch
from fsdp_factory.training.data.megatron import pretraining_row
from . import tables
from .setup import Setup
from .sources import DataSource
from .tables import Columns, RowTally

_ROWS_CHECKED = 1000


def beginning(setup: Setup, source: DataSource, limit: int | None) -> tuple[str, list[str]]:
    """The counts of its first rows, which alone are checked beforehand, and those rows."""
    rows, tally = tables.records(source, setup.arguments.training.stage, limit), RowTally()
    if (first := next(_pools(rows, _ROWS_CHECKED), None)) is None:
        raise PlanError(f"{source.name} has no rows.")
    tally.add(tables.encode(setup, first))
    return tally.describe(f"{source.name}, in its first {len(first['place']):,} rows"), first["sample"]


def endless(setup: Setup, sources: list[DataSource], weights: list[float] | None, limit: int | None) -> Any:
    data, training = setup.arguments.data, setup.arguments.training
    readers = (_Records(own, training.stage, limit) for own in sources)
    streams = [datasets.IterableDataset.from_generator(own, tables.RECORD) for own in readers]
    strategy = "interleave_over" if weights and data.mix_strategy == "concat" else data.mix_strategy
    stream = tables.mixed(streams, strategy, weights, training.seed)
    if not training.disable_shuffling:
        stream = stream.shuffle(training.seed, buffer_size=data.buffer_size)
    return _Endless(stream, setup if training.stage == "pt" or data.packs else None)


@dataclass(frozen=True)
class _Records:
    source: DataSource
    stage: str
    limit: int | None

    def __call__(self) -> Iterator[dict[str, str]]:
        yield from tables.records(self.source, self.stage, self.limit)


def collate(setup: Setup, rows: list[dict[str, Any]]) -> Any:
    """Evaluation's rows, and those of a stream that joins samples, are tokens already."""
    if "sample" in rows[0]:
        tokens = tables.encode(setup, next(_pools(iter(rows), len(rows))))
        rows = [{name: tokens[name][n] for name in tables.TOKEN_COLUMNS["sft"]} for n in range(len(rows))]
    return padded_batch(rows)


class _Endless(IterableDataset[Any]):
    """Epoch after epoch. To join samples into rows, each rank has to tokenize all of them."""

    def __init__(self, stream: Any, joining: Setup | None) -> None:
        self._stream, self._joining = stream, joining

    def __iter__(self) -> Iterator[Any]:
        if (setup := self._joining) is None:
            return (row for epoch in self._epochs() for row in epoch)
        size = setup.arguments.data.preprocessing_batch_size
        pools = (_kept(tables.encode(setup, own)) for epoch in self._epochs() for own in _pools(epoch, size))
        if setup.arguments.training.stage == "pt":
            return _cut((np.array(own) for pool in pools for own in pool["input_ids"]), setup)
        packed = (tables.pack(setup.cutoff, pool) for pool in pools)
        return (
            dict(zip(pool, row, strict=True)) for pool in packed for row in zip(*pool.values(), strict=True)
        )

    def _epochs(self) -> Iterator[Iterator[Any]]:
        for epoch in count():
            self._stream.set_epoch(epoch)
            yield iter(self._stream)


def _pools(rows: Iterator[dict[str, Any]], size: int) -> Iterator[Columns]:
    while pool := list(islice(rows, size)):
        yield {name: [row[name] for row in pool] for name in pool[0]}


def _kept(columns: Columns) -> Columns:
    kept = [index for index, reason in enumerate(columns["dropped"]) if not reason]
    return {name: [own[index] for index in kept] for name, own in columns.items()}


def _cut(documents: Iterator[Any], setup: Setup) -> Iterator[Any]:
    """A row's last token is also the next one's first."""
    parts, room = list[Any](), setup.cutoff + 1
    for tokens in documents:
        while len(tokens) >= room:
            yield pretraining_row([*parts, tokens[:room]], setup.arguments.data.reset_attention_mask)
            tokens, parts, room = tokens[room - 1 :], [], setup.cutoff + 1
        parts, room = [*parts, tokens], room - len(tokens)
