"""Moving a batch between host and device without waits, in each of which the device's queue would run dry.

What a step decides from labels, masks and positions, it decides from the host's copies of them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fsdp_factory._base.compat.torch_internals import writes_to

_host_copies = WeakTensorKeyDictionary()
"""Only of tensors that were made here. A user could write to their own through `.data`, without a trace."""


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type in ("cpu", "meta") or not (tensor.is_cpu and _is_plain(tensor)):
        return tensor.to(device)
    pinned = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
    return _remember(pinned.to(device, non_blocking=True), pinned)


def to_host(tensor: Tensor) -> Tensor:
    """For reading only. It waits unless the tensor came from this module, and has not changed since."""
    copy, writes = _host_copies.get(tensor, (None, None))
    return copy if copy is not None and writes == writes_to(tensor) else tensor.cpu()


def with_host_copies(batches: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The same batches. Integers that are on the device already are read back, with one wait for all."""
    read = {
        own: _remember(own.clone(), own.to("cpu", non_blocking=True))
        for batch in batches
        for own in batch.values()
        if _is_plain(own) and not (own.is_cpu or own.is_floating_point())
    }
    for device in {own.device for own in read}:
        torch.accelerator.current_stream(device).synchronize()
    return [{name: read.get(own, own) if _is_plain(own) else own for name, own in b.items()} for b in batches]


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.requires_grad


def _remember(on_device: Tensor, on_host: Tensor) -> Tensor:
    if not on_device.is_inference():  # those count no writes
        _host_copies[on_device] = on_host, writes_to(on_device)
    return on_device
