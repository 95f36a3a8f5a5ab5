"""FSDP2's memory: what rank 0 stores, the buffers of each unit, and their replay over a trace's events.

No rank has more than rank 0, since uneven cuts leave the short shards to the last. The replay counts buffers,
not bytes, so it serves every number of shards. It follows `FSDPParamGroup`, and tests compare it with runs.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsdp_factory._base.boxes import shape_of
from fsdp_factory.config.sizes import Grid
from fsdp_factory.models.reduced_depth import ReducedDepth
from fsdp_factory.models.structure import enclosing
from fsdp_factory.ops.fp8.matmul import weight_scalings
from fsdp_factory.parallel.fsdp.apply import sent_dtype
from fsdp_factory.parallel.fsdp.units import ROOT, first_in_backward, plan_prefetch
from fsdp_factory.parallel.layout import Layout
from fsdp_factory.parallel.placement import Placement
from fsdp_factory.runtime.device import DTYPES
from fsdp_factory.training.optim.roles import ParameterRole
from .hardware import Hardware
from .optimizers import Trained, scratch_bytes, state_bytes, update_seconds
from .tracker import Event, Moment

REPLICATED = "<replicated>"
"""The parameters outside FSDP, as if they were a unit."""


class Buffer(IntEnum):
    """What FSDP allocates for a unit."""

    UNSHARDED = 0
    RECEIVED = auto()
    """What the all-gather fills. The parameters are copied out of it."""
    CAST = auto()
    REARRANGED = auto()
    """A second copy of parameters that are not sharded on their first dimension."""
    REDUCE_INPUT = auto()
    REDUCE_SCRATCH = auto()
    REDUCE_OUTPUT = auto()
    """What an all-reduce over replicas keeps until backward ends, beside the gradient."""
    GRADIENT = auto()


class Held(NamedTuple):
    """What a rank holds beside the model."""

    optimizer: str | None
    """A name of `engine.optimizer`, or None for torch's default AdamW."""
    has_reference: bool
    roles: Mapping[str, ParameterRole]


@dataclass(frozen=True)
class Storage:
    """Of some of a layout's units."""

    buffers: dict[str, np.ndarray]
    """By unit of the reduced-depth model, and `Buffer`."""
    grids: dict[str, Grid]
    weights: int
    gradients: int
    optimizer: int
    optimizer_scratch: int
    update_seconds: float
    on_host: int
    """The weights, gradients and optimizer state that `cpu_offload` keeps there."""
    offloaded: dict[str, int]
    """By unit, the bytes of the shards that it copies to the device for each gather."""


def storage_of(
    units: Iterable[str],
    reduced: ReducedDepth,
    layout: Layout,
    hardware: Hardware,
    accumulates: bool,
    held: Held,
) -> Storage:
    copies = Counter(reduced.prototypes.values())
    buffers, grids, offloaded = {}, {}, Counter[str]()
    weights, gradients, trained = (
        [0, 0],
        [0, 0],
        (list[Trained](), list[Trained]()),
    )  # on the device, and the host
    for unit in units:
        is_sharded = unit != REPLICATED
        grids[unit] = layout.units[unit].grid if is_sharded else Grid(layout.sizes.world, 1)
        buffers[unit] = np.zeros(len(Buffer))
        # A unit around the blocks, such as the root, holds the parameters of those left out too.
        is_repeated = unit in copies or enclosing(unit, copies)
        for name in layout.units[unit].parameters if is_sharded else layout.replicated:
            parameter, placement = reduced.model.get_parameter(name), layout.stored(name)
            count = 1 + copies[enclosing(name, copies)]
            elements = math.prod(shape_of(placement.shard_box(0, 0)))
            dtype = layout.stored_dtypes[name] if is_sharded else parameter.dtype
            own = (
                _buffers(parameter, placement, layout, elements, dtype, accumulates, hardware)
                if is_sharded
                else _replicated_buffers(parameter, layout, accumulates)
            )
            if name in layout.quantized:
                own = _quantized_buffers(layout.placements[name], elements, layout)
            elif name in layout.fp8.gathered:
                own = _fp8_buffers(own, name, layout, elements)
            for buffer, size in own:
                buffers[unit][buffer] += size * (1 if is_repeated else count)
            if is_on_host := is_sharded and _is_offloaded(layout, hardware):
                offloaded[unit] += elements * dtype.itemsize * (1 if is_repeated else count)
            weights[is_on_host] += count * elements * dtype.itemsize
            if held.has_reference:  # as a frozen copy in the compute dtype
                weights[is_on_host] += count * elements * min(dtype.itemsize, layout.compute_dtype.itemsize)
            if parameter.requires_grad:
                gradients[is_on_host] += count * elements * dtype.itemsize
                trained[is_on_host].append(Trained(placement, held.roles[name], elements, count))
    host = replace(hardware, memory_bandwidth=hardware.host_bandwidth)
    return Storage(
        buffers,
        grids,
        weights[0],
        gradients[0],
        state_bytes(held.optimizer, trained[0]),
        scratch_bytes(held.optimizer, trained[0], hardware.is_accelerator),
        update_seconds(held.optimizer, trained[0], hardware)
        + update_seconds(held.optimizer, trained[1], host),
        weights[1] + gradients[1] + state_bytes(held.optimizer, trained[1]),
        offloaded,
    )


