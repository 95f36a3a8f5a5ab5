"""EP's dispatch and combine: an all-to-all takes each token to the ranks that hold its experts, and back."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base.compat.hf_models import activate_experts
from fsdp_factory._base.phases import phase
from fsdp_factory.models.custom_experts import Bank, Route
from fsdp_factory.models.layers import LOW_PRECISION, projection_names
from fsdp_factory.ops import ascend, mc2
from fsdp_factory.ops.grouped import Groups

from ..collectives import Peers
from ..mesh import Mesh
from ..placement import chunks
from .compute import LOW_RANK, Routing, for_each_row, matrices, routing_arguments, run_experts
from .resolve import ExpertLayout


def apply_expert_parallel(model: nn.Module, layout: ExpertLayout, mesh: Mesh, dtype: torch.dtype) -> None:
    for name, grid in layout.grids.items():
        experts, peers, kind = model.get_submodule(name), mesh.peers(grid), layout.plan.dispatcher
        bank = layout.banks.get(name)
        dispatcher: Route = Dispatcher(experts, bank, peers, is_fused=kind != "eager")
        if kind == "mc2" and not bank and can_overlap(experts, peers, dtype):
            dispatcher = OverlappedDispatcher(experts, peers, fallback=dispatcher)
        route = functools.partial(_forward, dispatcher, mesh.peers(mesh.sizes.dense))
        experts.forward = bank.answering(experts, route) if bank else route


@phase("experts")
def _forward(dispatcher: Route, tp_peers: Peers, *args: Any, **kwargs: Any) -> Tensor:
    hidden, chosen, weights = routing_arguments(args, kwargs)
    if tp_peers.size == 1:
        return dispatcher(hidden, chosen, weights)
    # Tensor-parallel peers have the same tokens, so each sends a share of them.
    run = chunks(len(hidden), tp_peers.size)[tp_peers.rank]
    own = slice(run.start, run.stop)
    return tp_peers.gather(dispatcher(hidden[own], chosen[own], weights[own]), 0, len(hidden))


class Dispatcher:
    def __init__(self, experts: Any, bank: Bank | None, peers: Peers, is_fused: bool) -> None:
        self._experts, self._peers, self._is_fused = experts, peers, is_fused
        self._expert_count = bank.count if bank else len(experts.down_proj)
        self._run_bank = bank and functools.partial(bank.run, experts, experts.forward)

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        peers, routing = self._peers, Routing(chosen, self._expert_count, self._is_fused)
        outgoing = routing.counts.view(peers.size, -1)
        incoming = peers.exchange(outgoing, [1] * peers.size, [1] * peers.size)  # [source rank, own expert]
        counts = incoming.sum(0)
        # The only time that the host waits for the device.
        numbers = torch.cat([outgoing.sum(1), incoming.sum(1), counts]).tolist()
        sent, received, sizes = (
            numbers[: peers.size],
            numbers[peers.size : 2 * peers.size],
            numbers[2 * peers.size :],
        )

        rows = peers.exchange(routing.spread(hidden), sent, received)
        # Rows arrive by source rank, and each expert needs its own side by side.
        expert_of_run = torch.arange(len(counts), device=rows.device).repeat(peers.size)
        rows, by_expert = routing.permute(
            rows, for_each_row(expert_of_run, incoming.flatten(), rows)[:, None]
        )
        if self._run_bank:
            rows = self._run_bank(rows, sizes)
        else:
            rows = run_experts(self._experts, rows, Groups(counts, sizes), self._is_fused)
        rows = peers.exchange(by_expert.restore(rows), received, sent)
        return routing.combine(self._experts, rows, weights).to(hidden.dtype)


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
