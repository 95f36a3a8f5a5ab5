"""Flags that several commands have."""

from typing import Any


def add_device_flags(group: Any) -> None:
    known = "a100, h100, h200, 910b, a3, 950pr, 950dt or cpu"
    group.add_argument("--device", metavar="NAME", help=f"{known} (default: this machine's)")
    group.add_argument("--memory", help="for a rank's tensors, as in 64GiB (default: 90%% of the device's)")
