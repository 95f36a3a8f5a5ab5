"""Small files: reads that cannot hang or fill memory, and writes that only their owner can read."""

import os
import stat
from pathlib import Path

from ..errors import PlanError
from ..writing import write_whole


def read_small(path: Path, limit: int, *, cut: bool = False) -> bytes:
    """A file of more than `limit` bytes is refused, or with `cut` read that far."""
    # Without O_NONBLOCK, opening a pipe waits for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise PlanError(f"{path} is not a regular file.")
        with os.fdopen(descriptor, "rb", closefd=False) as file:
            content = file.read(limit + 1)
    finally:
        os.close(descriptor)
    if len(content) > limit and not cut:
        raise PlanError(f"{path} is larger than {limit:,} bytes.")
    return content[:limit]


def system_text(path: Path, *, cut: bool = False) -> str:
    """A file of the system or a vendor. Empty if it is absent, unreadable or too large to be one."""
    try:
        return read_small(path, 2**16, cut=cut).decode("utf-8-sig", errors="replace")
    except (OSError, PlanError):
        return ""


def check_destination(path: Path) -> None:
    if path.is_symlink():
        raise PlanError(f"{path} is a link, and reports are never written through one. Name a plain file.")
    if path.exists() and not path.is_file():
        raise PlanError(f"{path} is not a regular file. Name a plain file.")


def write_private(path: Path, text: str) -> None:
    check_destination(path)
    write_whole(path, text, mode=0o600)
