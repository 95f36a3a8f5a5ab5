"""A checkpoint's folder. It is whole exactly when its manifest, which is replaced in one step, says so.

Each save writes a state folder of its own, so the one before stays whole until the manifest moves on.
"""

import io
import mmap
import pickle
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, Field, ValidationError
from torch.distributed.tensor import DTensor

from fsdp_factory._base import log
from fsdp_factory._base.compat.torch_internals import map_leaves, tensors_in
from fsdp_factory._base.errors import PlanError, show
from fsdp_factory.config import limits
from fsdp_factory.config.reading import parse_json, read_small
from fsdp_factory.models.hf_files.writer import flush

MANIFEST = "checkpoint.json"
FORMAT, VERSION = "fsdp-factory checkpoint", 2
"""Version 1 is the same, without what `Record` has defaults for, and with one optimizer of sharded state."""

_STATE = r"state-[0-9a-f]{16}"
_INSIDE = r"^([\w-]+/)?\.?\w[\w.-]*$"


class Digest(BaseModel):
    size: int
    crc32: int

    @classmethod
    def of(cls, file: Path) -> "Digest":
        # From the heap, each saving thread's arena would keep it.
        size, crc32, buffer = 0, 0, memoryview(mmap.mmap(-1, 2**20))
        with file.open("rb", buffering=0) as stream:
            while count := stream.readinto(buffer):
                size, crc32 = size + count, zlib.crc32(buffer[:count], crc32)
        return cls(size=size, crc32=crc32)


class Manifest(BaseModel):
    format: Literal["fsdp-factory checkpoint"]
    version: Literal[1, 2]
    saved_at_ns: int
    state: Annotated[str, Field(pattern=f"^{_STATE}$")]
    files: dict[Annotated[str, Field(pattern=_INSIDE)], Digest]


class Damaged(PlanError):
    def __init__(self, folder: Path, fault: str) -> None:
        super().__init__(
            f"the checkpoint at {folder} is damaged: {fault}. Copy it again, or use an earlier one."
        )


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    @classmethod
    def at(cls, folder: Path) -> "Checkpoint":
        try:
            fields = {**parse_json(read_small(folder / MANIFEST, limits.INDEX_BYTES))}
        except (OSError, ValueError, TypeError) as error:
            raise Damaged(folder, f"{MANIFEST} cannot be read ({error})") from None
        if fields.get("format") == FORMAT and fields.get("version", VERSION) not in range(1, VERSION + 1):
            raise PlanError(
                f"the checkpoint at {folder} has format version {show(fields['version'])}, and this "
                f"release reads up to {VERSION}. Upgrade fsdp-factory."
            )
        try:
            return cls(folder, Manifest.model_validate(fields))
        except ValidationError:
            raise Damaged(folder, f"{MANIFEST} is not one that save_checkpoint wrote") from None

    def file(self, name: str) -> Path:
        """Only what the manifest vouches for is ever opened."""
        if name not in self.manifest.files:
            raise Damaged(self.folder, f"{MANIFEST} does not list {name}")
        return self.folder / self.manifest.state / name

    def has_its_sizes(self) -> bool:
        sizes = {self.file(name): digest.size for name, digest in self.manifest.files.items()}
        return all(file.is_file() and file.stat().st_size == size for file, size in sizes.items())

    def verify(self, names: Iterable[str]) -> None:
        for name in names:
            if not (file := self.file(name)).is_file():
                raise Damaged(self.folder, f"{self.manifest.state}/{name} is missing")
            if Digest.of(file) != self.manifest.files[name]:
                raise Damaged(self.folder, f"{self.manifest.state}/{name} is cut off or has changed")


def candidates(path: Path) -> list[Checkpoint]:
    """The checkpoint at `path`, or else those in it, the newest first. Their files are not verified yet."""
    if (path / MANIFEST).exists():
        if inner := next(path.glob(f"*/{MANIFEST}"), None):
            log.warning(
                f"{path} is itself a checkpoint, so those in it, such as {inner.parent.name}, are not tried."
            )
        return [Checkpoint.at(path)]
    if not path.is_dir():
        raise PlanError(f"there is no checkpoint at {path}: it is no folder.")
    found = []
    for manifest in path.glob(f"*/{MANIFEST}"):
        try:
            found.append(Checkpoint.at(manifest.parent))
        except Damaged as error:
            log.warning(f"Passing over it, since {error}")
    if not found:
        was_begun = _states_in(path) or any(map(_states_in, path.iterdir()))
        cause = "A save there did not finish." if was_begun else "Model files go in model_name_or_path."
        raise PlanError(f"{path} is no checkpoint, and holds no whole one. {cause}")
    return sorted(found, key=lambda checkpoint: checkpoint.manifest.saved_at_ns, reverse=True)


