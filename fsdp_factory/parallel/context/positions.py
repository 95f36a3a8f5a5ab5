"""Positions, for a backbone that cannot tell them from the order of its tokens."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.torch_internals import map_tensors, tensors_in
from ..wrapping import Forward, by_name
from .documents import Documents
from .passage import current_passage

POSITIONS = "position_ids"


def default_positions(documents: Documents, skip_padding: bool) -> Tensor:
    """What a model takes when it is given none: it counts all tokens, or the real ones."""
    is_real = documents.is_real.view(documents.shape)
    return is_real.cumsum(1) * is_real - 1 if skip_padding else documents.indices().view(documents.shape)


def is_rotary(module: nn.Module) -> bool:
    return any("inv_freq" in leaf for leaf, _ in module.named_buffers(recurse=False))


def depends_on_length(rotary: Forward, inputs: dict[str, Any]) -> bool:
    """Whether one far position changes the embedding of the others, as dynamic and long RoPE have it."""
    near, far = (inputs[POSITIONS].clamp(max=1) for _ in range(2))
    far[..., -1] = 2**24
    # The near ones last, since they reset what it has cached.
    before, after = [tensors_in(rotary(**inputs | {POSITIONS: positions})) for positions in (far, near)]
    return not all(torch.equal(a[:, :-1], b[:, :-1]) for a, b in zip(before, after, strict=True))


def at_true_lengths(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Shows a rotary embedding the last position of the whole batch, or of each packed document."""
    if (passage := current_passage()) is None:
        return forward(*args, **kwargs)
    inputs, exchange = by_name(forward, args, kwargs), passage.exchange
    positions = inputs[POSITIONS]

    def embed(tokens: Tensor, last: int) -> Any:
        chosen = positions[..., tokens.to(positions.device)]
        output = forward(**inputs | {POSITIONS: torch.nn.functional.pad(chosen, (0, 1), value=last)})
        return map_tensors(lambda tensor: tensor[:, :-1], output)

    documents, reach = exchange.documents, exchange.join(positions.flatten(0, -2).amax(0)).cpu()
    if not documents.is_packed:
        return embed(torch.arange(len(exchange.own)), int(reach.max()))
    start = documents.spans.start
    lasts = exchange.share(
        torch.zeros_like(reach).scatter_reduce_(0, start, reach * documents.is_real, "amax")[start]
    )
    # Dynamic RoPE remembers the longest sequence until it meets a short one, so go from none upward.
    embed(torch.arange(0), 0)
    groups = {last: (lasts == last).nonzero().squeeze(1) for last in lasts.unique().tolist()}
    outputs = [embed(tokens, last) for last, tokens in groups.items()]
    order = torch.cat(list(groups.values())).argsort().to(positions.device)
    columns = zip(*map(tensors_in, outputs), strict=True)
    return map_tensors(lambda _: torch.cat(next(columns), 1)[:, order], outputs[0])
