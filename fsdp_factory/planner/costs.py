"""A step's memory, traffic and time, from its trace and its storage."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fsdp_factory.parallel.fsdp.apply import sent_dtype
from fsdp_factory.parallel.fsdp.units import ROOT
from fsdp_factory.parallel.layout import Layout
from fsdp_factory.runtime.device import DTYPES
from .choice import Choice
from .hardware import Hardware, hops
from .replay import Buffer, Replay, Storage
from .stages import Staging, schedule_length
from .trace import Trace
from .tracker import AXES, Use


class Memory(NamedTuple):
    """Bytes on the busiest rank."""

    weights: int
    gradients: int
    optimizer: int
    gathered: int
    """Whole units and their full gradients, with the buffers in which they travel."""
    activations: int
    loss: int


class Cost(NamedTuple):
    memory: Memory
    at_peak: Memory
    on_host: int
    sent: dict[str, int]
    seconds: float
    waiting: float
    stage_peaks: tuple[int, ...] = ()
    idle_share: float = 0.0


class AxisTraffic(NamedTuple):
    axis: str
    bytes: float
    seconds: float


@dataclass(frozen=True)
class UnitCosts:
    """What the dense units, or the experts, add to a step. Arrays are by instant."""

    storage: Storage
    gathered: np.ndarray
    of_root: np.ndarray
    """The root unit's part in `gathered`."""
    gradients: np.ndarray
    each_time: list[AxisTraffic]
    """For each micro-batch."""
    once: list[AxisTraffic]
    copying: float
    """Seconds, for each micro-batch."""


def unit_costs(
    storage: Storage, replay: Replay, layout: Layout, hardware: Hardware, is_experts: bool
) -> UnitCosts:
    sizes = np.array([storage.buffers.get(kind, np.zeros(len(Buffer))) for kind in replay.kinds])
    gradients = replay.held[:, :, Buffer.GRADIENT] @ sizes[:, Buffer.GRADIENT]
    gathered = replay.held.reshape(len(replay.held), -1) @ sizes.ravel() - gradients
    root = replay.kinds.index(ROOT)
    of_root = replay.held[:, root, : Buffer.GRADIENT] @ sizes[root, : Buffer.GRADIENT]
    shard_axis, replica_axis = ("ep_fsdp", "ep_replica") if is_experts else ("fsdp", "replica")
    each_time, once, copying = list[AxisTraffic](), list[AxisTraffic](), 0.0
    summed = DTYPES[layout.config.fsdp_plan.reduce_dtype]  # replicas sum in it, whatever shards send
    for kind, buffers in storage.buffers.items():
        grid, gathers, reductions = storage.grids[kind], replay.gathers[kind], replay.reductions[kind]
        stays_unsharded = kind in layout.units and not layout.units[kind].reshard_after_forward
        gathers_bytes = gathers * (buffers[Buffer.RECEIVED] or buffers[Buffer.UNSHARDED])
        reduced = reductions * buffers[Buffer.REDUCE_INPUT]
        copying += 2 * (gathers_bytes + reduced) / hardware.memory_bandwidth
        copying += (gathers + 2 * reductions) * storage.offloaded.get(kind, 0) / hardware.host_bandwidth
        shards = functools.partial(_traffic, shard_axis, grid.shards, grid.degree, hardware)
        (once if stays_unsharded else each_time).append(shards(gathers_bytes, gathers))
        each_time.append(shards(reduced, reductions))
        widening = summed.itemsize / sent_dtype(layout, grid, hardware.device_type).itemsize
        volume = 2 * reduced * widening / grid.shards  # an all-reduce sends everything twice
        (once if layout.defers_replicas else each_time).append(
            _traffic(replica_axis, grid.replicas, grid.degree * grid.shards, hardware, volume, 2 * reductions)
        )
    return UnitCosts(
        storage, gathered, of_root, gradients, _by_axis(each_time), _by_axis(once), float(copying)
    )


