"""What the passes know about one micro-batch while it is in the model.

Each call of the model has a context of its own, so several micro-batches can wait for their backward at once.
Recomputation captures the context in forward, and enters it again in backward.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from fsdp_factory._base.chain import Forward, chain
from fsdp_factory.runtime.transfer import to_device
from .mesh import Mesh


class TokenNormalizer:
    """Global token normalization, for one call. Each term of a loss has its own number of targets.

    The global loss is the plain mean of the local losses of all data ranks and micro-batches. So a local sum
    counts `parts / total`, with `total` the number of targets in all those parts.
    """

    is_trial = False

    def __init__(
        self,
        mesh: Mesh,
        total_of_term: Callable[[int], Tensor] | None = None,
        micro_batches: int = 1,
        is_padding: bool = False,
    ) -> None:
        """With no `total_of_term`, this pass is the only one, and the ranks add up their counts at once."""
        self._mesh, self._total_of_term, self._is_padding = mesh, total_of_term, is_padding
        self.parts = mesh.dp_size * micro_batches
        self.counts: list[Tensor] = []

    def weight(self, count: Tensor | int) -> Tensor:
        """What to multiply the next term by, given that it is a sum over `count` targets."""
        count = (count if isinstance(count, Tensor) else torch.tensor(count, device="cpu")).detach().float()
        count, device = torch.zeros_like(count) if self._is_padding else count, self._mesh.device
        if self._total_of_term:
            total = to_device(self._total_of_term(len(self.counts)), device)
        else:
            total = self._mesh.sum_over_data_ranks(to_device(count, device))
        self.counts.append(count)
        # With no target anywhere the sum is 0, and so is the loss.
        return self.parts / torch.where(total > 0, total, 1.0)


if TYPE_CHECKING:
    from .context.state import CPState


class LossState(NamedTuple):
    """Set by a caller that looks at nothing but the loss, so that the logits can stay uncomputed."""

    model: nn.Module
    normalizer: TokenNormalizer | None
    """With one, `.loss` is this rank's term of the step's loss."""
    backward_scale: float
    score: Callable[..., Any] | None = None
    """Takes the place of the cross-entropy. It gets the logits, and the sharding of their tokens."""


class RoutingState(NamedTuple):
    tokens: int
    forced: Tensor | None
    """[tokens, layers, top_k]."""
    recorded: dict[int, Tensor] | None
    needs_whole_sequence: bool
    """Whether SP would give a router only some of the tokens."""
    reached: dict[int, bool]


class SPState(NamedTuple):
    length: int
    """Of the full sequence, without padding."""
    seed: int
    """For the sublayers, which see the same tokens on all TP ranks and must treat them alike."""


@dataclass(frozen=True, eq=False)
class ForwardContext:
    loss: LossState | None = None
    cp: "CPState | None" = None
    """None while the model's own attention runs, on full rows."""
    sp: dict[str, SPState] | None = None
    """By the first block of an SP span. None if this call leaves the sequence unsplit."""
    rng: dict[object, Callable[[], None]] = field(default_factory=dict)
    """By open TP region or SP span, what restores the RNG state that the TP ranks share."""
    hooked: frozenset[nn.Module] = frozenset()
    """The modules whose users' hooks get full tensors in place of split ones."""
    slices: int = 1
    """Into how many each block cuts its rows."""
    routing: RoutingState | None = None
    is_of_a_call: bool = False

    @property
    def notes(self) -> dict[object, object]:
        """The mappings in which layers leave word for the code after them."""
        scans = self.cp.scanner.calls if self.cp and self.cp.backbone.scans else None
        by_batch = self.cp.whole.passed_on() if self.cp and self.cp.whole else {}
        return {"sp": self.sp, "routing": self.routing and self.routing.reached, "scans": scans, **by_batch}


_current = ContextVar("forward context", default=ForwardContext())  # noqa: B039


def current_context() -> ForwardContext:
    return _current.get()


@contextmanager
def entered(context: ForwardContext) -> Iterator[None]:
    with ExitStack() as stack:
        if context.cp and context.cp is not _current.get().cp:
            stack.enter_context(context.cp.active())
        stack.callback(_current.reset, _current.set(context))
        yield


def updated_context(**changes: Any) -> AbstractContextManager[None]:
    return entered(replace(_current.get(), **changes))


def open_context(model: nn.Module, *_: object) -> None:
    def run(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        loss = _current.get().loss  # a trainer may call a reference model too
        with entered(ForwardContext(loss if loss and loss.model is model else None, is_of_a_call=True)):
            return forward(*args, **kwargs)

    chain(model).wrap("context", run)
