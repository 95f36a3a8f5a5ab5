"""The `mc2` dispatcher: tokens travel while the experts compute."""

from typing import Any

import torch
from torch import Tensor

from ..._compat.hf_models import activate_experts
from ...kernels import ascend, mc2
from ...models.layers import LOW_PRECISION, projection_names
from ..collectives import Peers
from .compute import LOW_RANK, Routing, for_each_row, matrices


def can_overlap(experts: Any, peers: Peers, dtype: torch.dtype) -> bool:
    widest = max(size for name in projection_names(experts) for size in getattr(experts, name).shape[1:])
    limits = mc2.limits(peers.size, len(experts.down_proj), widest, dtype)
    limits["experts without adapters"] = LOW_RANK not in vars(experts)
    limits["experts in high precision"] = LOW_PRECISION not in vars(experts)
    return ascend.within_limits("ep_dispatcher='mc2'", limits)


class OverlappedDispatcher:
    """Must be built while the experts' weights still tell how many there are."""

    def __init__(self, experts: Any, peers: Peers) -> None:
        self._experts, self._peers, self._expert_count = experts, peers, len(experts.down_proj)

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts, peers, routing = self._experts, self._peers, Routing(chosen, self._expert_count)
        first, last = projection_names(experts)
        rows = routing.spread(hidden).to(experts.down_proj.dtype)
        # Rows of zeros fill up what the ops ask for, so that no routing can put a rank beyond their limits.
        outgoing = routing.counts.clamp(
            min=mc2.fewest_rows(self._expert_count, rows.shape[1] * rows.itemsize)
        )
        incoming = peers.exchange(outgoing.view(peers.size, -1), [1] * peers.size, [1] * peers.size)
        (sent, received), counts = torch.stack([outgoing, incoming.flatten()]).tolist(), incoming.sum(0)
        assert peers.group is not None
        traffic, places = mc2.Traffic(peers.group, sent, received, counts.cumsum(0)), None
        if sum(sent) > len(rows):
            fillers = outgoing - routing.counts
            places = for_each_row(fillers.cumsum(0) - fillers, routing.counts, rows)
            places += torch.arange(len(rows), device=rows.device)
            rows = rows.new_zeros(sum(sent), rows.shape[1]).index_copy(0, places, rows)

        rows = mc2.send_and_multiply(rows, matrices(experts, first), traffic)
        if experts.has_bias:
            rows = rows + for_each_row(getattr(experts, f"{first}_bias"), counts, rows)
        rows = mc2.multiply_and_return(activate_experts(experts, rows), matrices(experts, last), traffic)
        if places is not None:
            rows = rows.index_select(0, places)
        if experts.has_bias:  # the rows have left their experts by now, so the biases follow them
            rows = rows + for_each_row(
                peers.gather(getattr(experts, f"{last}_bias"), 0), routing.counts, rows
            )
        return routing.combine(experts, rows, weights).to(hidden.dtype)