def traffic_of(
    volumes: Sequence[float], calls: Sequence[float], choice: Choice, hardware: Hardware
) -> list[AxisTraffic]:
    """Of a micro-batch's own passes, on each of `AXES` but the host."""
    groups = ((choice.tp_size, 1), (choice.cp_size, choice.tp_size), (choice.ep_size, 1))
    return [
        _traffic(
            axis, *group, hardware, volume, count, axis == "ep" or (axis, choice.cp_type) == ("cp", "ulysses")
        )
        for axis, group, volume, count in zip(AXES, groups, volumes, calls, strict=False)
        if volume
    ]


class Step:
    """One trace. `cost` completes it with any sharding."""

    def __init__(
        self, trace: Trace, replay: Replay, choice: Choice, hardware: Hardware, micro_batches: int
    ) -> None:
        self.replay, self.micro_batches = replay, micro_batches
        self._hardware, self._computing = hardware, trace.seconds
        between = replay.is_between_events[:, None]
        self._uses = np.where(between, trace.peaks[replay.event_of], trace.starts[replay.event_of])
        self._traced, self._most = self._uses.sum(1), self._uses.max(0).tolist()
        self._traffic = traffic_of(trace.volumes.tolist(), trace.calls.tolist(), choice, hardware)
        self._offloaded = float(trace.volumes[AXES.index("host")])

    def cost(self, parts: Sequence[UnitCosts]) -> Cost:
        weights = sum(part.storage.weights for part in parts)
        gradients = sum(part.storage.gradients for part in parts)
        state = sum(part.storage.optimizer for part in parts)
        gathered = sum((part.gathered for part in parts), self._uses[:, Use.UNSHARDED_GRADIENTS])
        in_passes = sum((part.gathered + part.gradients for part in parts), self._traced)
        instant = int(in_passes.argmax())
        activations, loss, _ = self._uses[instant].tolist()
        at_peak = _memory(
            weights,
            gradients if self.micro_batches > 1 else sum(part.gradients[instant] for part in parts),
            state,
            gathered[instant],
            activations,
            loss,
        )
        scratches = [part.storage.optimizer_scratch for part in parts]
        scratch = sum(scratches) if self._hardware.is_accelerator else max(scratches)
        in_update = _memory(weights, gradients, state + scratch, 0, 0, 0)
        sent, working, waiting = self._passes(parts)
        return Cost(
            _memory(weights, gradients, state, gathered.max(), *self._most[:2]),
            max(at_peak, in_update, key=sum),
            round(self._offloaded + sum(part.storage.on_host for part in parts)),
            sent,
            working + waiting + sum(part.storage.update_seconds for part in parts),
            waiting,
        )

    def _passes(self, parts: Sequence[UnitCosts]) -> tuple[dict[str, int], float, float]:
        """The bytes that are sent, and the seconds of work and of waiting, in all micro-batches."""
        hardware, count, sent = self._hardware, self.micro_batches, defaultdict[str, float](float)

        def seconds(traffic: Sequence[AxisTraffic], times: int) -> float:
            for own in traffic:
                sent[own.axis] += times * own.bytes
            return times * sum(own.seconds for own in traffic)

        exposed = functools.partial(hardware.exposed, computing=self._computing)
        # What is sent once can hide behind one micro-batch only.
        each_time = sum(seconds(part.each_time, count) for part in parts) / count
        once = sum(seconds(part.once, 1) for part in parts)
        waiting = (count - 1) * exposed(each_time) + exposed(each_time + once)
        waiting += seconds(self._traffic, count)
        waiting += count * exposed(2 * self._offloaded / hardware.host_bandwidth)
        working = count * (self._computing + sum(part.copying for part in parts))
        return {axis: round(size) for axis, size in sent.items() if size}, working, waiting


