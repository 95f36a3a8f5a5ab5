"""A conversation's text by its chat template, and where in that the answers are.

Few templates have generation marks, and many write an earlier turn otherwise than the last, so that the
texts of a conversation's beginnings cannot be compared. So it is rendered once more, with markers around what
others say. An answer lies between two of them, after the generation prompt and up to the token that ends it.
"""

import datetime
import json
import operator
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from fsdp_factory._base.errors import PlanError, shorten, show
from .samples import Message

Span = tuple[int, int]

_MARKER = re.compile(r"qzx([0-9]+)(begins|ends)xzq")
_NOW = re.compile(r"""strftime_now\((["'])([^"']*)\1\)""")
_TAG = r"<[^<>\s]+>"
_PIECE = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)


class Rendered(NamedTuple):
    text: str
    answers: dict[int, list[Span]]
    """By the index of the message, what the model writes."""


class ChatTemplate:
    """Raises `PlanError`. `source` is Jinja, or None for the tokenizer's own."""

    def __init__(
        self,
        tokenizer: Any,
        source: str | None,
        variables: Mapping[str, Any],
        stops: Iterable[str],
        date: datetime.date,
    ) -> None:
        self._tokenizer, self._source, self._stops, self._date = tokenizer, source, tuple(stops), date
        self._variables = {**tokenizer.special_tokens_map, **variables}

    def render(self, messages: list[Message], tools: list[Any] | None) -> Rendered:
        if self._call_probe is None:  # DeepSeek's templates take only text for a function's arguments
            messages = list(map(_with_text_arguments, messages))
        text, marks = self._apply(messages, tools)
        marked = [_marked(index, own) for index, own in enumerate(messages)]
        places = self._places(marked, tools, text)
        _require(text, "the tool", [own["function"]["name"] for own in tools or []])
        answers, prompts = {}, dict[str, str]()
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            start, end = places[index - 1, "ends"], places.get((index + 1, "begins"), len(text))
            if calls := message.get("tool_calls"):
                _require(text[start:end], "the call of", [own["function"]["name"] for own in calls])
            if marks:
                answers[index] = [span for span in marks if start <= span[0] < end]
                continue
            if (role := messages[index - 1]["role"]) not in prompts:
                prompts[role] = self._generation_prompt(marked[:index], tools)
            start += _shared_start(prompts[role], text[start:end])
            if (length := self._through_end_token(text[start:end])) is not None:
                end = start + length
            elif index + 1 < len(messages):
                end -= shared_length(text[start:end][::-1], self._probe[1][::-1])
            else:  # or the model would never learn to stop
                text = text.rstrip() + (self.end_token or "")
                end = len(text)
            answers[index] = [(start, end)]
        return Rendered(text, answers)

    @cached_property
    def end_token(self) -> str | None:
        """With which the model ends its last turn."""
        _, between, last = self._probe
        return self._leading_token(last) or self._leading_token(between) or self._tokenizer.eos_token

    def _apply(self, messages: list[Message], tools: Any, prompts: bool = False) -> tuple[str, list[Span]]:
        source = self._source or self._tokenizer.get_chat_template(tools=tools)
        source = _NOW.sub(lambda call: json.dumps(self._date.strftime(call[2])), source)
        has_marks = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        try:
            [text], marks = render_jinja_template(
                [messages],
                tools=tools,
                chat_template=source,
                return_assistant_tokens_mask=has_marks,
                add_generation_prompt=prompts,
                **self._variables,
            )
        except Exception as error:  # a template is a program
            raise PlanError(f"the chat template refuses it: {shorten(str(error), 300)}") from None
        return text, marks[0] if has_marks else []

    def _places(self, marked: list[Message], tools: Any, text: str) -> dict[tuple[int, str], int]:
        """In `text`, of each marker."""
        with_markers, _ = self._apply(marked, tools)
        places, removed = {}, 0
        for found in _MARKER.finditer(with_markers):
            places[int(found[1]), found[2]] = found.start() - removed
            removed += len(found[0])
        for index, own in enumerate(marked):
            if _MARKER.search(own["content"]) and (index, "ends") not in places:
                raise PlanError(
                    f"the chat template leaves out turn {index + 1}, of the {own['role']}. {_FIX}"
                )
        if _MARKER.sub("", with_markers) != text:
            raise PlanError(
                "the chat template rewrites a turn, so that the answers cannot be found. Is one empty?"
            )
        return places

    def _generation_prompt(self, marked: list[Message], tools: Any) -> str:
        """From the end of what the last of them says."""
        prompted, plain = (_MARKER.split(self._apply(marked, tools, own)[0])[-1] for own in (True, False))
        return self._probe[0] if prompted == plain and marked[-1]["role"] == "user" else prompted

    @cached_property
    def _probe(self) -> tuple[str, str, str]:
        """What the template writes before an answer, between it and a question, and after the last."""
        turns = [{"role": ("user", "assistant")[n % 2], "content": f"qzx{n}endsxzq"} for n in range(4)]
        text, _ = self._apply(turns, None)
        if len(parts := _MARKER.split(text)[3::3]) < 4:
            raise PlanError(f"the chat template leaves out some turns of a conversation. {_FIX}")
        return parts[-4], parts[-3], parts[-1]

    @cached_property
    def _end_tokens(self) -> set[str]:
        tokens = {*self._stops, self._tokenizer.eos_token, *map(self._leading_token, self._probe[1:])}
        return set(filter(None, tokens)) | set(re.findall(_TAG, self._call_probe or "")[-1:])

    @cached_property
    def _call_probe(self) -> str | None:
        """What it writes after the name of a function that is called. None if it fails."""
        call = {"type": "function", "id": "a" * 9, "function": {"name": "qzx0endsxzq", "arguments": {}}}
        turns: list[Message] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            return "".join(_MARKER.split(self._apply(turns, None)[0])[1:][-1:])
        except PlanError:
            return None

    def _leading_token(self, text: str) -> str | None:
        text = text.lstrip()
        added = [own for own in self._tokenizer.get_added_vocab() if own.strip() and text.startswith(own)]
        return max(added, key=len, default=None) or next(iter(re.findall(f"^{_TAG}", text)), None)

    def _through_end_token(self, turn: str) -> int | None:
        return max((turn.rindex(own) + len(own) for own in self._end_tokens if own in turn), default=None)


