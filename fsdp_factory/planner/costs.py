"""A step's memory, traffic and time, from its trace and its storage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fsdp_factory.config.sizes import Sizes
from fsdp_factory.parallel.fsdp.apply import sent_dtype
from fsdp_factory.parallel.fsdp.units import ROOT
from fsdp_factory.parallel.layout import Layout
from fsdp_factory.parallel.pipeline.stage import PipelineLayout
from fsdp_factory.runtime.device import DTYPES
from .hardware import Hardware, hops
from .replay import Buffer, Replay, Storage
from .stages import StagedTrace
from .trace import Trace
from .tracker import AXES, Use

_OPTIMIZER_PASSES = 16
"""How often AdamW's operators read or write something of a gradient's size."""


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
    sent: dict[str, int]
    seconds: float
    waiting: float
    stage_peaks: tuple[int, ...] = ()
    idle_share: float = 0.0


class Shares(NamedTuple):
    """Of the parameters that each PP rank holds, as `StagedModel.shares` gives them."""

    dense: np.ndarray
    experts: np.ndarray
    root: np.ndarray


@dataclass(frozen=True)
class UnitCosts:
    """What the dense units, or the experts, add to an average micro-batch. Arrays are by instant."""

    storage: Storage
    gathered: np.ndarray
    of_root: np.ndarray
    """The root unit's part in `gathered`."""
    gradients: np.ndarray
    sent: dict[str, float]
    copying: float
    sending: float


def unit_costs(
    storage: Storage, replay: Replay, layout: Layout, hardware: Hardware, micro_batches: int, is_experts: bool
) -> UnitCosts:
    sizes = np.array([storage.buffers.get(kind, np.zeros(len(Buffer))) for kind in replay.kinds])
    gradients = replay.held[:, :, Buffer.GRADIENT] @ sizes[:, Buffer.GRADIENT]
    gathered = replay.held.reshape(len(replay.held), -1) @ sizes.ravel() - gradients
    root = replay.kinds.index(ROOT)
    of_root = replay.held[:, root, : Buffer.GRADIENT] @ sizes[root, : Buffer.GRADIENT]
    shard_axis, replica_axis = ("ep_fsdp", "ep_replica") if is_experts else ("fsdp", "replica")
    sent, copied, sending = dict.fromkeys((shard_axis, replica_axis), 0.0), 0.0, 0.0
    sums = 2 / (micro_batches if layout.defers_replicas else 1)  # an all-reduce sends everything twice
    for kind, buffers in storage.buffers.items():
        grid, reductions = storage.grids[kind], replay.reductions[kind]
        stays_unsharded = kind in layout.units and not layout.units[kind].reshard_after_forward
        gathers = replay.gathers[kind] / (micro_batches if stays_unsharded else 1)
        gathers_bytes = gathers * (buffers[Buffer.RECEIVED] or buffers[Buffer.UNSHARDED])
        reduced = reductions * buffers[Buffer.REDUCE_INPUT]
        copied += 2 * (gathers_bytes + reduced)
        summed = DTYPES[layout.config.fsdp_plan.reduce_dtype]  # replicas sum in it, whatever shards send
        widening = summed.itemsize / sent_dtype(layout, grid, hardware.device_type).itemsize
        for axis, size, stride, volume, calls in (
            (shard_axis, grid.shards, grid.degree, gathers_bytes + reduced, gathers + reductions),
            (
                replica_axis,
                grid.replicas,
                grid.degree * grid.shards,
                sums * reduced * widening / grid.shards,
                sums * reductions,
            ),
        ):
            if volume:
                own, seconds = _collectives(volume, calls, size, hardware.bandwidth(size, stride), hardware)
                sent[axis], sending = sent[axis] + own, sending + seconds
    return UnitCosts(
        storage, gathered, of_root, gradients, sent, float(copied) / hardware.memory_bandwidth, sending
    )


class Step:
    """One trace. `cost` completes it with any sharding."""

    def __init__(
        self, trace: Trace, replay: Replay, sizes: Sizes, hardware: Hardware, micro_batches: int
    ) -> None:
        self._hardware, self._micro_batches, self._computing = hardware, micro_batches, float(trace.seconds)
        between = replay.is_between_events[:, None]
        self._uses = np.where(between, trace.peaks[replay.event_of], trace.starts[replay.event_of])
        self._traced, self._most = self._uses.sum(1), self._uses.max(0).tolist()
        ep = sizes.experts.degree if sizes.experts else 1
        links = {
            "tp": (sizes.tp, hardware.bandwidth(sizes.tp, 1)),
            "cp": (sizes.cp, hardware.bandwidth(sizes.cp, sizes.tp)),
            "ep": (ep, hardware.all_to_all_bandwidth(ep)),
        }
        self._sent, self._sending = dict[str, float](), 0.0
        for axis, volume, calls in zip(AXES, trace.volumes.tolist(), trace.calls.tolist(), strict=True):
            self._sent[axis], seconds = _collectives(volume, calls, *links[axis], hardware)
            self._sending += seconds

    def cost(self, parts: Sequence[UnitCosts]) -> Cost:
        hardware, count = self._hardware, self._micro_batches
        weights = sum(part.storage.weights for part in parts)
        gradients = sum(part.storage.gradients for part in parts)
        state = sum(part.storage.optimizer for part in parts)
        gathered = sum((part.gathered for part in parts), self._uses[:, Use.UNSHARDED_GRADIENTS])
        in_passes = sum((part.gathered + part.gradients for part in parts), self._traced)
        instant = int(in_passes.argmax())
        activations, loss, _ = self._uses[instant].tolist()
        at_peak = _memory(
            weights,
            gradients if count > 1 else sum(part.gradients[instant] for part in parts),
            state,
            gathered[instant],
            activations,
            loss,
        )
        scratches = [part.storage.optimizer_scratch for part in parts]
        scratch = sum(scratches) if hardware.is_accelerator else max(scratches)
        in_update = _memory(weights, gradients, state + scratch, 0, 0, 0)

        sharding = sum(part.sending for part in parts)
        waiting = count * (self._sending + sharding - hardware.overlap * min(sharding, self._computing))
        working = count * (self._computing + sum(part.copying for part in parts))
        updating = _OPTIMIZER_PASSES * gradients / hardware.memory_bandwidth
        sent = {
            axis: size for own in (*(part.sent for part in parts), self._sent) for axis, size in own.items()
        }
        return Cost(
            _memory(weights, gradients, state, gathered.max(), *self._most[:2]),
            max(at_peak, in_update, key=sum),
            {axis: round(count * size) for axis, size in sent.items() if size},
            working + waiting + updating,
            waiting,
        )


