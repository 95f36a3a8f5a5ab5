"""This rank's chunks of the model's tensors, and all-gathering the full ones."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_factory._base.boxes import Box, full_box
from fsdp_factory._base.errors import PlanError, did_you_mean
from fsdp_factory.models.hf_files.keymap import Destination, copy_chunks
from fsdp_factory.models.structure import first_names, parameter_aliases, tensor_at, unrounded_meta
from fsdp_factory.models.weights import fill_from_first_rank
from fsdp_factory.runtime.ranks import together
from ..layout import Layout
from ..mesh import Mesh
from ..placement import Placement
from ..quantized import Quantizing
from .gathering import all_gather_full
from .tensor import Uneven


def local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Shards:
    """Holds the stored parameters themselves, so it does not matter what is gathered at the moment."""

    def __init__(self, model: nn.Module, layout: Layout, mesh: Mesh) -> None:
        self._model, self._mesh, self._layout = model, mesh, layout
        self._placements = {name: layout.stored(name) for name in layout.placements}
        self.parameters = dict(model.named_parameters())
        self._chunks = {name: placement.chunks(mesh.rank) for name, placement in self._placements.items()}
        self._first_name = first_names(parameter_aliases(model))
        model.register_load_state_dict_pre_hook(self.shard_full_tensors)

    def destinations(self, as_stored: bool = False) -> dict[str, Destination]:
        """They take values, unless `as_stored` has quantized weights take their bytes."""
        of_parameter = self.chunks if as_stored else self.destination
        destinations: dict[str, Destination] = {
            name: [(full_box(buffer.shape), buffer)]
            for name, buffer in self._model.named_buffers(remove_duplicate=False)
        }
        return destinations | {name: of_parameter(name, tensor) for name, tensor in self.parameters.items()}

    def destination(self, name: str, tensor: Tensor) -> Destination:
        weight = self._layout.quantized.get(name)
        return Quantizing(weight, self.chunks(name, tensor)) if weight else self.chunks(name, tensor)

    def chunks(self, name: str, tensor: Tensor, first_copies: bool = False) -> list[tuple[Box, Tensor]]:
        """Of a parameter, or of a tensor that is sharded as it is. First copies hold each element once."""
        held = local(tensor).detach()
        wanted = (chunk for chunk in self._chunks[name] if chunk.is_first_copy or not first_copies)
        return [(chunk.in_full, held[chunk.in_local]) for chunk in wanted]

    def shape(self, name: str) -> tuple[int, ...]:
        return self._placements[name].shape

    def pp_ranks(self, name: str) -> tuple[int, ...]:
        return self._placements[name].pp_ranks

    def keeper_of(self, buffer: str) -> int:
        """The PP rank whose value counts. All have it, but only the stage that runs its module updates it."""
        pipeline = self._layout.pipeline
        return min(pipeline.stages_of(buffer), default=0) % pipeline.ranks if pipeline else 0

    def broadcast_buffers(self, names: Sequence[str]) -> None:
        """From the PP rank that keeps each to the others."""
        for keeper, kept in groupby(sorted(names, key=self.keeper_of), self.keeper_of):
            buffers = [tensor_at(self._model, name).detach() for name in kept]
            parts = [own.reshape(-1).view(torch.uint8) for own in buffers]
            dist.broadcast(sent := torch.cat(parts), group=self._mesh.pp.process_group, group_src=keeper)
            if keeper != self._mesh.pp_rank:
                for buffer, part in zip(buffers, sent.split(list(map(len, parts))), strict=True):
                    buffer.copy_(part.clone().view(buffer.dtype).view(buffer.shape))

    def gradients(self) -> list[Tensor]:
        return [local(parameter.grad) for parameter in self.parameters.values() if parameter.grad is not None]

    def gradient_chunks(self) -> tuple[list[Tensor], list[Tensor]]:
        """Those that hold each element of the full gradient once over all ranks, and the further copies."""
        first, further = list[Tensor](), list[Tensor]()
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                for chunk in self._chunks[name]:
                    values = local(parameter.grad).detach()[chunk.in_local]
                    (first if chunk.is_first_copy else further).append(values)
        return first, further

    def full_tensor(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """A copy of a parameter or buffer."""
        if self._is_buffer(name):
            own, pp = tensor_at(self._model, name).to(dtype=dtype, copy=True), self._mesh.pp
            return pp.all_gather(own[None], 0)[self.keeper_of(name)].clone() if pp.size > 1 else own
        held = local(self.parameters[name := self._resolve(name)]).detach()
        if weight := self._layout.quantized.get(name):
            return weight.values(self._gather(held, weight.stored), dtype or self._layout.compute_dtype)
        return self._gather(held.to(dtype=dtype), self._placements[name])

    def full_gradient(self, name: str) -> Tensor | None:
        name = self._resolve(name)
        grad = self.parameters[name].grad
        return None if grad is None else self._gather(local(grad).detach(), self._placements[name])

    def set_full_tensor(self, name: str, tensor: Tensor) -> None:
        """Of a parameter or buffer. Rank 0's values count, so that replicas cannot come apart."""
        chunks: Destination
        with together(self._mesh.device):
            if self._is_buffer(name):
                buffer = tensor_at(self._model, name)
                shape, dtype, chunks = tuple(buffer.shape), buffer.dtype, [(full_box(buffer.shape), buffer)]
            else:
                parameter = self.parameters[name := self._resolve(name)]
                like, chunks = unrounded_meta(parameter), self.destination(name, parameter)
                shape, dtype = tuple(like.shape), like.dtype
            _require_shape(name, shape, tensor)
        full = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        fill_from_first_rank({name: full.detach().to(dtype, copy=True)}, {name: chunks}, self._mesh.device)

    def shard_full_tensors(
        self, model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *_: Any
    ) -> None:
        """A pre-hook that lets `load_state_dict` take the state of an unsharded model."""
        if metadata.get("assign_to_params_buffers"):
            raise PlanError("load_state_dict(assign=True) would replace the shards. Leave assign out.")
        for alias, name in self._first_name.items():
            given = state.get(prefix + alias)
            is_uneven = isinstance(given, DTensor) and isinstance(given.placements[-1], Uneven)
            if (
                given is not None
                and is_uneven
                and given.is_floating_point()
                and local(given).shape == given.shape
            ):
                given = local(given)  # PEFT slices by placements, and finds nothing to slice in `Uneven`
            if given is not None and not isinstance(given, DTensor):
                _require_shape(alias, self._layout.placements[name].shape, given)
                state[prefix + alias] = torch.empty_like(self.parameters[name])
                copy_chunks(self.destination(name, state[prefix + alias]), given)

    def _is_buffer(self, name: str) -> bool:
        buffers = self._model.named_buffers(remove_duplicate=False)
        return name not in self._first_name and name in dict(buffers)

    def _resolve(self, name: str) -> str:
        if name not in self._first_name:
            raise PlanError(f"the model has no parameter {name!r}. {did_you_mean(name, self._first_name)}")
        return self._first_name[name]

    def _gather(self, held: Tensor, placement: Placement) -> Tensor:
        groups = self._mesh.shard_group(placement.grid), self._mesh.model_parallel_group(placement.grid)
        return all_gather_full(held.to(self._mesh.device, copy=placement.is_whole), placement, *groups)


def _require_shape(name: str, shape: tuple[int, ...], given: object) -> None:
    if not isinstance(given, Tensor) or given.shape != shape:
        found = list(given.shape) if isinstance(given, Tensor) else f"a {type(given).__name__}"
        raise PlanError(f"{name} needs the shape {list(shape)}, not {found}.")
