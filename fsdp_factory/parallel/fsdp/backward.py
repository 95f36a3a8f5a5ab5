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
from fsdp_factory._base.compat.torch_autograd import (
    among_users,
    backward_hook,
    has_users_hooks,
    node_number,
    nodes_made,
    post_accumulate_hooks,
    will_run,
)
from fsdp_factory._base.compat.torch_internals import (
    after_backward,
    is_in_backward,
    leaves_in,
    map_tensors,
    tensors_in,
)
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.structure import ancestors
from ..forward_context import current_context
from .units import ROOT


class BackwardEntries:
    """`on_entry` gets the gradient with which a backward enters one call of the model."""

    def __init__(
        self, model: nn.Module, units: Mapping[str, Any], on_entry: Callable[[Tensor], None]
    ) -> None:
        self._units, self._on_entry, self._stored = units, on_entry, list(model.parameters())
        self._begin, self._is_tied = {name: backward_hook(unit) for name, unit in units.items()}, False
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
        for part in {*units.values(), *model.children()} - {model}:
            part.register_forward_hook(self._tie_to_stored, prepend=True)
        self._observer = among_users(self._watch_observed)

    def _before_call(self, model: nn.Module, _: Any) -> None:
        self._begun, self._ends, self._is_tied = set(), [], False
        if not _may_enter_anywhere():
            return
        observed = set(filter(has_users_hooks, self._units_around))
        # Someone else's forward may keep what passes between its submodules.
        wrapped = (own for own in self._units_around if own is not model and has_foreign_forward(own))
        observed.update(inner for own in wrapped for inner in own.modules())
        for module in observed - self._observed - {model}:
            module.register_forward_pre_hook(self._observer, prepend=True, with_kwargs=True)
            module.register_forward_hook(self._observer, prepend=True, with_kwargs=True)
        self._observed |= observed

    def _tie_to_stored(self, part: nn.Module, args: Any, output: Any) -> Any:
        """Without a path to them, a backward that has the parameters as its `inputs` would do nothing."""
        first = next(tensors_in(output), None) if not self._is_tied and _may_enter_anywhere() else None
        if first is None or not first.requires_grad:
            return None
        self._is_tied, (parameters, refuse_inputs) = True, leading_to(self._stored)
        parameters.grad_fn.register_prehook(refuse_inputs)
        tied = _Depends.apply(first, parameters)
        return map_tensors(lambda tensor: tied if tensor is first else tensor, output)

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
    def _watch_observed(self, module: nn.Module, *seen: Any) -> None:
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
                self._begin[name](grad)
        if is_first:
            after_backward(begun.clear)
            self._on_entry(grad)


class _Depends(torch.autograd.Function):
    """A copy of a tensor, from which the graph also leads to others. They get no gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *others: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


def leading_to(parameters: Iterable[Tensor]) -> tuple[Any, Callable[..., None]]:
    """A tensor whose graph leads to them, and what raises in a backward that has `inputs`."""
    witness = torch.zeros((), device="cpu", requires_grad=True).clone()
    # Autograd would run such hooks even though no gradient comes this way.
    stored = (own for own in parameters if own.requires_grad and not post_accumulate_hooks(own))
    return _Depends.apply(witness, *stored), functools.partial(_refuse_inputs, witness.grad_fn)


def _refuse_inputs(witness: Any, *_: object) -> None:
    if not will_run(witness):
        raise PlanError(
            "a sharded model computes with gathered copies of its parameters, so they cannot be the "
            "`inputs` of backward or of autograd.grad. Call loss.backward(), and read each one's .grad."
        )


def _cached(values: Iterable[object]) -> Iterator[Tensor]:
    """The tensors in the caches among `values`. A later call may go on from them, with gradients."""
    for value in values:
        if isinstance(value, Cache) or type(value).__module__ == Cache.__module__:  # or one of its layers
            inside = leaves_in(list(vars(value).values()))
            yield from (*tensors_in(inside), *_cached(inside))


def _may_enter_anywhere() -> bool:
    """`forward_backward` starts at the model's loss, and recomputation makes nothing that a user holds."""
    return torch.is_grad_enabled() and current_context().loss is None and not is_in_backward()
