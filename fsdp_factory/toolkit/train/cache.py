"""Tokenized data on disk. Its key covers all that it was made from, so that none is ever stale."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
from filelock import FileLock

from fsdp_factory._base.errors import PlanError
from .setup import Setup

_VERSION = 2
_SUMMARY = "summary.json"


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:32]


def tokenizer_digest(setup: Setup) -> str:
    """Of what stays the same in another release of the tokenizer's library."""
    tokenizer = setup.collator.tokenizer
    template = setup.collator.chat_template or tokenizer.chat_template
    return digest(tokenizer.get_vocab(), template, tokenizer.eos_token, tokenizer.split_special_tokens)


def _tokenizer_rules(tokenizer: Any) -> object:
    """Without truncation and padding, which its first call resets."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) | {"truncation": None, "padding": None} if backend else None
    return rules, type(tokenizer).__name__, tokenizer.special_tokens_map


def cached(setup: Setup, key: object, build: Callable[[Path, Path], Any]) -> tuple[Path, Any]:
    """The folder that `build(folder, scratch)` has filled, and the JSON that it returned.

    Whoever comes first builds it, so that it is once for hosts that share a file system.
    """
    given = setup.arguments.data.tokenized_path
    root = Path(given).expanduser() if given else Path(datasets.config.HF_DATASETS_CACHE, "fsdp-factory")
    if any((root / name).exists() for name in ("dataset_dict.json", "state.json")):
        raise PlanError(
            f"tokenized_path={given!r} holds data that another program tokenized. Name a new folder."
        )
    folder = root / digest(
        _VERSION,
        key,
        tokenizer_digest(setup),
        _tokenizer_rules(setup.collator.tokenizer),
        setup.vocabulary,
        setup.collator.stop_tokens,
    )
    if not folder.exists():
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                _fill(folder, build)
    return folder, json.loads((folder / _SUMMARY).read_text("utf-8"))


def _fill(folder: Path, build: Callable[[Path, Path], Any]) -> None:
    scratch = folder.with_suffix(".partial")
    shutil.rmtree(scratch, ignore_errors=True)
    (draft := scratch / "whole").mkdir(parents=True)
    try:
        (draft / _SUMMARY).write_text(json.dumps(build(draft, scratch)), "utf-8")
        draft.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
