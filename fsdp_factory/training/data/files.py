"""The rows of data files, each with its place.

`datasets` reads tables. Text is read here, since it knows no line numbers, and gives all rows of JSON one
schema, which changes a function's arguments.
"""

import csv
import glob
import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any, TextIO

from fsdp_factory._base.errors import PlanError, abridge, show
from fsdp_factory.config import limits

Row = tuple[str, Any]
"""Its place, as in "chats.jsonl, line 3", and its value."""

TABLES = (".parquet", ".arrow")
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", *TABLES)
INFO_FILE = "dataset_info.json"

_SPACE = re.compile(r"\s*")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def data_files(path: Path) -> list[Path]:
    """Of a file, a folder or a pattern, by name. Empty if there is no such thing."""
    if (path / "dataset_dict.json").is_file():
        raise PlanError(f"{path} holds several splits. Name one of its folders, as in {path / 'train'}.")
    if path.is_dir():
        files = sorted(own for own in path.iterdir() if suffix_of(own) in SUFFIXES and own.name[0] != ".")
        if (path / "state.json").exists():  # as `save_to_disk` writes it
            files = [own for own in files if own.match("data-*.arrow")]
        files = [own for own in files if own.name != INFO_FILE]
        if len(kinds := sorted(set(map(suffix_of, files)))) != 1:
            raise PlanError(
                f"{path} must hold data files of one type, and has {abridge(kinds) or 'none'}. Name the "
                "files, or a pattern such as *.jsonl."
            )
        return files
    files = [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207
    for file in files:
        if suffix_of(file) not in SUFFIXES:
            raise PlanError(f"{file} must end in one of {', '.join(SUFFIXES)}.")
        if not file.is_file():
            raise PlanError(f"{file} is not a regular file.")
    return files


def rows_of(file: Path) -> Iterator[Row]:
    if (suffix := suffix_of(file)) in TABLES:
        yield from _table_file(file)
        return
    read = {".txt": _texts, ".csv": _cells, ".tsv": _cells}.get(suffix, _json_values)
    try:
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4))
            yield from read(file, io.TextIOWrapper(raw, encoding, "surrogateescape"))
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise PlanError(f"{file} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def table_rows(name: object, table: Iterable[dict[str, Any]]) -> Iterator[Row]:
    for number, row in enumerate(table, start=1):
        yield f"{name}, row {number}", {column: _without_nulls(own) for column, own in row.items()}


def _without_nulls(value: Any) -> Any:
    """A table has them for the keys that only other rows have."""
    if isinstance(value, dict):
        return {name: _without_nulls(own) for name, own in value.items() if own is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _table_file(file: Path) -> Iterator[Row]:
    import datasets

    try:
        if suffix_of(file) == ".arrow":
            yield from table_rows(file, datasets.Dataset.from_file(str(file)))
        else:
            yield from table_rows(file, datasets.IterableDataset.from_parquet(glob.escape(str(file))))
    except (OSError, ValueError) as error:
        raise PlanError(f"{file} cannot be read as {suffix_of(file)[1:]}: {error}") from None


def _lines(file: Path, stream: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(partial(stream.readline, limits.ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > limits.ROW_CHARACTERS:
            raise PlanError(f"{file}, line {number} is longer than {limits.ROW_CHARACTERS:,} characters.")
        yield number, line.removeprefix("\ufeff")  # files that were joined have one each


def _texts(file: Path, stream: TextIO) -> Iterator[Row]:
    for number, line in _lines(file, stream):
        if line.strip():
            yield f"{file}, line {number}", {"text": line.removesuffix("\n")}


def _cells(file: Path, stream: TextIO) -> Iterator[Row]:
    lines = dropwhile(lambda own: not own[1].strip(), _lines(file, stream))
    if (header := next(lines, None)) is None:
        return
    csv.field_size_limit(limits.ROW_CHARACTERS)
    first, separator = header[0], max(",;\t", key=header[1].count)
    if header[1].lower().strip("\n") == f"sep={separator}":  # Excel's
        first, header = first + 1, next(lines, (0, ""))
    is_spaced, rest = f"{separator} " in header[1], (line for _, line in lines)
    reader = csv.reader(
        chain([header[1]], rest), delimiter=separator, skipinitialspace=is_spaced, strict=True
    )
    place = f"{file}, line {first}"
    try:
        names = [name.strip() for name in next(reader, [])]
        _unique([(name, None) for name in names if name])
        while True:
            place = f"{file}, line {first + reader.line_num}"
            if (cells := next(reader, None)) is None:
                return
            if not any(map(str.strip, cells)):
                continue
            if len(cells) < len(names) or any(cells[len(names) :]):
                raise ValueError(
                    f"it has {len(cells)} cells, and the header {len(names)}. Put text that holds a "
                    f"{separator!r} or a line break in double quotes"
                )
            yield place, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise PlanError(f'{place}: {error}. Close each quote, and write a " within one as "".') from None
    except PlanError:
        raise
    except ValueError as error:
        raise PlanError(f"{place}: {error}.") from None


def _json_values(file: Path, stream: TextIO) -> Iterator[Row]:
    """A list, or a value on each line, whatever the file's name says."""
    blank = ""
    while (character := stream.read(1)).isspace():
        blank += character
    if character == "[":
        yield from _listed(file, blank + character + stream.read())
        return
    stream.seek(0)
    for number, line in _lines(file, stream):
        if line := line.strip():
            value, end = _decoded(line, 0, file, number)
            if end < len(line):
                raise PlanError(f"{file}, line {number}: {show(line[end:])} follows the row. {_JSON_FORMS}")
            yield f"{file}, line {number}", value


def _listed(file: Path, text: str) -> Iterator[Row]:
    def skip(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    line, counted, count, position = 1, 0, 0, skip(skip(0) + 1)
    while text[position : position + 1] != "]":
        line, counted, count = line + text.count("\n", counted, position), position, count + 1
        value, end = _decoded(text, position, file, line)
        yield f"{file}, line {line}" + f", row {count}" * (line == 1), value
        if (following := text[(position := skip(end)) : position + 1]) not in (",", "]"):
            line += text.count("\n", counted, end)
            raise PlanError(f"{file}, line {line}: a comma or a ] must follow the row. Is the file cut off?")
        position = skip(position + (following == ","))
    if (position := skip(position + 1)) < len(text):
        line += text.count("\n", counted, position)
        raise PlanError(f"{file}, line {line}: more follows the list. {_JSON_FORMS}")


def _decoded(text: str, start: int, file: Path, line: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        line += text.count("\n", start, error.pos)
        raise PlanError(
            f"{file}, line {line}: not JSON ({error.msg}, column {error.colno}). {_JSON_FORMS}"
        ) from None
    except (ValueError, RecursionError) as error:
        cause = limits.TOO_DEEP if isinstance(error, RecursionError) else error
        raise PlanError(f"{file}, line {line}: {cause}.") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        [(twice, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{show(twice)} is given twice; keep one")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)
_JSON_FORMS = "Write one list of rows, or one whole row on each line, with no comments."
