"""Our functions in transformers' attention and mask interfaces. A mask is a span of keys for each query."""

from collections.abc import Callable, Mapping
from functools import cached_property
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from fsdp_factory._base import log
from fsdp_factory._base.compat.torch_internals import leaves_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.phases import phase
from fsdp_factory.ops.attention.block import Scoring
from ..forward_context import current_context
from .blockwise import Operands, RingStep
from .documents import POSITIONS, Documents, Spans
from .in_graph import varlen_attention
from .state import IMPLEMENTATION, CPState

MaskFunction = Callable[..., Tensor]

PAIRS_AT_ONCE = 2**24


class SpanMask:
    """Stands in for a mask. No dataclass, since FSDP copies those."""

    def __init__(self, state: CPState, spans: Spans) -> None:
        self.state, self._spans, self.caps_scores = state, spans, state.backbone.caps_scores
        documents, self.table = state.sharding.documents, None
        """Each level's spans, if they alone describe this rank's attention."""
        if state.sharding.group.size == 1 and documents.is_key[computed := documents.computed].all():
            self.table = torch.cat(
                [torch.stack(own.among(computed, computed)) for own in documents.levels(spans)]
            )

    def __getitem__(self, index: Any) -> "SpanMask":
        """A model may slice its mask to the tokens whose logits are kept, which by default are all."""
        if not isinstance(index, tuple) or any(part not in (slice(None), slice(0, None)) for part in index):
            raise PlanError("the model cuts its attention mask, as it may for logits_to_keep")
        return self

    def to(self, *_: object, **__: object) -> "SpanMask":
        return self

    @cached_property
    def steps(self) -> list[RingStep]:
        return self.state.strategy.schedule(self._spans)


def describe_mask(
    *,
    batch_size: int,
    q_length: int,
    mask_function: MaskFunction,
    config: PreTrainedConfig,
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    **options: Any,
) -> SpanMask:
    """Inside the backbone transformers sees only a share, so of its mask we take the kind and no more."""
    state = current_context().cp
    assert state is not None
    documents = state.strategy.documents
    is_bidirectional = "allow_is_bidirectional_skip" in options
    is_chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    if is_chunked and local_size == getattr(config, "sliding_window", None):
        raise PlanError("its window and its chunks have one size, so that their masks cannot be told apart")
    if use_vmap or (not is_bidirectional and _looks_ahead(mask_function, batch_size, q_length, device)):
        if (batch_size, q_length) != documents.shape or is_chunked:
            raise PlanError(
                "the model lays a pattern of its own over the attention mask, which cannot be followed "
                "across ranks or packed documents. Use cp_size=1, and give each document its own row."
            )
        spans = _read_spans(mask_function, documents, use_vmap, device)
    elif is_bidirectional:
        spans = documents.bidirectional(local_size)
    else:
        spans = documents.causal(chunk=local_size) if is_chunked else documents.causal(window=local_size)
    return SpanMask(state, spans)


def extents(is_seen: Tensor) -> Tensor:
    """For each query of a mask: the first key that it sees, the one after its last, and how many it sees."""
    seen = is_seen.byte()
    return torch.stack([seen.argmax(-1), seen.shape[-1] - seen.flip(-1).argmax(-1), seen.sum(-1)])


def _looks_ahead(mask_function: MaskFunction, rows: int, length: int, device: torch.device) -> bool:
    device = device if _may_hold_tensors(mask_function) else torch.device("cpu")  # which spares a wait
    row, tokens = torch.arange(rows, device=device)[:, None], torch.arange(length, device=device)[None]
    return bool(mask_function(row, 0, tokens[:, :-1], tokens[:, 1:]).any())


def _may_hold_tensors(value: object) -> bool:
    """transformers makes its mask functions of closures."""
    if not isinstance(value, FunctionType):
        return not isinstance(value, int | None)
    return any(map(_may_hold_tensors, leaves_in([cell.cell_contents for cell in value.__closure__ or ()])))


