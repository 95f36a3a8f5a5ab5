"""Holding what recomputation keeps in pinned host memory. The copies run on a stream of their own."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def offloader_for(device: torch.device) -> "Offloader | None":
    return None if device.type == "cpu" else Offloader(device)


class Offloader:
    def __init__(self, device: torch.device) -> None:
        self.device, self.module = device, torch.get_device_module(device)
        self.stream = self.module.Stream()
        self._latest: Callable[[], OffloadedCall | None] = lambda: None

    def new_call(self) -> "OffloadedCall":
        call = OffloadedCall(self, self._latest)
        self._latest = weakref.ref(call)
        return call


class OffloadedCall:
    """The tensors of one block's forward. They come back while the block after it runs its backward."""

    def __init__(self, offloader: Offloader, previous: Callable[[], "OffloadedCall | None"]) -> None:
        self._offloader, self._previous = offloader, previous
        self._on_host: list[Tensor] = []
        self._fetched: dict[int, Tensor] = {}
        self._arrival: Any = None

    def __call__(self, tensor: Tensor) -> Callable[[], Tensor]:
        own, index = self._offloader, len(self._on_host)
        if tensor.device != own.device or not tensor.numel():
            return lambda: tensor
        self._on_host.append(torch.empty_like(tensor, device="cpu", pin_memory=True))
        own.stream.wait_stream(torch.accelerator.current_stream())
        with own.module.stream(own.stream):
            self._on_host[index].copy_(tensor.detach(), non_blocking=True)
        tensor.record_stream(own.stream)
        return lambda: self._take(index)

    def fetch(self) -> None:
        if self._arrival is None:
            own = self._offloader
            with own.module.stream(own.stream):
                self._fetched = dict(enumerate(t.to(own.device, non_blocking=True) for t in self._on_host))
            self._arrival = own.stream.record_event()

    def _take(self, index: int) -> Tensor:
        if self._arrival is not None and index not in self._fetched:  # a second backward of one graph
            self._arrival = None
        self.fetch()
        if previous := self._previous():
            previous.fetch()
        stream, tensor = torch.accelerator.current_stream(), self._fetched.pop(index)
        stream.wait_event(self._arrival)
        tensor.record_stream(stream)
        return tensor
