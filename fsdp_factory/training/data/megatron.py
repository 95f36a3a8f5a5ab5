"""Megatron's `.bin` and `.idx` files, and the rows that pre-training cuts from them.

A row is computed from its number alone, so no index of rows is built or held, and a run can
go on anywhere. Documents are shuffled within blocks, which keeps each block's place in the file, and the rows
that are cut from them are shuffled over the whole file.
"""

import mmap
import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.initialize import derive_seed

Tokens = NDArray[np.int64]

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
"""The magic, the version, the dtype's code, and the numbers of sequences and of document marks."""
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK = 4096
"""Documents."""
_ROUNDS = 4


class IndexedTokens:
    """The two files, memory-mapped. Each read lets its pages go, or in time all would count as resident."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        index, data = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
        if missing := next((own for own in (index, data) if not own.is_file()), None):
            raise PlanError(f"{missing} is missing. Megatron's data is a .bin and an .idx file of one name.")
        with index.open("rb") as file:
            magic, version, code, sequences, marks = _HEADER.unpack(
                file.read(_HEADER.size).ljust(_HEADER.size)
            )
        if magic != _MAGIC or version != 1 or code not in _DTYPES:
            raise PlanError(f"{index} is not Megatron's index (MMIDIDX, version 1) of whole numbers.")
        if index.stat().st_size < _HEADER.size + 12 * sequences + 8 * marks:
            raise PlanError(f"{index} is cut off: it is too short for its {sequences:,} sequences.")
        if not (sequences and data.stat().st_size):
            raise PlanError(f"{data} holds no tokens.")
        self._index, self._data, dtype = _mapped(index), _mapped(data), np.dtype(_DTYPES[code])
        lengths = np.frombuffer(self._index, "<i4", sequences, _HEADER.size)
        self._pointers = np.frombuffer(self._index, "<i8", sequences, _HEADER.size + 4 * sequences)
        self._marks = np.frombuffer(self._index, "<i8", marks, _HEADER.size + 12 * sequences)
        size = int(self._pointers[-1]) + int(lengths[-1]) * dtype.itemsize
        if size != data.stat().st_size or size % dtype.itemsize or self._pointers[0]:
            raise PlanError(
                f"{data} has {data.stat().st_size:,} bytes, and its index describes {size:,}. One of the two "
                "is cut off, or they do not belong together."
            )
        self._tokens, self.size = np.frombuffer(self._data, dtype), size // dtype.itemsize
        self._starts: dict[int, int] = {}
        self._has_marks = marks > 1 and self._marks[0] == 0 and self._marks[-1] == sequences
        self.documents = marks - 1 if self._has_marks else sequences

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.prefix,)

    def starts(self, first: int, last: int) -> Tokens:
        """The token at which each of these documents begins. One past the end is allowed."""
        sequences = self._marks[first : last + 1] if self._has_marks else np.arange(first, last + 1)
        # Not `take`, which would copy the whole array, since the header leaves it unaligned.
        starts = self._pointers[sequences.clip(0, len(self._pointers) - 1)] // self._tokens.itemsize
        starts[sequences == len(self._pointers)] = self.size
        self._index.madvise(mmap.MADV_DONTNEED)
        if starts[0] < 0 or starts[-1] > self.size or (np.diff(starts) < 0).any():
            raise PlanError(
                f"{self.prefix}.idx is damaged: its offsets are out of order near document {first}."
            )
        return starts

    def start(self, document: int) -> int:
        if document not in self._starts:
            self._starts[document] = int(self.starts(document, document)[0])
        return self._starts[document]

    def read(self, start: int, count: int) -> Tokens:
        tokens = self._tokens[start : start + count].astype(np.int64)
        self._data.madvise(mmap.MADV_DONTNEED)
        return tokens

    def checksum(self) -> int:
        """Of its sizes and of windows spread over it."""
        windows = b"".join(self.read(self.size * n // 16, 1024).tobytes() for n in range(16))
        return zlib.crc32(windows + repr((self.documents, self.size)).encode())


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.madvise(mmap.MADV_RANDOM)
    return mapped


def write_tokens(prefix: Path, chunks: Iterable[tuple[Any, Any]]) -> None:
    """Each chunk is the tokens of some documents, end to end, and their lengths."""
    parts = []
    with Path(f"{prefix}.bin").open("wb") as file:
        for tokens, own in chunks:
            file.write(np.asarray(tokens, "<i4").tobytes())
            parts.append(np.asarray(own, "<i4"))
    lengths = np.concatenate(parts)
    with Path(f"{prefix}.idx").open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, 1, 4, len(lengths), len(lengths) + 1))
        for array in (lengths, 4 * (lengths.cumsum(dtype="<i8") - lengths), np.arange(len(lengths) + 1)):
            array.tofile(file)


@dataclass(frozen=True)
class Corpus:
    """Some documents of a file, joined and cut into rows of `length` tokens and the one that follows."""

    file: IndexedTokens
    documents: range
    length: int
    seed: int | None
    """None keeps the file's order."""
    vocabulary: int

    @cached_property
    def tokens(self) -> range:
        return range(self.file.start(self.documents.start), self.file.start(self.documents.stop))

    def __len__(self) -> int:
        return max(len(self.tokens) - 1, 0) // self.length

    def row(self, number: int) -> list[Tokens]:
        """As parts of documents. Numbers past the last row are those of later epochs."""
        epoch, row = divmod(number, len(self))
        seed = None if self.seed is None else derive_seed(self.seed, epoch)
        position = self.tokens.start + self.length * (row if seed is None else permuted(row, len(self), seed))
        end, blocks, parts = position + self.length + 1, self.documents[::_BLOCK], []
        while position < end:
            first = blocks[bisect_right(blocks, position, key=self.file.start) - 1]
            starts = self.file.starts(first, min(first + _BLOCK, self.documents.stop))
            size = len(starts) - 1
            order = (
                np.arange(size) if seed is None else np.random.default_rng([seed, first]).permutation(size)
            )
            ends = starts[0] + np.diff(starts)[order].cumsum()
            for turn in range(int(ends.searchsorted(position, "right")), size):
                left = int(ends[turn]) - position
                if count := min(left, end - position):
                    part = self.file.read(starts[order[turn] + 1] - left, count)
                    parts.append(self._checked(part, first + order[turn]))
                if (position := position + count) == end:
                    break
        return parts

    def _checked(self, tokens: Tokens, document: int) -> Tokens:
        if len(stray := tokens[(tokens < 0) | (tokens >= self.vocabulary)]):
            raise PlanError(
                f"{self.file.prefix}.bin, document {document + 1}: the token {stray[0]} is outside the "
                f"model's vocabulary of {self.vocabulary:,}. Was the file made with another tokenizer?"
            )
        return tokens


