"""Adding up the gradients of what several tensor-parallel peers hold. FSDP adds over all other ranks."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...models.structure import tensor_at
from ..collectives import Peers
from ..placement import Split


def sum_shared_gradients(
    model: nn.Module, unit: nn.Module, splits: Mapping[str, Split | None], peers: Peers
) -> None:
    """Hooks the gathered parameters, which see each backward's gradient before it joins earlier ones."""
    waiting = {
        name: functools.partial(_sum_runs, peers, split) if split else functools.partial(_sum_whole, peers)
        for name, split in splits.items()
        if split is None or _shared_runs(split)
    }

    def hook_gathered(*_: Any) -> None:
        # FSDP makes them at its first gather and keeps them. A frozen one may be thawed later.
        for name in list(waiting):
            if (parameter := tensor_at(model, name)).requires_grad:
                parameter.register_hook(waiting.pop(name))

    unit.register_forward_pre_hook(hook_gathered)


def _sum_whole(peers: Peers, grad: Tensor) -> Tensor:
    return peers.sum(grad.float()).to(grad.dtype)


def _sum_runs(peers: Peers, split: Split, grad: Tensor) -> Tensor:
    """For replicated KV heads: all such runs travel in one buffer, with zeros for those held elsewhere."""
    shared, own = _shared_runs(split), dict(split.placed(peers.rank))
    rows = grad.movedim(split.dim, 0).clone()
    parts = [
        rows[own[run] :][: len(run)] if run in own else rows.new_zeros(len(run), *rows.shape[1:])
        for run in shared
    ]
    totals = _sum_whole(peers, torch.cat(parts)).split([len(run) for run in shared])
    for part, total in zip(parts, totals, strict=True):
        part.copy_(total)
    return rows.movedim(0, split.dim)


@functools.cache
def _shared_runs(split: Split) -> list[range]:
    return [
        run for run in dict.fromkeys(run for own in split.runs for run in own) if len(split.holders(run)) > 1
    ]
