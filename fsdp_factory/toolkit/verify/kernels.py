"""Running each fused op and FP8 recipe on this device, beside its reference in fp32 on the host."""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.plans import QuantizeConfig
from fsdp_factory.features.fusion.checks import GROUPS, Case, KernelResult, check_case, choices, local_cases
from fsdp_factory.ops import grouped, mc2, permutation
from fsdp_factory.ops.fp8.formats import HiFloat8
from fsdp_factory.ops.fp8.matmul import choose_arithmetic, kernels_need, matmul
from fsdp_factory.ops.fp8.recipes import BUILT_IN, Arithmetic, Scheme
from fsdp_factory.ops.grouped import GroupSizes
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.expert.dispatch import Dispatcher, OverlappedDispatcher
from fsdp_factory.runtime.device import DTYPES


def mc2_case(group: Group) -> Case:
    """Every rank is given all tokens and experts, and uses its own."""
    experts, tokens, width = 2 * group.size, 512, 512
    chosen = choices(group.size * tokens, 2, experts - 1)  # the last expert gets none

    def fused(*inputs: Tensor) -> Tensor:
        # The same going forward. Going back, this joins the ranks' parts of the gradients.
        shared = ((group.all_reduce(tensor.float()) / group.size).to(tensor.dtype) for tensor in inputs)
        hidden, weights, first, last = (tensor.chunk(group.size)[group.rank] for tensor in shared)
        layer = SimpleNamespace(down_proj=range(experts), act_fn=F.silu)
        dispatcher = OverlappedDispatcher(layer, group, Dispatcher(layer, None, group, is_fused=True))
        flags = {"has_gate": False, "has_bias": False, "is_transposed": False}
        vars(layer).update(flags, up_proj=first / 16, down_proj=last)
        return group.all_gather(
            dispatcher(hidden, chosen.chunk(group.size)[group.rank].to(hidden.device), weights), 0
        )

    def reference(hidden: Tensor, weights: Tensor, first: Tensor, last: Tensor) -> Tensor:
        rows, order = permutation.reference(hidden, chosen)
        sizes = chosen.flatten().bincount(minlength=experts).tolist()
        rows = F.silu(grouped.reference(rows, first.mT / 16, sizes))
        return order.restore(grouped.reference(rows, last.mT, sizes), weights)

    shapes = [(len(chosen), width), chosen.shape, (experts, 256, width), (experts, width, 256)]
    return Case("MC2", shapes, fused, reference, (torch.bfloat16, torch.float16))


_HIFLOAT8_ERROR = 0.1
"""Only Ascend can round to it, so it is compared with the exact matmul."""


def schemes() -> dict[str, Scheme]:
    return {name: Scheme.of(QuantizeConfig(recipe_name=name)) for name in BUILT_IN}


def fp8_cases(recipe: str, arithmetic: Arithmetic) -> Iterator[Case]:
    """The widths are odd multiples of a block, and the rows no multiple."""
    has_emulation = not isinstance(arithmetic.scheme.weights.format, HiFloat8)
    for name, stack, sizes in ((recipe, (), None), (f"{recipe}, experts", (len(GROUPS),), GROUPS)):
        reference: Callable[..., Tensor] = functools.partial(_exact, sizes)
        if has_emulation:
            reference = functools.partial(_in_fp8, Arithmetic(arithmetic.scheme), sizes)
        yield Case(
            name,
            [(sum(GROUPS), 160), (*stack, 96, 160)],
            functools.partial(_in_fp8, arithmetic, sizes),
            reference,
            [torch.bfloat16],
            None if has_emulation else _HIFLOAT8_ERROR,
        )


def _in_fp8(arithmetic: Arithmetic, sizes: list[int] | None, rows: Tensor, weight: Tensor) -> Tensor:
    groups = GroupSizes(torch.tensor(sizes, device=rows.device), sizes) if sizes else None
    return matmul(arithmetic, _uneven(rows), _uneven(weight), -1, groups)


def _exact(sizes: list[int] | None, rows: Tensor, weight: Tensor) -> Tensor:
    rows, weight = _uneven(rows), _uneven(weight)
    return grouped.reference(rows, weight.mT, sizes) if sizes else rows @ weight.T


def _uneven(matrices: Tensor) -> Tensor:
    """Neighbouring blocks get other scales, so that one in the wrong place shows."""
    rows, columns = (torch.arange(size, device="cpu") for size in matrices.shape[-2:])
    return matrices * (2.0 ** ((rows[:, None] // 8 + columns // 32) % 3)).to(matrices)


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
            dist.all_gather_object(results, check_case(case, name, device))
            yield max(results, key=lambda result: (result.status != "ok", result.backward or 0))
    yield from (KernelResult(name, "", "skipped", reason) for name, reason in skipped.items())
