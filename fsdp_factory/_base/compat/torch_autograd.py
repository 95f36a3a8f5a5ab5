"""Private names that a backward which FSDP does not expect needs, and a call of a part of the model."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..chain import without_partials
from ..scoped import overridden
from .torch_compiler import Hook
from .torch_internals import parameter_groups

_PACKAGES = ("fsdp_factory", "torch", "transformers")


def begin_backward(unit: Any, grad: Tensor) -> None:
    """As the hook on a unit's outputs does: gathers it, and has FSDP finish when this backward ends."""
    unit._get_fsdp_state()._pre_backward(grad)


def on_reduction(unit: nn.Module, note: Callable[[nn.Parameter], None]) -> None:
    """Before each reduce-scatter, `note` gets the stored parameters for which this rank has a gradient."""

    def post_backward(group: Any, run: Hook, *args: Any) -> None:
        for own in group.fsdp_params:
            if hasattr(own, "_unsharded_param") and own._unsharded_param.grad is not None:
                note(own.sharded_param)
        run(*args)

    for group in parameter_groups(unit):
        group.post_backward = functools.partial(post_backward, group, group.post_backward)


def nodes_made() -> int:
    """By autograd, on this thread."""
    return torch.autograd._get_sequence_nr()


def node_number(tensor: Any) -> int:
    """How many nodes autograd had made before the one that this tensor comes from."""
    return tensor.grad_fn._sequence_nr()


def gradient_hooks(tensor: Tensor) -> list[Hook]:
    return list((tensor._backward_hooks or {}).values())


def run_post_accumulate_hooks(tensor: Tensor) -> None:
    for hook in list((tensor._post_accumulate_grad_hooks or {}).values()):
        hook(tensor)


def backward_stops_here() -> bool:
    """In a tensor's hook: whether none of this backward's `inputs` lies behind the tensor."""
    engine: Any = torch._C
    try:
        nodes = [node for node, _ in engine._current_autograd_node().next_functions if node]
        return not any(map(engine._will_engine_execute_node, nodes))
    except RuntimeError:  # a leaf whose gradient `autograd.grad` is to return
        return False


def is_users(hook: Any) -> bool:
    return (getattr(without_partials(hook), "__module__", None) or "").partition(".")[0] not in _PACKAGES


def has_users_hooks(module: nn.Module) -> bool:
    """Its own, or those of all modules."""
    everyones = torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks
    tables = (module._forward_hooks, module._forward_pre_hooks, *everyones)
    return any(is_users(hook) for table in tables for hook in table.values())


@contextmanager
def without_users_hooks(module: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for name in ("_forward_hooks", "_forward_pre_hooks"):
            if any(map(is_users, (hooks := vars(module)[name]).values())):
                ours = {key: hook for key, hook in hooks.items() if not is_users(hook)}
                stack.enter_context(overridden(module, name, ours))
        yield


def wrap_call(module: nn.Module, wrapper: Hook) -> None:
    """`module(...)` runs `wrapper(call, ...)`, outside the module's hooks. As `Module.compile` does."""
    vars(module)["_compiled_call_impl"] = functools.partial(wrapper, module._call_impl)