def _fp8_buffers(
    usual: Iterable[tuple[Buffer, int]], name: str, layout: Layout, elements: int
) -> Iterator[tuple[Buffer, int]]:
    """A byte for each entry of each copy that a pass needs. The two passes may scale otherwise."""
    assert layout.fp8.scheme is not None
    takes_both = layout.fp8.plan.fsdp_low_precision_all_gather_mode == "all" or enclosing(
        name, layout.recomputed
    )
    copies = len({*weight_scalings(layout.fp8.scheme.weights, -1)}) if takes_both else 1
    for buffer, size in usual:
        if buffer in (Buffer.UNSHARDED, Buffer.RECEIVED, Buffer.REARRANGED):
            size = size * copies // layout.compute_dtype.itemsize
        yield buffer, size + elements * copies * (buffer is Buffer.CAST)


def _quantized_buffers(placement: Placement, stored: int, layout: Layout) -> Iterator[tuple[Buffer, int]]:
    """Its bytes travel, and its values are computed with."""
    yield Buffer.UNSHARDED, math.prod(placement.unsharded_shape(0)) * layout.compute_dtype.itemsize
    yield Buffer.RECEIVED, stored * placement.grid.shards * (placement.grid.shards > 1)
    yield Buffer.REARRANGED, stored * placement.grid.shards


def _is_offloaded(layout: Layout, hardware: Hardware) -> bool:
    return layout.config.fsdp_plan.cpu_offload and hardware.is_accelerator


def _buffers(
    parameter: Tensor,
    placement: Placement,
    layout: Layout,
    elements: int,
    stored: torch.dtype,
    accumulates: bool,
    hardware: Hardware,
) -> Iterator[tuple[Buffer, int]]:
    """A parameter's part in its unit's buffers. Its shard has `elements`."""
    shards, replicas = placement.grid.shards, placement.grid.replicas
    is_offloaded = _is_offloaded(layout, hardware)
    computed = layout.compute_dtype if parameter.is_floating_point() else stored
    full = elements * shards * computed.itemsize
    yield Buffer.UNSHARDED, full
    if shards > 1:
        yield Buffer.RECEIVED, full
        yield Buffer.REARRANGED, full * bool(placement.shard_dim)
        casts = (stored != computed) * computed.itemsize + is_offloaded * stored.itemsize
        yield Buffer.CAST, elements * casts
    if parameter.requires_grad:
        reduced = elements * DTYPES[layout.config.fsdp_plan.reduce_dtype].itemsize
        gradient = elements * stored.itemsize
        is_cast, is_new = reduced != gradient, not (accumulates or is_offloaded)
        is_apart = is_cast or not (is_new or layout.defers_replicas)
        sent = elements * shards * sent_dtype(layout, placement.grid, hardware.device_type).itemsize
        yield Buffer.REDUCE_INPUT, sent
        yield Buffer.REDUCE_SCRATCH, reduced * (is_cast + (shards == 1 < replicas)) + gradient * (not is_new)
        yield Buffer.REDUCE_SCRATCH, sent * (shards > 1 and not hardware.is_accelerator)  # as it arrives
        yield Buffer.REDUCE_OUTPUT, reduced * (replicas > 1 and is_apart)
        yield Buffer.GRADIENT, gradient * is_new


def _replicated_buffers(parameter: Tensor, layout: Layout, accumulates: bool) -> Iterator[tuple[Buffer, int]]:
    """As `ReplicatedParameters` allocates: the gradients are cast, joined, summed and cast back."""
    elements, computed = parameter.numel(), layout.compute_dtype
    if parameter.is_floating_point() and parameter.dtype != computed:
        yield Buffer.UNSHARDED, elements * computed.itemsize
    if parameter.requires_grad:
        reduced = DTYPES[layout.config.fsdp_plan.reduce_dtype]
        copies = (reduced != computed) + (reduced != parameter.dtype or accumulates)
        yield Buffer.REDUCE_INPUT, elements * reduced.itemsize
        yield Buffer.REDUCE_SCRATCH, elements * reduced.itemsize * copies
        yield Buffer.GRADIENT, parameter.nbytes * (not accumulates)


