"""One micro-batch on rank 0, through the engine's own passes, on fake tensors."""

import dataclasses
import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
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
from .fake_cluster import FakeMesh, accelerator_kernels, ordinary_attention
from .fake_tensor import FakeMode, FakeTensor
from .hardware import Hardware
from .tracker import Event, Hooks, Moment, Segment, Tracker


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
    volumes: np.ndarray
    calls: np.ndarray

    @property
    def seconds(self) -> float:
        return float(self.times.sum())

    def towards(self, other: "Trace", share: float) -> "Trace":
        """A mixture of two traces with the same events."""
        names = [field.name for field in dataclasses.fields(self) if field.name != "events"]
        return Trace(
            self.events, *((1 - share) * getattr(self, n) + share * getattr(other, n) for n in names)
        )


def trace_step(
    runnable: PreTrainedModel,
    reduced: ReducedDepth,
    layout: Layout,
    batch: Mapping[str, Any],
    hardware: Hardware,
) -> Trace:
    model, tracker = copy_model(runnable), Tracker()
    mesh = FakeMesh(layout.sizes, tracker)
    made = run_passes((each for each in PASSES if each.is_planned), model, layout, mesh)
    _fake_parameters(model, layout)
    for name in layout.units:
        all_reduce_over_tp(model, name, layout, mesh)
    hooks = Hooks(model, layout, tracker)
    # Routing holds some integers for each token and chosen expert.
    most_integers = max(2**22, 64 * tokens_in(batch))
    kernels = accelerator_kernels(tracker, hardware) if hardware.is_accelerator else nullcontext()
    with kernels, ordinary_attention(), _without_collections(), FakeMode(tracker, hardware, most_integers):
        inputs = dict(made["cp"].admit(made["loss"].admit(map_tensors(torch.clone, dict(batch)))))
        with made["loss"].lean(TokenNormalizer(mesh), 1.0):
            if (loss := loss_of(model(**without_cache(model, inputs)))) is None:
                raise PlanError(f"the model gave no loss for a batch with {', '.join(batch)}. Add labels.")
            loss.backward()
        hooks.finish()
        return _summed(list(_at_full_depth(tracker.segments, reduced)))


def tokens_in(batch: Mapping[str, Any]) -> int:
    """Or its rows, if it has no text."""
    if (tokens := batch.get("input_ids")) is not None:
        return tokens.numel()
    return len(next(value for value in batch.values() if isinstance(value, Tensor) and value.ndim))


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


def _summed(named: list[tuple[Event, Segment]]) -> Trace:
    events, segments = zip(*named, strict=True)
    changes = np.array([segment.change for segment in segments], dtype=float)
    starts = changes.cumsum(0) - changes
    return Trace(
        events,
        starts,
        starts + np.array([segment.peak for segment in segments]),
        np.array([segment.seconds for segment in segments]),
        np.sum([segment.volumes for segment in segments], 0),
        np.sum([segment.calls for segment in segments], 0),
    )
