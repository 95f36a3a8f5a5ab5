"""`torch_npu.profiler`, which sees the host alone."""

import enum

import torch


class ProfilerActivity(enum.Enum):
    CPU = enum.auto()
    NPU = enum.auto()


def profile(*, activities):
    assert set(activities) == set(ProfilerActivity)
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
