"""What the model gets when it asks transformers for a mask: a span of keys for each query."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.masking_utils import sdpa_mask

from ...errors import PlanError
from .blockwise import Visit
from .documents import Documents, Spans
from .passage import Passage, current_passage

MaskFunction = Callable[..., Tensor]

PAIRS_AT_ONCE = 2**24


class Visibility:
    """Stands in for a mask. No dataclass, since FSDP copies those."""

    def __init__(self, passage: Passage, spans: Spans) -> None:
        self.passage, self._spans = passage, spans

    def __getitem__(self, index: Any) -> "Visibility":
        """A model may slice its mask to the tokens whose logits are kept, which by default are all."""
        if not isinstance(index, tuple) or any(part not in (slice(None), slice(0, None)) for part in index):
            raise PlanError("the model cuts its attention mask, as it may for logits_to_keep")
        return self

    @cached_property
    def visits(self) -> list[Visit]:
        return self.passage.exchange.schedule(self._spans)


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
) -> Visibility:
    """Inside the backbone transformers sees only a share, so of its mask we take the kind and no more."""
    passage = current_passage()
    assert passage is not None
    documents = passage.exchange.documents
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
    return Visibility(passage, spans)


def extents(is_seen: Tensor) -> Tensor:
    """For each query of a mask: the first key that it sees, the one after its last, and how many it sees."""
    seen = is_seen.byte()
    return torch.stack([seen.argmax(-1), seen.shape[-1] - seen.flip(-1).argmax(-1), seen.sum(-1)])


def _looks_ahead(mask_function: MaskFunction, rows: int, length: int, device: torch.device) -> bool:
    row, tokens = torch.arange(rows, device=device)[:, None], torch.arange(length, device=device)[None]
    return bool(mask_function(row, 0, tokens[:, :-1], tokens[:, 1:]).any())


def _read_spans(
    mask_function: MaskFunction, documents: Documents, use_vmap: bool, device: torch.device
) -> Spans:
    """Evaluates a mask of whole rows a strip at a time, such as one in which an image sees all of itself."""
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
