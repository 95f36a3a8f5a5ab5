"""A cache of compiled libraries that any number of processes and hosts may fill at once.

A library is built in a private folder and renamed into place, so it is either whole or absent. The lock only
saves work. It dies with its owner, unlike the lock file of torch's `cpp_extension.load`.
"""

import hashlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import FileLock
from torch.utils.cpp_extension import get_default_build_root

from fsdp_factory._base import log
from fsdp_factory._base.errors import PlanError
from fsdp_factory.runtime import cann

_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
_MISSING_ASCEND_HEADER = re.compile(r"(acl|aclnn\w*|hccl|torch_npu)/\S+\.h\W+(No such file|file not found)")


@dataclass(frozen=True)
class Recipe:
    name: str
    sources: Sequence[Path]
    header_folders: Sequence[Path]
    flags: Sequence[str]
    link_flags: Sequence[str]
    versions: Sequence[str]
    """Of all else that the library depends on."""

    @cached_property
    def digest(self) -> str:
        contents = [hashlib.sha256(content).hexdigest() for content in self._contents()]
        return hashlib.sha256(
            repr((contents, self.flags, self.link_flags, self.versions)).encode()
        ).hexdigest()[:16]

    def _contents(self) -> Iterator[bytes]:
        """Of the sources, and of the headers that they include from beside them or from `header_folders`."""
        files = list(self.sources)
        for file in files:
            yield (content := file.read_bytes())
            for header in map(os.fsdecode, _INCLUDE.findall(content)):
                candidates = ((folder / header).resolve() for folder in (file.parent, *self.header_folders))
                files += [path for path in candidates if path.is_file() and path not in files]


def build(recipe: Recipe, verbose: bool) -> Path:
    """Returns the library. One that is in the cache needs no compiler, and no right to write."""
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    library = root / "fsdp_factory" / f"{recipe.name}-{recipe.digest}" / f"{recipe.name}.so"
    if library.exists():
        return library
    compiler = _compiler(recipe.name)
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if library.exists():
            return library
        # Under the lock, this host's folders are those of dead builds. Other hosts may not share the lock.
        prefix = f"building-on-{socket.gethostname()}@"
        for abandoned in (path for path in library.parent.iterdir() if path.name.startswith(prefix)):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(
            prefix=prefix, dir=library.parent, ignore_cleanup_errors=True
        ) as folder:
            _compile(recipe, compiler, built := Path(folder, library.name), verbose)
            with built.open("rb") as stream:
                os.fsync(stream.fileno())
            built.replace(library)
    return library


def _compiler(name: str) -> list[str]:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(compiler[0]):
        raise PlanError(
            f"the op {name} needs a C++ compiler, and {compiler[0]} was not found. Install g++, or set CXX."
        )
    return compiler


def _compile(recipe: Recipe, compiler: list[str], output: Path, verbose: bool) -> None:
    command = [*compiler, *recipe.flags, *map(str, recipe.sources), "-o", str(output), *recipe.link_flags]
    log.info(f"Compiling the op {recipe.name}" + (f": {shlex.join(command)}" if verbose else "."))
    run = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if run.returncode and _MISSING_ASCEND_HEADER.search(run.stdout):
        raise PlanError(
            f"the op {recipe.name} needs CANN ({cann.HOME}) and torch_npu. {cann.SET_UP}.\n{run.stdout}"
        )
    if run.returncode:
        raise RuntimeError(f"the op {recipe.name} failed to compile:\n{shlex.join(command)}\n{run.stdout}")
    if verbose and run.stdout:
        log.info(run.stdout)
