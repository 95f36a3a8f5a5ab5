"""AdamW with torchao's 8-bit moments: a byte for each entry, and a scale for each block of 256.

torchao cuts its blocks from a rank's shard, so its rounding depends on the layout. These are the blocks of
the full tensor. A rank keeps the scales of those that it has a part of, and shared ones take an all-reduce.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from fsdp_factory._base.boxes import shape_of
from fsdp_factory._base.errors import PlanError
from fsdp_factory.parallel.mesh import Mesh
from fsdp_factory.parallel.placement import Chunk, Placement
from .base import ParamGroup, ShardedOptimizer, as_shard

BLOCK = 256
_MOMENTS = {"exp_avg": True, "exp_avg_sq": False}
"""With whether each has a sign."""


def is_quantized(shape: tuple[int, ...]) -> bool:
    """As torchao decides."""
    return math.prod(shape) >= 4096 and math.prod(shape) % BLOCK == 0


class AdamW8bit(ShardedOptimizer):
    def __init__(
        self,
        groups: Iterable[ParamGroup],
        mesh: Mesh,
        lr: float = 1e-3,
        weight_decay: float = 1e-2,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        _levels(True, torch.device("cpu"))  # fails now if torchao is missing
        super().__init__(groups, mesh, lr=lr, weight_decay=weight_decay, betas=betas, eps=eps)

    def update(self) -> None:
        for group in self.param_groups:
            parameters = [own for own in group["params"] if own.grad is not None]
            self.adamw_step(group, [own for own in parameters if not is_quantized(own.shape)])
            for parameter in filter(lambda own: is_quantized(own.shape), parameters):
                self._update(group, parameter)

    def whole_state(self, parameter: Any) -> dict[str, Any]:
        """With the scales of all blocks, for a checkpoint. All ranks must ask."""
        state = self.state.get(parameter, {})
        scales = {name: own for name, own in state.items() if name.endswith("_scales")}
        return state | {name: _Blocks(parameter, self.mesh).of_all(own).cpu() for name, own in scales.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would cast the bytes to the parameter's dtype."""
        saved = (index for group in state_dict["param_groups"] for index in group["params"])
        super().load_state_dict(state_dict | {"state": {}})
        for index, parameter in zip(saved, (p for g in self.param_groups for p in g["params"]), strict=True):
            for name, value in state_dict["state"].get(index, {}).items():
                own = value.to(as_shard(parameter).device) if name.endswith("_scales") else value
                if name.endswith("_scales") and len(own) * BLOCK == parameter.numel():
                    own = _Blocks(parameter, self.mesh).own(own)
                self.state[parameter][name] = own

    def _update(self, group: ParamGroup, parameter: Any) -> None:
        state, blocks = self.state[parameter], _Blocks(parameter, self.mesh)
        shard, grad = as_shard(parameter), as_shard(parameter.grad)
        state["step"], moments = state.get("step", torch.zeros(())) + 1, []
        for (name, is_signed), beta in zip(_MOMENTS.items(), group["betas"], strict=True):
            levels, bounds = _levels(is_signed, shard.device)
            if name in state:
                moment = blocks.scaled(
                    levels[as_shard(state[name]).int()], state[f"{name}_scales"], torch.mul
                )
            else:
                moment, state[name] = torch.zeros_like(grad), torch.empty_like(parameter, dtype=torch.uint8)
            moment.lerp_(grad if is_signed else grad.square(), 1 - beta)
            state[f"{name}_scales"] = scales = blocks.peaks(moment).clamp_(min=1e-12)
            codes = torch.bucketize(
                blocks.scaled(moment, scales, torch.div), bounds, right=True, out_int32=True
            )
            as_shard(state[name]).copy_(codes)
            moments.append(moment.div_(1 - beta ** float(state["step"])))
        shard.mul_(1 - group["lr"] * group["weight_decay"])
        shard.addcdiv_(moments[0], moments[1].sqrt_().add_(group["eps"]), value=-float(group["lr"]))


class _Blocks:
    """Those that this rank's shard has a part of."""

    def __init__(self, parameter: Any, mesh: Mesh) -> None:
        self._placement, self._shard, self._mesh = parameter.placement, as_shard(parameter), mesh
        self._are_whole = _has_whole_blocks(parameter.placement)

    def scaled(self, values: Tensor, scales: Tensor, scale: Any) -> Tensor:
        if self._are_whole:
            return scale(values.reshape(-1, BLOCK), scales[:, None]).view_as(values)
        return scale(values, scales[self._numbers - self._span.start])

    def peaks(self, values: Tensor) -> Tensor:
        if self._are_whole:
            return values.reshape(-1, BLOCK).abs().amax(1)
        return self.own(self._most(self._numbers.flatten(), values.abs().flatten()))

    def of_all(self, scales: Tensor) -> Tensor:
        return self._most(self._kept(), scales)

    def own(self, scales: Tensor) -> Tensor:
        return scales[self._kept()]

    def _most(self, numbers: Tensor, values: Tensor) -> Tensor:
        peaks = values.new_zeros(math.prod(self._placement.shape) // BLOCK).scatter_reduce_(
            0, numbers, values, "amax"
        )
        return self._mesh.world.all_reduce_(peaks.to(self._mesh.device), ReduceOp.MAX).to(values.device)

    def _kept(self) -> Tensor:
        if self._are_whole:
            return self._numbers.flatten()[::BLOCK]
        return torch.arange(self._span.start, self._span.stop, device=self._shard.device)

    @functools.cached_property
    def _span(self) -> range:
        """From its first block to its last."""
        shape, chunks = self._placement.shape, self._placement.chunks(self._mesh.rank)
        firsts = [_offset([own.start for own in chunk.in_full], shape) for chunk in chunks]
        lasts = [_offset([own.stop - 1 for own in chunk.in_full], shape) for chunk in chunks]
        return range(min(firsts) // BLOCK, max(lasts) // BLOCK + 1) if chunks else range(0)

    @functools.cached_property
    def _numbers(self) -> Tensor:
        """Of each entry's block."""
        offsets, device = torch.empty_like(self._shard, dtype=torch.long), self._shard.device
        for chunk in self._placement.chunks(self._mesh.rank):
            axes = (torch.arange(own.start, own.stop, device=device) for own in chunk.in_full)
            offsets[chunk.in_local] = _offset(torch.meshgrid(*axes, indexing="ij"), self._placement.shape)
        return offsets.div_(BLOCK, rounding_mode="floor")


def _offset(index: Any, shape: tuple[int, ...]) -> Any:
    return sum(own * math.prod(shape[dim + 1 :]) for dim, own in enumerate(index))


@functools.cache
def _has_whole_blocks(placement: Placement) -> bool:
    """On all ranks."""

    def is_aligned(chunk: Chunk) -> bool:
        shape, sizes = placement.shape, shape_of(chunk.in_full)
        last = max((dim for dim, size in enumerate(sizes) if size < shape[dim]), default=0)
        inner, span = math.prod(shape[last + 1 :]), chunk.in_full[last]
        return not any(end * inner % BLOCK for end in (span.start, span.stop, shape[last]))

    return all(is_aligned(chunk) for rank in placement.ranks for chunk in placement.chunks(rank))


@functools.cache
def _levels(is_signed: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """What each byte stands for, and the bounds between those."""
    try:
        from torchao.optim.quant_utils import create_dynamic_map
    except ImportError:
        raise PlanError("adamw_8bit needs torchao. Install fsdp-factory[torchao].") from None
    levels = torch.tensor(create_dynamic_map(signed=is_signed), device=device)
    return levels, levels[:-1] + levels.diff() / 2
