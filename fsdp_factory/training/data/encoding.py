"""Samples as tokens, with labels on what the model is to write."""

import datetime
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fsdp_factory._base import log
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.inputs import IGNORE_INDEX
from .chat import ChatTemplate, Span
from .samples import Message, Sample

_THOUGHT = re.compile(r"^\s*<think>.*?</think>\s*", re.DOTALL)
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_PLAIN = (
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + eos_token | default('') }}{% endgeneration %}"
    "{% else %}{{ m.content + '\\n' }}{% endif %}{% endfor %}"
)
"""For a tokenizer that has no chat template."""


class Encoded(NamedTuple):
    input_ids: list[int]
    labels: list[int]
    cut: int = 0
    """Tokens that did not fit."""
    dropped: str = ""
    """Why there is nothing to learn from it."""

    @classmethod
    def nothing(cls, reason: str) -> "Encoded":
        return cls([0, 0], [IGNORE_INDEX] * 2, dropped=reason)


@dataclass(frozen=True)
class SampleCollator:
    """Tokenizes what `read_samples` returns into a padded batch, by the tokenizer's chat template.

    The labels are the answers with their end tokens, or all of a text. A sample is cut at its end. One that
    has no target then adds nothing to the loss, with a warning.
    """

    tokenizer: Any
    max_length: int | None = None
    _: KW_ONLY
    chat_template: str | None = None
    """Jinja, in place of the tokenizer's."""
    train_on_prompt: bool = False
    mask_history: bool = False
    default_system: str | None = None
    enable_thinking: bool | None = None

    def __call__(self, samples: Iterable[Sample]) -> dict[str, Tensor]:
        rows = []
        for sample in samples:
            rows.append(encoded := self.encode(sample))
            if encoded.dropped:
                log.warning_once(f"Some samples add nothing to the loss, since they have {encoded.dropped}.")
        return padded_batch([{"input_ids": own.input_ids, "labels": own.labels} for own in rows])

    def encode(self, sample: Sample) -> Encoded:
        """One sample, without padding."""
        if sample.text is not None:
            if not sample.text.strip():
                return Encoded.nothing("no text")
            [tokens] = text_tokens(self.tokenizer, [sample.text], ends=True)
            return self._cut(tokens, tokens, len(tokens))
        return self._alternatives(sample, [sample.messages])[0]

    def _alternatives(self, sample: Sample, conversations: list[list[Message]]) -> list[Encoded]:
        """Of conversations that differ in their last answer. They lose the same turns, if any."""
        try:
            return self._conversations(list(map(self._prepared, conversations)), sample.tools)
        except PlanError as error:
            raise PlanError(f"{sample.place}: {str(error).rstrip('.')}.") from None

    @cached_property
    def _template(self) -> ChatTemplate:
        source = self.chat_template or (None if self.tokenizer.chat_template else _PLAIN)
        variables = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        return ChatTemplate(self.tokenizer, source, variables, *self._stops_and_date())

    def _stops_and_date(self) -> tuple[Sequence[str], datetime.date]:
        return (), datetime.date.today()

    def _prepared(self, messages: list[Message]) -> list[Message]:
        if self.default_system and all(own["role"] != "system" for own in messages[:1]):
            messages = [{"role": "system", "content": self.default_system}, *messages]
        if self.enable_thinking is False:
            messages = list(map(_without_thought, messages))
        last = max((index for index, own in enumerate(messages) if _is_learnt(own)), default=-1)
        return messages[: last + 1]

    def _conversations(self, conversations: list[list[Message]], tools: list[Any] | None) -> list[Encoded]:
        if fault := next(filter(None, map(_fault, conversations)), None):
            return [Encoded.nothing(fault)] * len(conversations)
        found = whole = [self._labelled(own, tools) for own in conversations]
        roles = [own["role"] for own in min(conversations, key=len)]
        for question in (
            [n for n, role in enumerate(roles) if role == "user"][1:] if self.mask_history else ()
        ):
            if self.max_length and any(len(tokens) > self.max_length for tokens, _ in found):
                shorter = (own[: roles[0] == "system"] + own[question:] for own in conversations)
                found = [self._labelled(own, tools) for own in shorter]
        return [self._cut(*own, len(tokens)) for own, (tokens, _) in zip(found, whole, strict=True)]

    def _labelled(self, messages: list[Message], tools: list[Any] | None) -> tuple[list[int], list[int]]:
        text, answers = self._template.render(messages, tools)
        counted = [len(messages) - 1] if self.mask_history else answers
        spans = [span for index in counted if _is_learnt(messages[index]) for span in answers[index]]
        tokens, is_target = self._tokens(text, spans)
        if not any(is_target):
            raise PlanError("the chat template writes no answer, or its generation marks are around none")
        return tokens, tokens if self.train_on_prompt else np.where(is_target, tokens, IGNORE_INDEX).tolist()

    def _tokens(self, text: str, spans: list[Span]) -> tuple[list[int], list[bool]]:
        """And whether each is in a span."""
        options = {"add_special_tokens": False, "verbose": False}
        tokens = [] if self.tokenizer.chat_template else self._first_tokens
        is_target = [False] * len(tokens)
        if not getattr(self.tokenizer, "is_fast", False):  # it gives no offsets
            for turn, (start, end) in enumerate(
                pairwise([0, *(n for span in spans for n in span), len(text)])
            ):
                own = self.tokenizer(text[start:end], **options)["input_ids"]
                tokens, is_target = tokens + own, is_target + [turn % 2 == 1] * len(own)
            return tokens, is_target
        found = self.tokenizer(text, return_offsets_mapping=True, **options)
        starts, ends = np.array(found["offset_mapping"]).reshape(-1, 2).T
        within = np.zeros(len(starts), bool)
        for start, end in spans:
            within |= (ends > start) & (starts < end)
        if tokens == found["input_ids"][: len(tokens)]:
            tokens, is_target = [], []
        return tokens + found["input_ids"], is_target + within.tolist()

    @cached_property
    def _first_tokens(self) -> list[int]:
        """What a tokenizer puts before a text. Its own chat template would see to that."""
        tokens, plain = (self.tokenizer("a", add_special_tokens=own)["input_ids"] for own in (True, False))
        return tokens[: tokens.index(plain[0])] if plain else []

    def _cut(self, tokens: list[int], labels: list[int], whole: int) -> Encoded:
        kept, labels = tokens[: self.max_length], [IGNORE_INDEX, *labels[1 : self.max_length]]
        if max(labels) == IGNORE_INDEX:
            return Encoded.nothing("no target within the length limit")
        return Encoded(kept, labels, whole - len(kept))


