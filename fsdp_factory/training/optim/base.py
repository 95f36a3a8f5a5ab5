"""What our optimizers share: they step on the shards, and know where each lies in its full tensor."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from fsdp_factory._base.compat.torch_dtensor import local_of
from fsdp_factory._base.errors import PlanError
from fsdp_factory.parallel.fsdp.tensor import ShardedTensor
from fsdp_factory.parallel.mesh import Mesh

ParamGroup = dict[str, Any]


class ShardedOptimizer(Optimizer):
    def __init__(self, groups: Iterable[ParamGroup], mesh: Mesh, **defaults: Any) -> None:
        self.mesh = mesh
        super().__init__(groups, defaults)

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        if not all(isinstance(own, ShardedTensor) for own in self.param_groups[-1]["params"]):
            self.param_groups.pop()
            raise PlanError(
                f"{type(self).__name__} takes a sharded model's parameters. Give others their own."
            )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            self.update()
        return loss

    def update(self) -> None:
        raise NotImplementedError

    def with_gradients(self) -> Iterator[tuple[ParamGroup, Any]]:
        """The same on all ranks. A weight that got no gradient takes no step."""
        return (
            (group, own) for group in self.param_groups for own in group["params"] if own.grad is not None
        )

    def adamw_step(self, group: ParamGroup, parameters: Sequence[Any]) -> None:
        if not parameters:
            return
        device = local_of(parameters[0]).device
        is_fused, states = has_fused_adamw(device), [self.state[own] for own in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
            state["step"] = state.get("step", torch.zeros(())).to(device if is_fused else "cpu")
        shards = list(map(local_of, parameters))
        adamw(
            shards,
            [local_of(own.grad) for own in parameters],
            [local_of(state["exp_avg"]) for state in states],
            [local_of(state["exp_avg_sq"]) for state in states],
            [],
            [state["step"] for state in states],
            fused=is_fused,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
        torch.autograd.graph.increment_version(
            shards
        )  # the fused kernel does not, and gathered copies go by it


def has_fused_adamw(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def as_shard(tensor: Tensor) -> Tensor:
    return local_of(tensor).detach()
