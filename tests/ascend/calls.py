"""A script that runs our kernels, forward and backward, on torch_npu's own meta kernels."""

import json
from types import SimpleNamespace
from unittest import mock

import torch
import torch_npu
from torch.utils._python_dispatch import TorchDispatchMode
from torch_npu.op_plugin.meta import _meta_registrations

from fsdp_factory.ops import ascend, attention, mc2
from fsdp_factory.ops.fp8.npu import OnAscend
from fsdp_factory.toolkit.verify.kernels import fp8_cases, local_cases, schemes

ASCEND_910B1 = 220
ops, shapes = {}, {}


class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "npu":
            has_backward = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "AutogradPrivateUse1")
            ops[op._opname] = {"schema": str(op._schema), "has_backward": has_backward}
        return op(*args, **kwargs or {})


def run(name, function, reference, sizes):
    inputs = [torch.empty(size, dtype=torch.bfloat16, device="meta", requires_grad=True) for size in sizes]
    with Recorder():
        output = function(*inputs)
        torch.autograd.grad(output, inputs, torch.empty_like(output), allow_unused=True)
    shapes[name] = [output.shape, reference(*(torch.zeros(size) for size in sizes)).shape]


def both_mc2_ops(rows, first, last):
    group = SimpleNamespace(size=lambda: 8)
    traffic = mc2.Traffic(group, [3] * 16, [5] * 16, torch.tensor([40, 80], device="meta"))
    return mc2.multiply_and_return(mc2.send_and_multiply(rows, first, traffic), last.mT, traffic)


with (
    mock.patch.object(ascend, "has", lambda tensor: tensor.is_meta),
    mock.patch.object(ascend, "has_float8", return_value=True),
    mock.patch.dict(attention.FUSED, meta=attention.FUSED["npu"]),
    mock.patch.object(mc2, "hccl_communicator", return_value="a communicator"),
    mock.patch.object(_meta_registrations, "get_soc_version", return_value=ASCEND_910B1),
):
    in_fp8 = [case for name, own in schemes().items() for case in fp8_cases(name, OnAscend(own))]
    for case in (*local_cases(), *in_fp8):
        run(case.name, case.fused, case.reference, case.shapes)
    run("MC2", both_mc2_ops, lambda rows, *_: rows, [(48, 32), (2, 32, 24), (2, 32, 24)])

others = {
    "torch.npu": dir(torch.npu),
    "hccl": dir(torch_npu._C._distributed_c10d.ProcessGroupHCCL),
    "profiler": [
        *dir(torch_npu.profiler),
        *dir(torch_npu.profiler.profile),
        *dir(torch_npu.profiler.ProfilerActivity),
    ],
    "backend": torch.distributed.get_default_backend_for_device("npu"),
}
print(json.dumps({"ops": ops, "shapes": shapes, **others}))
