"""Parameters that every rank stores whole.

The optimizer sees a replicated DTensor, since its batched kernels refuse a mix of DTensors and plain
tensors. As FSDP does for shards, a plain copy in the compute dtype stands in during forward and backward.
Gradients are reduced once, when backward ends, so it does not matter which ranks used a parameter.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate

from fsdp_factory._base.compat.torch_autograd import post_accumulate_hooks
from fsdp_factory._base.compat.torch_internals import put
from fsdp_factory.models.structure import parameter_aliases
from fsdp_factory.runtime.device import DTYPES
from ..layout import Layout
from ..mesh import Mesh
from .tensor import ShardedTensor


@dataclass(frozen=True)
class _Replica:
    names: tuple[str, ...]
    stored: Any
    working: nn.Parameter
    dtype: torch.dtype


class ReplicatedParameters:
    def __init__(self, model: nn.Module, layout: Layout, mesh: Mesh, kept: Mapping[str, Any]) -> None:
        self._model, self._mesh, self._placements, self._kept = model, mesh, layout.placements, kept
        self._reduce_dtype = DTYPES[layout.config.fsdp_plan.reduce_dtype]
        tied = parameter_aliases(model)
        self._replicas = [self._replicate(tied[name], layout.dtype_of(name)) for name in layout.replicated]
        self.defers = False
        self._deferred: Tensor | None = None
        """The sum of this rank's gradients over the backward passes that did not reduce."""

    def stand_ins(self) -> list[nn.Parameter]:
        return [replica.working for replica in self._replicas]

    def attach(self) -> None:
        """Puts the stored parameters in the model, allocated but not filled."""
        if self._replicas:
            self.reset()
            self._model.register_forward_pre_hook(self._before_forward)
            self._model.register_forward_hook(self._after_forward)

    def reset(self) -> None:
        self._deferred = None
        self._end_pass()

    def release(self) -> None:
        for replica in self._replicas:
            replica.working.data = replica.working.new_empty(0)

    def _end_pass(self) -> None:
        for replica in self._replicas:
            replica.working.grad = None
        self._install(working=False)

    def _replicate(self, names: tuple[str, ...], dtype: torch.dtype) -> _Replica:
        original = self._model.get_parameter(names[0])
        local = torch.empty_like(original, device=self._mesh.device)
        dense = self._mesh.dense
        stored = ShardedTensor.of(dense, self._placements[names[0]], [Replicate()] * dense.ndim, local)
        return _Replica(
            names,
            stored=self._kept.get(names[0], nn.Parameter(stored, False)).requires_grad_(
                original.requires_grad
            ),
            working=nn.Parameter(local.new_empty(0), original.requires_grad),
            dtype=dtype if local.is_floating_point() else local.dtype,
        )

    def _install(self, working: bool) -> None:
        for replica in self._replicas:
            for name in replica.names:
                put(self._model, name, replica.working if working else replica.stored)

    def _before_forward(self, *_: Any) -> None:
        with torch.inference_mode(False), torch.no_grad():
            for replica in self._replicas:
                replica.working.data = replica.stored.to_local().to(replica.dtype)
        self.show_working()

    def _after_forward(self, *_: Any) -> None:
        self._install(working=False)

    def show_working(self) -> None:
        """For forward, and for recomputation. A call between the two may have had adapters switched off."""
        for replica in self._replicas:
            replica.working.requires_grad_(replica.stored.requires_grad)
        self._install(working=True)

    @torch.no_grad()
    def reduce(self, note_used: Callable[[nn.Parameter], None]) -> None:
        if trainable := [replica for replica in self._replicas if replica.working.requires_grad]:
            for replica in trainable:
                if replica.working.grad is not None:
                    note_used(replica.stored)
            grads = (
                r.working.grad if r.working.grad is not None else torch.zeros_like(r.working)
                for r in trainable
            )
            flat = torch.cat([grad.reshape(-1).to(self._reduce_dtype) for grad in grads])
            flat = flat if self._deferred is None else self._deferred.add_(flat)
            self._deferred = flat if self.defers else None
            if not self.defers:
                self._store(trainable, flat)
        self._end_pass()

    def _store(self, trainable: list[_Replica], flat: Tensor) -> None:
        self._mesh.average_(self._mesh.stage.all_reduce_(flat))
        for replica, chunk in zip(trainable, flat.split([r.working.numel() for r in trainable]), strict=True):
            stored = replica.stored
            grad = stored.with_shard(chunk.view(stored.shape).to(stored.dtype))
            stored.grad = grad if stored.grad is None else stored.grad.add_(grad)
            for hook in post_accumulate_hooks(stored):
                hook(stored)
