"""Builds the device and makes it torch's accelerator."""

import hashlib
import tempfile
from pathlib import Path

import filelock
import torch
from torch.utils import cpp_extension

from . import npu
from .contract import require

SOURCE = Path(__file__).with_name("device.cpp")


def _load():
    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = SOURCE.parent / "__pycache__" / f"device-{digest}.so"
    library.parent.mkdir(exist_ok=True)
    with filelock.FileLock(library.with_suffix(".lock")):
        if library.exists():
            torch.ops.load_library(library)
            return
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            built = cpp_extension.load(
                "device", [str(SOURCE)], build_directory=folder, is_python_module=False
            )
            Path(built).replace(library)


def _can_share_data(first, second):
    return all(tensor.device.type in ("cpu", "npu") for tensor in (first, second))


def _histc(values, bins=100, min=0, max=0):
    """The CPU's kernel takes no integers."""
    return values.cpu().float().histc(bins, min, max).to(values)


def _convolve(inputs, weight, bias, *options):
    return torch.convolution(inputs.cpu(), weight.cpu(), bias if bias is None else bias.cpu(), *options).to(
        inputs
    )


def _convolve_backward(grad, inputs, weight, *options):
    grads = torch.ops.aten.convolution_backward(
        grad.cpu(), inputs.cpu(), weight.cpu(), grad.shape[1:2], *options
    )
    return tuple(tensor if tensor is None else tensor.to(grad) for tensor in grads)


def _repeat_interleave(values, counts, *args, **options):
    if values.requires_grad and counts.numel() == 1:
        require(counts.item(), "a lone count above 0, in repeat_interleave's backward")
    return torch.ops.aten.repeat_interleave.self_Tensor.decompose(values, counts, *args, **options)


def _attend(query, key, value, mask=None, *args, **options):
    require(mask is None or mask.dtype in (torch.bool, query.dtype), "a mask of bool or the query's dtype")
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(
        query, key, value, mask, *args, **options
    )


_load()
torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
_aten = torch.library.Library("aten", "IMPL")
_aten.impl("_has_compatible_shallow_copy_type", _can_share_data, "PrivateUse1")
_aten.impl("convolution_overrideable", _convolve, "PrivateUse1")
_aten.impl("convolution_backward_overrideable", _convolve_backward, "PrivateUse1")
_aten.impl("repeat_interleave.self_Tensor", _repeat_interleave, "AutogradPrivateUse1")
_aten.impl("scaled_dot_product_attention", _attend, "AutogradPrivateUse1")
_aten.impl("histc", _histc, "PrivateUse1")
torch._tensor_str.tensor_totype = lambda tensor: tensor.cpu().double()  # or printing would need float64
