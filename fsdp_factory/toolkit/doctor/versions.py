"""Versions of libraries, drivers and CANN. They stay text: CANN's, such as 8.0.T63, follow no standard."""

import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from fsdp_factory.runtime.cann import toolkit_home

from .host import system_text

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
