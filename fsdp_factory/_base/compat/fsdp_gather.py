"""Choosing what FSDP2 gathers for one parameter.

Its own extension needs a tensor subclass for the stored shard, which optimizers and checkpoints would meet,
and a payload of the same size in both passes.
"""

from collections.abc import Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from .torch_internals import fsdp_parameters, parameter_groups


class AllGatherExtension(Protocol):
    gathered: nn.Parameter
    """Takes the shard's place during a pass."""

    def pack(self) -> Sequence[Tensor]:
        """What this rank sends. Each has the shard's shape, unless that is cut on the first dimension."""

    def unpack(self, arrived: Sequence[Tensor]) -> None:
        """Each is flat, and joined along the dimension on which the weight is cut."""

    def release(self) -> None: ...


class ShardHandle:
    def __init__(self, unit: Any, parameter: Any) -> None:
        self._unit, self._parameter = unit, parameter

    @classmethod
    def all_of(cls, unit: nn.Module) -> list[Self]:
        """In the order in which FSDP has them packed."""
        return [cls(unit, parameter) for parameter in fsdp_parameters(unit)]

    @property
    def stored(self) -> nn.Parameter:
        return self._parameter.sharded_param

    def padded(self) -> Tensor:
        """The shard as it is now, padded with zeros to the size of the first rank's."""
        return self._parameter._sharded_param_data.view(self._parameter.padded_sharded_param_size)

    def stays_gathered(self) -> bool:
        """Whether one gather may have to serve both passes."""
        (group,) = parameter_groups(self._unit)
        return not (group._reshard_after_forward and group.reshard_after_backward)

    def send_with(self, extension: AllGatherExtension) -> None:
        self._parameter.__class__, self._parameter.extension = _WithExtension, extension


class _WithExtension(FSDPParam):
    extension: AllGatherExtension

    def init_dtype_attrs(self, mp_policy: MixedPrecisionPolicy) -> None:
        super().init_dtype_attrs(mp_policy)
        self.param_dtype = None  # or FSDP would cast the shard itself, and never ask for inputs

    @property
    def all_gather_inputs(self) -> list[Tensor]:
        return [part.contiguous().view(-1) for part in self.extension.pack()]

    @property
    def all_gather_output_layouts(self) -> Any:
        """From torch 2.16, FSDP asks for one for each part."""
        return super().all_gather_output_layouts * len(self.all_gather_outputs)  # type: ignore[misc]

    def init_all_gather_outputs(self, *sizes: Any, **options: Any) -> None:
        self.all_gather_outputs = []
        with torch.inference_mode(False):
            super().init_all_gather_outputs(*sizes, **options)

    def init_unsharded_param(self) -> None:
        self.extension.unpack(self.all_gather_outputs)
        self._unsharded_param = self.extension.gathered

    def free_unsharded_param(self) -> None:
        self.extension.release()
        self.all_gather_outputs = []
