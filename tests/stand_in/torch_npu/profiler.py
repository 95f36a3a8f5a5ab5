"""`torch_npu.profiler`, which sees the host alone."""

import enum
import os
from pathlib import Path

import torch


class ProfilerActivity(enum.Enum):
    CPU = enum.auto()
    NPU = enum.auto()


def profile(*, activities, on_trace_ready):
    assert set(activities) == set(ProfilerActivity)
    return torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], on_trace_ready=on_trace_ready
    )


def tensorboard_trace_handler(dir_name, worker_name):
    def write(profiler):
        folder = Path(dir_name, f"{worker_name}_{os.getpid()}_0_ascend_pt/ASCEND_PROFILER_OUTPUT")
        folder.mkdir(parents=True)
        profiler.export_chrome_trace(str(folder / "trace_view.json"))

    return write
