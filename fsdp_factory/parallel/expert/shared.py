"""Running a layer's shared experts while its tokens travel to the routed ones, and as gradients return."""

import functools
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn

from fsdp_factory._base.chain import Forward, chain
from fsdp_factory._base.compat.torch_autograd import has_users_hooks
from fsdp_factory._base.compat.torch_internals import map_tensors, writes_to
from fsdp_factory._base.scoped import overridden
from ..dry_run.run import DryRun
from ..forward_context import current_context


def find_shared_experts(dry_run: DryRun, routed: Collection[str]) -> dict[str, str]:
    """By routed experts, the sibling that their layer calls after them, on nothing but its own input."""
    layers = {name: name.rpartition(".")[0] for name in routed}
    siblings = {
        name: f"{layer}.{leaf}"
        for name, layer in layers.items()
        for leaf, _ in dry_run.model.get_submodule(layer).named_children()
        if "shared" in leaf and "gate" not in leaf
    }
    calls: dict[str, tuple[int, tuple[Any, ...]]] = {}

    def note(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.setdefault(name, (len(calls), (*args, *kwargs.values())))

    def follows(name: str) -> bool:
        (_, given), (first, _), (second, args) = (calls[own] for own in (layers[name], name, siblings[name]))
        return first < second and len(args) == 1 and any(args[0] is own for own in given[:1])

    with suppress(Exception), ExitStack() as stack:  # a model that cannot be traced only goes without
        for name in {*siblings, *siblings.values(), *map(layers.__getitem__, siblings)}:
            module = dry_run.proxy.model.get_submodule(name)
            stack.enter_context(
                module.register_forward_pre_hook(functools.partial(note, name), with_kwargs=True)
            )
        if siblings:
            dry_run.proxy.run(dry_run.proxy.linear)
        return {name: shared for name, shared in siblings.items() if follows(name)}
    return {}


class SharedExperts:
    """The layer's own call of them then takes the result, if its input is still the same."""

    def __init__(self, layer: nn.Module, shared: nn.Module) -> None:
        self._shared = shared
        self._hidden: Tensor | None = None
        self._early: tuple[int, Any] | None = None
        chain(layer).wrap("ep.layer", self._run_layer)
        chain(shared).wrap("ep.shared", self._run_shared)
        self._forward = shared.forward

    def run_early(self) -> None:
        if self._hidden is None or self._hidden.is_inference() or current_context().hooked:
            return
        if not any(map(has_users_hooks, self._shared.modules())):
            self._early = writes_to(self._hidden), self._forward(self._hidden)

    def _run_layer(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with overridden(self, "_hidden", args[0] if args else None), overridden(self, "_early", None):
            output = forward(*args, **kwargs)
        # A product saves its factor, so recomputation starts here. Or else it would come before the
        # experts' gather on a rank that ran the shared ones last, for a hook, and after it on the others.
        return map_tensors(lambda own: own * own.new_ones(()) if own.requires_grad else own, output)

    def _run_shared(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        early, self._early = self._early, None
        if early and not kwargs and [own is self._hidden for own in args] == [True]:
            writes, result = early
            if writes == writes_to(args[0]):
                return result
        return forward(*args, **kwargs)
