"""Values on their way to the kernel, which has no process group and should claim no device."""

import io
import math
import pickle

import cloudpickle
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fsdp_factory._base.errors import PlanError
from fsdp_factory.engine.engine import ParallelEngine
from fsdp_factory.runtime.lockstep import on_all_ranks


class _Pickler(cloudpickle.Pickler):
    """Sets aside the tensors that are sharded, in a graph or on an accelerator."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[Tensor, int] = {}

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, FSDPModule | ParallelEngine):
            raise PlanError(
                "a sharded model cannot leave the ranks. Pull its state_dict(), or use save_pretrained."
            )
        if isinstance(value, Tensor) and (
            isinstance(value, DTensor) or value.grad_fn or not (value.is_cpu or value.is_meta)
        ):
            return self.tensors.setdefault(value, len(self.tensors))
        return None


def pack(value: object, is_wanted: bool = True) -> tuple[bytes, bytes] | None:
    """The tensors, and the rest. Where it `is_wanted` or not, every rank helps to gather."""
    pickler = _Pickler(rest := io.BytesIO())
    pickler.dump(value)
    shapes = [tensor.shape for tensor in pickler.tensors if isinstance(tensor, DTensor)]

    def gather() -> list[Tensor]:
        fulls = (t.full_tensor() if isinstance(t, DTensor) else t for t in pickler.tensors)
        return [_on_host(full, like) for full, like in zip(fulls, pickler.tensors, strict=True) if is_wanted]

    call = f"the gathering of {len(shapes)} sharded tensors ({sum(map(math.prod, shapes)):,} numbers)"
    tensors = on_all_ranks(call)(gather)() if shapes else gather()
    return (pickle.dumps(tensors), rest.getvalue()) if is_wanted else None


def _on_host(full: Tensor, like: Tensor) -> Tensor:
    full = full.detach().cpu()
    return nn.Parameter(full, like.requires_grad) if isinstance(like, nn.Parameter) else full
