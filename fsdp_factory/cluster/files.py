"""Reading the system's small files, and writing reports that only their owner can read."""

from pathlib import Path

from ..config.reading import read_small
from ..errors import PlanError
from ..writing import write_whole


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
