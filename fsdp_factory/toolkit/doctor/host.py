"""What the host says of itself: its processor, its free memory, and Ascend's environment variables."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.writing import write_whole
from fsdp_factory.config.reading import read_small
from fsdp_factory.runtime import hccl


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


PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
# The limit, the use, and the line of memory.stat for cached files, which the kernel drops on demand.
_CGROUP_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file")
_CGROUP_2 = ("memory.max", "memory.current", "(?:in)?active_file")


def processor_name() -> str:
    match = re.search(r"^model name\s*:\s*(.+)", system_text(PROC / "cpuinfo", cut=True), re.MULTILINE)
    return match[1].strip() if match else platform.machine()


def available_memory() -> int:
    match = re.search(r"^MemAvailable:\s*([0-9]+) kB", system_text(PROC / "meminfo"), re.MULTILINE)
    host = int(match[1]) * 1024 if match else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(min([host, *_room_in_cgroups()]), 0)


def _room_in_cgroups() -> Iterator[int]:
    membership = system_text(PROC / "self/cgroup")
    for controllers, path in re.findall(r"^[0-9]+:([^:\n]*):/(.*)$", membership, re.MULTILINE):
        if controllers and "memory" not in controllers.split(","):
            continue
        root, (limit, used, cached) = (CGROUPS / "memory", _CGROUP_1) if controllers else (CGROUPS, _CGROUP_2)
        # Any ancestor's limit binds too, and a container sees its own group as the root.
        for group in (Path(path), *Path(path).parents):
            if (allowed := _number(root / group / limit)) is not None:
                statistics = system_text(root / group / "memory.stat")
                cache = sum(map(int, re.findall(rf"^{cached} ([0-9]+)$", statistics, re.MULTILINE)))
                yield allowed - max((_number(root / group / used) or 0) - cache, 0)


def _number(path: Path) -> int | None:
    text = system_text(path).strip()
    return int(text) if text.isdecimal() else None


_SETTINGS = (
    "PYTORCH_NPU_ALLOC_CONF",
    "MULTI_STREAM_MEMORY_REUSE",
    "TASK_QUEUE_ENABLE",
    "CPU_AFFINITY_CONF",
    "HCCL_BUFFSIZE",
    "HCCL_CONNECT_TIMEOUT",
    "HCCL_OP_EXPANSION_MODE",
)


def ascend_settings() -> dict[str, str]:
    """Those that bear on speed and memory."""
    return {name: os.environ.get(name, "not set") for name in _SETTINGS}


def environment_problems() -> list[str]:
    problems = []
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if visible == "":
        problems.append("ASCEND_RT_VISIBLE_DEVICES is empty, which hides every NPU. Unset it to use them.")
    elif visible and not re.fullmatch(r"[0-9,]+", visible):
        problems.append(
            f"ASCEND_RT_VISIBLE_DEVICES={visible!r} is read only up to the first character that is no digit "
            "or comma. Write it as 0,1,2,3."
        )
    if (timeout := os.environ.get("HCCL_EXEC_TIMEOUT")) and hccl.requested_exec_timeout() is None:
        problems.append(f"HCCL_EXEC_TIMEOUT={timeout!r} is no whole number of seconds. Mend or unset it.")
    if os.environ.get("PYTORCH_NPU_ALLOC_CONF") and os.environ.get("PYTORCH_ALLOC_CONF"):
        problems.append("PYTORCH_NPU_ALLOC_CONF and PYTORCH_ALLOC_CONF are both set. Keep one.")
    return problems