def permuted(index: int, size: int, seed: int) -> int:
    """A random permutation of `range(size)` that is never written out: a Feistel network, applied until its
    result is in range."""
    bits = ((size - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (derive_seed(seed, (turn, right)) & mask)
        if (index := left << bits | right) < size:
            return index


@dataclass(frozen=True)
class Blend:
    """Rows of several corpora, evenly spread by their weights. Any row's number is valid."""

    corpora: Sequence[Corpus]
    weights: Sequence[Fraction]
    size: int
    """The rows in an epoch."""
    separates: bool

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, number: int) -> dict[str, Tokens]:
        rest = sum(self.weights)
        for corpus, weight in zip(self.corpora, self.weights, strict=True):
            taken = -(-number * weight // rest)  # of the rows before, by this corpus
            if -(-(number + 1) * weight // rest) > taken:
                return pretraining_row(corpus.row(taken), self.separates)
            number, rest = number - taken, rest - weight
        raise AssertionError("the last corpus takes all that is left")


def pretraining_row(parts: Sequence[Tokens], separates: bool) -> dict[str, Tokens]:
    """The last token is a target alone, so that each of the others has one."""
    tokens = np.concatenate(parts)
    row = {"input_ids": tokens[:-1], "labels": tokens[:-1], "shift_labels": tokens[1:]}
    if separates:
        row["position_ids"] = np.concatenate([np.arange(len(part)) for part in parts])[:-1]
    return row
