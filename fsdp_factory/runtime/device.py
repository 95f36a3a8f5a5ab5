"""Which device and collective library this process uses, and advice to the system on host memory."""

import ctypes
import functools
import mmap
import os
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_factory._base import log
from fsdp_factory._base.compat.torch_backports import cpu_has_bf16
from fsdp_factory._base.errors import PlanError
from .backends import BACKENDS

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


_is_cpu_chosen = False


def device_type() -> str:
    """The accelerator, if there is one and an existing process group can serve it; else the CPU."""
    kind = _accelerator()
    if kind is None or (dist.is_initialized() and BACKENDS[kind] not in dist.get_backend_config()):
        return "cpu"
    return kind


def _accelerator() -> str | None:
    # Without check_available, an installed torch_npu answers "npu" on a machine that has none.
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator and accelerator.type in BACKENDS else None


def choose_cpu() -> torch.device:
    """For ranks that the user has asked for there, and that need no warning of it."""
    global _is_cpu_chosen
    _is_cpu_chosen = True
    return torch.device("cpu")


def claim_device() -> torch.device:
    """Makes this rank's device the current one."""
    kind = device_type()
    if kind == "cpu":
        if not _is_cpu_chosen:
            _warn_of_idle_accelerator()
        return torch.device("cpu")
    count = torch.accelerator.device_count()
    index = int(os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index()))
    if count == 1 and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == 1:
        index = 0  # a scheduler that shows each rank only its own device
    if index >= count:
        raise PlanError(f"LOCAL_RANK={index}, but this host has {count} {kind} devices. Start fewer ranks.")
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def _warn_of_idle_accelerator() -> None:
    if kind := _accelerator():
        log.warning_once(
            f"The CPU is used, though this host has {kind} devices: the process group that was already "
            f"started is {dist.get_backend()}. Start it with {BACKENDS[kind]!r}, or start none."
        )
    elif hasattr(torch, "npu"):
        log.warning_once(
            "torch_npu sees no NPU, so the CPU is used. Check npu-smi and ASCEND_RT_VISIBLE_DEVICES."
        )


def warn_of_slow_dtype(device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cpu" and dtype == torch.bfloat16 and not cpu_has_bf16():
        log.warning(
            "param_dtype='bf16', but this processor has no bf16 instructions, so matmuls may take "
            "many times as long as in fp32. Use param_dtype='fp32'."
        )


def free_memory(device: torch.device) -> int:
    """Bytes that this rank could still allocate."""
    if device.type == "cpu":
        return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    module = torch.get_device_module(device)
    return module.mem_get_info()[0] + module.memory_reserved() - module.memory_allocated()


_HUGE_PAGE = 2**21


def prefer_huge_pages(tensor: Tensor) -> None:
    """Loading into fresh memory is bound by page faults, and huge pages take 512 times fewer. Only advice."""
    if tensor.device.type != "cpu" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    storage = tensor.untyped_storage()
    # Whole pages inside the tensor only, so that no memory is committed beyond it.
    start = -(-storage.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    stop = (storage.data_ptr() + storage.nbytes()) // _HUGE_PAGE * _HUGE_PAGE
    if start < stop:
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_HUGEPAGE)


def return_free_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB for the process, and most tensors are smaller."""
    if hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None)
