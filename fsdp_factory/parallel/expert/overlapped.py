"""The `mc2` dispatcher: tokens travel while the experts compute."""

from typing import Any

import torch
from torch import Tensor

from ..._compat.hf_models import activate_experts
from ...kernels import ascend, mc2
from ...kernels.grouped import Groups
from ...models.banks import Route
from ...models.layers import LOW_PRECISION, projection_names
from ..collectives import Peers
from .compute import LOW_RANK, Routing, for_each_row, matrices


def can_overlap(experts: Any, peers: Peers, dtype: torch.dtype) -> bool:
    limits = mc2.limits(peers.size, len(experts.down_proj), max(_widths(experts)), dtype)
    limits["experts without adapters"] = LOW_RANK not in vars(experts)
    limits["experts in high precision"] = LOW_PRECISION not in vars(experts)
    return ascend.within_limits("ep_dispatcher='mc2'", limits)


def _widths(experts: Any) -> list[int]:
    return [size for name in projection_names(experts) for size in getattr(experts, name).shape[1:]]


class OverlappedDispatcher:
    """Must be built while the experts' weights still tell how many there are."""

    def __init__(self, experts: Any, peers: Peers, fallback: Route) -> None:
        self._experts, self._peers, self._expert_count = experts, peers, len(experts.down_proj)
        self._fallback = fallback

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts, peers, routing = self._experts, self._peers, Routing(chosen, self._expert_count)
        first, last = projection_names(experts)
        row_bytes = [width * experts.down_proj.itemsize for width in _widths(experts)]
        # Rows of zeros fill up what the ops ask for, so that no routing can leave a rank below their limits.
        fewest = mc2.fewest_rows(self._expert_count // peers.size, min(row_bytes))
        outgoing = routing.counts.clamp(min=fewest).view(peers.size, -1)
        # Every rank learns the most that any sends to a peer, so that all take the same path.
        told = torch.cat([outgoing, outgoing.sum(1).max().expand(peers.size, 1)], 1)
        heard = peers.exchange(told, [1] * peers.size, [1] * peers.size)
        numbers = torch.stack([told, heard]).cpu()
        is_small = int(numbers[1, :, -1].max()) * max(row_bytes) <= mc2.MOST_TRAFFIC
        if not ascend.within_limits("ep_dispatcher='mc2'", {"at most 100 MB for each peer": is_small}):
            return self._fallback(hidden, chosen, weights)

        (sent, received), counts = numbers[..., :-1].flatten(1).tolist(), heard[:, :-1].sum(0)
        assert peers.group is not None
        traffic, places = mc2.Traffic(peers.group, sent, received, Groups(counts).ends.long()), None
        rows = routing.spread(hidden).to(experts.down_proj.dtype)
        if sum(sent) > len(rows):
            fillers = Groups(outgoing.flatten() - routing.counts)
            places = for_each_row(fillers.ends - fillers.counts, routing.counts, rows)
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
