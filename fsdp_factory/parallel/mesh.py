"""The ranks as a mesh, and the one rule for gradients."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..config.sizes import Sizes


class Mesh:
    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self.device = device
        self.rank = dist.get_rank()
        self.dp_size, self.dp_rank = sizes.dp, self.rank
        axes = {"replica": sizes.replicas} if sizes.replicas > 1 else {}
        axes["fsdp"] = sizes.fsdp
        self.storage: DeviceMesh = init_device_mesh(
            device.type, tuple(axes.values()), mesh_dim_names=tuple(axes)
        )

    def sum_over_data_ranks(self, tensor: Tensor) -> Tensor:
        total = tensor.detach().clone()
        dist.all_reduce(total)
        return total

    def average_(self, summed_gradients: Tensor) -> None:
        """Collectives only ever sum, since HCCL can do no more. This is the one place that divides."""
        if self.dp_size > 1:
            summed_gradients.div_(self.dp_size)
