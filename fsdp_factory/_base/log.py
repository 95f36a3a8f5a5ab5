"""Messages for the user, from rank 0 alone. They follow the `fsdp_factory` logger's level."""

import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from .scoped import overridden

logger = logging.getLogger("fsdp_factory")
_QUIET_SECONDS = 3


def info(message: str) -> None:
    _emit(logging.INFO, message)


def warning(message: str) -> None:
    _emit(logging.WARNING, message)


def alarm(message: str) -> None:
    """From any rank, at any level: rank 0 may be the one that is missing."""
    print(f"[fsdp-factory] {message}\n", end="", file=sys.stderr, flush=True)


@functools.cache
def warning_once(message: str) -> None:
    warning(message)


@contextmanager
def quiet() -> Iterator[None]:
    """For dry runs. Training must still get its one warning."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with overridden(sys.modules[__name__], "warning_once", warning):
            yield
    finally:
        logger.setLevel(level)


def printable(text: str) -> str:
    """A name must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def progress(description: str, total_bytes: int) -> tqdm:
    return tqdm(
        desc=description, total=total_bytes, unit="B", unit_scale=True, disable=not _shows(logging.INFO)
    )


@contextmanager
def activity(description: str) -> Iterator[Callable[[str], None]]:
    """For work of unknown length. Once it has taken some seconds, one line says what it is at."""
    layout = "{desc}: {elapsed}{postfix}"
    with tqdm(
        desc=description,
        bar_format=layout,
        delay=_QUIET_SECONDS,
        leave=False,
        miniters=0,
        disable=not _shows(logging.INFO),
    ) as bar:

        def report(text: str) -> None:
            bar.set_postfix_str(text, refresh=False)
            bar.update()

        yield report


def _emit(level: int, message: str) -> None:
    if not _shows(level):
        return
    if logger.hasHandlers() and logger.isEnabledFor(level):
        logger.log(level, message)
    else:
        print(f"[fsdp-factory] {message}", file=sys.stderr, flush=True)


def _shows(level: int) -> bool:
    return level >= logger.level and _rank() == 0


def _rank() -> int:
    # Arguments are read, and log, before torch is imported or a process group exists.
    dist = sys.modules.get("torch.distributed")
    return dist.get_rank() if dist and dist.is_initialized() else int(os.environ.get("RANK") or 0)
