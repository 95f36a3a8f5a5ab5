"""Reading a file that someone else wrote, without hanging or filling memory."""

import json
import os
import stat
from pathlib import Path
from typing import Any

from fsdp_factory._base.errors import PlanError
from . import limits


def read_small(path: Path, limit: int, *, cut: bool = False) -> bytes:
    """A file of more than `limit` bytes is refused, or with `cut` read that far."""
    # Without O_NONBLOCK, opening a pipe waits for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise PlanError(f"{path} is not a regular file.")
        if cut or status.st_size <= limit:
            with os.fdopen(descriptor, "rb", closefd=False) as file:
                content = file.read(limit + 1)  # files under /proc give their size as 0
            if cut or len(content) <= limit:
                return content[:limit]
    finally:
        os.close(descriptor)
    raise PlanError(f"{path} is larger than the limit of {limit:,} bytes.")


def read_json(path: Path, limit: int) -> dict[str, Any]:
    try:
        content = read_small(path, limit)
    except OSError as error:
        raise PlanError(f"cannot read {path}: {error.strerror}.") from None
    try:
        value = parse_json(content)
    except ValueError as error:
        raise PlanError(f"{path} is damaged: {error}.") from None
    if not isinstance(value, dict):
        raise PlanError(f"{path} is damaged: it holds no JSON object.")
    return value


def parse_json(content: bytes) -> Any:
    """Raises `ValueError`. Whatever it returns is shallow enough to copy, compare and print."""
    # Counted first, since an empty list takes thirty times its text in memory.
    if sum(map(content.count, b",[{")) > limits.JSON_VALUES:
        raise ValueError(f"it holds more than the limit of {limits.JSON_VALUES:,} values")
    try:
        value = json.loads(content)
    except RecursionError:
        raise ValueError(limits.TOO_DEEP) from None
    level = [value]
    for _ in range(limits.DEPTH + 1):
        inner = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        if not (level := [item for items in inner for item in items]):
            return value
    raise ValueError(limits.TOO_DEEP)
