"""Running each fused op and FP8 recipe on this device, beside its reference in fp32 on the host."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.plans import QuantizeConfig
from fsdp_factory.ops import grouped, mc2, permutation, rms_norm, rotary, swiglu
from fsdp_factory.ops.attention.block import Scoring
from fsdp_factory.ops.fp8.formats import HiFloat8
from fsdp_factory.ops.fp8.matmul import choose_arithmetic, kernels_need, matmul
from fsdp_factory.ops.fp8.recipes import BUILT_IN, Arithmetic, Scheme
from fsdp_factory.ops.grouped import GroupSizes
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.context.blockwise import Operands, RingStep, attend_blockwise
from fsdp_factory.parallel.context.documents import Documents, Spans, cover_with_bands
from fsdp_factory.parallel.expert.dispatch import Dispatcher, OverlappedDispatcher
from fsdp_factory.runtime.device import DTYPES

GROUPS = [70, 0, 1, 129, 0]
"""An expert that gets no token must get a gradient of zeros."""


@dataclass(frozen=True)
class Case:
    name: str
    shapes: Sequence[Sequence[int]]
    """Of the inputs, all of which get a gradient."""
    fused: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.bfloat16, torch.float16)
    tolerance: float | None = None
    """None is the dtype's."""


def local_cases() -> Iterator[Case]:
    yield _case("RMS norm", rms_norm, _normalize, (2, 37, 256), (256,))
    yield _case("RMS norm, no weight", rms_norm, _normalize, (2, 37, 4, 64))
    for name, table, interleaved in (
        ("rotary", (2, 1, 37, 64), False),
        ("rotary, heads last", (1, 4, 1, 64), False),
        ("rotary, interleaved", (1, 1, 37, 64), True),
    ):
        yield _case(name, rotary, functools.partial(_rotate, table, interleaved), (2, 4, 37, 64))
    yield Case("SwiGLU", [(2, 37, 192)] * 2, swiglu.fused, swiglu.reference)
    yield Case("SwiGLU, joint", [(74, 384)], swiglu.fused, swiglu.reference)
    for name, turn in (("grouped GEMM", Tensor.contiguous), ("grouped GEMM, transposed", _transposed)):
        yield Case(
            name,
            [(sum(GROUPS), 128), (len(GROUPS), 128, 64)],
            functools.partial(_multiply, turn),
            functools.partial(grouped.reference, sizes=GROUPS),
        )
    yield _case("token permutation", permutation, _permute, (75, 128), (75, 3))
    yield _case("token permutation, one choice", permutation, _permute, (75, 128))
    yield from _attention_cases()


def mc2_case(group: Group) -> Case:
    """Every rank is given all tokens and experts, and uses its own."""
    experts, tokens, width = 2 * group.size, 512, 512
    chosen = _choices(group.size * tokens, 2, experts - 1)  # the last expert gets none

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


def _case(name: str, kernel: Any, run: Callable[..., Tensor], *shapes: Sequence[int]) -> Case:
    return Case(name, shapes, functools.partial(run, kernel.fused), functools.partial(run, kernel.reference))


def _normalize(kernel: Callable[..., Tensor], inputs: Tensor, weight: Tensor | None = None) -> Tensor:
    return kernel(inputs / 8, weight, 1e-2)  # so that the epsilon matters


def _rotate(table: Sequence[int], interleaved: bool, kernel: Callable[..., Tensor], inputs: Tensor) -> Tensor:
    angles = torch.rand(table, generator=torch.Generator().manual_seed(0)) * 7
    return kernel(inputs, angles.cos().to(inputs), angles.sin().to(inputs), interleaved)


def _transposed(weight: Tensor) -> Tensor:
    return weight.mT.contiguous().mT


def _multiply(turn: Callable[[Tensor], Tensor], rows: Tensor, weight: Tensor) -> Tensor:
    def soil(_: Tensor) -> None:
        """Fresh memory is zero by luck. The allocator hands out again what is freed here."""
        [torch.full_like(weight, torch.nan) for _ in range(8)]

    matmul = grouped.fused(rows, turn(weight), grouped.GroupSizes(torch.tensor(GROUPS, device=rows.device)))
    matmul.register_hook(soil)
    return matmul


def _choices(tokens: int, each: int, experts: int) -> Tensor:
    return torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0)).topk(each).indices


def _permute(kernel: Callable[..., Any], tokens: Tensor, weights: Tensor | None = None) -> Tensor:
    chosen = _choices(len(tokens), 1 if weights is None else weights.shape[1], 8)
    rows, order = kernel(tokens, chosen.to(tokens.device))
    by_expert = (chosen.flatten().sort().values[:, None] + 1).to(rows)
    return order.restore(rows * by_expert, weights)


def _attention_cases() -> Iterator[Case]:
    def documents(*lengths: int) -> Documents:
        return Documents.of((1, sum(lengths)), None, torch.cat([torch.arange(n) for n in lengths])[None])

    row, packed = documents(300), documents(130, 1, 17, 152)
    later = row.causal().among(row.tokens[170:], row.tokens)
    for name, spans, value_width, has_sinks in (
        ("causal", documents(2100).causal(), 64, False),  # longer than Ascend's fixed mask
        ("full", row.bidirectional(), 64, False),
        ("window", row.causal(window=48), 64, False),
        ("masked", row.bidirectional(20), 64, False),
        ("packed", packed.causal(), 64, False),
        ("packed, window, sinks", packed.causal(window=48), 64, True),
        ("two blocks of a ring", later, 64, False),
        ("narrow values", packed.causal(), 40, False),
    ):
        queries, keys = len(spans.start), int(spans.stop[-1])
        shapes = [(queries, 4, 64), (keys, 2, 64), (keys, 2, value_width), *[(4,)] * has_sinks]
        fused, reference = (functools.partial(function, spans) for function in (_tiled, _textbook))
        yield Case(f"attention, {name}", shapes, fused, reference)


def _tiled(spans: Spans, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
    operands = Operands(query, torch.cat([key, value], -1), sinks, Scoring(0.2, on_ascend=True))
    return attend_blockwise(
        operands, [RingStep(len(key), list(cover_with_bands(spans, key.device)))], Group(None)
    )


def _textbook(spans: Spans, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
    keys, (key, value) = torch.arange(len(key)), (tensor.repeat_interleave(2, 1) for tensor in (key, value))
    is_hidden = (keys < spans.start[:, None]) | (keys >= spans.stop[:, None])
    scores = (torch.einsum("qhd,khd->hqk", query, key) * 0.2).masked_fill(is_hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, len(query), 1)], -1)
    return torch.einsum("hqk,khe->qhe", scores.softmax(-1)[..., : len(keys)], value)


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
