"""Sending each token to the ranks that hold its experts, and back."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..collectives import Peers
from ..mesh import Mesh
from ..placement import chunks
from .compute import Routing, routing_arguments, run_experts, unsort
from .resolve import ExpertLayout


def apply_expert_parallel(model: nn.Module, layout: ExpertLayout, mesh: Mesh) -> None:
    for name, grid in layout.grids.items():
        experts = model.get_submodule(name)
        dispatcher = _Dispatcher(experts, mesh.peers(grid), grouped=layout.plan.dispatcher == "fused")
        experts.forward = functools.partial(_forward, dispatcher, mesh.peers(mesh.sizes.dense))


def _forward(dispatcher: "_Dispatcher", tp_peers: Peers, *args: Any, **kwargs: Any) -> Tensor:
    hidden, chosen, weights = routing_arguments(args, kwargs)
    if tp_peers.size == 1:
        return dispatcher(hidden, chosen, weights)
    # Tensor-parallel peers have the same tokens, so each sends a share of them.
    run = chunks(len(hidden), tp_peers.size)[tp_peers.rank]
    own = slice(run.start, run.stop)
    return tp_peers.gather(dispatcher(hidden[own], chosen[own], weights[own]), 0, len(hidden))


class _Dispatcher:
    def __init__(self, experts: Any, peers: Peers, grouped: bool) -> None:
        self._experts, self._peers, self._grouped = experts, peers, grouped
        self._expert_count = len(experts.down_proj)

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        peers, routing = self._peers, Routing.of(chosen, self._expert_count)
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
        order = expert_of_run.repeat_interleave(incoming.flatten(), output_size=len(rows)).argsort(
            stable=True
        )
        rows = unsort(
            run_experts(self._experts, rows.index_select(0, order), counts, sizes, self._grouped), order
        )
        return routing.combine(self._experts, peers.exchange(rows, received, sent), weights).to(hidden.dtype)
