"""Sequence parallelism at run time. `stacks.py` says where it applies."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...models.structure import enclosing
from ..collectives import Peers
from ..randomness import LocalRandomness
from .regions import Region
from .stacks import Stack, hidden_in, hidden_out, with_hidden_in, with_hidden_out

SEQUENCE_DIM = 1


class SequenceSplit:
    """Each peer holds an equal share of the sequence, padded if need be, between the mixers of one stack."""

    def __init__(self, model: PreTrainedModel, stack: Stack, peers: Peers, device: torch.device) -> None:
        self._model, self._stack, self._peers = model, stack, peers
        self._randomness = LocalRandomness(peers.rank, device)
        self._is_wanted = True
        self.length: int | None = None
        """The whole length, or None while the sequence is not split."""
        model.register_forward_pre_hook(self._decide, with_kwargs=True)
        model.get_submodule(stack.blocks[0]).register_forward_pre_hook(self._split, with_kwargs=True)
        model.get_submodule(stack.blocks[-1]).register_forward_hook(self._join)
        for name, row in stack.mixers.items():
            mixer = model.get_submodule(name)
            mixer.forward = functools.wraps(mixer.forward)(
                functools.partial(self._mix, mixer.forward, row is None)
            )

    def covers(self, region: Region) -> bool:
        return bool(enclosing(region.row, self._stack.blocks))

    def reduction_for(self, region: Region) -> Callable[[Tensor], Tensor]:
        """What the region's last layer does with the peers' partial outputs."""
        if region.module in self._stack.blocks:
            for name in region.columns:
                column = self._model.get_submodule(name)
                column.forward = functools.partial(self._on_all_tokens, column.forward)
            return functools.partial(self._scatter, -2)
        if region.row in self._stack.mixers.values():
            return functools.partial(self._scatter, SEQUENCE_DIM)
        return self._peers.sum

    def _decide(self, model: PreTrainedModel, args: Any, kwargs: dict[str, Any]) -> None:
        # Without gradients nothing is kept that a split would save, and hidden states are wanted whole.
        wants_states = kwargs.get("output_hidden_states", model.config.output_hidden_states) not in (
            None,
            False,
        )
        self._is_wanted = torch.is_grad_enabled() and not wants_states

    def _split(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        hidden = hidden_in(args, kwargs)
        self.length = hidden.shape[SEQUENCE_DIM] if self._is_wanted else None
        if self.length is None:
            return None
        self._randomness.forget()
        self._randomness.enter(block)
        return with_hidden_in(args, kwargs, self._peers.share(hidden, SEQUENCE_DIM))

    def _join(self, block: nn.Module, args: Any, output: Any) -> Any:
        if self.length is None:
            return None
        self._randomness.leave()
        return with_hidden_out(output, self._peers.gather(hidden_out(output), SEQUENCE_DIM, self.length))

    def _mix(self, forward: Callable[..., Any], returns_whole: bool, *args: Any, **kwargs: Any) -> Any:
        if self.length is None:
            return forward(*args, **kwargs)
        whole = self._peers.gather(hidden_in(args, kwargs), SEQUENCE_DIM, self.length)
        args, kwargs = with_hidden_in(args, kwargs, whole)
        output = forward(*args, **kwargs)
        if returns_whole:
            return with_hidden_out(output, self._peers.share(hidden_out(output), SEQUENCE_DIM))
        return output

    def _on_all_tokens(self, forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """For layers that treat each token by itself, so that the tokens' order and padding do not matter."""
        return forward(inputs if self.length is None else self._peers.gather(inputs, -2))

    def _scatter(self, dim: int, partial: Tensor) -> Tensor:
        return self._peers.sum(partial) if self.length is None else self._peers.sum_and_scatter(partial, dim)
