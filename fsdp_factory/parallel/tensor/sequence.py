"""Sequence parallelism at run time. `stacks.py` says where it applies."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fsdp_factory._base.chain import Forward, wrap_forward
from fsdp_factory._base.compat.torch_internals import is_in_backward
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.structure import enclosing

from ..collectives import Group
from ..rng import LocalRNG, draw_seed, reseed, seeded
from .regions import Region
from .spans import SPSpan, hidden_in, hidden_out, with_hidden_in, with_hidden_out

SEQUENCE_DIM = 1


@dataclass(frozen=True)
class _SPState:
    """One sequence's way through the stack."""

    length: int
    seed: int
    """For the mixers, which see the same tokens on all peers and must treat them alike."""


class SequenceParallel:
    """Each peer holds an equal share of the sequence, padded if need be, between the mixers of one stack."""

    def __init__(self, model: PreTrainedModel, stack: SPSpan, group: Group, device: torch.device) -> None:
        self._stack, self._group, self._device = stack, group, device
        self._rng = LocalRNG(group.rank, device)
        self._is_wanted = True
        self.state: _SPState | None = None
        """None while the sequence is not split."""
        model.register_forward_pre_hook(self._decide, with_kwargs=True)
        model.get_submodule(stack.blocks[0]).register_forward_pre_hook(self._split, with_kwargs=True)
        model.get_submodule(stack.blocks[-1]).register_forward_hook(self._join)
        for index, (name, rowwise) in enumerate(stack.sublayers.items()):
            wrap_forward(model.get_submodule(name), self._mix, index, rowwise is None)

    def covers(self, region: Region) -> bool:
        return bool(enclosing(region.rowwise, self._stack.blocks))

    def reduction_for(self, region: Region, colwise: Iterable[nn.Module]) -> Callable[[Tensor], Tensor]:
        """What the region's last layer does with the peers' partial outputs."""
        if region.module in self._stack.blocks:
            for layer in colwise:
                wrap_forward(layer, self._on_all_tokens)
            return functools.partial(self._scatter, -2)
        if region.rowwise in self._stack.sublayers.values():
            return functools.partial(self._scatter, SEQUENCE_DIM)
        return self._group.all_reduce

    def _decide(self, model: PreTrainedModel, args: Any, kwargs: dict[str, Any]) -> None:
        # Without gradients nothing is kept that a split would save, and hidden states are wanted whole.
        states = kwargs.get("output_hidden_states")
        wants_states = model.config.output_hidden_states if states is None else states is not False
        self._is_wanted = torch.is_grad_enabled() and not wants_states

    def _split(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_in_backward():
            raise PlanError(
                "this model's own checkpointing would recompute a sequence with a later call's length. "
                "With sequence_parallel=True, use recompute=True in its place."
            )
        hidden = hidden_in(args, kwargs)
        self.state = _SPState(hidden.shape[SEQUENCE_DIM], draw_seed()) if self._is_wanted else None
        if self.state is None:
            return None
        self._rng.forget()
        self._rng.enter(block)
        return with_hidden_in(args, kwargs, self._group.shard(hidden, SEQUENCE_DIM))

    def _join(self, block: nn.Module, args: Any, output: Any) -> Any:
        if self.state is None:
            return None
        self._rng.leave()
        return with_hidden_out(
            output, self._group.all_gather(hidden_out(output), SEQUENCE_DIM, self.state.length)
        )

    def _mix(self, index: int, returns_full: bool, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self.state is None:
            return forward(*args, **kwargs)
        full = self._group.all_gather(hidden_in(args, kwargs), SEQUENCE_DIM, self.state.length)
        args, kwargs = with_hidden_in(args, kwargs, full)
        with seeded(self.state.seed + index, self._device):
            output = forward(*args, **kwargs)
        if returns_full:
            return with_hidden_out(output, self._group.shard(hidden_out(output), SEQUENCE_DIM))
        return output

    def _on_all_tokens(self, forward: Forward, inputs: Tensor) -> Tensor:
        """For layers that treat each token by itself, so that the tokens' order and padding do not matter."""
        return forward(inputs if self.state is None else self._group.all_gather(inputs, -2))

    def _scatter(self, dim: int, partial: Tensor) -> Tensor:
        if self.state is None:
            return self._group.all_reduce(partial)
        reseed(draw_seed() + self._group.rank, self._device)  # from here on the peers have other tokens again
        return self._group.reduce_scatter(partial, dim)
