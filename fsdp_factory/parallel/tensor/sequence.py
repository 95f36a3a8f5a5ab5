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

from ..collectives import Peers
from ..rng import LocalRandomness, draw_seed, reseed, seeded
from .regions import Region
from .spans import Stack, hidden_in, hidden_out, with_hidden_in, with_hidden_out

SEQUENCE_DIM = 1


@dataclass(frozen=True)
class _Passage:
    """One sequence's way through the stack."""

    length: int
    seed: int
    """For the mixers, which see the same tokens on all peers and must treat them alike."""


class SequenceSplit:
    """Each peer holds an equal share of the sequence, padded if need be, between the mixers of one stack."""

    def __init__(self, model: PreTrainedModel, stack: Stack, peers: Peers, device: torch.device) -> None:
        self._stack, self._peers, self._device = stack, peers, device
        self._randomness = LocalRandomness(peers.rank, device)
        self._is_wanted = True
        self.passage: _Passage | None = None
        """None while the sequence is not split."""
        model.register_forward_pre_hook(self._decide, with_kwargs=True)
        model.get_submodule(stack.blocks[0]).register_forward_pre_hook(self._split, with_kwargs=True)
        model.get_submodule(stack.blocks[-1]).register_forward_hook(self._join)
        for index, (name, row) in enumerate(stack.mixers.items()):
            wrap_forward(model.get_submodule(name), self._mix, index, row is None)

    def covers(self, region: Region) -> bool:
        return bool(enclosing(region.row, self._stack.blocks))

    def reduction_for(self, region: Region, columns: Iterable[nn.Module]) -> Callable[[Tensor], Tensor]:
        """What the region's last layer does with the peers' partial outputs."""
        if region.module in self._stack.blocks:
            for column in columns:
                wrap_forward(column, self._on_all_tokens)
            return functools.partial(self._scatter, -2)
        if region.row in self._stack.mixers.values():
            return functools.partial(self._scatter, SEQUENCE_DIM)
        return self._peers.sum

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
        self.passage = _Passage(hidden.shape[SEQUENCE_DIM], draw_seed()) if self._is_wanted else None
        if self.passage is None:
            return None
        self._randomness.forget()
        self._randomness.enter(block)
        return with_hidden_in(args, kwargs, self._peers.share(hidden, SEQUENCE_DIM))

    def _join(self, block: nn.Module, args: Any, output: Any) -> Any:
        if self.passage is None:
            return None
        self._randomness.leave()
        return with_hidden_out(
            output, self._peers.gather(hidden_out(output), SEQUENCE_DIM, self.passage.length)
        )

    def _mix(self, index: int, returns_whole: bool, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self.passage is None:
            return forward(*args, **kwargs)
        whole = self._peers.gather(hidden_in(args, kwargs), SEQUENCE_DIM, self.passage.length)
        args, kwargs = with_hidden_in(args, kwargs, whole)
        with seeded(self.passage.seed + index, self._device):
            output = forward(*args, **kwargs)
        if returns_whole:
            return with_hidden_out(output, self._peers.share(hidden_out(output), SEQUENCE_DIM))
        return output

    def _on_all_tokens(self, forward: Forward, inputs: Tensor) -> Tensor:
        """For layers that treat each token by itself, so that the tokens' order and padding do not matter."""
        return forward(inputs if self.passage is None else self._peers.gather(inputs, -2))

    def _scatter(self, dim: int, partial: Tensor) -> Tensor:
        if self.passage is None:
            return self._peers.sum(partial)
        reseed(draw_seed() + self._peers.rank, self._device)  # from here on the peers have other tokens again
        return self._peers.sum_and_scatter(partial, dim)
