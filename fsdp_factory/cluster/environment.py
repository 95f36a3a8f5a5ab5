"""Ascend's environment variables, and the mistakes in them that it does not report."""

import os
import re

DEFAULT_HCCL_TIMEOUT = 1836
_HCCL_TIMEOUT_STEP = 68


def hccl_timeout() -> int:
    """In seconds. The device counts it in whole steps, one at least. 0 is no limit."""
    if (seconds := _requested_timeout()) is None:
        return DEFAULT_HCCL_TIMEOUT
    return seconds and max(seconds - seconds % _HCCL_TIMEOUT_STEP, _HCCL_TIMEOUT_STEP)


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
    if timeout := os.environ.get("HCCL_EXEC_TIMEOUT"):
        if (seconds := _requested_timeout()) is None:
            problems.append(f"HCCL_EXEC_TIMEOUT={timeout!r} is no whole number of seconds. Mend or unset it.")
        elif 0 < seconds < _HCCL_TIMEOUT_STEP:
            problems.append(
                f"HCCL_EXEC_TIMEOUT={seconds} is below one step. Give {_HCCL_TIMEOUT_STEP} or more."
            )
    if os.environ.get("PYTORCH_NPU_ALLOC_CONF") and os.environ.get("PYTORCH_ALLOC_CONF"):
        problems.append("PYTORCH_NPU_ALLOC_CONF and PYTORCH_ALLOC_CONF are both set. Keep one.")
    return problems


def _requested_timeout() -> int | None:
    text = os.environ.get("HCCL_EXEC_TIMEOUT", "").strip()
    return int(text) if re.fullmatch(r"[0-9]{1,10}", text) else None
