"""CP's state for one micro-batch, and the scope in which the model's attention is ours."""

import inspect
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

from fsdp_factory._base.compat.hf_models import ATTENTION_SLOT, attention_of
from fsdp_factory._base.scoped import overridden
from ..forward_context import current_context
from .kv_cache import KVCacheCP
from .mixers import Mixers, WholeDocuments
from .scans import Scanner, wrapped_scans
from .strategies import CPStrategy, TokenSharding

IMPLEMENTATION = "fsdp_factory"
"""The name under which transformers knows our attention and mask functions."""

CallSite = tuple[CodeType, int]


@dataclass(frozen=True)
class Scans:
    files: tuple[str, ...]
    """The Python modules whose functions are wrapped."""
    modules: tuple[str, ...] = ()
    """The layers that call them."""
    calls: int = 0
    """In one pass."""


@dataclass(frozen=True)
class Backbone:
    """The module that turns tokens into hidden states, and what a dry run found out about it."""

    name: str
    blocks: tuple[str, ...]
    positions_skip_padding: bool = False
    length_dependent: tuple[str, ...] = ()
    """Rotary embeddings that go by the last position."""
    counting_sites: frozenset[CallSite] = frozenset()
    """Where the model takes `arange(length)` for the positions of its tokens."""
    heads: frozenset[int] = frozenset()
    caps_scores: bool = True
    """False if its own attention is SDPA, with which transformers ignores a soft cap."""
    scans: Scans | None = None
    mixers: Mixers | None = None
    kv_cache: KVCacheCP | None = None
    """Set if the tokens cannot be flattened, and KV-cache CP serves in its place."""

    @property
    def has_only_attention(self) -> bool:
        return not (self.scans or self.mixers)


@dataclass(eq=False)
class CPState:
    backbone: Backbone
    sharding: TokenSharding
    configs: Sequence[PreTrainedConfig]
    """Those that the backbone's layers choose their attention by."""
    dtype: torch.dtype = torch.float32
    """Of the embedded tokens."""
    whole: WholeDocuments | None = None
    gathers_output: bool = True
    """False if the loss will do with this rank's share of the last hidden state."""
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Each inner tensor that the backbone returned, with the full copy that took its place."""

    def __post_init__(self) -> None:
        self._own_attention = [attention_of(config) for config in self.configs]

    @cached_property
    def scanner(self) -> Scanner:
        return Scanner(self.strategy)

    @property
    def strategy(self) -> CPStrategy:
        """For our attention and masks, which KV-cache CP does not use."""
        assert isinstance(self.sharding, CPStrategy)
        return self.sharding

    @contextmanager
    def active(self) -> Iterator[None]:
        """Outside such a block the model is as it was."""
        with ExitStack() as stack:
            for config in self.configs:
                stack.enter_context(overridden(config, ATTENTION_SLOT, IMPLEMENTATION))
            if self.backbone.counting_sites:
                stack.enter_context(_TrueIndices(self))
            if self.backbone.scans:
                stack.enter_context(wrapped_scans(self.backbone.scans.files))
            yield

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Within `active`, gives the model its own attention back."""
        with ExitStack() as stack:
            for config, own in zip(self.configs, self._own_attention, strict=True):
                stack.enter_context(overridden(config, ATTENTION_SLOT, own))
            yield


def calling_frame() -> FrameType:
    """From a `__torch_function__`, the code that called torch."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(frame for frame in islice(frames, 1, None) if frame.f_code.co_name != "__torch_function__")


class _TrueIndices(TorchFunctionMode):
    def __init__(self, state: CPState) -> None:
        super().__init__()
        self._sites, strategy = state.backbone.counting_sites, state.strategy
        self._indices: Tensor = strategy.shard(strategy.documents.indices())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.arange and ((frame := calling_frame()).f_code, frame.f_lasti) in self._sites:
            return self._indices.to(result, copy=True) if current_context().cp else result
        return result
