"""Steps with the kernel switches on, and what they made the device do."""

import contextlib
import io
import sys
from collections import Counter
from dataclasses import dataclass
from unittest import mock

from fsdp_factory._base import log
from fsdp_factory.features.fusion.attention import FEWEST_SCORES
from fsdp_factory.features.fusion.checks import is_right_on
from fsdp_factory.runtime.device import claim_device

SWITCHES = [
    "use_fused_rmsnorm",
    "use_fused_rotary_pos_emb",
    "use_fused_swiglu",
    "use_flash_attn",
    "moe_grouped_gemm",
]
ALL_ON = dict.fromkeys(SWITCHES, True)
ALL_OFF = dict.fromkeys(SWITCHES, False)


@dataclass
class Observed:
    result: object
    ops: Counter
    """Calls of the stand-in's ops."""
    modes: Counter
    log: str


def observed(function, *args, **kwargs):
    npu = sys.modules.get("torch_npu")
    counters = (npu.calls, npu.attention.modes) if npu else (Counter(), Counter())
    for switch in SWITCHES if npu else ():  # a process tries its kernels once, which is not to be counted
        is_right_on(claim_device(), switch)
    for counter in counters:
        counter.clear()
    log.warning_once.cache_clear()
    with (
        mock.patch.dict(FEWEST_SCORES, cpu=0, cuda=0),  # rows this short would be left to SDPA
        mock.patch.object(log.logger, "hasHandlers", return_value=False),  # pytest's would take the lines
        contextlib.redirect_stderr(io.StringIO()) as stream,
    ):
        return Observed(function(*args, **kwargs), *counters, stream.getvalue())