def check_destination(folder: Path, keep_last: int | None) -> None:
    if folder.exists() and not folder.is_dir():
        raise PlanError(f"save_checkpoint needs a folder, and {folder} is a file.")
    if (folder / MANIFEST).exists() and not _states_in(folder):
        raise PlanError(
            f"{folder / MANIFEST} is no checkpoint of ours, and would be lost. Pick another folder."
        )
    if keep_last is not None and (type(keep_last) is not int or keep_last < 1):
        raise PlanError(f"keep_last={keep_last!r} must be a whole number of at least 1, or None.")
    if keep_last and not re.search("[0-9]", folder.name):
        raise PlanError(f"keep_last needs numbered folders, such as {folder / 'step-100'}, to know a run by.")


def begin(folder: Path) -> str:
    """Returns the name of a new state folder."""
    folder.mkdir(parents=True, exist_ok=True)
    tidy(folder)
    (folder / (state := f"state-{secrets.token_hex(8)}")).mkdir()
    return state


def commit(state: Path, files: Mapping[str, Digest]) -> None:
    for name, digest in files.items():
        if not (state / name).is_file() or (state / name).stat().st_size != digest.size:
            raise OSError(
                f"rank 0 does not see {state / name}. All ranks must save to one shared file system."
            )
    manifest = Manifest(
        format="fsdp-factory checkpoint",
        version=2,
        saved_at_ns=time.time_ns(),
        state=state.name,
        files=dict(files),
    )
    (draft := state / MANIFEST).write_text(manifest.model_dump_json(indent=1), "utf-8")
    for path in (draft, *{(state / name).parent for name in files}, state.parent, state.parent.parent):
        flush(path)
    draft.replace(state.parent / MANIFEST)
    flush(state.parent)


def tidy(folder: Path) -> None:
    """Removes the states that the manifest does not name: earlier ones, and those of failed saves."""
    with suppress(PlanError):  # what an unreadable manifest meant stays until a new one replaces it
        current = Checkpoint.at(folder).manifest.state if (folder / MANIFEST).exists() else None
        for state in _states_in(folder):
            if state.name != current:
                shutil.rmtree(state, ignore_errors=True)


def prune(newest: Path, keep_last: int, resumed: Checkpoint | None, resumed_at_ns: int) -> None:
    """Among the folders whose names differ from `newest` in their last number alone.

    One that is cut off, or that the run passed over when it resumed, does not count toward `keep_last`.
    """
    before, after = re.split("[0-9]+(?=[^0-9]*$)", newest.name)
    pattern = re.compile(f"{re.escape(before)}[0-9]+{re.escape(after)}")
    others = [
        f
        for f in newest.parent.iterdir()
        if f != newest and pattern.fullmatch(f.name) and not f.is_symlink() and _states_in(f)
    ]
    full, unfinished = [], [folder for folder in others if not (folder / MANIFEST).exists()]
    for folder in others:
        with suppress(PlanError):
            full.append(Checkpoint.at(folder))
    full.sort(key=lambda checkpoint: checkpoint.manifest.saved_at_ns, reverse=True)
    passed_over = range(resumed.manifest.saved_at_ns + 1, resumed_at_ns) if resumed else ()
    kept = 1
    while full and kept < keep_last:
        checkpoint = full.pop(0)
        kept += checkpoint.manifest.saved_at_ns not in passed_over and checkpoint.has_its_sizes()
    for folder in (*unfinished, *(checkpoint.folder for checkpoint in full)):
        (folder / MANIFEST).unlink(missing_ok=True)
        tidy(folder)
        with suppress(OSError):  # the user's own files stay
            folder.rmdir()


def _states_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("state-*") if re.fullmatch(_STATE, path.name)]


def encode(values: dict[str, Any]) -> bytes:
    """Refuses now what could not be loaded later."""
    values = map_leaves(lambda leaf: leaf.item() if isinstance(leaf, np.generic) else leaf, values)
    for name, value in values.items():
        try:
            if any(isinstance(tensor, DTensor) for tensor in tensors_in(value)):
                raise TypeError("it holds a sharded tensor")
            torch.load(io.BytesIO(_dumps(value)), map_location="cpu", weights_only=True)
        except (pickle.PickleError, TypeError, AttributeError) as error:
            raise PlanError(
                f"{name} cannot be saved ({_cause(error)}). Since loading runs no code, it may hold only "
                "tensors, numbers, text, None, and lists, tuples and dicts of those."
            ) from None
    return _dumps(values)


def read_values(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    try:
        return {**torch.load(checkpoint.file(name), map_location="cpu", weights_only=True)}
    except (pickle.PickleError, RuntimeError, EOFError, TypeError) as error:
        raise Damaged(checkpoint.folder, f"{name} cannot be read ({_cause(error)})") from None


def _dumps(value: object) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _cause(error: Exception) -> str:
    """Without torch's advice on how to allow the class."""
    before, found, after = str(error).partition("GLOBAL ")
    return f"it holds a {after.split()[0]}" if found else before.splitlines()[0]
