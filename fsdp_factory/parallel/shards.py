"""This rank's pieces of the model's tensors, and the way back to whole ones."""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..boxes import shape_of, whole
from ..checkpoint.read import Destination
from ..errors import PlanError, did_you_mean
from ..models.structure import parameter_aliases, tensor_at
from .layout import Layout
from .mesh import Mesh
from .placement import Placement


def local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Shards:
    """Holds the stored parameters themselves, so it does not matter what is gathered at the moment."""

    def __init__(self, model: nn.Module, layout: Layout, mesh: Mesh) -> None:
        self._model, self._mesh, self._placements = model, mesh, layout.placements
        self.parameters = dict(model.named_parameters())
        self._first_name = {alias: name for name, tied in parameter_aliases(model).items() for alias in tied}

    def destinations(self) -> dict[str, Destination]:
        destinations: dict[str, Destination] = {
            name: [(whole(buffer.shape), buffer)]
            for name, buffer in self._model.named_buffers(remove_duplicate=False)
        }
        for name, parameter in self.parameters.items():
            pieces = self._placements[name].pieces(self._mesh.rank)
            held = local(parameter).detach()
            destinations[name] = [(piece.in_whole, held[piece.in_local]) for piece in pieces]
        return destinations

    def gradients(self, each_element_once: bool = False) -> list[Tensor]:
        """This rank's. With `each_element_once`, only those for which it answers among their holders."""
        return [
            local(parameter.grad)
            for name, parameter in self.parameters.items()
            if parameter.grad is not None
            and (not each_element_once or self._placements[name].is_first_holder(self._mesh.rank))
        ]

    def whole(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """A copy of a parameter or buffer."""
        if name not in self._first_name and name in dict(self._model.named_buffers(remove_duplicate=False)):
            return tensor_at(self._model, name).to(dtype=dtype, copy=True)
        name = self._resolve(name)
        return self._gather(local(self.parameters[name]).detach().to(dtype=dtype), self._placements[name])

    def whole_gradient(self, name: str) -> Tensor | None:
        name = self._resolve(name)
        grad = self.parameters[name].grad
        return None if grad is None else self._gather(local(grad), self._placements[name])

    def _resolve(self, name: str) -> str:
        if name not in self._first_name:
            raise PlanError(f"the model has no parameter {name!r}. {did_you_mean(name, self._first_name)}")
        return self._first_name[name]

    def _gather(self, held: Tensor, placement: Placement) -> Tensor:
        device = self._mesh.device
        if placement.shards == 1:
            return held.to(device, copy=True)
        pieces = [placement.pieces(rank) for rank in range(placement.shards)]
        sizes = [[math.prod(shape_of(piece.in_whole)) for piece in own] for own in pieces]
        position = self._mesh.rank % placement.shards
        sent = torch.zeros(max(map(sum, sizes)), dtype=held.dtype, device=device)
        for piece, slot in zip(pieces[position], _slots(sent, sizes[position]), strict=True):
            slot.view(shape_of(piece.in_local)).copy_(held[piece.in_local])
        received = sent.new_empty(placement.shards * len(sent))
        dist.all_gather_single(received, sent, group=self._mesh.storage.get_group("fsdp"))
        result = sent.new_empty(placement.shape)
        for own, own_sizes, row in zip(pieces, sizes, received.view(placement.shards, -1), strict=True):
            for piece, slot in zip(own, _slots(row, own_sizes), strict=True):
                result[piece.in_whole] = slot.view(shape_of(piece.in_whole))
        return result


def _slots(flat: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    return flat[: sum(sizes)].split(sizes) if sizes else ()
