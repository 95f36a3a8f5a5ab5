"""The scans and the convolution that transformers' modeling files share, and calls of them on other tokens.

Each goes to fla, mamba-ssm or causal-conv1d where that is installed. Those name the leading arguments
otherwise, so what came by position is passed on by position.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from fsdp_factory._base.chain import Forward
from fsdp_factory._base.kept import first_call_only
from fsdp_factory.runtime.transfer import to_device

Operands = dict[str, Tensor]
"""By name, with the tokens first and the heads second. For a call, rows come before both."""


@dataclass(frozen=True)
class Scan:
    arguments: tuple[str, ...]
    """In their order. `inspect.signature` does not see through the kernels' wrappers."""
    operands: tuple[str, ...]
    """Those with an entry for each token. The result is linear in the first, and has its shape."""
    weights: tuple[str, ...] = ()
    """Those with an entry for each head."""
    token_dim: int = 1
    headless: tuple[str, ...] = ()
    """Operands that all heads share."""
    bounds: str | None = None
    """By which a kernel keeps documents apart."""
    initial_state: str | None = None
    final_state: str | None = None
    """The switch that adds it to the result."""
    keys: str = ""
    """The operand whose features the state has, beside those of the values."""
    has_keys_first: bool = False
    is_always_a_pair: bool = False


_DELTA_RULE = Scan(
    ("query", "key", "value", "g", "beta"),
    ("value", "query", "key", "g", "beta"),
    bounds="cu_seqlens",
    initial_state="initial_state",
    final_state="output_final_state",
    keys="key",
    has_keys_first=True,
    is_always_a_pair=True,
)
CONVOLUTION = Scan(
    ("hidden_states", "weight", "bias", "activation", "dilation"),
    ("hidden_states",),
    token_dim=2,
    bounds="seq_idx",
)
SCANS = {
    "causal_conv1d_fn": CONVOLUTION,
    "torch_chunk_gated_delta_rule": _DELTA_RULE,
    "chunk_kimi_delta_attention": _DELTA_RULE,
    "mamba2_chunk_scan": Scan(
        ("hidden_states", "dt", "A", "B", "C", "chunk_size", "D"),
        ("hidden_states", "dt", "B", "C", "z"),
        weights=("A", "D", "dt_bias"),
        bounds="seq_idx",
        initial_state="initial_states",
        final_state="return_final_states",
        keys="B",
    ),
    "mamba_selective_scan": Scan(  # its heads are channels
        ("hidden_states", "dt", "A", "B", "C", "D", "z", "delta_bias", "delta_softplus"),
        ("hidden_states", "dt", "B", "C", "z"),
        weights=("A", "D", "delta_bias"),
        token_dim=2,
        headless=("B", "C"),
        final_state="return_last_state",
    ),
}
FUSED_MIXERS = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")
"""On a GPU they do a mixer's convolution and scan at once. If one returns None, the mixer calls those."""


@dataclass(frozen=True)
class ScanCall:
    scan: Scan
    function: Forward
    given: Mapping[str, Any]
    by_position: int

    @classmethod
    def of(cls, scan: Scan, function: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Self:
        given = dict(zip(scan.arguments[: len(args)], args, strict=True)) | dict(kwargs)
        return cls(scan, function, given, len(args))

    @property
    def values(self) -> str:
        return self.scan.operands[0]

    def operands(self) -> Operands:
        """Of the one row that a split call has."""
        given = {name: own for name in self.scan.operands if (own := self.given.get(name)) is not None}
        rows = {name: own.movedim(self.scan.token_dim, 1).squeeze(0) for name, own in given.items()}
        return {name: own[:, None] if name in self.scan.headless else own for name, own in rows.items()}

    def for_heads(self, heads: slice) -> Self:
        weights = {
            name: own[heads] for name in self.scan.weights if (own := self.given.get(name)) is not None
        }
        return replace(self, given={**self.given, **weights})

    def run(self, operands: Operands, **options: Any) -> tuple[Tensor, Any]:
        """The output, laid out as the values are, and the final state if there is one."""
        given = {**self.given, **options}
        for name, own in operands.items():
            # The convolution's kernel takes bounds only with the channels last in memory.
            own = own.squeeze(2) if name in self.scan.headless else own.contiguous()
            given[name] = own.movedim(1, self.scan.token_dim)
        args = [given.pop(name) for name in self.scan.arguments[: self.by_position]]
        result = self.function(*args, **given)
        output, state = result if isinstance(result, tuple) else (result, None)
        return output.movedim(self.scan.token_dim, 1), state

    def result(self, output: Tensor) -> Any:
        """As the mixer expects it, from [tokens, heads, ...]."""
        output = output[None].movedim(1, self.scan.token_dim)
        is_pair = self.scan.is_always_a_pair or self.given.get(self.scan.final_state or "")
        return (output, None) if is_pair else output

    def takes_bounds(self, operands: Operands) -> bool:
        """Found by trial, since a plain version may raise on them or pass over them."""
        values = operands[self.values]
        if self.scan.bounds is None or len(values) < 2:
            return False
        key = (self.function, values.device, values.dtype, values.shape[1:], self.given.get("dilation"))
        if key not in _TAKES_BOUNDS:
            with torch.no_grad(), first_call_only():
                _TAKES_BOUNDS[key] = self._keeps_apart(operands)
        return _TAKES_BOUNDS[key]

    def _keeps_apart(self, operands: Operands) -> bool:
        """At the call's own size, since a kernel tunes itself for the first size that it meets."""
        trial = {name: torch.full_like(own, -0.125)[None] for name, own in operands.items()}
        zeros, count = torch.zeros_like(trial[self.values]), len(operands[self.values])
        trial[self.values][:, count // 2 :] = 0

        def leaks(**options: Tensor) -> bool:
            both = (
                self.run(own, **options)[0][:, count // 2 :] for own in (trial, trial | {self.values: zeros})
            )
            return not torch.equal(*both)

        try:
            return (
                not leaks(**bounds_of(self.scan, [count // 2, count - count // 2], zeros.device)) and leaks()
            )
        except Exception:
            return False


_TAKES_BOUNDS: dict[Hashable, bool] = {}


def bounds_of(scan: Scan, lengths: Sequence[int], device: torch.device) -> dict[str, Tensor]:
    sizes = torch.tensor(lengths)
    if scan.bounds == "seq_idx":
        return {"seq_idx": to_device(torch.repeat_interleave(sizes).int()[None], device)}
    ends = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    # With the host's copy, fla need not wait for the device.
    return {"cu_seqlens": to_device(ends, device), "cu_seqlens_cpu": ends}
