"""Applying FSDP2, and keeping its state sound between calls."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import Shard
from transformers import PreTrainedModel

from .._compat.torch_internals import clear_unsharded_gradients, put
from ..config.patterns import generalize
from ..devices.selection import DTYPES
from ..errors import PlanError
from ..models.structure import contains, map_parameters
from .layout import Layout
from .mesh import Mesh
from .replicated import ReplicatedParameters
from .units import ROOT


class FullySharded:
    """Shards a model whose parameters are on meta, and allocates the shards without filling them."""

    def __init__(self, model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
        self._layout = layout
        self._units: dict[str, Any] = {name: model.get_submodule(name) for name in layout.units}
        _set_storage_dtypes(model, DTYPES[layout.config.fsdp_plan.param_dtype or "fp32"])
        self._replicated = ReplicatedParameters(model, layout, mesh)
        _shard_units(model, layout, mesh)
        self._set_prefetch()
        _allocate(model, mesh.device, layout.config.fsdp_plan.cpu_offload)
        self._replicated.attach()
        model.forward = self._recovering(model.forward)
        self._first_call = model.register_forward_pre_hook(self._before_first_forward, prepend=True)
        model.register_forward_hook(self._after_forward)

    def reshard(self) -> None:
        for unit in self._units.values():
            unit.reshard()

    def recover(self) -> None:
        """After an error in a pass. Without this, FSDP's next backward is silently wrong."""
        self._units[ROOT].reset_iter_state()
        self._replicated.reset()
        clear_unsharded_gradients(self._units[ROOT])

    @contextmanager
    def backward_follows(self) -> Iterator[None]:
        """Keeps the units around the output layer gathered, since backward starts with them at once."""
        layer = self._layout.head.output_layer or ROOT
        kept = [name for name in self._units if contains(name, layer)]
        for name in kept:
            self._units[name].set_reshard_after_forward(False, recurse=False)
        try:
            yield
        finally:
            for name in kept:
                reshards = self._layout.units[name].reshard_after_forward
                self._units[name].set_reshard_after_forward(reshards, recurse=False)

    def _set_prefetch(self) -> None:
        """Within each list of blocks only: the order of anything else is known only by running it."""
        plan = self._layout.config.fsdp_plan
        lists: dict[str, list[Any]] = {}
        for name, unit in self._units.items():
            lists.setdefault(generalize([name])[0], []).append(unit)
        for units in lists.values():
            for index, unit in enumerate(units):
                unit.set_modules_to_forward_prefetch(units[index + 1 :][: plan.num_to_forward_prefetch])
                # FSDP's default is one ahead, in the order observed. Only a list that is not empty replaces
                # it, and a unit that names itself gathers nothing more.
                if plan.num_to_backward_prefetch == 0:
                    unit.set_modules_to_backward_prefetch([unit])
                elif plan.num_to_backward_prefetch > 1:
                    unit.set_modules_to_backward_prefetch(
                        units[:index][::-1][: plan.num_to_backward_prefetch]
                    )

    def _recovering(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return forward(*args, **kwargs)
            except BaseException:
                self.recover()
                raise

        return run

    def _before_first_forward(self, *_: Any) -> None:
        self._first_call.remove()
        if torch.is_inference_mode_enabled():
            # FSDP keeps the buffers of its first gather for good, and inference tensors cannot be trained.
            with torch.inference_mode(False):
                for unit in self._units.values():
                    unit.unshard()
                    unit.reshard()

    def _after_forward(self, model: nn.Module, *_: Any) -> None:
        # No backward will put the shards back, and an optimizer built on gathered copies trains nothing.
        if not (torch.is_grad_enabled() and model.training):
            self.reshard()


def _set_storage_dtypes(model: nn.Module, compute_dtype: torch.dtype) -> None:
    def stored(parameter: nn.Parameter) -> Tensor:
        if not parameter.is_floating_point():
            return parameter.detach()
        return parameter.detach().to(torch.float32 if parameter.requires_grad else compute_dtype)

    map_parameters(model, stored)


def _shard_units(model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
    plan = layout.config.fsdp_plan
    precision = MixedPrecisionPolicy(
        param_dtype=DTYPES[plan.param_dtype or "fp32"],
        reduce_dtype=DTYPES[plan.reduce_dtype],
        cast_forward_inputs=plan.param_dtype != "fp32",
    )
    offload = CPUOffloadPolicy(pin_memory=mesh.device.type != "cpu") if plan.cpu_offload else OffloadPolicy()
    for name, unit in reversed(layout.units.items()):
        module = model.get_submodule(name)
        original_class: type = type(module)
        shards = {model.get_parameter(n): Shard(layout.placements[n].dim) for n in unit.parameters}
        fully_shard(
            module,
            mesh=mesh.storage,
            reshard_after_forward=unit.reshard_after_forward,
            shard_placement_fn=shards.__getitem__,
            mp_policy=precision,
            offload_policy=offload,
            ignored_params=set(module.parameters()) - shards.keys(),
        )
        # Any factor but 1 needs PREMUL_SUM, or is applied twice when the shard group has one rank.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        module.set_all_reduce_hook(functools.partial(_average, mesh))
        # Ranks may use different parameters, such as experts, and must still send equal buffers.
        module.set_reduce_scatter_unused_params(True, recurse=False)
        if isinstance(module, PreTrainedModel):
            module.__class__ = _under_own_name(original_class)


def _average(mesh: Mesh, summed: Tensor) -> None:
    mesh.average_(summed)
    if summed.device.type != "cpu":
        # The hook runs on another stream than the one that allocated the buffer, and may outlast it.
        summed.record_stream(torch.accelerator.current_stream())


@functools.cache
def _under_own_name(original: type) -> type:
    """transformers goes by class name, to record router logits and to shift labels for instance."""
    namespace = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(original.__name__, (FSDPModule, original), namespace | {"__deepcopy__": _refuse_copy})


def _refuse_copy(*_: Any) -> NoReturn:
    raise PlanError("a sharded model cannot be copied. Call ModelFactory.create again for a second one.")


def _allocate(model: nn.Module, device: torch.device, cpu_offload: bool) -> None:
    buffers = list(model.named_buffers(remove_duplicate=False))
    moved = {id(buffer): buffer.to(device) for _, buffer in buffers}
    model.to_empty(device="cpu" if cpu_offload else device)
    for name, buffer in buffers:
        put(model, name, moved[id(buffer)])
