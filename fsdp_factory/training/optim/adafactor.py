"""Adafactor on the shards. Two all-reduces serve a step: of the rows' and columns' sums, and of norms."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fsdp_factory.parallel.mesh import Mesh
from fsdp_factory.parallel.placement import Chunk
from .base import ParamGroup, ShardedOptimizer, as_shard


class Adafactor(ShardedOptimizer):
    """`torch.optim.Adafactor`, or with `relative_step=False` the variant of transformers' Trainer.

    That takes `lr` as the step itself, and adds `eps[0]` to the squares. Every rank holds the factors whole.
    """

    def __init__(
        self,
        groups: Iterable[ParamGroup],
        mesh: Mesh,
        lr: float = 1e-2,
        weight_decay: float = 0.0,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        relative_step: bool = True,
    ) -> None:
        floor = eps[0] if eps[0] is not None else torch.finfo(torch.float32).eps if relative_step else 1e-30
        options = {"beta2_decay": beta2_decay, "eps": (floor, eps[1]), "d": d, "relative_step": relative_step}
        super().__init__(groups, mesh, lr=lr, weight_decay=weight_decay, **options)

    def update(self) -> None:
        if not (
            work := [
                (group, own, own.placement.chunks(self.mesh.rank)) for group, own in self.with_gradients()
            ]
        ):
            return
        sums = self._all_reduce([total for _, own, chunks in work for total in _sums_of_squares(own, chunks)])
        for group, parameter, _ in work:
            self._average(group, parameter, [sums.pop(0) for _ in range(2 * (parameter.ndim > 1))])
        # Each direction is computed twice, so that only one exists at a time.
        norms = self._all_reduce([self._squared_norms(*own) for own in work])
        for (group, parameter, chunks), squares in zip(work, norms, strict=True):
            of_weight, of_direction = (squares / parameter.numel()).sqrt()
            size = group["lr"] / (of_direction / group["d"]).clamp(min=1)
            if group["relative_step"]:
                rate = min(group["lr"], float(self.state[parameter]["step"]) ** -0.5)
                size = rate * of_weight.clamp(min=group["eps"][1]) / (of_direction / group["d"]).clamp(min=1)
            shard = as_shard(parameter).mul_(1 - group["lr"] * group["weight_decay"])
            for chunk in chunks:
                shard[chunk.in_local].addcmul_(self._direction(group, parameter, chunk), -size)

    def _average(self, group: ParamGroup, parameter: Any, sums: list[Tensor]) -> None:
        state, added = self.state[parameter], 0 if group["relative_step"] else group["eps"][0]
        state["step"] = state.get("step", torch.zeros(())) + 1
        weight = float(state["step"]) ** group["beta2_decay"]
        if not sums:
            variance = state.setdefault("variance", torch.zeros_like(parameter))
            as_shard(variance).lerp_(as_shard(parameter.grad).square().add_(added), weight)
        for name, total, count in zip(("row_var", "col_var"), sums, parameter.shape[::-1], strict=False):
            state[name] = (
                state.get(name, torch.zeros_like(total)).to(total).lerp_(total / count + added, weight)
            )

    def _direction(self, group: ParamGroup, parameter: Any, chunk: Chunk) -> Tensor:
        state, floor, grad = self.state[parameter], group["eps"][0], as_shard(parameter.grad)[chunk.in_local]
        if parameter.ndim < 2:
            variance = as_shard(state["variance"])[chunk.in_local]
        else:
            of_rows, of_columns = _factor_boxes(chunk)
            mean = state["row_var"][chunk.in_full[:-2]].mean(-2, keepdim=True)
            rows, columns = state["row_var"][of_rows], state["col_var"][of_columns]
            if not group["relative_step"]:  # the product of two such small numbers would be 0
                return (grad * (rows / mean).rsqrt()).mul_(columns.rsqrt())
            variance = (rows * columns).div_(mean.clamp(min=floor))
        return variance.clamp(min=floor * floor * group["relative_step"]).rsqrt_().mul_(grad)

    def _squared_norms(self, group: ParamGroup, parameter: Any, chunks: list[Chunk]) -> Tensor:
        squares = (shard := as_shard(parameter)).new_zeros(2)
        for chunk in filter(lambda own: own.is_first_copy, chunks):
            squares[0] += shard[chunk.in_local].square().sum()
            squares[1] += self._direction(group, parameter, chunk).square_().sum()
        return squares

    def _all_reduce(self, tensors: list[Tensor]) -> list[Tensor]:
        if not tensors:
            return []
        flat = torch.cat([own.flatten() for own in tensors])
        parts = (
            self.mesh.world.all_reduce_(flat.to(self.mesh.device))
            .to(flat)
            .split([t.numel() for t in tensors])
        )
        return [part.view_as(own) for part, own in zip(parts, tensors, strict=True)]


def _sums_of_squares(parameter: Any, chunks: list[Chunk]) -> list[Tensor]:
    """This rank's part of each row's sum and of each column's, in their full shapes."""
    if parameter.ndim < 2:
        return []
    *stack, rows, columns = parameter.shape
    grad = as_shard(parameter.grad)
    sums = [grad.new_zeros(*stack, rows, 1), grad.new_zeros(*stack, 1, columns)]
    for chunk in filter(lambda own: own.is_first_copy, chunks):
        squares = grad[chunk.in_local].square()
        for total, box, dim in zip(sums, _factor_boxes(chunk), (-1, -2), strict=True):
            total[box] += squares.sum(dim, keepdim=True)
    return sums


def _factor_boxes(chunk: Chunk) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    *stack, rows, columns = chunk.in_full
    return (*stack, rows, slice(None)), (*stack, slice(None), columns)