class Replay:
    kinds: list[str]
    """The reduced-depth model's units."""
    held: np.ndarray
    """[instant, kind, buffer]: how many are allocated, at each instant that could be the peak."""
    event_of: np.ndarray
    is_between_events: np.ndarray
    """Whether an instant is the trace's own peak after its event, or lies within the event."""
    gathers: Counter[str]
    reductions: Counter[str]

    def __init__(self, events: Sequence[Event], reduced: ReducedDepth, layout: Layout) -> None:
        self.kinds, self.gathers, self.reductions = [*layout.units, REPLICATED], Counter(), Counter()
        self._layout = layout
        self._kind = {name: reduced.kept_name(name) for _, name in events} | {n: n for n in self.kinds}
        self._row = {kind: row for row, kind in enumerate(self.kinds)}
        self._trains = {
            kind
            for kind, unit in layout.units.items()
            if any(reduced.model.get_parameter(name).requires_grad for name in unit.parameters)
        }
        called = dict.fromkeys(name for moment, name in events if moment is Moment.FORWARD)
        experts = [name for name in called if self._kind[name] in layout.experts.grids]
        self._ahead, self._behind = plan_prefetch(called, experts, layout.config.fsdp_plan)
        self._kept = first_in_backward(called, layout.head.output_layer)
        self._now = np.zeros((len(self.kinds), len(Buffer)), dtype=np.float64)
        self._instants: list[tuple[np.ndarray, int, bool]] = []
        self._arriving, self._unsharded, self._finished = set[str](), set[str](), list[str]()
        self._last_received: str | None = None
        self._last_reduced: str | None = None

        self._change(REPLICATED, Buffer.UNSHARDED, 1)
        for self._index, (moment, name) in enumerate(events):
            self._handle(moment, name)
            self._note(is_between_events=True)
        self._finish()
        held, event_of, is_between_events = map(np.array, zip(*self._instants, strict=True))
        self.held, self.event_of, self.is_between_events = held, event_of, is_between_events

    def _handle(self, moment: Moment, unit: str) -> None:
        match moment:
            case Moment.FORWARD:
                self._unshard(unit, in_forward=True)
                for ahead in self._ahead[unit]:
                    self._start_gather(ahead)
            case Moment.RECOMPUTE:
                self._unshard(unit, in_forward=True)
            case Moment.FORWARD_ENDS:
                self._finished.append(unit)
                if self._layout.units[self._kind[unit]].reshard_after_forward and unit not in self._kept:
                    self._reshard(unit)
                if unit == ROOT:
                    self._keep_received(None)
            case Moment.BACKWARD:
                self._unshard(unit, in_forward=False)
                for ahead in self._behind.get(unit, self._finished[: self._finished.index(unit)][-1:]):
                    self._start_gather(ahead)
            case Moment.BACKWARD_ENDS:
                self._reshard(unit)
                if self._kind[unit] in self._trains:
                    self._keep_reduce_input(unit)
            case Moment.GRADIENTS_COPIED if self._kind[unit] in self._trains:
                self._reduce(unit)

    def _start_gather(self, unit: str) -> None:
        if unit not in self._arriving and unit not in self._unsharded:
            self._arriving.add(unit)
            self.gathers[self._kind[unit]] += 1
            with self._briefly(unit, Buffer.CAST):
                self._change(unit, Buffer.RECEIVED, 1)

    def _unshard(self, unit: str, in_forward: bool) -> None:
        self._start_gather(unit)
        if unit in self._unsharded:
            return
        self._arriving.remove(unit)
        self._unsharded.add(unit)
        with self._briefly(unit, Buffer.REARRANGED):
            self._change(unit, Buffer.UNSHARDED, 1)
        if in_forward:
            self._keep_received(unit)
        else:
            self._change(unit, Buffer.RECEIVED, -1)

    def _reshard(self, unit: str) -> None:
        if unit in self._unsharded:
            self._unsharded.remove(unit)
            self._change(unit, Buffer.UNSHARDED, -1)

    def _keep_received(self, unit: str | None) -> None:
        """In forward, each gather's buffer lives until the next one has been copied out."""
        if self._last_received is not None:
            self._change(self._last_received, Buffer.RECEIVED, -1)
        self._last_received = unit

    def _keep_reduce_input(self, unit: str | None) -> None:
        if self._last_reduced is not None:
            self._change(self._last_reduced, Buffer.REDUCE_INPUT, -1)
        if unit is not None:
            self._change(unit, Buffer.REDUCE_INPUT, 1)
        self._last_reduced = unit

    def _reduce(self, unit: str) -> None:
        self.reductions[self._kind[unit]] += 1
        with self._briefly(unit, Buffer.REDUCE_SCRATCH):
            self._change(unit, Buffer.GRADIENT, 1)
        self._change(unit, Buffer.REDUCE_OUTPUT, 1)

    def _finish(self) -> None:
        self._keep_reduce_input(None)
        self._reduce(REPLICATED)
        self._note()

    @contextmanager
    def _briefly(self, unit: str, buffer: Buffer) -> Iterator[None]:
        self._change(unit, buffer, 1)
        yield
        self._note()
        self._change(unit, buffer, -1)

    def _change(self, unit: str, buffer: Buffer, count: int) -> None:
        self._now[self._row[self._kind[unit]], buffer] += count

    def _note(self, is_between_events: bool = False) -> None:
        self._instants.append((self._now.copy(), self._index, is_between_events))
