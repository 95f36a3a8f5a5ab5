"""Running the fused ops on this device, against their references in fp32 on the host."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fsdp_factory._base.errors import PlanError
from fsdp_factory.ops import mc2
from fsdp_factory.ops.fp8.matmul import choose_arithmetic, kernels_need
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.runtime.device import DTYPES
from .kernel_cases import Case, fp8_cases, local_cases, mc2_case, schemes

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}
"""Of a tensor's largest entry: a few roundings in that dtype."""


@dataclass(frozen=True)
class KernelResult:
    case: str
    dtype: str
    status: str
    """ok, FAILED or skipped."""
    detail: str
    """The ops that ran, or what went wrong."""
    forward: float | None = None
    backward: float | None = None


def check_kernels(device: torch.device) -> Iterator[KernelResult]:
    """Call it on all ranks. Each result is the worst rank's."""
    cases, ranks, skipped = list(local_cases()), dist.get_world_size(), {}
    for recipe, scheme in schemes().items():
        if need := kernels_need(scheme, device):
            skipped[recipe] = f"needs {need}"
            continue
        try:
            cases += fp8_cases(recipe, choose_arithmetic(scheme, device))
        except PlanError as error:
            skipped[recipe] = str(error)
    unmet = ["an Ascend NPU"]
    if device.type == "npu":
        unmet = [
            limit for limit, holds in mc2.limits(ranks, 2 * ranks, 512, torch.bfloat16).items() if not holds
        ]
    if unmet:
        skipped["MC2"] = f"needs {unmet[0]}".replace("an ep_size", "torchrun, with ranks")
    else:
        cases.append(mc2_case(Group(dist.group.WORLD)))
    for case in cases:
        for name in (name for name, dtype in DTYPES.items() if dtype in case.dtypes):
            results: list[Any] = [None] * ranks
            dist.all_gather_object(results, _check(case, name, device))
            yield max(results, key=lambda result: (result.status != "ok", result.backward or 0))
    yield from (KernelResult(name, "", "skipped", reason) for name, reason in skipped.items())


def _check(case: Case, dtype_name: str, device: torch.device) -> KernelResult:
    dtype, generator = DTYPES[dtype_name], torch.Generator().manual_seed(0)
    inputs = [torch.randn(tuple(shape), generator=generator).to(dtype) for shape in case.shapes]
    expected = _both_passes(case.reference, [tensor.float() for tensor in inputs], dtype)
    try:
        with _VendorOps() as vendor:
            actual = _both_passes(case.fused, [tensor.to(device) for tensor in inputs], dtype)
        errors = torch.stack([_error(*pair) for pair in zip(actual, expected, strict=True)])
    except Exception as error:  # the other ops are still worth checking
        return KernelResult(case.name, dtype_name, "FAILED", f"{type(error).__name__}: {error}")
    tolerance = case.tolerance or TOLERANCES[dtype]
    is_right = (errors <= tolerance).all() and bool(vendor.names) == (device.type == "npu")
    ran = ", ".join(vendor.names) or "torch"
    return KernelResult(
        case.name, dtype_name, "ok" if is_right else "FAILED", ran, float(errors[0]), float(errors[1:].max())
    )


def _both_passes(function: Callable[..., Tensor], inputs: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(dtype).to(output)
    return [tensor.detach().float().cpu() for tensor in (output, *torch.autograd.grad(output, leaves, grad))]


def _error(actual: Tensor, expected: Tensor) -> Tensor:
    if actual.shape != expected.shape:
        raise ValueError(f"a result has the shape {list(actual.shape)}, not {list(expected.shape)}")
    return (actual - expected).abs().max() / expected.abs().max()


class _VendorOps(TorchFunctionMode):
    """A check proves nothing if the reference ran on both sides."""

    def __init__(self) -> None:
        super().__init__()
        self.names: dict[str, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")).startswith("npu_"):
            self.names[name] = None
        return func(*args, **kwargs or {})
