"""The host's processor, and the memory that this process may still take."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from .files import system_text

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
