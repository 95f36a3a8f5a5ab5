"""Ascend's environment variables, and the mistakes in them that it does not report."""

import os
import re

from ..devices import hccl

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