class PipelinedStep(Step):
    """Each PP rank has its share of what the whole model holds and takes on the ranks of one stage."""

    def __init__(
        self,
        trace: Trace,
        replay: Replay,
        sizes: Sizes,
        hardware: Hardware,
        micro_batches: int,
        pipeline: PipelineLayout,
        shares: Shares,
        hidden_bytes: float,
    ) -> None:
        super().__init__(trace, replay, sizes, hardware, micro_batches)
        self._staged, self._shares = StagedTrace(trace, pipeline, micro_batches, hidden_bytes), shares
        stage_of = self._staged.stage_of_event[replay.event_of]
        self._uses[:, Use.ACTIVATIONS] = (
            self._uses[:, Use.ACTIVATIONS] - self._staged.before[stage_of]
        ).clip(min=0)
        self._rank_of, self._ranks = stage_of % pipeline.ranks, pipeline.ranks
        self._crossing = 2 * micro_batches * pipeline.count // pipeline.ranks * hidden_bytes
        # Sends overlap with work, but for those while the pipeline fills and drains.
        bandwidth = hardware.bandwidth(pipeline.ranks, sizes.world)
        self._latency = 2 * (pipeline.count - 1) * (hidden_bytes / bandwidth + hardware.latency)

    def cost(self, parts: Sequence[UnitCosts]) -> Cost:
        whole, staged = super().cost(parts), self._staged
        at_peaks, memories = zip(*(self._memory_of(rank, parts) for rank in range(self._ranks)), strict=True)
        busiest = max(range(self._ranks), key=lambda rank: sum(at_peaks[rank]))
        updating = _OPTIMIZER_PASSES / self._hardware.memory_bandwidth
        in_passes = (whole.seconds - updating * whole.memory.gradients) * staged.length / self._micro_batches
        seconds = in_passes + self._latency + updating * max(own.gradients for own in memories)
        sent = {axis: size // self._ranks for axis, size in whole.sent.items()} | {
            "pp": round(self._crossing)
        }
        waiting = whole.waiting / self._ranks + in_passes * staged.idle_share + self._latency
        peaks = tuple(map(sum, at_peaks))
        return Cost(memories[busiest], at_peaks[busiest], sent, seconds, waiting, peaks, staged.idle_share)

    def _memory_of(self, rank: int, parts: Sequence[UnitCosts]) -> tuple[Memory, Memory]:
        """At its peak, and the most of each kind."""
        pairs = zip(parts, self._shares, strict=False)
        held = [(part.storage, share[0, rank], share[1, rank]) for part, share in pairs]
        weights = sum(own.weights * of_all for own, of_all, _ in held)
        gradients, state = (
            sum(getattr(own, n) * share for own, _, share in held) for n in ("gradients", "optimizer")
        )
        scratch = max(
            own.optimizer_scratch * (share if self._hardware.is_accelerator else 1) for own, _, share in held
        )
        is_own, elsewhere = self._rank_of == rank, 1 - self._shares.root[0, rank]
        gathered = sum(
            (part.gathered - elsewhere * part.of_root for part in parts),
            self._uses[:, Use.UNSHARDED_GRADIENTS],
        )
        uses = np.stack(
            [gathered, self._uses[:, Use.ACTIVATIONS] + self._staged.waiting[rank], self._uses[:, Use.LOSS]]
        )
        uses = uses * is_own
        in_passes = _memory(weights, gradients, state, *uses[:, uses.sum(0).argmax()])
        at_peak = max(in_passes, _memory(weights, gradients, state + scratch, 0, 0, 0), key=sum)
        return at_peak, _memory(weights, gradients, state, *uses.max(1))


def _memory(*sizes: float) -> Memory:
    return Memory(*map(round, sizes))


def _collectives(
    volume: float, calls: float, size: int, bandwidth: float, hardware: Hardware
) -> tuple[float, float]:
    """The bytes that a rank sends, and the seconds that it takes."""
    sent = float(volume) * (size - 1) / size
    return sent, sent / bandwidth + calls * hops(size) * hardware.latency
