"""Values that travel between stages. Their structure goes by way of the hosts, and their tensors apart."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_factory._base.phases import phase
from fsdp_factory.models.head import DeferredLogits
from fsdp_factory.runtime.transfer import to_device
from ..mesh import Mesh


class Absent(NamedTuple):
    """In place of a tensor whose values nobody needs."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool

    @classmethod
    def of(cls, tensor: "Tensor | Absent") -> Self:
        is_cpu = tensor.is_cpu if isinstance(tensor, Absent) else tensor.device.type == "cpu"
        return cls(tuple(tensor.shape), tensor.dtype, is_cpu)

    def filled(self, device: torch.device) -> Tensor:
        """One number in all places. It is NaN, so that a read shows."""
        value = torch.nan if self.dtype.is_floating_point else 0
        return torch.full((), value, dtype=self.dtype, device="cpu" if self.is_cpu else device).expand(
            self.shape
        )


class Pickled(NamedTuple):
    structure: bytes
    tensors: list[Any]
    """Each once, or `Absent`."""

    @classmethod
    def of(cls, value: object, known: Sequence[object] = ()) -> Self:
        """`known` has objects of which the reader has its own, in the same order."""
        numbers, tensors = {id(own): -1 - turn for turn, own in enumerate(known)}, list[Any]()

        def number(own: object) -> int | None:
            if isinstance(own, Tensor) and id(own) not in numbers:
                numbers[id(own)] = len(tensors)
                is_deferred = isinstance(own, DeferredLogits)
                tensors.append(_without_computing(own) if is_deferred else own)
            return numbers.get(id(own))

        _TensorsApart(buffer := io.BytesIO(), number).dump(value)
        return cls(buffer.getvalue(), tensors)

    def value(self, convert: Callable[[Any], Tensor] = lambda own: own, known: Sequence[object] = ()) -> Any:
        objects = [*map(convert, self.tensors), *reversed(known)]
        return _TensorsRejoined(io.BytesIO(self.structure), objects).load()


def _without_computing(logits: Any) -> Any:
    return Absent.of(logits) if logits.computed is None else logits.computed


class _TensorsApart(pickle.Pickler):
    def __init__(self, file: io.BytesIO, number: Callable[[object], int | None]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._number = number

    def persistent_id(self, obj: object) -> int | None:
        return self._number(obj)


class _TensorsRejoined(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, objects: Sequence[object]) -> None:
        super().__init__(file)
        self._objects = objects

    def persistent_load(self, pid: int) -> object:
        return self._objects[pid]


class Links:
    """To the ranks that have this rank's place in the other stages. One send is under way at a time."""

    def __init__(self, mesh: Mesh) -> None:
        self._device, (self._devices, self._hosts) = mesh.device, mesh.pp_links
        self._under_way: list[tuple[Any, object]] = []
        """With what they keep alive."""

    @phase("send")
    def send(self, value: object, peer: int) -> None:
        message = Pickled.of(value)
        kinds = [(Absent.of(own), own.requires_grad) for own in message.tensors]
        header = torch.frombuffer(bytearray(pickle.dumps((message.structure, kinds))), dtype=torch.uint8)
        self.flush()
        for part in (torch.tensor([len(header)], device="cpu"), header):
            self._under_way.append((dist.isend(part, group=self._hosts.process_group, group_dst=peer), part))
        tensors = [to_device(own.detach(), self._device).contiguous() for own in message.tensors]
        self._under_way += [(work, tensors) for work in self._start(dist.isend, tensors, peer)]

    @phase("receive")
    def receive(self, peer: int) -> Any:
        """Its tensors are leaves, and need a gradient if the sender's did."""
        length = torch.empty(1, dtype=torch.long, device="cpu")
        dist.recv(length, group=self._hosts.process_group, group_src=peer)
        header = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        dist.recv(header, group=self._hosts.process_group, group_src=peer)
        structure, kinds = pickle.loads(header.numpy().tobytes())
        tensors = [torch.empty(own.shape, dtype=own.dtype, device=self._device) for own, _ in kinds]
        for work in self._start(dist.irecv, tensors, peer):
            work.wait()
        pairs = zip(tensors, kinds, strict=True)
        leaves = [(own.cpu() if kind.is_cpu else own).requires_grad_(needs) for own, (kind, needs) in pairs]
        return Pickled(structure, leaves).value()

    def flush(self) -> None:
        while self._under_way:
            self._under_way.pop(0)[0].wait()

    def _start(self, start: Any, tensors: Sequence[Tensor], peer: int) -> list[Any]:
        """As bytes, which every backend takes."""
        group, parts = (
            self._devices.process_group,
            (own.view(-1).view(torch.uint8) for own in tensors if own.numel()),
        )
        transfers = [dist.P2POp(start, own, group=group, group_peer=peer) for own in parts]
        return dist.batch_isend_irecv(transfers) if transfers else []
