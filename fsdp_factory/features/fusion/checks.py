"""Running the switches' fused ops on a device, beside their references in fp32 on the host."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fsdp_factory._base import log
from fsdp_factory.ops import grouped, permutation, rms_norm, rotary, swiglu
from fsdp_factory.ops.attention.block import Scoring
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.context.blockwise import Operands, RingStep, attend_blockwise
from fsdp_factory.parallel.context.documents import Documents, Spans, cover_with_bands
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
    for cases in _CASES_OF_SWITCH.values():
        yield from cases()


@functools.cache
def is_right_on(device: torch.device, switch: str) -> bool:
    """A switch is on unasked only if its kernels give the reference's numbers on this very device."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        results = (check_case(case, "bf16", device) for case in _CASES_OF_SWITCH[switch]())
        failed = next((result for result in results if result.status != "ok"), None)
    if failed:
        log.warning(
            f"{switch} stays off: its kernel failed the case '{failed.case}' on this device. "
            "For more, run fsdp-factory verify --kernels."
        )
    return not failed


def _norm_cases() -> Iterator[Case]:
    yield _case("RMS norm", rms_norm, _normalize, (2, 37, 256), (256,))
    yield _case("RMS norm, no weight", rms_norm, _normalize, (2, 37, 4, 64))


def _rotary_cases() -> Iterator[Case]:
    for name, table, interleaved in (
        ("rotary", (2, 1, 37, 64), False),
        ("rotary, heads last", (1, 4, 1, 64), False),
        ("rotary, interleaved", (1, 1, 37, 64), True),
    ):
        yield _case(name, rotary, functools.partial(_rotate, table, interleaved), (2, 4, 37, 64))


def _swiglu_cases() -> Iterator[Case]:
    yield Case("SwiGLU", [(2, 37, 192)] * 2, swiglu.fused, swiglu.reference)
    yield Case("SwiGLU, joint", [(74, 384)], swiglu.fused, swiglu.reference)


def _expert_cases() -> Iterator[Case]:
    for name, turn in (("grouped GEMM", Tensor.contiguous), ("grouped GEMM, transposed", _transposed)):
        yield Case(
            name,
            [(sum(GROUPS), 128), (len(GROUPS), 128, 64)],
            functools.partial(_multiply, turn),
            functools.partial(grouped.reference, sizes=GROUPS),
        )
    yield _case("token permutation", permutation, _permute, (75, 128), (75, 3))
    yield _case("token permutation, one choice", permutation, _permute, (75, 128))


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


def choices(tokens: int, each: int, experts: int) -> Tensor:
    return torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0)).topk(each).indices


def _permute(kernel: Callable[..., Any], tokens: Tensor, weights: Tensor | None = None) -> Tensor:
    chosen = choices(len(tokens), 1 if weights is None else weights.shape[1], 8)
    rows, order = kernel(tokens, chosen.to(tokens.device))
    by_expert = (chosen.flatten().sort().values[:, None] + 1).to(rows)
    return order.restore(rows * by_expert, weights)


def _attention_cases() -> Iterator[Case]:
    def documents(*lengths: int) -> Documents:
        return Documents.of((1, sum(lengths)), None, torch.cat([torch.arange(n) for n in lengths])[None])

    row, packed = documents(300), documents(130, 1, 17, 152)
    later = row.causal().among(row.tokens[170:], row.tokens)
    edge = (long := documents(700)).causal(window=400).among(long.tokens[400:], long.tokens[:400])
    for name, spans, value_width, has_sinks in (
        ("causal", documents(2100).causal(), 64, False),  # longer than Ascend's fixed mask
        ("full", row.bidirectional(), 64, False),
        ("window", row.causal(window=48), 64, False),
        ("masked", row.bidirectional(20), 64, False),
        ("packed", packed.causal(), 64, False),
        ("packed, window, sinks", packed.causal(window=48), 64, True),
        ("two blocks of a ring", later, 64, False),
        ("the far edge of a window", edge, 64, False),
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


_CASES_OF_SWITCH = {
    "use_fused_rmsnorm": _norm_cases,
    "use_fused_rotary_pos_emb": _rotary_cases,
    "use_fused_swiglu": _swiglu_cases,
    "moe_grouped_gemm": _expert_cases,
    "use_flash_attn": _attention_cases,
}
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


def check_case(case: Case, dtype_name: str, device: torch.device) -> KernelResult:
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
