"""Where a backward may enter the model.

FSDP frees a unit's weights after its forward, and gathers them again when a gradient reaches its outputs. A
loss on an inner activation goes past those, and would read freed memory. So every tensor that a user can
have got hold of begins the backward of all units around it.
"""

import bisect
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from transformers import Cache

from fsdp_factory._base.chain import has_foreign_forward
from fsdp_factory._base.compat.torch_autograd import begin_backward, has_users_hooks, node_number, nodes_made
from fsdp_factory._base.compat.torch_internals import after_backward, is_in_backward, leaves_in, tensors_in
from fsdp_factory.models.structure import ancestors
from ..forward_context import current_context
from .units import ROOT


class BackwardEntries:
    """`on_entry` gets the gradient with which a backward enters one call of the model."""

    def __init__(
        self, model: nn.Module, units: Mapping[str, Any], on_entry: Callable[[Tensor], None]
    ) -> None:
        self._units, self._on_entry = units, on_entry
        self._units_around = {
            module: [unit for unit in reversed([name, *ancestors(name)]) if unit in units]
            for name, module in model.named_modules()
        }
        self._observed: set[nn.Module] = set()
        self._begun: set[str] = set()
        """The units of the current call that its backward has reached."""
        self._ends: list[tuple[int, nn.Module]] = []
        """Each unit of the current call, with autograd's count of nodes when its forward ended."""
        model.register_forward_pre_hook(self._before_call)
        for unit in units.values():
            unit.register_forward_hook(self._after_unit)

    def _before_call(self, model: nn.Module, _: Any) -> None:
        self._begun, self._ends = set(), []
        if not _may_enter_anywhere():
            return
        observed = set(filter(has_users_hooks, self._units_around))
        # Someone else's forward may keep what passes between its submodules.
        wrapped = (own for own in self._units_around if own is not model and has_foreign_forward(own))
        observed.update(inner for own in wrapped for inner in own.modules())
        for module in observed - self._observed - {model}:
            module.register_forward_hook(self._after_observed, prepend=True, with_kwargs=True)
        self._observed |= observed

    def _after_unit(self, unit: nn.Module, args: Any, output: Any) -> None:
        is_root, is_open = unit is self._units[ROOT], _may_enter_anywhere()
        if is_root or is_open:
            self._watch(unit, output)
            self._ends.append((nodes_made(), unit))
        if is_root and is_open:
            for module in self._units_around:  # such as a router's own loss
                if kept := [value for value in vars(module).values() if isinstance(value, Tensor)]:
                    self._watch(module, kept)
            for tensor in filter(lambda own: own.grad_fn, _cached(leaves_in(output))):
                maker = bisect.bisect(self._ends, node_number(tensor), key=lambda end: end[0])
                self._watch(self._ends[maker][1], tensor)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_observed(self, module: nn.Module, *seen: Any) -> None:
        if _may_enter_anywhere():
            self._watch(module, seen)

    def _watch(self, module: nn.Module, values: object) -> None:
        if tensors := [tensor for tensor in tensors_in(values) if tensor.requires_grad and tensor.grad_fn]:
            enter = functools.partial(self._enter, self._begun, self._units_around[module])
            register_multi_grad_hook(tensors, enter, mode="any")

    def _enter(self, begun: set[str], units: Sequence[str], grad: Tensor) -> None:
        is_first = not begun
        for name in units:
            if name not in begun:
                begun.add(name)
                begin_backward(self._units[name], grad)
        if is_first:
            after_backward(begun.clear)
            self._on_entry(grad)


def _cached(values: Iterable[object]) -> Iterator[Tensor]:
    """The tensors in the caches among `values`. A later call may go on from them, with gradients."""
    for value in values:
        if isinstance(value, Cache) or type(value).__module__ == Cache.__module__:  # or one of its layers
            inside = leaves_in(list(vars(value).values()))
            yield from (*tensors_in(inside), *_cached(inside))


def _may_enter_anywhere() -> bool:
    """`forward_backward` starts at the model's loss, and recomputation makes nothing that a user holds."""
    return torch.is_grad_enabled() and current_context().loss is None and not is_in_backward()
