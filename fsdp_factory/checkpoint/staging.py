"""Replacing the model in a folder so that the folder never looks whole while it is not."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .files import ENTRY_FILES
from .hub import CONFIG_FILE

STAGING = ".unfinished-save"
_SHARD_FILE = re.compile(r"(model|pytorch_model)-[0-9]{5,}-of-[0-9]{5,}\.(safetensors|bin)")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives a place to write, whose files move into `folder` only if the block succeeds.

    Other files in the folder, such as a tokenizer's, stay.
    """
    staging = folder / STAGING
    folder.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(staging, ignore_errors=True)  # left by a killed save
    staging.mkdir()
    try:
        yield staging
        for file in staging.iterdir():
            _flush(file)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    _publish(staging, folder)


def _publish(staging: Path, folder: Path) -> None:
    """Readers start from the config and an entry file, so these go first and come back last."""
    openers = (*ENTRY_FILES, CONFIG_FILE)
    for name in reversed(openers):
        (folder / name).unlink(missing_ok=True)
    for file in list(folder.iterdir()):
        if _SHARD_FILE.fullmatch(file.name):
            file.unlink()
    for file in sorted(staging.iterdir(), key=lambda file: (file.name == CONFIG_FILE, file.name in openers)):
        file.replace(folder / file.name)
    staging.rmdir()
    _flush(folder)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
