"""`torch.npu`"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

chip = "Ascend910_9391"
conv = SimpleNamespace(allow_hf32=True)
_initialized = True  # without it, torch's checkpoint saves no generator of this device


def is_available():
    return True


def is_initialized():
    return True


def is_bf16_supported():
    return True


def _is_in_bad_fork():
    return False


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def get_device_name(device=None):
    return chip


def get_device_properties(device=None):
    return SimpleNamespace(name=chip, total_memory=32 * 2**30)


def device_count():
    return 8


def current_device():
    return torch.accelerator.current_device_index()


def set_device(device):
    torch.accelerator.set_device_index(device)


def device(device):
    return torch.accelerator.device_index(device if isinstance(device, int) else torch.device(device).index)


def Stream(device=None, priority=0):
    return torch.Stream("npu", priority=priority)


def Event(**options):
    return torch.Event("npu")


def current_stream(device=None):
    return torch.accelerator.current_stream()


def stream(stream):
    return nullcontext()


def synchronize(device=None):
    pass


def empty_cache():
    pass


def max_memory_allocated(device=None):
    return 0


def mem_get_info(device=None):
    return (get_device_properties().total_memory,) * 2


memory_allocated = memory_reserved = max_memory_allocated


def get_rng_state(device="npu"):
    return torch.ops.stand_in.rng_state()


def set_rng_state(state, device="npu"):
    torch.ops.stand_in.set_rng_state(state)


def manual_seed(seed):
    set_rng_state(torch.Generator().manual_seed(seed + 1).get_state())  # not the host's numbers


manual_seed_all = manual_seed
