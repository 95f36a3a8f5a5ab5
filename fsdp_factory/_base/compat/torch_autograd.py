"""Private names that a backward which FSDP does not expect needs, and a call of a part of the model."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..chain import without_partials
from ..scoped import overridden
from .torch_compiler import Hook
from .torch_internals import parameter_groups

_PACKAGES = ("fsdp_factory", "torch", "transformers")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_AMONG_USERS = "sees_what_users_see"
CALL_SLOT = "_compiled_call_impl"
"""The attribute that a call of a module runs in place of its hooks and forward."""


def backward_hook(unit: Any) -> Callable[[Tensor], object]:
    """That on a unit's outputs: it gathers the unit, and has FSDP finish when this backward ends."""
    return unit._get_fsdp_state()._pre_backward


def before_unshard_in_backward(unit: nn.Module, check: Callable[[], None]) -> None:
    def pre_backward(run: Hook, *args: Any) -> None:
        check()
        run(*args)

    for group in parameter_groups(unit):
        group.pre_backward = functools.partial(pre_backward, group.pre_backward)


def on_reduction(unit: nn.Module, note: Callable[[nn.Parameter], None]) -> None:
    """Before each reduce-scatter, `note` gets the stored parameters for which this rank has a gradient."""

    def post_backward(group: Any, run: Hook, *args: Any) -> None:
        # All were frozen, or switched off, at its first call. torch 2.16 finds the dtypes at each reduction.
        if getattr(group, "_orig_dtype", True) is None:
            group._init_mp_dtypes()
        for own in group.fsdp_params:
            if hasattr(own, "_unsharded_param") and own._unsharded_param.grad is not None:
                note(own.sharded_param)
        run(*args)

    for group in parameter_groups(unit):
        group.post_backward = functools.partial(post_backward, group, group.post_backward)


@contextmanager
def without_reduction(units: Iterable[nn.Module]) -> Iterator[None]:
    """For units that a backward does not reach, and of which FSDP would reduce zeros at its end."""
    with ExitStack() as stack:
        for group in (group for unit in units for group in parameter_groups(unit)):
            stack.enter_context(overridden(group, "reduce_grads", False))
        yield


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def nodes_made() -> int:
    """By autograd, on this thread."""
    return torch.autograd._get_sequence_nr()


def node_number(tensor: Any) -> int:
    """How many nodes autograd had made before the one that this tensor comes from."""
    return tensor.grad_fn._sequence_nr()


def hook_first(tensor: Tensor, hook: Hook) -> None:
    """Ours. `Module.to` swaps a tensor's insides, after which its hooks must be registered again."""
    handle = tensor.register_hook(hook)
    hooks: Any = tensor._backward_hooks
    hooks.move_to_end(handle.id, last=False)
    tensor._backward_hooks = hooks


def gradient_hooks(tensor: Tensor) -> dict[int, Hook]:
    """Those that are not ours."""
    hooks = tensor._backward_hooks or {}
    return {key: hook for key, hook in hooks.items() if _package_of(hook) != _PACKAGES[0]}


def has_users_gradient_hooks(activation: Tensor) -> bool:
    """FSDP hooks the outputs of a unit too."""
    modules = (
        getattr(without_partials(hook), "__module__", "") for hook in gradient_hooks(activation).values()
    )
    return any(not str(module).startswith(("torch.autograd", "torch.distributed")) for module in modules)


def silence_gradient_hooks(tensor: Tensor) -> Callable[[], None]:
    """Returns what undoes it."""
    hooks, table = gradient_hooks(tensor), tensor._backward_hooks or {}
    table.update(dict.fromkeys(hooks, lambda _: None))
    return lambda: table.update({key: hook for key, hook in hooks.items() if key in table})


def post_accumulate_hooks(tensor: Tensor) -> list[Hook]:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def will_run(node: Any) -> bool:
    """In the backward that is under way."""
    engine: Any = torch._C
    return engine._will_engine_execute_node(node)


