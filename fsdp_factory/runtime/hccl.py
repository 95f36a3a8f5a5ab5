"""HCCL's own time limits, which it reads from the environment once, and which torch's do not move."""

import math
import os
import re

_USUAL_EXEC, _MOST_UNDER_AIV = 1836, 1091
_USUAL_CONNECT, _LEAST_CONNECT, _MOST_CONNECT = 1800, 120, 7200


def set_timeouts(timeout: float | None) -> None:
    """Before the first group is made. What the user has set stays."""
    seconds = math.ceil(timeout or _USUAL_CONNECT)
    os.environ.setdefault("HCCL_CONNECT_TIMEOUT", str(min(max(seconds, _LEAST_CONNECT), _MOST_CONNECT)))
    if timeout:
        os.environ.setdefault(
            "HCCL_EXEC_TIMEOUT", str(min(seconds, _MOST_UNDER_AIV) if _is_aiv() else seconds)
        )


def exec_timeout() -> int:
    """Seconds that the device waits in a collective. 0 is no limit."""
    seconds = requested_exec_timeout()
    if _is_aiv():
        return min(seconds or _MOST_UNDER_AIV, _MOST_UNDER_AIV)
    return _USUAL_EXEC if seconds is None else seconds


def requested_exec_timeout() -> int | None:
    """None if it is not set, or not as HCCL reads it."""
    text = os.environ.get("HCCL_EXEC_TIMEOUT", "").strip()
    is_valid = re.fullmatch(r"[0-9]{1,10}" + r"(\.[0-9]+)?" * _is_aiv(), text)
    return math.ceil(float(text)) if is_valid else None


def _is_aiv() -> bool:
    """Whether the vector cores run the collectives."""
    return os.environ.get("HCCL_OP_EXPANSION_MODE") == "AIV"
