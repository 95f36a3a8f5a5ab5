"""What happens to the reduced gradients, so that they are what autograd would leave in one process.

FSDP computes with gathered copies, so autograd never sees the parameters that users hold. It would not run
their hooks, and it reduces zeros for a parameter that got no gradient, since ranks must send equal buffers.
"""

from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdp_factory._base.compat.torch_autograd import gradient_hooks, silence_gradient_hooks
from fsdp_factory._base.errors import PlanError, abridge
from fsdp_factory.models.hf_files.keymap import copy_chunks
from fsdp_factory.runtime.transfer import to_device
from ..mesh import Mesh
from .shards import Shards, local


class ReducedGradients:
    """Is open from a step's first backward to its last, or for one backward outside a step."""

    def __init__(self, shards: Shards, mesh: Mesh) -> None:
        self._shards, self._mesh, self._parameters = shards, mesh, shards.parameters
        self._used: set[nn.Parameter] = set()
        self._had_none: set[str] | None = None
        self._hooked: list[str] = []
        self._earlier: dict[str, Tensor | None] = {}
        """Gradients that stand aside, since a hook gets the new one alone, as does a sum over stages."""
        self._tied = {
            name: group for name in self._parameters if (group := mesh.tied.get(shards.pp_ranks(name)))
        }
        self._silenced = ExitStack()

    def note_used(self, parameter: nn.Parameter) -> None:
        self._used.add(parameter)

    def open(self) -> None:
        if self._had_none is None:
            self._hooked = [name for name, own in self._parameters.items() if gradient_hooks(own)]
            for name in dict.fromkeys((*self._hooked, *self._tied)):
                self._earlier[name], self._parameters[name].grad = self._parameters[name].grad, None
            for name in self._hooked:
                self._silenced.callback(silence_gradient_hooks(self._parameters[name]))
            self._had_none = {name for name, own in self._parameters.items() if own.grad is None}

    def close(self, loss_scale: float) -> None:
        """One all-reduce. Only a rank with a hook, an unused parameter or a pipeline waits for it."""
        self._silenced.close()
        named, had_none, device = self._parameters, self._had_none or (), self._mesh.device
        if self._mesh.sizes.pp > 1:
            self._join_stages()
        unused = {name for name in had_none if named[name].grad is not None and named[name] not in self._used}
        flags = torch.zeros(2, len(named), dtype=torch.int32, device=device)
        if unused or self._hooked:
            rows = [[name in own for name in named] for own in (unused, set(self._hooked))]
            flags = to_device(torch.tensor(rows, dtype=torch.int32, device="cpu"), device)
        for index, (name, parameter) in enumerate(named.items() if unused else ()):
            # A penalty may have reached the shard itself.
            if name in unused and parameter.grad is not None and (grad := local(parameter.grad)).numel():
                flags[0, index] = ~grad.any()
        self._mesh.world.all_reduce_(flags, dist.ReduceOp.MIN)
        try:
            if unused or self._hooked:
                by_all = ({n for n, flag in zip(named, row, strict=True) if flag} for row in flags.tolist())
                self._finish(loss_scale, *by_all)
        finally:
            self.reset()

    def reset(self) -> None:
        self._silenced.close()
        for name, earlier in self._earlier.items():
            if earlier is not None:
                parameter = self._parameters[name]
                parameter.grad = earlier if parameter.grad is None else earlier.add_(parameter.grad)
        self._used, self._had_none, self._hooked, self._earlier = set(), None, [], {}

    def _join_stages(self) -> None:
        """Every rank has a gradient for every weight, if an empty one, so that all optimizers count alike."""
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if name in self._tied and self._tied[name].size > 1 and parameter.grad is not None:
                grad = local(parameter.grad)
                grad.copy_(self._tied[name].all_reduce_(grad.to(self._mesh.device).contiguous()))

    def _finish(self, loss_scale: float, unused_by_all: set[str], hooked_by_all: set[str]) -> None:
        for name in unused_by_all:  # with zeros, AdamW would move it
            self._parameters[name].grad = None
        for name in filter(hooked_by_all.__contains__, self._hooked):
            self._run_hooks(name, loss_scale)
        if lonely := [name for name in self._hooked if name not in hooked_by_all]:
            raise PlanError(
                f"{abridge(lonely, 2)} has a gradient hook on rank {self._mesh.rank}, but not on all ranks. "
                "It takes all of them to gather the gradient, so register it on each."
            )

    def _run_hooks(self, name: str, loss_scale: float) -> None:
        parameter, full = self._parameters[name], self._shards.full_gradient(name)
        # A hook must not hide an overflow, after which the step is dropped.
        if parameter.grad is not None and full is not None and (loss_scale == 1 or full.isfinite().all()):
            full /= loss_scale
            for hook in gradient_hooks(parameter).values():
                full = full if (changed := hook(full)) is None else changed
            copy_chunks(self._shards.chunks(name, parameter.grad), full * loss_scale)
