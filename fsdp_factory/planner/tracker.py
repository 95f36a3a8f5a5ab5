"""Tracking what a traced step holds, computes and sends, with hooks placed as FSDP places its own."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook

from fsdp_factory._base.compat.torch_internals import is_in_backward, map_tensors, tensors_in
from fsdp_factory._base.kept import is_first_call_only
from fsdp_factory.models.structure import find_blocks
from fsdp_factory.parallel.fsdp.apply import casts_inputs, without_views
from fsdp_factory.parallel.layout import Layout
from .hardware import Hardware

AXES = ("tp", "cp", "ep", "host")
"""Where the model's own passes send. What FSDP sends is worked out apart."""


class Use(IntEnum):
    ACTIVATIONS = 0
    LOSS = 1
    UNSHARDED_GRADIENTS = 2
    """Of a unit, until FSDP has reduced them."""


KEPT = len(Use)
"""While tracing, the activations that `activation_offload` would take are counted apart."""


class Moment(Enum):
    START = auto()
    BLOCK = auto()
    FORWARD = auto()
    FORWARD_ENDS = auto()
    BLOCK_BACKWARD = auto()
    BACKWARD = auto()
    RECOMPUTE = auto()
    BACKWARD_ENDS = auto()
    GRADIENTS_COPIED = auto()


class Event(NamedTuple):
    moment: Moment
    module: str


@dataclass
class Segment:
    """From one event to the next. Bytes are by `Use`, and counted from the segment's start."""

    event: Event
    change: list[int] = field(default_factory=lambda: [0] * (KEPT + 1))
    peak: list[int] = field(default_factory=lambda: [0] * (KEPT + 1))
    seconds: float = 0.0
    launching: float = 0.0
    """The part of `seconds` in operators that are too small to keep the device busy."""
    volumes: list[float] = field(default_factory=lambda: [0.0] * len(AXES))
    """By axis. Of its volume, each of n ranks sends (n - 1) / n."""
    calls: list[int] = field(default_factory=lambda: [0] * len(AXES))


class Tracker:
    def __init__(self, hardware: Hardware, is_compiled: bool) -> None:
        self.hardware, self._is_compiled, self.operators = hardware, is_compiled, 0
        self.segments = [Segment(Event(Moment.START, ""))]
        self.offloadable: list[int] = []
        """The bytes of each recomputed call."""
        self.use = Use.ACTIVATIONS
        """What new tensors count as."""

    def mark(self, moment: Moment, module: str) -> None:
        self.segments.append(Segment(Event(moment, module)))

    def add(self, use: int, size: int) -> None:
        segment = self.segments[-1]
        segment.change[use] += size
        if size > 0 and sum(segment.change) > sum(segment.peak):
            segment.peak = segment.change.copy()

    def work(self, flops: float, moved: float, kind: str) -> None:
        """`kind` names the rate of its arithmetic."""
        if is_first_call_only.get():
            return
        hardware, segment = self.hardware, self.segments[-1]
        share = hardware.compiled if self._is_compiled and not flops and self.use != Use.LOSS else 1
        seconds = max(flops / hardware.rate(kind), moved / hardware.memory_bandwidth)
        segment.seconds += share * max(seconds, hardware.launch)
        segment.launching += share * hardware.launch * (seconds < hardware.launch)

    def send(self, axis: str, volume: float) -> None:
        segment, index = self.segments[-1], AXES.index(axis)
        segment.volumes[index] += volume
        segment.calls[index] += 1


class Allocation:
    """Counts a storage for as long as something refers to it. With no tracker, it is counted elsewhere."""

    __slots__ = ("_tracker", "_use", "size")

    def __init__(self, tracker: Tracker | None, size: int) -> None:
        self._tracker, self.size = tracker, size
        if tracker:
            self._use: int = tracker.use
            tracker.add(self._use, size)

    def move(self, use: int) -> None:
        if self._tracker:
            self._tracker.add(self._use, -self.size)
            self._tracker.add(use, self.size)
            self._use = use

    def __del__(self) -> None:
        if self._tracker:
            self._tracker.add(self._use, -self.size)


class Hooks:
    def __init__(self, model: nn.Module, layout: Layout, tracker: Tracker) -> None:
        self._layout, self._tracker, self._blocks = layout, tracker, set(find_blocks(model))
        self._trainable = {
            name: [p for p in map(model.get_parameter, unit.parameters) if p.requires_grad]
            for name, unit in layout.units.items()
        }
        self._reduced: set[str] = set()
        for name in self._blocks | layout.units.keys():
            module = model.get_submodule(name)
            module.register_forward_pre_hook(
                functools.partial(self._before, name), prepend=True, with_kwargs=True
            )
            if name in layout.units:
                module.register_forward_hook(without_views)
            module.register_forward_hook(functools.partial(self._after, name))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(_track_gradient)
        if layer := layout.head.output_layer:
            model.get_submodule(layer).register_forward_pre_hook(self._loss_begins)

    def finish(self) -> None:
        """Units whose inputs need no gradient are reduced when backward ends."""
        for name in self._layout.units:
            if name not in self._reduced:
                self._reduce(name)

    def _loss_begins(self, *_: object) -> None:
        self._tracker.use = Use.LOSS

    def _before(self, name: str, _: object, args: Any, kwargs: Any) -> Any:
        is_repeat, inputs = is_in_backward(), (args, kwargs)
        if name in self._blocks and not is_repeat:
            self._tracker.mark(Moment.BLOCK, name)
        if name not in self._layout.units:
            return None
        if casts_inputs(self._layout, name):
            dtype = self._layout.compute_dtype
            inputs = map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, inputs)
        self._tracker.mark(Moment.RECOMPUTE if is_repeat else Moment.FORWARD, name)
        if not (needing := [tensor for tensor in tensors_in(inputs) if tensor.requires_grad]):
            return inputs
        hooked = iter(_AtBackward.apply(functools.partial(self._reduce, name), *needing))
        return map_tensors(lambda tensor: next(hooked) if tensor.requires_grad else tensor, inputs)

    def _after(self, name: str, _: object, args: object, output: Any) -> None:
        if is_in_backward():
            return
        if name in self._layout.units:
            self._tracker.mark(Moment.FORWARD_ENDS, name)
        if needing := [tensor for tensor in tensors_in(output) if tensor.requires_grad]:
            register_multi_grad_hook(needing, functools.partial(self._backward_begins, name), mode="any")

    def _backward_begins(self, name: str, _: object) -> None:
        if name in self._blocks:
            self._tracker.use = Use.ACTIVATIONS
            self._tracker.mark(Moment.BLOCK_BACKWARD, name)
        if name in self._layout.units:
            self._tracker.mark(Moment.BACKWARD, name)

    def _reduce(self, name: str) -> None:
        self._reduced.add(name)
        for parameter in self._trainable[name]:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
                _track_gradient(parameter)
        self._tracker.mark(Moment.BACKWARD_ENDS, name)
        for parameter in self._trainable[name]:
            parameter.grad = None
        self._tracker.mark(Moment.GRADIENTS_COPIED, name)


def _track_gradient(parameter: Tensor) -> None:
    """A fake tensor has its allocation, and a real one's storage has it."""
    if (grad := parameter.grad) is not None:
        owner = grad if hasattr(grad, "allocation") else grad.untyped_storage()
        if allocation := getattr(owner, "allocation", None):
            allocation.move(Use.UNSHARDED_GRADIENTS)


class _AtBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, callback: Callable[[], None], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.callback = callback
        return inputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ctx.callback()
        return None, *grads
