"""What all ranks must have alike before they build one model. Each check is a collective."""

import functools
import json
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pydantic import BaseModel

from fsdp_factory._base.compat.hf_models import ORIGIN_KEY
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.models.adapters.wrappers import inner_model, is_peft_model
from fsdp_factory.models.hf_files.files import open_weights
from fsdp_factory.models.hf_files.source import digests
from fsdp_factory.runtime.ranks import from_all_ranks, require_agreement, together

_OWN_TO_EACH_HOST = {"model_name_or_path", "model_revision", "cache_dir", "hf_hub_token", "peft_config"}
"""What they lead to is compared in their place."""
_INCIDENTAL = {ORIGIN_KEY, "transformers_version", "base_model_name_or_path", "revision"}


def require_same_versions() -> None:
    libraries = filter(None, map(sys.modules.get, ("torch", "transformers", "torch_npu")))
    found = {library.__name__: str(getattr(library, "__version__", None)) for library in libraries}
    require_agreement(found | _own_version(), "versions", "`fsdp-factory doctor` lists each host's.")


def require_same_arguments(args: Arguments) -> None:
    own = {name: value for section in args for name, value in section if name not in _OWN_TO_EACH_HOST}
    require_agreement(dict(_flat(own)) | {"adapter": args.model.peft_config is not None})


def require_same_config(outer: Any) -> None:
    model = inner_model(outer)
    own = {"class": type(model).__name__, "config": model.config.to_dict()}
    if is_peft_model(outer):
        own["peft_config"] = {name: config.to_dict() for name, config in outer.peft_config.items()}
    require_agreement(dict(_flat(own)), "model", "Give all hosts the same files and model_revision.")


def require_same_weights(path: Path | None, extra_files: Iterable[str], device: torch.device) -> None:
    """Each rank reads its own slices, so copies that differ would give a mix of them, with no error."""
    with together(device):
        files = [] if path is None else sorted(path.iterdir() if path.is_dir() else [path])
        copy = [(s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, filter(Path.is_file, files))]
    copies = from_all_ranks(zlib.crc32(repr(copy).encode()))
    if len(set(copies)) == 1:  # the very same files
        return
    found = None
    with together(device):
        if copies.index(copies[dist.get_rank()]) == dist.get_rank():
            found = digests(open_weights(path, extra_files) if path else {})
    require_agreement(found, "weights", "Give all hosts the same files, or one folder that they share.")


def _flat(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """As plain data, which compares equal after it has travelled."""
    for name, value in values.items():
        if isinstance(value, Mapping | BaseModel):
            yield from _flat(dict(value), f"{prefix}{name}.")
        elif name not in _INCIDENTAL:
            yield f"{prefix}{name}", json.loads(json.dumps(value, default=_plain), parse_constant=str)


def _plain(value: object) -> object:
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return str(value) if isinstance(value, torch.dtype) else type(value).__name__


@functools.cache
def _own_version() -> dict[str, str]:
    with suppress(metadata.PackageNotFoundError):
        return {"fsdp-factory": metadata.version("fsdp-factory")}
    return {}
