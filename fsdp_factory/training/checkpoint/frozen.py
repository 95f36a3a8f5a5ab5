"""The frozen weights that a checkpoint can leave out, since the model's source still has them."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch.distributed import ReduceOp

from fsdp_factory._base.compat.torch_dtensor import local_of
from fsdp_factory._base.compat.torch_internals import writes_to
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.adapters.wrappers import bare_names, find_wrappers
from fsdp_factory.models.hf_files.files import Stored
from fsdp_factory.models.hf_files.keymap import KeyMap, read_tensor
from fsdp_factory.models.hf_files.source import SourceFiles
from fsdp_factory.models.origin import origin_of
from fsdp_factory.models.structure import parameter_aliases
from fsdp_factory.parallel.fsdp.shards import Shards
from fsdp_factory.parallel.mesh import Mesh
from fsdp_factory.runtime.ranks import from_first_rank, together


class FrozenWeights:
    """It compares values, since a weight may have been written to, or have trained before it was frozen."""

    def __init__(self, model: Any, keymap: KeyMap, shards: Shards, mesh: Mesh) -> None:
        self._model, self._keymap, self._shards, self._mesh = model, keymap, shards, mesh
        self._verified: dict[str, tuple[int, int]] = {}
        """The shards that equalled the source, with their count of writes then."""
        self._of_files: object = None
        self._fingerprints: dict[frozenset[str], str] = {}
        self._as_loaded = {name: _state_of(own) for name, own in shards.parameters.items()}

    def note_changes(self) -> None:
        """Under an adapter, whose file must hold the base weights that have changed since loading."""
        if not (self._files.folder and find_wrappers(self._model)):
            return
        in_bare = bare_names(self._model)
        names = [name for name in self._shards.parameters if name in in_bare]
        flags = [_state_of(self._shards.parameters[name]) != self._as_loaded[name] for name in names]
        flags.append(any(flags) and not self._files.open())
        *flags, is_gone = self._mesh.hosts.all_reduce_(torch.tensor(flags, device="cpu").int()).tolist()
        if (written := {name for name, flag in zip(names, flags, strict=True) if flag}) and not is_gone:
            changed = written.difference(self.in_source(written))
            origin_of(self._model).beyond_source.update(map(in_bare.__getitem__, changed))

    def in_source(self, among: Iterable[str]) -> list[str]:
        """The same on all ranks."""
        names = sorted(among)
        with together(self._mesh.device):
            flags = torch.tensor(self._compare(names), dtype=torch.int32, device=self._mesh.device)
        flags = self._mesh.world.all_reduce_(flags, ReduceOp.MIN) if names else flags
        return [name for name, flag in zip(names, flags.tolist(), strict=True) if flag]

    def fingerprint(self, names: Collection[str]) -> str:
        """Of the source's tensors for those weights, as rank 0 has them."""
        with together(self._mesh.device):
            self._follow_files()
            self._files.is_needed = True
            if (key := frozenset(names)) not in self._fingerprints and self._mesh.rank == 0:
                self._fingerprints[key] = fingerprint(self._files, self._model, self._keymap, names)
        return from_first_rank(self._fingerprints.get(key))

    def restore(self, names: Collection[str]) -> None:
        changed = [name for name, is_same in zip(names, self._compare(names), strict=True) if not is_same]
        stored, sources = self._files.open(), names_in_source(self._model, self._keymap)
        for name in changed:
            read_tensor(
                self._shards.destination(name, self._shards.parameters[name]),
                sources[name],
                self._keymap,
                stored,
            )

    @property
    def _files(self) -> SourceFiles:
        return origin_of(self._model).files

    def _follow_files(self) -> None:
        if (state := self._files.state()) != self._of_files:
            self._verified, self._fingerprints, self._of_files = {}, {}, state

    def _compare(self, names: Iterable[str]) -> list[bool]:
        self._follow_files()
        stored, sources = self._files.open(), names_in_source(self._model, self._keymap)
        return [name in sources and self._equals(name, sources[name], stored) for name in names]

    def _equals(self, name: str, source: str, stored: Mapping[str, Stored]) -> bool:
        parameter = self._shards.parameters[name]
        if self._verified.get(name) != (state := _state_of(parameter)):
            if not _fits(self._keymap, source, stored):
                return False
            read_tensor(
                self._shards.destination(name, fresh := torch.empty_like(parameter)),
                source,
                self._keymap,
                stored,
            )
            if not local_of(fresh).equal(local_of(parameter)):
                return False
            self._verified[name] = state
        return True


def _state_of(parameter: Any) -> tuple[int, int]:
    return id(shard := local_of(parameter)), writes_to(shard)


def names_in_source(model: Any, keymap: KeyMap) -> dict[str, str]:
    """By parameter, its name in the `keymap`, which may be that of a weight that it is tied to."""
    shapes, in_bare = keymap.shapes(), bare_names(model)
    return {
        name: in_bare[alias]
        for name, tied in parameter_aliases(model).items()
        for alias in reversed(tied)
        if in_bare.get(alias) in shapes
    }


def fingerprint(files: SourceFiles, model: Any, keymap: KeyMap, names: Collection[str]) -> str:
    sources = names_in_source(model, keymap)
    return files.fingerprint(
        key for name in names if name in sources for key in keymap.keys_of(sources[name])
    )


def refusal(folder: object, recorded: str, files: SourceFiles, fix: str) -> PlanError:
    where = (
        f"{files.folder} has others, or can no longer be read"
        if files.folder
        else "this model has no such files"
    )
    return PlanError(
        f"the checkpoint at {folder} leaves its frozen weights to {recorded}, and {where}. {fix}"
    )


def _fits(keymap: KeyMap, name: str, stored: Mapping[str, Stored]) -> bool:
    if name in keymap.assembled:
        return all(
            own.key in stored and stored[own.key].shape == own.shape for own in keymap.assembled[name].parts
        )
    return stored.keys() >= set(keymap.keys_of(name))
