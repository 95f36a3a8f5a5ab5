"""The rows that a run trains and evaluates on, for each stage."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from itertools import accumulate, chain, count
from pathlib import Path
from typing import Any

import datasets
from torch.utils.data import Subset

from fsdp_factory._base import log
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.initialize import derive_seed
from fsdp_factory.training.data.encoding import padded_batch
from fsdp_factory.training.data.megatron import Blend, Corpus, IndexedTokens, write_tokens
from . import streams, tables
from .cache import cached, digest, tokenizer_digest
from .setup import Setup
from .sources import DataSource, Sources

_ROWS_CHECKED = 16
_PLACES = {
    "dataset",
    "eval_dataset",
    "dataset_dir",
    "tokenized_path",
    "template",
    "preprocessing_num_workers",
}
_OF_EVALUATION = {"eval_on_each_dataset", "max_eval_samples"}


@dataclass
class RunData:
    train: Any
    """A table, a `Blend` or an endless stream."""
    longest: int
    notes: list[str]
    """The counts, for the user."""
    digest: str
    """Of the training samples, wherever their files are."""
    evaluation: dict[str, Any] = field(default_factory=dict)
    """By the name that its loss gets."""
    collate: Callable[[list[Any]], Any] = padded_batch


def load_data(setup: Setup) -> RunData:
    data, stage = setup.arguments.data, setup.arguments.training.stage
    sources = Sources(setup.arguments, data.streaming).find(data.dataset)
    others = Sources(setup.arguments, False).find(data.eval_dataset or [])
    whole = _pretraining if stage == "pt" else _finetuning
    found = _stream(setup, sources) if data.streaming else whole(setup, sources, True)
    for group in [[own] for own in others] if data.eval_on_each_dataset else filter(None, [others]):
        own, name = whole(setup, group, False), Path(group[0].name).name.partition(".")[0]
        name += f"_{len(found.evaluation) + 1}" * (name in found.evaluation)
        found.evaluation[name if data.eval_on_each_dataset else ""] = own.train
        found.notes += [f"For evaluation, {note}" for note in own.notes]
        found.longest = max(found.longest, own.longest)
    for name, rows in found.evaluation.items():
        first = range(min(data.max_eval_samples or len(rows), len(rows)))
        found.evaluation[name] = Subset(rows, first) if stage == "pt" else rows.select(first)
    found.digest = digest(found.digest, tokenizer_digest(setup))
    setup.check_length(found.longest)
    return found


def data_settings(setup: Setup) -> dict[str, Any]:
    """Those that decide the training rows, beside what the files hold."""
    return setup.arguments.data.model_dump(mode="json", exclude=_PLACES | _OF_EVALUATION)


def _finetuning(setup: Setup, sources: list[DataSource], trains: bool) -> RunData:
    data, training = setup.arguments.data, setup.arguments.training

    def build(folder: Path, scratch: Path) -> dict[str, Any]:
        unread = [note for own in sources for note in own.check_columns(training.stage)]
        found = [tables.tokenized(setup, own, data.max_samples, scratch) for own in sources]
        notes = [tally.describe(own.name) for own, (_, tally, _) in zip(sources, found, strict=True)]
        sets, parts = [table for table, *_ in found], {}
        if trains and data.val_size:
            sets, parts["held"] = tables.held_out(sets, data.val_size, training.seed)
            notes.append(f"{len(parts['held']):,} of them are held out for evaluation.")
        draws = [own.description.num_samples for own in sources]
        sets = [tables.drawn(own, size, training.seed) for own, size in zip(sets, draws, strict=True)]
        parts["all"] = tables.mixed(
            sets, data.mix_strategy if trains else "concat", data.interleave_probs, training.seed
        )
        for name, table in parts.items():
            (rows := tables.as_rows(setup, table)).save_to_disk(folder / name)
        if len(rows) != sum(len(table) for table, *_ in found):
            notes.append(
                f"{len(parts['all']):,} samples are used"
                + f", packed into {len(rows):,} rows" * data.packs
                + "."
            )
        longest = (
            setup.cutoff if data.packs else min(max(tally.longest for _, tally, _ in found), setup.cutoff)
        )
        notes += unread
        return {"longest": longest, "notes": notes, "digest": digest([own for *_, own in found], draws)}

    key = [own.state() for own in sources], data_settings(setup), training.stage, training.seed, trains
    folder, summary = cached(setup, key, build)
    held = {"": datasets.load_from_disk(folder / "held")} if (folder / "held").exists() else {}
    return RunData(datasets.load_from_disk(folder / "all"), **summary, evaluation=held)


def _pretraining(setup: Setup, sources: list[DataSource], trains: bool) -> RunData:
    data, training = setup.arguments.data, setup.arguments.training
    files, notes = zip(*(_indexed(setup, own) for own in sources), strict=True)
    parts = [_split(own.documents, setup) if trains else (range(own.documents), range(0)) for own in files]

    def corpora(side: int) -> list[Corpus]:
        shuffles = trains and not (side or training.disable_shuffling)
        seeds = (derive_seed(training.seed, turn) if shuffles else None for turn in count())
        return [
            Corpus(file, own[side], setup.cutoff, next(seeds), setup.vocabulary)
            for file, own in zip(files, parts, strict=True)
        ]

    for source, corpus in zip(sources, used := corpora(0), strict=True):
        if not len(corpus):
            raise PlanError(
                f"{source.name} has {len(corpus.tokens):,} tokens to use, and a row takes cutoff_len + 1 = "
                f"{setup.cutoff + 1:,}. Lower data.cutoff_len."
            )
        for number in range(min(_ROWS_CHECKED, len(corpus))):
            corpus.row(number)
    weights, sizes = _weights(setup, sources) if trains else None, list(map(len, used))
    rows = _blend(setup, used, weights or sizes, _epoch(sizes, weights, data.mix_strategy))
    summary = [*chain(*notes), f"{len(rows):,} rows of {setup.cutoff:,} tokens."]
    found = RunData(rows, setup.cutoff, summary, digest([own.checksum() for own in files], weights))
    if trains and (data.val_size or any((data.split or [])[1:2])):
        if not (held := list(filter(len, corpora(1)))):
            raise PlanError("the documents that are held out do not fill one row. Hold out more.")
        found.evaluation[""] = _blend(setup, held, list(map(len, held)), sum(map(len, held)))
        found.notes.append(f"{len(found.evaluation['']):,} further rows are held out for evaluation.")
    return found


def _indexed(setup: Setup, source: DataSource) -> tuple[IndexedTokens, list[str]]:
    """With its counts. Text is tokenized into such files once."""
    if source.prefix:
        file = IndexedTokens(source.prefix)
        return file, [f"{source.name}: {file.documents:,} documents, {file.size:,} tokens."]
    limit = _most_samples(setup)

    def build(folder: Path, scratch: Path) -> list[str]:
        unread = source.check_columns("pt")
        table, tally, _ = tables.tokenized(setup, source, limit, scratch)
        note, columns = tally.describe(source.name), table.with_format("arrow", ["input_ids"]).iter(1000)
        lists = (own["input_ids"].combine_chunks() for own in columns)
        write_tokens(folder / "text", ((own.flatten(), own.value_lengths()) for own in lists))
        return [note, *unread]

    folder, notes = cached(setup, (source.state(), limit, setup.arguments.data.ends_documents), build)
    return IndexedTokens(str(folder / "text")), notes


def _most_samples(setup: Setup) -> int | None:
    data = setup.arguments.data
    if data.max_samples and data.data_manager_type == "mg":
        log.warning_once("max_samples is passed over with data_manager_type: mg, as in MindSpeed-LLM.")
        return None
    return data.max_samples


def _split(documents: int, setup: Setup) -> tuple[range, range]:
    """Into those for training and for evaluation."""
    data = setup.arguments.data
    if data.val_size:
        first = max(documents - tables.held_count(data.val_size, documents), 0)
        return range(first), range(first, documents)
    shares = [*(data.split or [1]), 0]
    ends = [round(documents * own / sum(shares)) for own in accumulate(shares)]
    return range(ends[0]), range(*ends[:2])


def _weights(setup: Setup, sources: list[DataSource]) -> list[float] | None:
    data, given = setup.arguments.data, [own.weight for own in sources if own.weight]
    weights = (
        given or data.interleave_probs or ([1.0] * len(sources) if data.mix_strategy != "concat" else None)
    )
    if (given and data.interleave_probs) or (weights and len(weights) != len(sources)):
        raise PlanError(
            f"each of the {len(sources)} paths needs one weight: before it, or else in interleave_probs."
        )
    return weights


def _epoch(sizes: list[int], weights: list[float] | None, strategy: str) -> int:
    if weights is None or strategy == "concat":
        return sum(sizes)
    until_its_end = (size * sum(weights) / weight for size, weight in zip(sizes, weights, strict=True))
    return math.ceil((min if strategy == "interleave_under" else max)(until_its_end))


def _blend(setup: Setup, corpora: list[Corpus], weights: Sequence[float], size: int) -> Blend:
    exact = [Fraction(str(own)) for own in weights]
    return Blend(corpora, exact, size, setup.arguments.data.reset_attention_mask)


def _stream(setup: Setup, sources: list[DataSource]) -> RunData:
    weights, limit = _weights(setup, sources), _most_samples(setup)
    unread = [note for own in sources for note in own.check_columns(setup.arguments.training.stage)]
    notes, beginnings = zip(*(streams.beginning(setup, own, limit) for own in sources), strict=True)
    rows, collate = streams.endless(setup, sources, weights, limit), partial(streams.collate, setup)
    return RunData(rows, setup.cutoff, [*notes, *unread], digest(beginnings, weights), collate=collate)
