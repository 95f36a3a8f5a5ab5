"""One batch's way through the model, and the stretch in which the model's attention is ours."""

import inspect
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

from fsdp_factory._base.compat.hf_models import ATTENTION_SLOT
from fsdp_factory._base.scoped import overridden

from .kv_cache import Relaying
from .sharding import Shares
from .strategies import Exchange

IMPLEMENTATION = "fsdp_factory"
"""The name under which transformers knows our attention and mask functions."""

CallSite = tuple[CodeType, int]

_current: ContextVar["Passage | None"] = ContextVar("passage", default=None)


@dataclass(frozen=True)
class Backbone:
    """The module that turns tokens into hidden states, and what a rehearsal found out about it."""

    name: str
    blocks: tuple[str, ...]
    positions_skip_padding: bool = False
    length_dependent: tuple[str, ...] = ()
    """Rotary embeddings that go by the last position."""
    counting_sites: frozenset[CallSite] = frozenset()
    """Where an attention layer takes `arange(length)` for the positions of its tokens."""
    heads: frozenset[int] = frozenset()
    caps_scores: bool = True
    """False if its own attention is SDPA, with which transformers ignores a soft cap."""
    relaying: Relaying | None = None
    """Set if the tokens cannot be a stream, and peers relay stretches of the rows in its place."""


@dataclass(eq=False)
class Passage:
    backbone: Backbone
    shares: Shares
    configs: Sequence[PreTrainedConfig]
    """Those that the backbone's layers choose their attention by."""
    ends_whole: bool = True
    """False if the loss will do with this peer's share of the last hidden state."""

    @property
    def exchange(self) -> Exchange:
        """For our attention and masks, which a relay does not use."""
        assert isinstance(self.shares, Exchange)
        return self.shares


def current_passage() -> Passage | None:
    return _current.get()


@contextmanager
def within(passage: Passage | None) -> Iterator[None]:
    """Outside such a block the model is as it was. Recomputation has to enter it again."""
    with ExitStack() as stack:
        if passage is not _current.get():
            stack.callback(_current.reset, _current.set(passage))
            for config in passage.configs if passage else ():
                stack.enter_context(overridden(config, ATTENTION_SLOT, IMPLEMENTATION))
            if passage and passage.backbone.counting_sites:
                stack.enter_context(_TrueIndices(passage))
        yield


def calling_frame() -> FrameType:
    """From a `__torch_function__`, the code that called torch."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(frame for frame in islice(frames, 1, None) if frame.f_code.co_name != "__torch_function__")


class _TrueIndices(TorchFunctionMode):
    def __init__(self, passage: Passage) -> None:
        super().__init__()
        self._sites, exchange = passage.backbone.counting_sites, passage.exchange
        self._indices: Tensor = exchange.share(exchange.documents.indices())

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.arange and ((frame := calling_frame()).f_code, frame.f_lasti) in self._sites:
            return self._indices.to(result, copy=True)
        return result