_FIX = "Give a .jinja file that does not as data.template"


def _marked(index: int, message: Message) -> Message:
    """Within its white space, which templates trim."""
    content = message["content"]
    if message["role"] == "assistant" or (message["role"] == "system" and not content.strip()):
        return message
    start = len(content) - len(content.lstrip())
    end = max(len(content.rstrip()), start)
    inner = f"qzx{index}beginsxzq{content[start:end]}qzx{index}endsxzq"
    return message | {"content": content[:start] + inner + content[end:]}


def _with_text_arguments(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [own | {"function": as_text(own["function"])} for own in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _shared_start(prompt: str, turn: str) -> int:
    """In whole words and tags, so that "<think>" has nothing in common with "<tool_call>"."""
    prompt, space = prompt.lstrip(), len(turn) - len(turn.lstrip())  # the question's own
    if turn.startswith(prompt, space):
        return space + len(prompt)
    pieces = _PIECE.findall(prompt)
    count = shared_length(pieces, _PIECE.findall(turn, space, space + len(prompt) + 100))
    return space + len("".join(pieces[:count]))


def shared_length(one: Iterable[object], other: Iterable[object]) -> int:
    """Of their common beginning."""
    return sum(takewhile(bool, map(operator.eq, one, other)))


def _require(text: str, kind: str, names: list[str]) -> None:
    if missing := next((name for name in names if name not in text), None):
        raise PlanError(f"the chat template leaves out {kind} {show(missing)}. {_FIX}")
