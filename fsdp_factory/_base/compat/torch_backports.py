"""Public functions of torch 2.13, for the releases before it. Each is chosen by whether torch has it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from .names import require_names
from .torch_internals import is_in_backward, parameter_groups

ALL_GATHER, REDUCE_SCATTER = (
    new if hasattr(dist, new) else old
    for new, old in (
        ("all_gather_single", "all_gather_into_tensor"),
        ("reduce_scatter_single", "reduce_scatter_tensor"),
    )
)
"""What `torch.distributed` calls the collectives on one flat tensor."""
BACKPORTS_FSDP = not all(
    hasattr(FSDPModule, name) for name in ("set_reduce_scatter_unused_params", "reset_iter_state")
)


def all_gather_single(output: Tensor, input: Tensor, group: dist.ProcessGroup | None) -> None:
    getattr(dist, ALL_GATHER)(output, input, group=group)


def reduce_scatter_single(output: Tensor, input: Tensor, group: dist.ProcessGroup | None) -> None:
    getattr(dist, REDUCE_SCATTER)(output, input, group=group)


def cpu_has_bf16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def compile_with(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`torch.compile`, with those of the options that it takes."""
    known = inspect.signature(torch.compile).parameters
    return torch.compile(function, **{name: value for name, value in options.items() if name in known})


def reduce_scatter_unused_params(unit: Any) -> None:
    """Has this unit send zeros for the parameters that got no gradient."""
    if not BACKPORTS_FSDP:
        unit.set_reduce_scatter_unused_params(True, recurse=False)
        return
    require_names("backports")
    for group in parameter_groups(unit):
        group.post_backward = functools.partial(_post_backward, group, group.post_backward)


def _post_backward(group: Any, post_backward: Callable[..., None], *args: Any) -> None:
    # As in torch, a unit that was never gathered sends nothing.
    for parameter in group.fsdp_params if group.reduce_grads else ():
        unsharded = getattr(parameter, "_unsharded_param", None)
        if unsharded is not None and unsharded.requires_grad and unsharded.grad is None:
            unsharded.grad = torch.zeros_like(unsharded)
    post_backward(*args)


def unshard_when_recomputed(unit: Any) -> None:
    """A nested unit that ran more than once may have been resharded by the backward of a later call."""
    if BACKPORTS_FSDP:
        unit.register_forward_pre_hook(torch.compiler.disable(_unshard_in_backward))


def _unshard_in_backward(unit: Any, _: Any) -> None:
    if is_in_backward():
        unit.unshard()


def reset_iter_state(root: Any) -> None:
    """Forgets the pass that an error has cut short."""
    if not BACKPORTS_FSDP:
        root.reset_iter_state()
        return
    root_state = root._get_fsdp_state()
    comm, shared = root_state._comm_ctx, root_state._state_ctx
    idle = type(root_state._training_state).IDLE
    root_state._device_handle.synchronize()  # so that no stream still uses the buffers that are dropped
    comm.all_gather_state = comm.reduce_scatter_state = None
    comm.reduce_scatter_states, comm.post_forward_order = [], []
    shared.iter_forward_root, shared.post_backward_final_callback_queued = None, False
    for state in shared.all_states:
        state._training_state = idle
        state._modules_to_run_forward.clear()
        for group in parameter_groups(state._modules[0]):
            group._training_state, group._post_forward_indices = idle, []
            group._all_gather_result = group._reshard_after_forward_event = None
            group._post_reduce_event = group._all_reduce_state = group._partial_reduce_output = None
            group._to_sharded()
