"""Advice to the system on host memory."""

import ctypes
import functools
import mmap
from typing import Any

from torch import Tensor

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
