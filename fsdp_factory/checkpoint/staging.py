"""Replacing the model in a folder so that the folder never looks whole while it is not."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .. import log
from ..errors import PlanError
from .files import ENTRY_FILES
from .hub import CONFIG_FILE

STAGING = ".unfinished-save"
_SHARD_FILE = re.compile(r"(model|pytorch_model)-[0-9]{5,}-of-[0-9]{5,}\.(safetensors|bin)")


class FileNames(NamedTuple):
    config: str
    entries: tuple[str, ...]
    """Where readers look for weights. We write the first, unless the weights fill several files."""
    can_be_several: bool


MODEL = FileNames(CONFIG_FILE, ENTRY_FILES, True)
ADAPTER = FileNames("adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin"), False)


@contextmanager
def staged(folder: Path, names: FileNames) -> Iterator[Path]:
    """Gives a place to write, whose files move into `folder` only if the block succeeds.

    Other files in the folder, such as a tokenizer's, stay.
    """
    if names is MODEL and (folder / ADAPTER.config).exists():
        raise PlanError(
            f"{folder} holds an adapter, which transformers would load on top. Pick another folder."
        )
    if names is ADAPTER and (folder / MODEL.config).exists():
        log.warning(f"{folder} also holds a model, on top of which transformers will load this adapter.")
    staging = folder / STAGING
    folder.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(staging, ignore_errors=True)  # left by a killed save
    staging.mkdir()
    try:
        yield staging
        for file in staging.iterdir():
            flush(file)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    _publish(staging, folder, names)


def _publish(staging: Path, folder: Path, names: FileNames) -> None:
    """Readers start from the config and an entry file, so these go first and come back last."""
    openers = (*names.entries, names.config)
    for name in reversed(openers):
        (folder / name).unlink(missing_ok=True)
    for file in list(folder.iterdir()):
        if names.can_be_several and _SHARD_FILE.fullmatch(file.name):
            file.unlink()
    for file in sorted(staging.iterdir(), key=lambda file: (file.name == names.config, file.name in openers)):
        file.replace(folder / file.name)
    staging.rmdir()
    flush(folder)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
