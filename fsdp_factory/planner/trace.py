"""One micro-batch on rank 0, through the engine's own passes, on fake tensors."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from fsdp_factory._base.compat.hf_models import attention_of, set_attention
from fsdp_factory._base.compat.torch_internals import map_tensors
from fsdp_factory._base.errors import PlanError
from fsdp_factory.engine.build import PASSES, run_passes
from fsdp_factory.models.copies import copy_model
from fsdp_factory.models.reduced_depth import ReducedDepth
from fsdp_factory.models.structure import configs_in, contains, map_parameters
from fsdp_factory.models.weights import materialize_buffers
from fsdp_factory.parallel.forward_context import TokenNormalizer
from fsdp_factory.parallel.fsdp.apply import all_reduce_over_tp
from fsdp_factory.parallel.layout import Layout
from fsdp_factory.parallel.recompute import without_cache
from fsdp_factory.training.loss.targets import loss_of
from .fake_cluster import FakeMesh
from .fake_kernels import accelerator_kernels, accelerator_passes, gather_in_fp8, usual_values
from .fake_tensor import FakeMode, FakeTensor
from .hardware import Hardware
from .tracker import AXES, KEPT, Event, Hooks, Moment, Segment, Tracker, Use


class Untraceable(PlanError):
    """The model failed without its weights, which says nothing against training it."""


@dataclass(frozen=True)
class Trace:
    events: tuple[Event, ...]
    """Of the whole model."""
    starts: np.ndarray
    """[event, use]: the bytes held at the event."""
    peaks: np.ndarray
    """The same where their sum is largest, before the next event."""
    times: np.ndarray
    """Seconds of work, up to the next event."""
    launching: float
    """The part of those that would not grow with the batch."""
    volumes: np.ndarray
    calls: np.ndarray
    key: int
    """Traces that share it have the same events."""
    operators: int
    """How many it took to make it."""

    @cached_property
    def seconds(self) -> float:
        return float(self.times.sum())

    @cached_property
    def kept(self) -> float:
        """The most activations between two events."""
        return float(self.starts[:, Use.ACTIVATIONS].max())


def trace_step(
    runnable: PreTrainedModel,
    reduced: ReducedDepth,
    layout: Layout,
    batch: Mapping[str, Any],
    hardware: Hardware,
    full_logits: bool,
) -> tuple[Trace, Trace]:
    """Without `activation_offload`, and with it if the layout has it."""
    model, tracker = copy_model(runnable), Tracker(hardware, bool(layout.compiled))
    mesh = FakeMesh(layout.sizes, tracker)
    with accelerator_passes(tracker) if hardware.is_accelerator else nullcontext():
        made = run_passes((each for each in PASSES if each.is_planned), model, layout, mesh)
    _fake_parameters(model, layout)
    if made["fp8"]:
        gather_in_fp8(made["fp8"], list(map(model.get_parameter, layout.fp8.gathered)))
    for name in layout.units:
        all_reduce_over_tp(model, name, layout, mesh)
    hooks = Hooks(model, layout, tracker)
    # Routing holds some integers for each token and chosen expert.
    most_integers = max(2**22, 64 * batch["input_ids"].numel() if "input_ids" in batch else 0)
    kernels = accelerator_kernels(tracker) if hardware.is_accelerator else nullcontext()
    with kernels, usual_values(model), _without_collections(), FakeMode(tracker, most_integers):
        inputs = dict(made["cp"].admit(made["loss"].admit(map_tensors(_on_device, dict(batch)))))
        with nullcontext() if full_logits else made["loss"].lean(TokenNormalizer(mesh), 1.0):
            output = model(**without_cache(model, inputs))
            if (loss := loss_of(output)) is None:
                raise PlanError(f"the model gave no loss for a batch with {', '.join(batch)}. Add labels.")
            output = output if full_logits else None
            if loss.requires_grad:
                loss.backward()
        hooks.finish()
        return _summed(list(_at_full_depth(tracker.segments, reduced)), tracker)


def _on_device(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def runnable_copy(skeleton: PreTrainedModel) -> PreTrainedModel:
    model = copy_model(skeleton)
    materialize_buffers(model, {}, seed=0)
    for config in configs_in(model):
        if attention_of(config) not in ("sdpa", "eager", None):  # other fused kernels hold about the same
            set_attention(config, "sdpa")
    return model.train()


@contextmanager
def _without_collections() -> Iterator[None]:
    """When a collection frees a tensor is chance, and all ranks must arrive at the same plan."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _fake_parameters(model: PreTrainedModel, layout: Layout) -> None:
    """Each parameter as it is once FSDP has gathered it."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}

    def fake(parameter: Tensor) -> Tensor:
        dtype = layout.compute_dtype if parameter.is_floating_point() else parameter.dtype
        return FakeTensor.of(layout.placements[names[id(parameter)]].unsharded_shape(0), dtype)

    map_parameters(model, fake)


def _at_full_depth(segments: list[Segment], reduced: ReducedDepth) -> Iterator[tuple[Event, Segment]]:
    """Repeats, for each block that was left out, what happened in the one that is like it."""
    runs: list[list[Segment]] = [[]]
    for segment in segments:
        if segment.event.moment in (Moment.BLOCK, Moment.BLOCK_BACKWARD):
            runs.append([])
        runs[-1].append(segment)
    by_event = {run[0].event: run for run in runs}
    if reduced.prototypes and len(by_event) < len(runs):
        raise RuntimeError("a block runs more than once")

    def repeated(moment: Moment, block: str) -> Iterator[tuple[Event, Segment]]:
        prototype = reduced.prototypes[block]
        for segment in by_event.get(Event(moment, prototype), ()):
            own = segment.event.module
            name = block + own.removeprefix(prototype) if contains(prototype, own) else own
            yield Event(segment.event.moment, name), segment

    for run in runs:
        moment, block = run[0].event
        followers = reduced.followers.get(block, ())
        if moment is Moment.BLOCK_BACKWARD:
            for follower in reversed(followers):
                yield from repeated(moment, follower)
        yield from ((segment.event, segment) for segment in run)
        if moment is Moment.BLOCK:
            for follower in followers:
                yield from repeated(moment, follower)


def _summed(named: list[tuple[Event, Segment]], tracker: Tracker) -> tuple[Trace, Trace]:
    events, segments = zip(*named, strict=True)
    changes = np.array([segment.change for segment in segments], dtype=float)
    starts = changes.cumsum(0) - changes
    peaks = starts + np.array([segment.peak for segment in segments])

    def trace(most_kept: float, offloads: bool) -> Trace:
        def merged(held: np.ndarray) -> np.ndarray:
            own = held[:, :KEPT].copy()
            own[:, Use.ACTIVATIONS] += held[:, KEPT].clip(max=most_kept)
            return own

        return Trace(
            events,
            merged(starts),
            merged(peaks),
            np.array([segment.seconds for segment in segments]),
            sum(segment.launching for segment in segments),
            np.sum([segment.volumes for segment in segments], 0)
            * [offloads or axis != "host" for axis in AXES],
            np.sum([segment.calls for segment in segments], 0),
            hash(events),
            tracker.operators,
        )

    # A call's tensors come back while the one after it runs its backward.
    return trace(np.inf, False), trace(2 * max(tracker.offloadable, default=0), True)
