"""Compiling C++ ops when first needed, into a cache that many processes and hosts may fill at once."""

import ctypes
import hashlib
import importlib.machinery
import importlib.util
import os
import platform
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch.utils import cpp_extension
from torch.utils.cpp_extension import get_default_build_root

from fsdp_factory._base import log
from fsdp_factory._base.compat.torch_internals import parse_schema
from fsdp_factory._base.errors import PlanError
from fsdp_factory.runtime.backends import HOME, SET_UP, toolkit_home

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
        raise PlanError(f"the op {recipe.name} needs CANN ({HOME}) and torch_npu. {SET_UP}.\n{run.stdout}")
    if run.returncode:
        raise RuntimeError(f"the op {recipe.name} failed to compile:\n{shlex.join(command)}\n{run.stdout}")
    if verbose and run.stdout:
        log.info(run.stdout)


NAMESPACE = "fsdp_factory"

Paths = Sequence[str | os.PathLike[str]]

_loaded: dict[str, tuple[str, Any]] = {}
"""By name: the recipe's digest, and what `load` returned."""
_schemas: dict[str, Any] = {}
_lock = threading.RLock()


class OpBuilder(ABC):
    """Subclasses give `sources`. Relative paths start at the file that defines the subclass."""

    requires_cann = False
    """If true, a machine without CANN and torch_npu is refused before the compiler runs."""

    def __init__(self, name: str) -> None:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise PlanError(f"an op builder's name must be letters, digits and underscores, not {name!r}.")
        self.name = name

    @abstractmethod
    def sources(self) -> Paths: ...

    def include_paths(self) -> Paths:
        """Headers there count as sources. Those of torch, torch_npu and CANN are always added."""
        return []

    def cxx_args(self) -> Sequence[str]:
        return [
            "-O2",
            "-fstack-protector-strong",
            "-U_FORTIFY_SOURCE",
            "-D_FORTIFY_SOURCE=2",
            "-fvisibility=hidden",
        ]

    def extra_ldflags(self) -> Sequence[str]:
        return ["-Wl,-z,relro,-z,now,-z,noexecstack"]

    def register_op_proto(self, schemas: str | Iterable[str]) -> None:
        """Defines ops in `torch.ops.fsdp_factory`. Doing so again with the same schema changes nothing."""
        for schema in [schemas] if isinstance(schemas, str) else schemas:
            with _lock:
                _define(schema)

    def load(self, verbose: bool = False) -> Any:
        """Returns the sources' pybind11 module if they have one, and else `torch.ops.fsdp_factory`."""
        recipe = self._recipe()
        with _lock:
            if self.name not in _loaded:
                _loaded[self.name] = recipe.digest, _open(self.name, build(recipe, verbose))
            digest, loaded = _loaded[self.name]
        if digest != recipe.digest:
            raise PlanError(
                f"the op {self.name} was loaded from other sources or flags, and cannot be unloaded. "
                "Restart the process."
            )
        return loaded

    def _recipe(self) -> Recipe:
        sources, own_includes = self._located(self.sources()), self._located(self.include_paths())
        missing = ", ".join(str(path) for path in sources if not path.is_file())
        if missing or not sources:
            raise PlanError(f"the op {self.name} lacks its sources: {missing or 'none are given'}.")
        includes = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
        libraries = {
            folder: ["c10", "torch_cpu", "torch", "torch_python"] for folder in cpp_extension.library_paths()
        }
        versions = [torch.__version__, sys.implementation.cache_tag, platform.machine()]
        torch_npu, home = _torch_npu_folder(), toolkit_home()
        if self.requires_cann:
            _require_ascend(self.name, torch_npu, home)
        if torch_npu:
            includes += [
                f"{torch_npu}/include{inner}"
                for inner in ("", "/third_party/acl/inc", "/third_party/hccl/inc")
            ]
            libraries[f"{torch_npu}/lib"] = ["torch_npu"]
            versions.append(metadata.version("torch_npu"))
        if home and (home / "include").is_dir():
            includes.append(str(home.resolve() / "include"))  # the real folder's name has the version
            libraries[str(home.resolve() / "lib64")] = ["ascendcl"]
        flags = [
            *("-shared", "-fPIC", "-std=c++20", f"-DTORCH_EXTENSION_NAME={self.name}"),
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            *(f"-I{folder}" for folder in own_includes),
            *(f"-isystem{folder}" for folder in includes),
            *self.cxx_args(),
        ]
        links = [
            flag
            for folder, names in libraries.items()
            for flag in (f"-L{folder}", *(f"-l{n}" for n in names))
        ]
        header_folders = [*own_includes, *_header_folders_in(self.cxx_args())]
        return Recipe(self.name, sources, header_folders, flags, [*links, *self.extra_ldflags()], versions)

    def _located(self, paths: Paths) -> list[Path]:
        defined_in = getattr(sys.modules.get(type(self).__module__), "__file__", None)
        base = Path(defined_in).parent if defined_in else Path.cwd()
        return [
            (base / path).resolve() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)
        ]


def _header_folders_in(flags: Sequence[str]) -> list[Path]:
    found = re.findall(r"^-(?:I|isystem|iquote|idirafter)\n?(.+)", "\n".join(flags), re.MULTILINE)
    return [Path(folder).resolve() for folder in found]


def _define(text: str) -> None:
    try:
        schema = parse_schema(text.removeprefix(f"{NAMESPACE}::"))
    except (RuntimeError, IndexError) as error:
        raise PlanError(
            f"{text!r} is no op schema such as 'scale(Tensor x, float by) -> Tensor': {error}"
        ) from None
    name = f"{schema.name}.{schema.overload_name}".rstrip(".")
    if "::" in name:
        raise PlanError(
            f"{text!r} names a namespace, but ops are defined in torch.ops.{NAMESPACE}. Leave it out."
        )
    if name not in _schemas:
        torch.library.define(f"{NAMESPACE}::{name}", text[text.index("(") :])
        _schemas[name] = schema
    elif _schemas[name] != schema:
        raise PlanError(f"the op {name} is already defined as {_schemas[name]}. Choose another name.")


def _torch_npu_folder() -> Path | None:
    spec = importlib.util.find_spec("torch_npu")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    return folder if folder and (folder / "lib").is_dir() else None


def _require_ascend(name: str, torch_npu: Path | None, home: Path | None) -> None:
    if home is None or not (home / "include").is_dir():
        state = "is not set" if home is None else f"is {home}, which has no include folder"
        raise PlanError(f"the op {name} needs CANN, and {HOME} {state}. {SET_UP}.")
    if torch_npu is None:
        raise PlanError(f"the op {name} needs torch_npu. Install fsdp-factory[npu].")


def _open(name: str, library: Path) -> Any:
    torch.ops.load_library(str(library))
    if not hasattr(ctypes.CDLL(str(library)), f"PyInit_{name}"):
        return getattr(torch.ops, NAMESPACE)
    loader = importlib.machinery.ExtensionFileLoader(name, str(library))
    module = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(name, loader, origin=str(library))
    )
    loader.exec_module(module)
    return module