def gives_numbers(node: Any) -> bool:
    """Whether the results of an operator have no dimension."""
    return not any(len(own.shape) for own in node._input_metadata)


def is_users(hook: Any) -> bool:
    return _package_of(hook) not in _PACKAGES


def _package_of(hook: Any) -> str:
    return source_of(hook).partition(".")[0]


def source_of(hook: Any) -> str:
    """The Python module that defines it."""
    return getattr(without_partials(inspect.unwrap(hook)), "__module__", None) or ""


def hook_tables(module: nn.Module) -> list[dict[int, Hook]]:
    """Of all kinds, those for its state too."""
    return [
        table for name, table in vars(module).items() if name.endswith("hooks") and isinstance(table, dict)
    ]


def has_users_hooks(module: nn.Module) -> bool:
    """Its own, or those of all modules."""
    everyones = torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks
    tables = (module._forward_hooks, module._forward_pre_hooks, *everyones)
    return any(is_users(hook) for table in tables for hook in table.values())


def users_hooks(module: nn.Module) -> list[Hook]:
    """The module's own."""
    return [hook for name in _HOOKS for hook in vars(module)[name].values() if is_users(hook)]


def has_outer_hooks(module: nn.Module) -> bool:
    """Users', or ours that run among them."""
    return any(
        is_users(own) or hasattr(own, _AMONG_USERS) for name in _HOOKS for own in vars(module)[name].values()
    )


def without_users_hooks(module: nn.Module) -> AbstractContextManager[None]:
    return _with_hooks(module, _tables(module, lambda hook: not is_users(hook)))


def call_within_users_hooks(module: nn.Module, inner: Hook, args: Any, kwargs: Any) -> Any:
    """Runs them around `inner`, in which a call of the module runs the other hooks."""

    def is_outer(hook: Hook) -> bool:
        """transformers' hooks record outputs, and keep their order among the users'."""
        return _package_of(hook) not in _PACKAGES[:2] or hasattr(hook, _AMONG_USERS)

    own, others = module.forward, _tables(module, lambda hook: not is_outer(hook))

    def forward(*args: Any, **kwargs: Any) -> Any:
        with _with_hooks(module, others), overridden(module, "forward", own):
            return inner(*args, **kwargs)

    with _with_hooks(module, _tables(module, is_outer)), overridden(module, "forward", forward):
        return module._call_impl(*args, **kwargs)


def forward_hook_tables(module: nn.Module) -> dict[str, Any]:
    """Copies of those attributes that say which hooks a forward runs."""
    names = (*_HOOKS[:2], "_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs")
    return {name: vars(module)[name].copy() for name in names}


def among_users(hook: Hook) -> Hook:
    """For a hook of ours that is to see what theirs see."""
    setattr(marked := functools.partial(hook), _AMONG_USERS, True)
    return marked


def _tables(module: nn.Module, is_kept: Callable[[Hook], bool]) -> dict[str, Any]:
    tables = {name: vars(module)[name].items() for name in _HOOKS}
    return {name: OrderedDict(item for item in own if is_kept(item[1])) for name, own in tables.items()}


@contextmanager
def _with_hooks(module: nn.Module, tables: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, hooks in tables.items():
            if hooks != vars(module)[name]:
                stack.enter_context(overridden(module, name, hooks))
        yield


def wrap_call(module: nn.Module, wrapper: Hook) -> None:
    """`module(...)` runs `wrapper(call, ...)`, outside the module's hooks. As `Module.compile` does."""
    vars(module)[CALL_SLOT] = functools.partial(wrapper, call_of(module))


def call_of(module: nn.Module) -> Hook:
    """What `module(...)` runs now."""
    return vars(module).get(CALL_SLOT) or module._call_impl


def called_as(module: nn.Module, stand_in: Hook) -> AbstractContextManager[None]:
    """`module(...)` runs `stand_in` alone, without the module's hooks or FSDP's."""
    return overridden(module, CALL_SLOT, stand_in)
