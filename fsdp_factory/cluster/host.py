"""What the host says of itself: its processor, free memory, versions, and Ascend's environment variables."""

import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.writing import write_whole
from fsdp_factory.config.reading import read_small
from fsdp_factory.runtime import hccl
from fsdp_factory.runtime.backends import toolkit_home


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


UNKNOWN = "unknown"
ASCEND = Path("/usr/local/Ascend")
NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")
_LIBRARIES = ("fsdp-factory", "torch", "transformers", "safetensors", "numpy")
_OPTIONAL_LIBRARIES = ("torch-npu", "accelerate", "peft", "torchao", "trl")
_COMPONENTS = ("toolkit", "runtime", "compiler", "opp", "hccl")


def versions(device_type: str | None = None) -> dict[str, str]:
    """Imports none of the libraries, so it answers when they are broken."""
    found = {"python": platform.python_version()}
    for name in (*_LIBRARIES, *_OPTIONAL_LIBRARIES):
        try:
            found[name] = metadata.version(name) or UNKNOWN
        except metadata.PackageNotFoundError:
            if name in _LIBRARIES:
                found[name] = "not installed"
    return found | {"driver": driver_version(device_type), "cann": cann_version()}


def driver_version(device_type: str | None = None) -> str:
    """Of this kind of device. With the CPU or none, of whichever driver is installed."""
    entries = parse_entries(system_text(ASCEND / "driver/version.info"))
    ascend = entries.get("package_version") or entries.get("Version")
    match = re.search(r"^NVRM version:.*?\s([0-9]+(?:\.[0-9]+)+)\s", system_text(NVIDIA_DRIVER), re.MULTILINE)
    nvidia = match[1] if match else None
    return {"npu": ascend, "cuda": nvidia}.get(device_type or "", ascend or nvidia) or UNKNOWN


def cann_version() -> str:
    return next(filter(None, _cann_candidates()), UNKNOWN)


def parse_entries(text: str) -> dict[str, str]:
    """The `key=value` lines that have a printable value. Of a repeated key, the first."""
    entries: dict[str, str] = {}
    for line in text.splitlines():
        key, _, value = line.partition("=")
        if (value := value.strip().strip("\"'")) and value.isprintable():
            entries.setdefault(key.strip(), value)
    return entries


def active_release(config: str) -> str | None:
    """From `version.cfg`, whose values are runs of `[build:release]`, oldest first."""
    entries = parse_entries(config)
    for key in ("toolkit_running_version", "runtime_running_version", "toolkit_installed_version"):
        brackets = re.findall(r"\[([^\[\]]*)\]", entries.get(key, ""))
        if brackets and (release := brackets[-1].rpartition(":")[2].strip()):
            return release
    return None


def _cann_candidates() -> Iterator[str | None]:
    yield _ask_torch_npu()
    # One root is read to the end before the next, which may hold another install than the one in use.
    for root in filter(None, (toolkit_home(), ASCEND / "cann", ASCEND / "ascend-toolkit/latest")):
        for architecture in dict.fromkeys((platform.machine(), "aarch64", "arm64", "x86_64")):
            yield _entry(root / f"{architecture}-linux/ascend_toolkit_install.info", "version")
        yield active_release(system_text(root / "version.cfg"))
        for component in _COMPONENTS:
            yield _entry(root / component / "version.info", "Version")


def _ask_torch_npu() -> str | None:
    # torch has imported it if it works. Whatever it raises, the files may still answer.
    with suppress(Exception):
        answer = sys.modules["torch_npu"].npu.utils.get_cann_version()
        return answer.strip()
    return None


def _entry(path: Path, key: str) -> str | None:
    return parse_entries(system_text(path)).get(key)