@dataclass(frozen=True, kw_only=True)
class RunCollator(SampleCollator):
    """With what a run knows beyond the tokenizer."""

    stop_tokens: Sequence[str]
    """Those at which the model stops generating. A template may not show them all."""
    date: datetime.date
    """For templates that write it. Ranks that share a batch need the same."""

    @property
    def end_token(self) -> str | None:
        return self._template.end_token

    def template_to_save(self) -> Any:
        """One that writes what was trained, with the tokens that a tokenizer without any puts first."""
        if self.tokenizer.chat_template:
            return self.chat_template or self.tokenizer.chat_template
        source, first = self.chat_template or _PLAIN, self.tokenizer.decode(self._first_tokens)
        turns = [{"role": role, "content": "a"} for role in ("user", "assistant")]
        is_written = self._template.render(turns, None).text.startswith(first)
        return source if is_written else f"{{{{ {json.dumps(first, ensure_ascii=False)} }}}}{source}"

    def encode_pair(self, sample: Sample) -> list[Encoded]:
        """With the chosen answer, and with the rejected one."""
        pair = [sample.messages, sample.rejected or []]
        if not all(own and _is_learnt(own[-1]) for own in pair):  # or an earlier answer would count
            return [Encoded.nothing("no answer")] * 2
        return self._alternatives(sample, pair)

    def _stops_and_date(self) -> tuple[Sequence[str], datetime.date]:
        return self.stop_tokens, self.date


def text_tokens(tokenizer: Any, texts: list[str], ends: bool) -> list[list[int]]:
    """With `ends`, each ends in one end token."""
    end = [tokenizer.eos_token_id] if ends and tokenizer.eos_token_id is not None else []
    return [own + end * (own[-1:] != end) for own in tokenizer(texts, verbose=False)["input_ids"]]


def padded_batch(rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    batch = {
        name: pad_sequence(
            [torch.as_tensor(row[name], dtype=torch.long) for row in rows],
            batch_first=True,
            padding_value=IGNORE_INDEX if "labels" in name else 0,
        )
        for name in rows[0]
    }
    lengths = torch.tensor([len(row["input_ids"]) for row in rows])
    return batch | {"attention_mask": (torch.arange(int(lengths.max())) < lengths[:, None]).long()}


def _fault(messages: list[Message]) -> str | None:
    turns = pairwise([None, *(own["role"] for own in messages)])
    if any(role == "assistant" and before not in ("user", "tool") for before, role in turns):
        return "an answer that follows no question"
    return None if messages else "no answer"


def _is_learnt(message: Message) -> bool:
    has_words = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(has_words) and message.get("weight") != 0


def _without_thought(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    kept = {name: value for name, value in message.items() if name not in _THOUGHT_KEYS}
    return kept | {"content": _THOUGHT.sub("", message["content"])}
