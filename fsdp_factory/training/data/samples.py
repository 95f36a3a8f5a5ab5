"""Rows in the usual formats, as one kind of sample: a text, or a conversation in OpenAI's form."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fsdp_factory._base import log
from fsdp_factory._base.errors import PlanError, abridge, did_you_mean, show
from fsdp_factory.config.data import Columns, DatasetDescription, Tags
from fsdp_factory.config.reading import parse_json
from .files import Row, data_files, rows_of

Message = dict[str, Any]

_USUAL = {
    "prompt": ("instruction", "prompt"),
    "query": ("input",),
    "response": ("output", "response", "completion"),
    "messages": ("conversations", "messages"),
}
_OPTIONAL = ("query", "history", "system", "tools")
_MEDIA = ("images", "image", "videos", "audios")
_ROWS_SEARCHED = 100_000
_CALL = "function_call"
_ROLES = {
    "user_tag": ("user", "human"),
    "assistant_tag": ("assistant", "gpt"),
    "system_tag": ("system", "developer"),
    "observation_tag": ("tool", "observation", "function"),
    "function_tag": (_CALL,),
}
"""Ours first, then its other spellings."""
_NO_MEDIA = "only text is read here. Train on images or audio with a Trainer"


@dataclass(frozen=True)
class Sample:
    """A text, or else a conversation."""

    place: str
    """Where it stands, for messages."""
    text: str | None = None
    messages: list[Message] = field(default_factory=list)
    """With `role` and `content`, as chat templates take them."""
    tools: list[Any] | None = None
    rejected: list[Message] | None = None
    """For DPO, the same conversation with the worse answer."""

    def to_json(self) -> str:
        return json.dumps({**vars(self), "place": None}, ensure_ascii=False, default=str)

    @classmethod
    def from_json(cls, place: str, text: str) -> "Sample":
        return cls(**json.loads(text) | {"place": place})


def read_samples(path: str | os.PathLike[str], **description: Any) -> list[Sample]:
    """The samples of a data file, or of a folder or a pattern of them, for a `SampleCollator`.

    `description` has keys of a `dataset_info.json` entry, such as `columns`. A bad row raises a `PlanError`
    with its file and line.
    """
    described = DatasetDescription(file_name=[Path(path)], **description)
    if not (files := data_files(Path(path).expanduser())):
        raise PlanError(f"there is no data file {path}.")
    for note in check_columns((row for file in files for row in rows_of(file)), described, "sft"):
        log.info(log.printable(note))
    samples = [sample for file in files for sample in samples_of(rows_of(file), described, "sft")]
    if not samples:
        raise PlanError(f"{path} holds no samples.")
    return samples


def samples_of(rows: Iterable[Row], description: DatasetDescription, stage: str) -> Iterator[Sample]:
    for place, row in rows:
        try:
            sample = _RowReader(row, description).sample(place, stage)
            parse_json(sample.to_json().encode())  # for its limits
        except UnicodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end].split('"')[-1]  # type: ignore[attr-defined]
            raise PlanError(f"{place}: {near!a} is not valid text. Save the file as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise PlanError(f"{place}: {error}.") from None
        yield sample


def check_columns(rows: Iterator[Row], description: DatasetDescription, stage: str) -> list[str]:
    """Refuses an optional column that is named and is not there. Returns a note on any that are not read."""
    if (first := next(rows, None)) is None:
        return []
    [_] = samples_of([first], description, stage)
    (reader := _RowReader(first[1], description)).sample(first[0], stage)
    lacking = {name for purpose in _OPTIONAL if (name := getattr(description.columns, purpose, None))}
    for _, row in chain([first], islice(rows, _ROWS_SEARCHED - 1)):
        if not (lacking := {name for name in lacking if not (isinstance(row, dict) and _key(row, [name]))}):
            unread = [show(name) for name, own in first[1].items() if own and name not in reader.columns_read]
            return [f"{first[0]}: these columns are not read: {abridge(unread, 16)}."] * bool(unread)
    raise PlanError(
        f"{first[0]}: columns names {show(name := min(lacking))}, which neither this row has nor any other "
        f"among the first {_ROWS_SEARCHED:,}. {did_you_mean(name, first[1])}"
    )


class _RowReader:
    """Raises `ValueError`."""

    def __init__(self, row: Any, description: DatasetDescription) -> None:
        if not isinstance(row, dict):
            raise ValueError(f'a row must be an object, as in {{"text": "..."}}, and this is {show(row)}')
        if row and all(isinstance(own, dict) and "0" in own for own in row.values()):
            raise ValueError('these are whole columns. In pandas, save with orient="records"')
        self._row, self._formatting, self.columns_read = row, description.formatting, set[str | None]()
        self._filled = {name: own for name, own in row.items() if own is not None} or row
        self._columns, self._tags = description.columns or _NO_COLUMNS, description.tags or _NO_TAGS
        self._reads_optional = description.columns is None

    def sample(self, place: str, stage: str) -> Sample:
        if stage == "pt" or (stage == "sft" and self._is_text()):
            return Sample(place, _text(*self._content("prompt", usual=("text",))))
        if media := next((name for name in _MEDIA if self._row.get(name)), None):
            raise ValueError(f"it has {media!r}, and {_NO_MEDIA}")
        tools = [_wrapped(own) for own in _listed(*self._column("tools"))] or None
        if stage != "dpo":
            return Sample(place, None, self._with_system(self._conversation(is_answered=True)), tools)
        answers = [self._turns(*self._content(name), "assistant") for name in ("chosen", "rejected")]
        is_whole = all(any(own["role"] == "user" for own in answer) for answer in answers)
        prompt = [] if is_whole else self._conversation(is_answered=False)
        chosen, rejected = (self._with_system(prompt + answer) for answer in answers)
        return Sample(place, None, chosen, tools, rejected)

    def _is_text(self) -> bool:
        if self._formatting or self._columns.response or self._columns.messages:
            return self._formatting == "text"
        others = (*_USUAL["prompt"], *_USUAL["response"], *_USUAL["messages"])
        return _key(self._row, ["text"]) is not None and _key(self._filled, others) is None

    def _conversation(self, is_answered: bool) -> list[Message]:
        row = self._filled if _key(self._row, _USUAL["prompt"]) else self._row
        has_turns = self._columns.messages or (_key(row, _USUAL["messages"]) and not self._columns.prompt)
        if self._formatting in ("sharegpt", "openai") or (has_turns and not self._formatting):
            name, turns = self._column("messages")
            return [self._message(own, name) for own in _listed(name, turns)]
        messages = []
        for pair in _listed(*self._column("history")):
            if not (isinstance(pair, list) and len(pair) == 2):
                raise ValueError(f"the history must hold pairs of a question and an answer, not {show(pair)}")
            messages += self._turns("history", pair[0], "user") + self._turns("history", pair[1], "assistant")
        messages += self._turns(*self._column("prompt"), "user")
        if (query := self._column("query"))[1] is not None and messages:
            messages[-1]["content"] = "\n".join(filter(None, (messages[-1]["content"], _text(*query))))
        return messages + (self._turns(*self._content("response"), "assistant") if is_answered else [])

    def _with_system(self, messages: list[Message]) -> list[Message]:
        name, system = self._column("system")
        if not system or any(own["role"] == "system" for own in messages[:1]):
            return messages
        return self._turns(name, system, "system") + messages

    def _column(self, purpose: str, usual: tuple[str, ...] = ()) -> tuple[str, Any]:
        """Its name and its value."""
        given, is_optional = getattr(self._columns, purpose), purpose in _OPTIONAL
        names = (given,) if given else usual or _USUAL.get(purpose, (purpose,))
        is_read = given or self._reads_optional or not is_optional
        self.columns_read.add(key := _key(self._filled, names) or _key(self._row, names) if is_read else None)
        if key is None and not is_optional:
            advice = "Rows with chosen and rejected need stage: dpo. Or name" if self._is_pair else "Name"
            raise ValueError(
                f"there is no column {' or '.join(map(show, names))}. The row has "
                f"{abridge(map(show, self._row), 16) or 'none'}. {advice} the column in the data set's "
                f"description, as in columns: {{{purpose}: NAME}}"
            )
        return key or purpose, self._row.get(key)

    def _content(self, purpose: str, usual: tuple[str, ...] = ()) -> tuple[str, Any]:
        """Of a column that is learnt. A null is what an empty cell becomes, and leaves nothing to learn."""
        name, value = self._column(purpose, usual)
        return name, "" if value is None else value

    @property
    def _is_pair(self) -> bool:
        return {"chosen", "rejected"} <= self._filled.keys()

    def _turns(self, name: str, value: Any, role: str) -> list[Message]:
        """A column of text, of one turn or of several."""
        if isinstance(value, dict | list):
            return [self._message(own, name) for own in _listed(name, value)]
        return [{"role": role, "content": _text(name, value)}]

    def _message(self, turn: Any, column: str) -> Message:
        tags, fields = self._tags, turn if isinstance(turn, dict) else {}
        role_key = _key(fields, [tags.role_tag] if tags.role_tag else ["role", "from"])
        content_key = _key(fields, [tags.content_tag] if tags.content_tag else ["content", "value"])
        if role_key is None or (content_key is None and not fields.get("tool_calls")):
            raise ValueError(
                f"a turn in {show(column)} needs a role and content, and one is {show(turn)}. If its keys "
                "have other names, give them as role_tag and content_tag in the data set's tags"
            )
        roles = {word: words[0] for words in _ROLES.values() for word in words}
        roles |= {own.lower(): words[0] for name, words in _ROLES.items() if (own := getattr(tags, name))}
        if (role := roles.get(str(fields[role_key]).strip().lower())) is None:
            raise ValueError(
                f"the role {show(fields[role_key])} is none of {', '.join(roles)}. Say what it stands for in "
                "the data set's tags, as in user_tag"
            )
        message = {
            n: own for n, own in fields.items() if n not in (role_key, content_key) and own is not None
        }
        content, calls = fields.get(content_key), message.pop("tool_calls", message.pop(_CALL, None))
        if role == _CALL:
            role, content, calls = "assistant", "", content
        if calls := _listed("a function call", calls):
            message["tool_calls"], content = list(map(_call, calls)), content or ""
        if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
            content = json.dumps(content, ensure_ascii=False)
        return {"role": role, "content": _text(f"a turn in {column}", content)} | message


_NO_COLUMNS, _NO_TAGS = Columns(), Tags()


def _key(row: dict[str, Any], names: Iterable[str]) -> str | None:
    """The first of `names` that it has, in any letter case."""
    for name in names:
        if key := name if name in row else next((k for k in row if k.strip().lower() == name.lower()), None):
            return key
    return None


def _are_parts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(own, dict) and "type" in own for own in value)


def _text(name: str, value: Any) -> str:
    if value and _are_parts(value):
        if other := next((own["type"] for own in value if own["type"] != "text"), None):
            raise ValueError(f"{show(name)} has a part of type {show(other)}, and {_NO_MEDIA}")
        return "".join(_text(name, own.get("text")) for own in value)
    if type(value) not in (str, int, float) or value != value:
        raise ValueError(f"{show(name)} must be text, and is {show(value)}")
    return str(value)


def _parsed(name: str, value: Any) -> Any:
    """JSON within text, as in a cell of a CSV file."""
    try:
        return parse_json(value.encode()) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{show(name)} must be JSON, as json.dumps writes it, and {show(value)} is not ({error.msg})"
        ) from None


def _listed(name: str, value: Any) -> list[Any]:
    value = _parsed(name, value or None)
    if not isinstance(value, list | dict | None):
        raise ValueError(f"{show(name)} must be a list, and is {show(value)}")
    return [value] if isinstance(value, dict) else value or []


def _wrapped(given: Any) -> dict[str, Any]:
    """A function's schema or call, with or without OpenAI's object around it."""
    given = _parsed("a function", given)
    outer = given if isinstance(given, dict) and "function" in given else {"function": given}
    if not (isinstance(outer["function"], dict) and isinstance(outer["function"].get("name"), str)):
        raise ValueError(f"a function needs a name, and one is {show(given)}")
    return outer if "type" in outer else {"type": "function"} | outer


def _call(given: Any) -> dict[str, Any]:
    call = _wrapped(given)
    arguments = _parsed("a function's arguments", call["function"].get("arguments") or {})
    return call | {"function": call["function"] | {"arguments": arguments}}
