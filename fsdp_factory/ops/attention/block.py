"""What an attention kernel is given and must offer, and autograd for keys that lie in one block."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fsdp_factory._base.kept import kept_whole
from fsdp_factory.runtime.transfer import to_device

Gradients = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Scoring:
    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    on_ascend: bool = False
    """Whether Ascend's fused kernel is wanted."""


@dataclass(frozen=True)
class Band:
    """Lets one call serve a square block that holds several documents, or has a sliding window."""

    ends: list[int]
    """Of the documents, which do not see one another."""
    window: int | None
    """The most keys that a query sees, its own included. Only in a causal block."""
    device: torch.device

    @cached_property
    def bounds(self) -> Tensor:
        return to_device(torch.tensor([0, *self.ends], dtype=torch.int32, device="cpu"), self.device)

    @cached_property
    def longest(self) -> int:
        return max(stop - start for start, stop in pairwise([0, *self.ends]))


@dataclass(frozen=True)
class Block:
    """Some queries and some keys, each as [tokens, heads, features]. Every query sees at least one key.

    Keys may have fewer heads than queries, and values fewer or more features.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scoring: Scoring
    is_causal: bool = False
    """Query i sees keys 0 to i. The block is then square, and has no mask."""
    mask: Tensor | None = None
    """[queries, keys], true where a query sees a key."""
    seed: int = 0
    """Gives dropout the same pattern in forward and backward."""
    band: Band | None = None

    @property
    def is_plain_softmax(self) -> bool:
        return not (self.scoring.softcap or self.scoring.dropout)

    @property
    def features(self) -> int:
        """To which kernels that want keys and values equally wide must widen them."""
        return max(self.key.shape[-1], self.value.shape[-1])

    def narrowed(self, query: Tensor, key: Tensor, value: Tensor) -> Gradients:
        """Gradients without the features that `widened` added."""
        features = self.key.shape[-1]
        return query[..., :features], key[..., :features], value[..., : self.value.shape[-1]]

    def bias(self) -> Tensor | None:
        if self.mask is None:
            return None
        return self.query.new_zeros(self.mask.shape).masked_fill_(~self.mask, -torch.inf)


class Kernel(Protocol):
    def accepts(self, block: Block) -> bool: ...

    def forward(self, block: Block) -> tuple[Tensor, Tensor]:
        """The output, and in fp32 the log of each softmax's denominator, as [queries, heads]."""

    def backward(self, block: Block, output: Tensor, lse: Tensor, grad: Tensor) -> Gradients:
        """This block's part of the gradients. `output` and `lse` are those over all blocks."""


@dataclass(frozen=True)
class Reversed:
    """Runs a kernel on the tokens in reverse order."""

    kernel: Kernel

    def accepts(self, block: Block) -> bool:
        return self.kernel.accepts(block)

    def forward(self, block: Block) -> tuple[Tensor, Tensor]:
        output, lse = self.kernel.forward(self._flipped(block))
        return output.flip(0), lse.flip(0)

    def backward(self, block: Block, output: Tensor, lse: Tensor, grad: Tensor) -> Gradients:
        query, key, value = self.kernel.backward(
            self._flipped(block), output.flip(0), lse.flip(0), grad.flip(0)
        )
        return query.flip(0), key.flip(0), value.flip(0)

    def _flipped(self, block: Block) -> Block:
        return replace(block, query=block.query.flip(0), key=block.key.flip(0), value=block.value.flip(0))


def widened(tensor: Tensor, features: int) -> Tensor:
    """With zeros, which change no score."""
    missing = features - tensor.shape[-1]
    return F.pad(tensor, (0, missing)) if missing else tensor


def for_torch(tensor: Tensor, features: int) -> Tensor:
    """As torch's kernels take it: [1, heads, tokens, features]."""
    return widened(tensor, features).transpose(0, 1)[None]


def from_torch(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)[..., : like.shape[-1]]


def attend(kernel: Kernel, block: Block, sinks: Tensor | None = None) -> Tensor:
    """`sinks` has, for each head, a score that takes weight and adds nothing."""
    return _Attention.apply(block.query, block.key, block.value, sinks, kernel, block)


def forward_with_sinks(kernel: Kernel, block: Block, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    output, lse = kernel.forward(block)
    if sinks is None:
        return output, lse
    return (output * (lse - sinks).sigmoid_().unsqueeze(-1)).to(output.dtype), lse.logaddexp(sinks.float())


def backward_with_sinks(
    kernel: Kernel, block: Block, sinks: Tensor | None, output: Tensor, lse: Tensor, grad: Tensor
) -> tuple[Tensor | None, ...]:
    results = (output, lse, grad.contiguous())
    return *kernel.backward(block, *results), gradient_of_sinks(sinks, *results)


def gradient_of_sinks(sinks: Tensor | None, output: Tensor, lse: Tensor, grad: Tensor) -> Tensor | None:
    if sinks is None:
        return None
    return -((sinks - lse).exp() * (grad.float() * output).sum(-1)).sum(0).to(sinks.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        kernel: Kernel,
        block: Block,
    ) -> Tensor:
        output, lse = kept_whole(lambda: forward_with_sinks(kernel, block, sinks))
        # Recomputation can free only what is saved as a tensor.
        nothing = torch.empty(0)
        ctx.kernel, ctx.block = kernel, replace(block, query=nothing, key=nothing, value=nothing)
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, lse = ctx.saved_tensors
        block = replace(ctx.block, query=query, key=key, value=value)
        return *backward_with_sinks(ctx.kernel, block, sinks, output, lse, grad), None, None
