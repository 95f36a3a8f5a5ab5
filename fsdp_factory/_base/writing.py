"""Writing a small file so that a failure leaves the old one."""

import os
import uuid
from pathlib import Path


def write_whole(path: Path, text: str, mode: int = 0o666) -> None:
    """Readers see the old file or the new one, also when several write it. It follows no link."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        with open(
            partial, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, mode)
        ) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
