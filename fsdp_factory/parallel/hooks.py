"""Users' hooks, and the hidden states that a call returns, get the tensors and gradients of one process.

A module that has a hook on any rank runs otherwise on all of them, for that call. CP and packing join its
tokens around the hooks, TP runs the region around it on all heads and features, and SP does not split.
"""

import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from fsdp_factory._base.chain import Forward, chain
from fsdp_factory._base.compat.torch_autograd import (
    call_within_users_hooks,
    has_users_gradient_hooks,
    users_hooks,
    wrap_call,
)
from fsdp_factory._base.compat.torch_internals import map_tensors, tensors_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.structure import contains, enclosing, find_blocks, inner_models, is_experts
from .collectives import Group
from .context.backbone import joined_tokens
from .context.strategies import TokenSharding
from .forward_context import current_context, updated_context
from .layout import Layout
from .mesh import Mesh


class HookedModules:
    def __init__(self, model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
        self._mesh, self._config, backbone = mesh, model.config, layout.context.backbone
        is_split = (mesh.batch.size > 1 or backbone) and not (backbone and backbone.kv_cache)
        layers = (*map(model.get_submodule, find_blocks(model)), *inner_models(model))
        self._recorded = frozenset(layers if is_split else ())
        """Those whose inputs or outputs are the hidden states that a call returns."""
        self._names = {module: name for name, module in _on_all_tokens(model, layout)}
        self._agreed = frozenset[nn.Module]()
        self._wrapped: set[nn.Module] = {model}
        chain(model).wrap("hooks", self._run)
        chain(model).wrap("hooks.outputs", self._with_full_gradients)

    def flags(self) -> list[bool]:
        """Which modules have a hook on this rank. Ranks that share no batch need not compare them."""
        return [bool(users_hooks(module)) for module in self._names] if self._mesh.batch.size > 1 else []

    def follow(self, flags_of_any_rank: list[int]) -> None:
        self._agreed = self._prepared(frozenset(itertools.compress(self._names, flags_of_any_rank)))

    def _run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        wants_states = kwargs.get("output_hidden_states") or self._config.output_hidden_states
        recorded = self._recorded if wants_states and torch.is_grad_enabled() else frozenset()
        with updated_context(hooked=self._prepared(self._agreed | recorded)):
            return forward(*args, **kwargs)

    def _prepared(self, hooked: frozenset[nn.Module]) -> frozenset[nn.Module]:
        for module in hooked - self._wrapped:
            wrap_call(module, functools.partial(self._call, module))
        self._wrapped |= hooked
        return hooked

    def _with_full_gradients(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        state, hooked = current_context().cp, current_context().hooked
        if state and self._mesh.batch.size == 1 and state.sharding.documents.shape[0] > 1:  # rows are joined
            hooked |= self._prepared(frozenset(filter(users_hooks, self._names)))
        with updated_context(hooked=hooked):
            output = forward(*args, **kwargs)
        if state:
            for own, joined in state.copies:
                own.register_hook(functools.partial(self._show_gradient, state.sharding, weakref.ref(joined)))
            state.copies.clear()
        return output

    def _show_gradient(self, sharding: TokenSharding, reference: Any, grad: Tensor | None) -> None:
        """Of a tensor that the backbone went on with, to the full copy of it that the user got."""
        if (joined := reference()) is None or grad is None:
            return
        if has_users_gradient_hooks(joined):
            raise PlanError(
                "under cp_size or packing, this output of the model is a copy, and a gradient hook on it "
                "would miss the layers after it. Register it within a forward hook, or use retain_grad."
            )
        if joined.retains_grad:
            joined.grad = self._mesh.tp.all_reduce(joined_tokens(sharding, grad)) / self._mesh.batch.size

    def _call(self, module: nn.Module, call: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        context, mesh = current_context(), self._mesh
        if module not in (context.hooked if context.is_of_a_call else self._agreed):
            return call(*args, **kwargs)
        state, name = context.cp, self._names[module]
        is_inside = state and name != state.backbone.name and contains(state.backbone.name, name)
        strategy = state.strategy if state and is_inside else None

        def joined(tensor: Tensor) -> Tensor:
            return strategy.as_full(tensor) if strategy else tensor

        def split(tensor: Tensor) -> Tensor:
            if not (type(tensor) is Tensor and tensor.requires_grad and torch.is_grad_enabled()):
                return strategy.as_shard(tensor) if strategy else tensor
            # What comes back this way reaches the tensor that the user has seen in full.
            group = mesh.tp if strategy and not strategy.is_full(tensor) else mesh.batch
            tensor = with_averaged_gradient(group, tensor.view_as(tensor))
            return strategy.as_shard(tensor) if strategy else tensor

        def between_hooks(*args: Any, **kwargs: Any) -> Any:
            own = (
                map_tensors(split, (args, kwargs)) if strategy or module in self._recorded else (args, kwargs)
            )
            given = dict(zip(tensors_in(own), tensors_in((args, kwargs)), strict=True))
            return map_tensors(
                lambda out: given[out] if out in given else joined(out), call(*own[0], **own[1])
            )

        for tensor in () if strategy else tensors_in((args, kwargs)):  # other modules may use it too
            if type(tensor) is Tensor and tensor.grad_fn:
                with_averaged_gradient(mesh.batch, tensor)
        args, kwargs = map_tensors(joined, (args, kwargs))
        output = call_within_users_hooks(module, between_hooks, args, kwargs)
        if isinstance(output, ModelOutput) and not strategy:  # its hidden states must stay the very tensors
            return type(output)(**{k: split(v) if isinstance(v, Tensor) else v for k, v in output.items()})
        return map_tensors(split, output)


def _on_all_tokens(model: nn.Module, layout: Layout) -> Iterator[tuple[str, nn.Module]]:
    """All modules but those inside experts, which get the tokens that a router has sent to this rank."""
    blocks, routed = set(find_blocks(model)), set(layout.experts.grids)
    for name, module in model.named_modules():
        if is_experts(module) or (enclosing(name, blocks) and "expert" in name and _is_list(module)):
            routed.add(name)
        if not enclosing(name, routed):
            yield name, module


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict)


def with_averaged_gradient(group: Group, tensor: Tensor) -> Tensor:
    """Of a tensor that the group has alike, each rank finds a part. The sum over them does not change."""
    if group.size > 1:
        tensor.register_hook(lambda grad: None if grad is None else group.all_reduce(grad) / group.size)
    return tensor
