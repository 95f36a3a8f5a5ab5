"""Stands in for torch_npu: with the folder above on PYTHONPATH, a machine looks like an Ascend host.

It computes on the CPU, and refuses what the documentation of HCCL and of the fused ops rules out. It cannot
show a kernel's rounding, a missing wait between streams, memory use or speed.
"""


def _autoload():
    """torch's entry point. Importing this package has done the work."""


import torch  # noqa: E402

from . import (  # noqa: E402, F401
    attention,
    device,
    experts,
    hccl,
    layers,
    npu as npu,
)
from .contract import calls as calls  # noqa: E402

__version__ = "2.13.0"


def __getattr__(name):
    return getattr(torch.ops.npu, name if name.startswith("npu_") else f"missing_{name}")