class PipelinedStep(Step):
    """Each PP rank has its share of what the whole model holds and takes on the ranks of one stage."""

    def __init__(
        self,
        trace: Trace,
        replay: Replay,
        choice: Choice,
        hardware: Hardware,
        micro_batches: int,
        staging: Staging,
        hidden_bytes: float,
        world: int,
    ) -> None:
        super().__init__(trace, replay, choice, hardware, micro_batches)
        self._staging, ranks, count = staging, staging.ranks, staging.count
        activations = trace.starts[:, Use.ACTIVATIONS]
        before = activations[staging.first_events]  # what the earlier stages keep of a micro-batch
        # Until its backward, a stage also keeps the hidden state as it came, and as it left.
        copies = hidden_bytes * np.array([1, *[2] * (count - 2), 1])
        kept = np.diff(before, append=trace.kept) + copies
        waiting = staging.waiting(kept, micro_batches) + copies + hidden_bytes  # the next one has arrived
        on_host = np.full(count, self._offloaded / count)
        self._on_host = (on_host + staging.waiting(on_host, micro_batches)).reshape(-1, ranks).max(0)
        own = self._uses[:, Use.ACTIVATIONS] - before[staging.stage_of_instant]
        self._uses[:, Use.ACTIVATIONS] = own.clip(min=0) + waiting[staging.stage_of_instant]
        times = np.bincount(staging.stage_of_event, trace.times, count) / (trace.seconds or 1)
        self._length = schedule_length(times.reshape(-1, ranks).sum(0).max(), ranks, count, micro_batches)
        self._crossing = 2 * micro_batches * count // ranks * hidden_bytes
        # Sends overlap with work, but for those while the pipeline fills and drains.
        bandwidth = hardware.bandwidth(ranks, world // ranks)
        self._latency = 2 * (count - 1) * (hidden_bytes / bandwidth + hardware.latency)

    def cost(self, parts: Sequence[UnitCosts]) -> Cost:
        staging, ranks = self._staging, self._staging.ranks

        def held(name: str, trains: bool) -> list[np.ndarray]:
            pairs = zip(parts, staging.shares, strict=False)
            return [getattr(part.storage, name) * share[int(trains)] for part, share in pairs]

        state = np.array(
            [sum(held(name, name != "weights")) for name in ("weights", "gradients", "optimizer")]
        )
        scratch = np.max(held("optimizer_scratch", True), 0)
        if not self._hardware.is_accelerator:
            scratch = np.full(ranks, max(part.storage.optimizer_scratch for part in parts))
        uses = self._uses[:, [Use.UNSHARDED_GRADIENTS, Use.ACTIVATIONS, Use.LOSS]]
        uses[:, 0] += sum(part.gathered - staging.root_elsewhere * part.of_root for part in parts)
        in_passes = np.maximum.reduceat(uses.sum(1)[staging.by_rank], staging.starts_of_ranks)
        peaks = state.sum(0) + np.maximum(in_passes, scratch)
        busiest = int(peaks.argmax())
        own, (weights, gradients, moments) = uses[staging.rank_of_instant == busiest], state[:, busiest]
        at_peak = max(
            _memory(weights, gradients, moments, *own[own.sum(1).argmax()]),
            _memory(weights, gradients, moments + scratch[busiest], 0, 0, 0),
            key=sum,
        )

        sent, working, waiting = self._passes(parts)
        passes = (working + waiting) * self._length / self.micro_batches
        idle_share = 1 - self.micro_batches / (ranks * self._length)
        return Cost(
            _memory(weights, gradients, moments, *own.max(0)),
            at_peak,
            round(np.max(self._on_host + sum(held("on_host", False)))),
            {axis: size // ranks for axis, size in sent.items()} | {"pp": round(self._crossing)},
            float(passes + self._latency + np.max(sum(held("update_seconds", True)))),
            float(waiting / ranks + passes * idle_share + self._latency),
            tuple(map(round, peaks.tolist())),
            float(idle_share),
        )


def _memory(*sizes: float) -> Memory:
    return Memory(*map(round, sizes))


def _traffic(
    axis: str,
    size: int,
    stride: int,
    hardware: Hardware,
    volume: float,
    calls: float,
    is_direct: bool = False,
) -> AxisTraffic:
    """Of collectives among `size` ranks, `stride` apart. They pass data round a ring, unless `is_direct`."""
    sent = float(volume) * (size - 1) / size
    bandwidth = hardware.all_to_all_bandwidth(size, stride) if is_direct else hardware.bandwidth(size, stride)
    return AxisTraffic(axis, sent, sent / bandwidth + calls * hops(size) * hardware.latency if sent else 0.0)


def _by_axis(traffic: Sequence[AxisTraffic]) -> list[AxisTraffic]:
    return [
        AxisTraffic(axis, *np.sum([own[1:] for own in traffic if own.axis == axis], 0).tolist())
        for axis in dict.fromkeys(own.axis for own in traffic)
    ]
