"""Muon. Momentum lives on the shards; each matrix is made whole on one owner, which orthogonalises it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_factory._base.boxes import shape_of
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.hf_files.save import parse_dtype
from fsdp_factory.parallel.mesh import Mesh
from .base import ParamGroup, ShardedOptimizer, as_shard
from .owners import MatrixPiece, OwnedMatrices, assign

_RATE_FACTORS: dict[str, Callable[[int, int], float]] = {
    "original": lambda outputs, inputs: math.sqrt(max(1, outputs / inputs)),
    "match_rms_adamw": lambda outputs, inputs: 0.2 * math.sqrt(max(outputs, inputs)),
}
INTERLEAVED = "interleaved"
"""Two parts whose outputs alternate, as GPT-OSS has its gate and up projections."""
Route = list[list[tuple[OwnedMatrices, MatrixPiece]]]
"""By the rank at the other end."""


def newton_schulz(matrices: Tensor, group: ParamGroup) -> Tensor:
    """Of [count, outputs, inputs], which it may overwrite."""
    (a, b, c), is_tall = group["ns_coefficients"], matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = wide / torch.linalg.matrix_norm(wide, keepdim=True).clamp(min=1e-7)
    for _ in range(group["ns_steps"]):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.mT if is_tall else wide


class Muon(ShardedOptimizer):
    """As `torch.optim.Muon` for the groups that have `use_muon`, and AdamW for the others.

    A group's `is_transposed` says that its matrices are [inputs, outputs], and its `split` into which parts
    their outputs are cut. `orthogonalize(matrices, group)` takes the place of `newton_schulz`.
    """

    def __init__(
        self,
        groups: Iterable[ParamGroup],
        mesh: Mesh,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        ns_steps: int = 5,
        ns_dtype: torch.dtype | str = torch.bfloat16,
        adjust_lr_fn: str | None = None,
        orthogonalize: Callable[[Tensor, ParamGroup], Tensor] = newton_schulz,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        if (adjust_lr_fn := adjust_lr_fn or "original") not in _RATE_FACTORS:
            raise PlanError(f"adjust_lr_fn={adjust_lr_fn!r} is unknown. Use {' or '.join(_RATE_FACTORS)}.")
        self._orthogonalize, self._dtype = orthogonalize, parse_dtype(ns_dtype) or torch.bfloat16
        self._buckets: dict[tuple[int, ...], list[_Exchange]] = {}
        options = {"momentum": momentum, "nesterov": nesterov, "adjust_lr_fn": adjust_lr_fn}
        options |= {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "betas": betas, "eps": eps}
        form = {"use_muon": False, "is_transposed": False, "split": None}
        super().__init__(groups, mesh, lr=lr, weight_decay=weight_decay, **options, **form)

    def add_param_group(self, param_group: ParamGroup) -> None:
        if "use_muon" not in param_group:
            raise PlanError("a group of Muon needs use_muon: True for matrices, or False for AdamW.")
        super().add_param_group(param_group)
        if param_group["use_muon"] and any(own.ndim not in (2, 3) for own in param_group["params"]):
            self.param_groups.pop()
            raise PlanError(
                "use_muon=True is for matrices and stacks of them. Give the rest a group without."
            )

    def update(self) -> None:
        for group in self.param_groups:
            self.adamw_step(
                group, [p for p in group["params"] if p.grad is not None and not group["use_muon"]]
            )
        work = [(group, own) for group, own in self.with_gradients() if group["use_muon"]]
        for group, parameter in work:
            if not (state := self.state[parameter]):
                state["momentum_buffer"] = torch.zeros_like(parameter)
            as_shard(state["momentum_buffer"]).lerp_(as_shard(parameter.grad), 1 - group["momentum"])
            as_shard(parameter).mul_(1 - group["lr"] * group["weight_decay"])
        if (key := tuple(id(own) for _, own in work)) not in self._buckets:
            buckets = assign([own.placement for _, own in work])
            self._buckets = {key: [_Exchange(tasks, self.mesh) for tasks in buckets]}
        for bucket in self._buckets[key]:
            self._run(bucket, work)

    def _run(self, bucket: "_Exchange", work: Sequence[tuple[ParamGroup, Any]]) -> None:
        def direction(task: OwnedMatrices, piece: MatrixPiece) -> Tensor:
            group, parameter = work[task.parameter]
            momentum = as_shard(self.state[parameter]["momentum_buffer"])[piece.in_shard]
            grad = as_shard(parameter.grad)[piece.in_shard]
            return grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum

        whole = {
            id(own): torch.empty(own.shape, dtype=self._dtype, device=self.mesh.device)
            for own in bucket.owned
        }
        for task, piece, values in bucket.exchange(direction, self._dtype, to_owners=True):
            whole[id(task)][piece.in_task] = values
        with self.mesh.together():  # a user's function may fail on one owner
            self._orthogonalize_all([(work[own.parameter][0], whole[id(own)]) for own in bucket.owned])
        results = bucket.exchange(
            lambda task, piece: whole[id(task)][piece.in_task], self._dtype, to_owners=False
        )
        for task, piece, values in results:
            group, parameter = work[task.parameter]
            shard = as_shard(parameter)[piece.in_shard]
            shard.add_(values.to(shard.device), alpha=-float(group["lr"]))

    def _orthogonalize_all(self, owned: Iterable[tuple[ParamGroup, Tensor]]) -> None:
        """In place. Matrices of one group and shape are a batch."""
        batches, groups = defaultdict[Any, list[Tensor]](list), {}
        for group, whole in owned:
            stack, groups[id(group)] = whole.view(-1, *whole.shape[-2:]), group
            stack = stack.mT if group["is_transposed"] else stack
            for part in _parts(stack, group["split"]):
                batches[id(group), part.shape[1:]].append(part)
        for (key, shape), parts in batches.items():
            result = self._orthogonalize(batch := torch.cat(parts), groups[key])
            if not isinstance(result, Tensor) or result.shape != batch.shape:
                raise PlanError(
                    f"orthogonalize must return a tensor of its input's shape, {list(batch.shape)}."
                )
            factor = _RATE_FACTORS[groups[key]["adjust_lr_fn"]](*shape)
            for part, own in zip(parts, result.split([len(part) for part in parts]), strict=True):
                part.copy_(own * factor)


class _Exchange:
    def __init__(self, tasks: Sequence[OwnedMatrices], mesh: Mesh) -> None:
        self._mesh, rank = mesh, mesh.world.rank
        self.owned = [task for task in tasks if task.owner == rank]
        self._held: Route = [[] for _ in range(mesh.world.size)]
        self._wanted: Route = [[] for _ in range(mesh.world.size)]
        self._is_local = all(piece.rank == task.owner for task in tasks for piece in task.pieces)
        for task in tasks:
            self._held[task.owner] += [(task, piece) for piece in task.pieces if piece.rank == rank]
        for task in self.owned:
            for piece in task.pieces:
                self._wanted[piece.rank].append((task, piece))

    def exchange(
        self, read: Callable[[OwnedMatrices, MatrixPiece], Tensor], dtype: torch.dtype, to_owners: bool
    ) -> list[tuple[OwnedMatrices, MatrixPiece, Tensor]]:
        """One all-to-all. Returns what arrived."""
        routes = [
            [[(task, piece) for task, piece in own if piece.is_source or not to_owners] for own in route]
            for route in ((self._held, self._wanted) if to_owners else (self._wanted, self._held))
        ]
        sent, received = ([sum(_size(piece) for _, piece in own) for own in route] for route in routes)
        leaving, arriving = ([item for own in route for item in own] for route in routes)
        flat = torch.empty(sum(sent), dtype=dtype, device=self._mesh.device)
        for (task, piece), part in zip(leaving, flat.split([_size(own) for _, own in leaving]), strict=False):
            part.view(shape_of(piece.in_task)).copy_(read(task, piece))
        if not self._is_local:
            flat = self._mesh.world.all_to_all(flat, sent, received)
        parts = zip(arriving, flat.split([_size(own) for _, own in arriving]), strict=False)
        return [(task, piece, part.view(shape_of(piece.in_task))) for (task, piece), part in parts]


def _parts(stack: Tensor, split: Sequence[int] | str | None) -> Sequence[Tensor]:
    return (
        (stack[:, ::2], stack[:, 1::2])
        if split == INTERLEAVED
        else stack.split(list(split or stack.shape[1:2]), 1)
    )


def _size(piece: MatrixPiece) -> int:
    return math.prod(shape_of(piece.in_task))
