"""Sequence parallelism at run time, as in Megatron. `spans.py` says where it applies."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fsdp_factory._base.chain import Forward, by_name, chain
from fsdp_factory._base.compat.torch_internals import is_in_backward
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.structure import enclosing
from ..collectives import Group
from ..forward_context import SPState, current_context, updated_context
from ..mesh import Mesh
from ..rng import LocalRNG, draw_seed, reseed, seeded
from .regions import Region
from .resolve import TensorLayout
from .spans import SPSpan, hidden_in, hidden_out, with_hidden_in, with_hidden_out

SEQUENCE_DIM = 1


def apply_sequence_parallel(
    model: PreTrainedModel, layout: TensorLayout, mesh: Mesh
) -> list["SequenceParallel"]:
    def decide(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        # Without gradients nothing is kept that a split would save, and hidden states are wanted in full.
        states, inputs = kwargs.get("output_hidden_states"), by_name(model.forward, args, kwargs)
        wants_states = model.config.output_hidden_states if states is None else states is not False
        is_unproved = any(inputs.get(name) is not None for name in layout.unsplit_inputs)
        hooked, routing = current_context().hooked, current_context().routing
        is_hooked = hooked and any(not hooked.isdisjoint(block.modules()) for block in blocks)
        is_routed = routing and routing.needs_whole_sequence
        is_split = torch.is_grad_enabled() and not (wants_states or is_unproved or is_hooked or is_routed)
        with updated_context(sp={} if is_split else None):
            return forward(*args, **kwargs)

    blocks = [model.get_submodule(name) for span in layout.spans for name in span.blocks]
    if layout.spans:
        chain(model).wrap("sp.decide", decide)
    return [SequenceParallel(model, span, mesh.tp, mesh.device) for span in layout.spans]


class SequenceParallel:
    """Between the sublayers of one span, each TP rank holds an equal shard of the zero-padded sequence."""

    def __init__(self, model: PreTrainedModel, span: SPSpan, group: Group, device: torch.device) -> None:
        self._span, self._group, self._device = span, group, device
        self._rng = LocalRNG(group.rank, device)
        self._in_backward: SPState | None = None
        model.get_submodule(span.blocks[0]).register_forward_pre_hook(self._split, with_kwargs=True)
        model.get_submodule(span.blocks[-1]).register_forward_hook(self._join)
        for index, (name, rowwise) in enumerate(span.sublayers.items()):
            chain(model.get_submodule(name)).wrap("sp.sublayer", self._sublayer, index, rowwise is None)

    def covers(self, region: Region) -> bool:
        return bool(enclosing(region.rowwise, self._span.blocks))

    def reduction_for(self, region: Region, colwise: Iterable[nn.Module]) -> Callable[[Tensor], Tensor]:
        """What the region's rowwise layer does with its partial sums: a reduce-scatter, or an all-reduce."""
        if region.module in self._span.blocks:
            for layer in colwise:
                chain(layer).wrap("sp.all_gather", self._on_all_tokens)
            return functools.partial(self._scatter, -2)
        if region.rowwise in self._span.sublayers.values():
            return functools.partial(self._scatter, SEQUENCE_DIM)
        return self._group.all_reduce

    @property
    def _state(self) -> SPState | None:
        context = current_context()
        if not context.is_of_a_call and is_in_backward():  # under someone else's checkpointing
            return self._in_backward
        return context.sp.get(self._span.blocks[0]) if context.sp else None

    def _split(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_in_backward():
            raise PlanError(
                "this model's own checkpointing would recompute a sequence with a later call's length. "
                "With sequence_parallel=True, use recompute=True in its place."
            )
        if (states := current_context().sp) is None:
            return None
        hidden = hidden_in(args, kwargs)
        states[self._span.blocks[0]] = SPState(hidden.shape[SEQUENCE_DIM], draw_seed())
        self._rng.enter(block)
        return with_hidden_in(args, kwargs, self._group.shard(hidden, SEQUENCE_DIM))

    def _join(self, block: nn.Module, args: Any, output: Any) -> Any:
        hidden, state = hidden_out(output), self._state
        if hidden.requires_grad:
            hidden.register_hook(lambda _: setattr(self, "_in_backward", state))
        if state is None:
            return None
        self._rng.leave()
        return with_hidden_out(output, self._group.all_gather(hidden, SEQUENCE_DIM, state.length))

    def _sublayer(
        self, index: int, returns_full: bool, forward: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        if (state := self._state) is None:
            return forward(*args, **kwargs)
        full = self._group.all_gather(hidden_in(args, kwargs), SEQUENCE_DIM, state.length)
        args, kwargs = with_hidden_in(args, kwargs, full)
        with seeded(state.seed + index, self._device):
            output = forward(*args, **kwargs)
        # A mixer that has run on whole documents has all-reduced its output in place of scattering it.
        if returns_full or hidden_out(output).shape[SEQUENCE_DIM] == state.length:
            return with_hidden_out(output, self._group.shard(hidden_out(output), SEQUENCE_DIM))
        return output

    def _on_all_tokens(self, forward: Forward, inputs: Tensor) -> Tensor:
        """For layers that treat each token by itself, so that the tokens' order and padding do not matter."""
        return forward(inputs if self._state is None else self._group.all_gather(inputs, -2))

    def _scatter(self, dim: int, partial: Tensor) -> Tensor:
        if self._state is None:
            return self._group.all_reduce(partial)
        reseed(draw_seed() + self._group.rank, self._device)  # from here on the ranks have other tokens again
        return self._group.reduce_scatter(partial, dim)
