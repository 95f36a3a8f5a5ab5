"""Operations on the full gradient, wherever its chunks lie, and fp16's loss scale."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from fsdp_factory._base.compat.torch_internals import multiply_all_
from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.phases import phase
from fsdp_factory.parallel.fsdp.shards import Shards
from fsdp_factory.parallel.mesh import Mesh


def global_norm(shards: Shards, mesh: Mesh) -> Tensor:
    """The 2-norm of the full gradient: one all-reduce over the world."""
    counted, copies = shards.gradient_chunks()
    squared = _norm(counted, mesh.device).square()
    if copies:  # they add nothing, unless one has gone bad on this rank alone
        own = _norm(copies, mesh.device)
        squared += own.masked_fill(own.isfinite(), 0)
    return mesh.world.all_reduce_(squared).sqrt()


def _norm(chunks: list[Tensor], device: torch.device) -> Tensor:
    # On the CPU torch sums a tensor's squares one after another, which loses digits on large ones.
    rows = [torch.linalg.vector_norm(p, dim=-1) if p.is_cpu and p.ndim > 1 else p for p in chunks]
    return get_total_norm(rows).to(device, torch.float32)


@phase("clip")
def clip_(shards: Shards, max_norm: float, mesh: Mesh) -> Tensor:
    if not max_norm > 0:
        raise PlanError(f"max_norm={max_norm} must be positive. To measure without clipping, pass math.inf.")
    norm = global_norm(shards, mesh)
    if max_norm < torch.inf:
        multiply_all_(shards.gradients(), (max_norm / (norm + 1e-6)).clamp(max=1.0))
    return norm


def take(shards: Shards) -> dict[str, Tensor]:
    """Removes the gradients from the parameters, and returns them."""
    taken = {
        name: parameter.grad for name, parameter in shards.parameters.items() if parameter.grad is not None
    }
    for name in taken:
        shards.parameters[name].grad = None
    return taken


def add_back(shards: Shards, taken: dict[str, Tensor]) -> None:
    for name, grad in taken.items():
        parameter = shards.parameters[name]
        parameter.grad = grad if parameter.grad is None else grad.add_(parameter.grad)


_GROWTH_INTERVAL = 1000


@dataclass
class LossScaler:
    """Halves on overflow and doubles after a calm stretch. torch's own is tied to `optimizer.step`."""

    # Below the customary 2**16, which spends a run's first steps on overflowing.
    scale: float = 2.0**12
    calm_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.calm_steps = 0 if overflowed else self.calm_steps + 1
        if overflowed:
            self.scale /= 2
        elif self.calm_steps == _GROWTH_INTERVAL:
            self.scale, self.calm_steps = self.scale * 2, 0
