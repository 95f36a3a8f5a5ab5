"""Sending each token to the ranks that hold its experts, and back."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.grouped import Groups
from ...models.banks import Bank, Route
from ...phases import phase
from ..collectives import Peers
from ..mesh import Mesh
from ..placement import chunks
from .compute import Routing, for_each_row, routing_arguments, run_experts
from .overlapped import OverlappedDispatcher, can_overlap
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
