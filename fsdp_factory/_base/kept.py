"""Results that a forward keeps for its recomputation, which then takes them in place of computing them."""

import inspect
import re
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any, Protocol, TypeVar

from torch import Tensor

from .compat.torch_dispatch import TransparentMode
from .compat.torch_dtensor import arguments_of
from .compat.torch_internals import map_tensors, tensors_in
from .scoped import overridden

T = TypeVar("T")

ROUTING = re.compile("topk|sort|argmax")
"""A last bit that differs could send a token to another expert than the one whose gradient arrives."""
COSTLY = re.compile(
    rf"{ROUTING.pattern}|(add|b|baddb|_grouped_|_scaled_)?mm|npu_\w*matmul|\w*_attention(_for_cpu|_forward)?"
)


class Store(Protocol):
    def __call__(self, tensor: Tensor, /) -> Callable[[], Tensor]:
        """Takes a tensor that nobody changes, and returns what gives it back."""


class KeptResults:
    """Of one call. They are copies, since models and compiled code change results in place."""

    def __init__(self, operators: re.Pattern[str], store: Store) -> None:
        self.operators, self._store = operators, store
        self._results: dict[Hashable, deque[tuple[Any, list[Callable[[], Tensor]]]]] = defaultdict(deque)
        self._is_repeat = self.is_paused = False

    @contextmanager
    def active(self, is_repeat: bool) -> Iterator[None]:
        self._is_repeat, token = is_repeat, _active.set(self)
        try:
            with _Keeping(self):
                yield
        finally:
            _active.reset(token)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if self._is_repeat and self._results[key]:
            form, stored = self._results[key].popleft()
            return map_tensors(lambda _: stored.pop(0)(), form)
        self.is_paused = True
        try:
            result = compute()
        finally:
            self.is_paused = False
        if not self._is_repeat:
            stored = [self._store(tensor.detach().clone()) for tensor in tensors_in(result)]
            self._results[key].append((map_tensors(lambda _: Tensor(), result), stored))
        return result


_active = ContextVar[KeptResults | None]("kept results", default=None)
is_first_call_only = ContextVar("first call only", default=False)


def kept_whole(compute: Callable[[], T]) -> T:
    """For an attention of many operators, whose result is much smaller than theirs together."""
    kept = _active.get()
    return kept.once(kept_whole, compute) if kept and kept.operators is COSTLY else compute()


@contextmanager
def first_call_only() -> Iterator[None]:
    """Around a trial, say. Recomputation keeps nothing of it, and the planner counts no time for it."""
    kept, token, outer = _active.get(), _active.set(None), is_first_call_only.set(True)
    try:
        with overridden(kept, "is_paused", True) if kept else nullcontext():
            yield
    finally:
        _active.reset(token)
        is_first_call_only.reset(outer)


class _Keeping(TransparentMode):
    def __init__(self, kept: KeptResults) -> None:
        super().__init__()
        self._kept = kept

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kept, kwargs = self._kept, kwargs or {}
        if kept.is_paused or not _is_among(kept.operators, operator):
            return operator(*args, **kwargs)
        given = arguments_of(operator, args, kwargs)
        # One that draws must draw again, or those after it would get other numbers.
        if given.get("dropout_p") or given.get("keep_prob", 1) != 1 or "values" in given:
            return operator(*args, **kwargs)
        # By its place too: what a first call computes and caches, its repeat leaves out.
        key = (operator, _caller(), *(tensor.shape for tensor in tensors_in(args)))
        result = kept.once(key, lambda: operator(*args, **kwargs))
        return result if (out := given.get("out")) is None or out is result else out.copy_(result)


@cache
def _is_among(operators: re.Pattern[str], operator: Any) -> bool:
    return bool(operators.fullmatch(operator.overloadpacket.__name__))


def _caller() -> Hashable:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    skipped = (__name__, "torch._")
    frame = next(frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith(skipped))
    return frame.f_code, frame.f_lineno
