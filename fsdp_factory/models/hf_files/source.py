"""The files that a model was read from, for what saving takes from them later."""

import json
import shutil
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdp_factory._base.errors import PlanError
from fsdp_factory.config import limits
from fsdp_factory.config.reading import read_json
from .files import Stored, dequantized, open_weights

_TOKENIZER_CONFIG, _SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
TOKENIZER_FILES = (
    *("tokenizer.json", _TOKENIZER_CONFIG, _SPECIAL_TOKENS, "added_tokens.json", "chat_template.jinja"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("tekken.json", "tiktoken.model", "normalizer.json"),
)
PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    "chat_template.json",
)
_BYTES_COMPARED = 2**30
_WINDOW_BYTES = 2**16


@dataclass
class SourceFiles:
    folder: str = ""
    """Empty if the model came from no files."""
    quantization: dict[str, Any] | None = None
    """The checkpoint's `quantization_config`, which the model no longer has."""
    extra_files: tuple[str, ...] = ()
    unloaded: list[str] = field(default_factory=list)
    """Keys that the model does not load, and that an export keeps, such as a multi-token head's."""
    has_same_vocabulary: bool = True
    tokenizer_folder: str = ""
    """Whose tokenizer comes before theirs, as a trainer's beside its checkpoint does."""
    is_needed: bool = False
    """Whether a checkpoint has left weights to them."""

    def open(self) -> dict[str, Stored]:
        """Empty if they can no longer be read."""
        try:
            return dequantized(self._raw(), self.quantization)
        except (PlanError, OSError):
            return {}

    def fingerprint(self, keys: Iterable[str]) -> str:
        """Of some of their tensors, with any scales beside them. Empty if they can no longer be read."""
        try:
            tensors, wanted = self._raw(), set(keys)
        except (PlanError, OSError):
            return ""
        own = {
            key: tensors[key] for key in sorted(tensors) if key in wanted or key.endswith(("_inv", "_blocks"))
        }
        return f"{zlib.crc32(repr(digests(own)).encode()):08x}"

    def state(self) -> list[tuple[int, ...]]:
        """It changes when one of them does."""
        files = sorted(Path(self.folder).glob("*")) if self.folder else []
        return [
            (own.st_ino, own.st_size, own.st_ctime_ns) for own in map(Path.stat, filter(Path.is_file, files))
        ]

    def refuse_overwriting(self, folder: Path) -> None:
        if self.is_needed and folder.resolve() == Path(self.folder).resolve():
            raise PlanError(
                f"{folder} is the source to which a checkpoint has left its frozen weights, and that could "
                "no longer be loaded. Save to another folder."
            )

    def copy_tokenizer(self, staging: Path, destination: Path) -> None:
        """And the processor. One that the destination has already stays as it is."""
        sources = [
            Path(own) for own in (self.tokenizer_folder, self.folder * self.has_same_vocabulary) if own
        ]
        for names, code in ((TOKENIZER_FILES, "tokeniz*.py"), (PROCESSOR_FILES, "*process*.py")):
            having = (own for own in (destination, *sources) if any((own / name).exists() for name in names))
            if (source := next(having, destination)) is not destination:
                for file in filter(Path.is_file, (*map(source.joinpath, names), *source.glob(code))):
                    shutil.copyfile(file, staging / file.name)
        if (staging / _SPECIAL_TOKENS).is_file():
            _fold_special_tokens(staging)

    def _raw(self) -> dict[str, Tensor]:
        return open_weights(Path(self.folder), self.extra_files) if self.folder else {}


def _fold_special_tokens(folder: Path) -> None:
    """transformers no longer writes their file, so it would outlast and overrule a tokenizer saved later."""
    file, special = folder / _TOKENIZER_CONFIG, folder / _SPECIAL_TOKENS
    try:
        config, tokens = (
            read_json(own, limits.INDEX_BYTES) if own.is_file() else {} for own in (file, special)
        )
    except PlanError:  # they are no worse than they were
        return
    if "added_tokens_decoder" not in config:  # or else transformers reads none of it
        typed = {
            n: own | {"__type": "AddedToken"} if isinstance(own, dict) else own for n, own in tokens.items()
        }
        file.write_text(json.dumps(config | typed, indent=2, ensure_ascii=False) + "\n", "utf-8")
    special.unlink()


def digests(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Of a large checkpoint, windows spread over each tensor."""
    stride = sum(tensor.nbytes for tensor in tensors.values()) // _BYTES_COMPARED + 1
    found = {}
    for key, tensor in tensors.items():
        data, crc32 = tensor.detach().reshape(-1).view(torch.uint8).numpy(), 0
        for start in range(0, len(data), _WINDOW_BYTES * stride):
            crc32 = zlib.crc32(data[start : start + _WINDOW_BYTES].data, crc32)
        found[key] = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}, checksum {crc32:08x}"
    return found