def _read_spans(
    mask_function: MaskFunction, documents: Documents, use_vmap: bool, device: torch.device
) -> Spans:
    """Evaluates a mask of full rows a strip at a time, such as one in which an image sees all of itself."""
    (rows, length), strips = documents.shape, []
    step = max(PAIRS_AT_ONCE // len(documents), 1)
    for first in range(0, length, step):
        mask = sdpa_mask(
            *(rows, min(step, length - first), length, first),
            mask_function=mask_function,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        strips.append(extents(mask[:, 0]))
    start, stop, count = torch.cat(strips, -1).cpu()
    if (stop - start != count).any() or (start.diff() < 0).any() or (stop.diff() < 0).any():
        raise PlanError(
            "the model's attention mask has gaps between the tokens that one token sees, which cannot be "
            "followed across ranks or packed documents. Use cp_size=1, and give each document its own row."
        )
    row_starts = torch.arange(rows)[:, None] * length
    return documents.clip(Spans((start + row_starts).flatten(), (stop + row_starts).flatten()))


def register_attention() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attend_or_trace)
    AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)


@phase("attention")
def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    on_ascend: bool = False,
    **options: Any,
) -> tuple[Tensor, None]:
    state = current_context().cp
    if attention_mask is None and state and query.shape[:2] == (1, len(state.sharding.own)):
        # The tokens are its heads, so they do not meet: each attends to its own earlier layers.
        return sdpa_attention_forward(module, query, key, value, None, dropout=dropout, scaling=scaling)
    if not isinstance(attention_mask, SpanMask):
        raise PlanError("its attention is not given a mask that transformers made")
    strategy = attention_mask.state.strategy
    if any((len(tensor), tensor.shape[2]) != (1, len(strategy.own)) for tensor in (query, key, value)):
        raise PlanError("its attention does not have one query and one key for each token")
    if name := further_operand(options):
        raise PlanError(f"its attention takes {name}")
    if query.device.type == "npu" and not on_ascend:
        log.warning_once(
            "Without use_flash_attn=True, packed and split sequences use slow, unfused attention."
        )
    query, key, value = as_varlen(query, key, value)
    softcap = softcap if attention_mask.caps_scores else None
    scoring = Scoring(scale_of(query, scaling), softcap, dropout, on_ascend)
    operands = Operands(query, torch.cat([key, value], -1), s_aux, scoring)
    with torch.autocast(query.device.type, enabled=False):
        return strategy.attend(operands, attention_mask.steps)[None], None


_never_compiled = torch.compiler.disable(attend)


def _attend_or_trace(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **options: Any,
) -> Any:
    is_plain = not (args or options.get("dropout") or further_operand(options))
    if not (
        torch.compiler.is_compiling() and is_plain and getattr(attention_mask, "table", None) is not None
    ):
        return _never_compiled(module, query, key, value, attention_mask, *args, **options)
    scoring = (
        scale_of(query, options.get("scaling")),
        options.get("softcap") if attention_mask.caps_scores else None,
    )
    output, _ = varlen_attention(
        *as_varlen(query, key, value), options.get("s_aux"), attention_mask.table, *scoring
    )
    return output[None], None


def further_operand(options: Mapping[str, Any]) -> str | None:
    """The name of a bias, or of chosen keys, neither of which tiles can follow."""
    names = (name for name, option in options.items() if isinstance(option, Tensor) and option.ndim > 2)
    return next((name for name in names if name != POSITIONS), None)


def scale_of(query: Tensor, scaling: float | None) -> float:
    return query.shape[-1] ** -0.5 if scaling is None else scaling


def as_varlen(*tensors: Tensor) -> list[Tensor]:
    """From [rows, heads, tokens, features] to [all tokens, heads, features], in the dtype to compute in."""
    device = tensors[0].device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensors[0].dtype
    return [tensor.transpose(1, 2).flatten(0, 1).to(dtype) for tensor in tensors]
