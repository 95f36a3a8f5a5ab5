"""Private names of torch."""

import operator
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Variable
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.utils import _pytree

parse_schema = torch._C.parse_schema
LAST_RATES_KEY = "_last_lr"
"""In a scheduler's state."""


class DispatchingTensor(Tensor):
    """Has no storage. Its subclass's `__torch_dispatch__` gives it values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def put(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Puts a tensor in the place of a parameter, a buffer or a plain attribute, running no hook."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    places: tuple[Any, ...] = (module._parameters, module._buffers, vars(module))
    next(place for place in places if leaf in place)[leaf] = tensor


def leaves_in(value: object) -> list[Any]:
    return _pytree.tree_leaves(value)


def tensors_in(value: object) -> Iterator[Tensor]:
    return (leaf for leaf in leaves_in(value) if isinstance(leaf, Tensor))


def map_tensors(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    return map_leaves(lambda leaf: convert(leaf) if isinstance(leaf, Tensor) else leaf, value)


def map_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    """Returns `value` itself if nothing in it changes."""
    leaves, structure = _pytree.tree_flatten(value)
    converted = [convert(leaf) for leaf in leaves]
    return (
        value if all(map(operator.is_, leaves, converted)) else _pytree.tree_unflatten(converted, structure)
    )


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def writes_to(tensor: Tensor) -> int:
    """How often the tensor was changed in place."""
    return tensor._version


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Runs the callback when the backward pass now under way ends."""
    Variable._execution_engine.queue_callback(callback)


def multiply_all_(tensors: Sequence[Tensor], factor: Tensor | float) -> None:
    for device in {tensor.device for tensor in tensors}:
        # Given a tensor, an NPU launches once for each of them, which costs more than this one wait.
        own: Any = factor.to(device) if isinstance(factor, Tensor) and device.type != "npu" else float(factor)
        torch._foreach_mul_([tensor for tensor in tensors if tensor.device == device], own)


def hccl_communicator(group: dist.ProcessGroup) -> str:
    """The name by which Ascend's fused collectives know a group."""
    backend: Any = group._get_backend(torch.device("npu"))
    return backend.get_hccl_comm_name(dist.get_rank())


def collectives_issued() -> dict[tuple[str, tuple[int, ...]], int | None]:
    """For each of this rank's groups, by name and members. None if its backend does not count."""

    def count(group: Any) -> int | None:
        try:
            backends = set(map(group._get_backend, group._device_types))  # gloo's one serves two types
            return sum(backend._get_sequence_number_for_group() for backend in backends)
        except RuntimeError:
            return None

    groups = list(dist.distributed_c10d._world.pg_map)
    return {(group.group_name, tuple(dist.get_process_group_ranks(group))): count(group) for group in groups}


def new_store_connection() -> dist.Store:
    store: Any = dist.distributed_c10d._get_default_store()
    return store.clone()


def timeout_of(group: Any) -> timedelta:
    """What it was made with, or last given. torch's default if its backend does not tell."""
    try:
        return group._get_backend(group._device_types[-1]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return dist.default_pg_timeout


def groups_made() -> int:
    """On all ranks. It names the next group, so ranks that disagree could never make another."""
    return dist.distributed_c10d._world.group_count


def forget_sharding(module: nn.Module) -> None:
    """torch keeps a table of the modules that `fully_shard` has had, and refuses them a second time."""
    _module_state_mapping.pop(module, None)


def has_run(root: Any) -> bool:
    return root._get_fsdp_state()._is_root is not None


def backward_is_open(root: Any) -> bool:
    """Whether FSDP has seen a backward begin and not end."""
    return root._get_fsdp_state()._state_ctx.post_backward_final_callback_queued


def reshard_every_parameter(root: nn.Module) -> None:
    """An interrupt can leave some of a unit's parameters gathered while the unit counts as sharded."""
    for module in root.modules():
        for parameter in fsdp_parameters(module):
            parameter.to_sharded()


def show_gathered(unit: nn.Module, is_shown: bool) -> None:
    """Whether the modules hold what is gathered, or the shards. Nothing is freed."""
    for own in fsdp_parameters(unit):
        if own.sharded_state.name == "UNSHARDED":
            own._unsharded_param.requires_grad_(own.sharded_param.requires_grad)
            own._setattr_on_modules(own._unsharded_param if is_shown else own.sharded_param)


def clear_unsharded_gradients(root: nn.Module) -> None:
    """Drops what an interrupted backward left on FSDP's gathered parameters; `reset_iter_state` keeps it."""
    for parameter in gathered_parameters(root):
        parameter.grad = None


def gathered_parameters(root: nn.Module) -> list[nn.Parameter]:
    """What FSDP puts in the place of the shards. It makes each at the first gather, and keeps it."""
    parameters = (parameter for module in root.modules() for parameter in fsdp_parameters(module))
    return [parameter._unsharded_param for parameter in parameters if hasattr(parameter, "_unsharded_param")]


def gather_as_plain_tensors(unit: nn.Module) -> None:
    """Keeps the shards DTensors on the full mesh, but has the unit compute with plain tensors."""
    for parameter in fsdp_parameters(unit):
        parameter._unsharded_dtensor_spec, parameter.is_dtensor = None, False


def parameter_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def fsdp_parameters(module: nn.Module) -> list[Any]:
    groups = parameter_groups(module) if isinstance(module, FSDPModule) else ()
    return [parameter for group in groups for parameter in group.fsdp_params]
