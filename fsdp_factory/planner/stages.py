"""Each PP rank's share of the weights, activations and time of a step that was traced on the whole model."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedModel

from fsdp_factory.config.plans import ParallelEngineConfig
from fsdp_factory.models.adapters.wrappers import adapted_names
from fsdp_factory.models.reduced_depth import ReducedDepth
from fsdp_factory.models.structure import enclosing
from fsdp_factory.parallel.dry_run.run import DryRun, Memo
from fsdp_factory.parallel.fsdp.units import ROOT
from fsdp_factory.parallel.layout import Layout
from fsdp_factory.parallel.pipeline.resolve import cut, holders_of, naming_the_plan
from fsdp_factory.parallel.pipeline.schedule import in_flight
from fsdp_factory.parallel.pipeline.stage import PipelineLayout
from fsdp_factory.parallel.pipeline.trace import INNER, NodeGraph, trace_nodes
from .replay import Replay
from .tracker import Event, Moment


@dataclass(frozen=True)
class StagedModel:
    """The model at its full depth, cut into stages."""

    layout: PipelineLayout
    held: Mapping[str, np.ndarray]
    """By kept parameter, the entries of all that are like it: [all or those that train, PP rank]."""
    total: Mapping[str, np.ndarray]

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        reduced: ReducedDepth,
        dry_run: DryRun,
        config: ParallelEngineConfig,
        memo: Memo,
    ) -> "StagedModel":
        with naming_the_plan(config, model):
            layout = cut(config, memo.recall("nodes", lambda: _nodes(model, reduced, dry_run)), dry_run)
        held, total = dict[str, np.ndarray](), dict[str, np.ndarray]()
        holders = holders_of(model, layout, adapted_names(model))
        for name, parameter in model.named_parameters():
            kept, entries = (
                reduced.kept_name(name),
                np.array([[1], [parameter.requires_grad]]) * parameter.numel(),
            )
            held.setdefault(kept, np.zeros((2, layout.ranks)))[:, list(holders[name])] += entries
            total[kept] = total.get(kept, 0) + entries
        return cls(layout, held, total)

    def share(self, names: Sequence[str]) -> np.ndarray:
        held = sum((self.held[name] for name in names), np.zeros((2, self.layout.ranks)))
        return held / sum((self.total[name] for name in names), np.zeros((2, 1))).clip(min=1)


def _nodes(model: PreTrainedModel, reduced: ReducedDepth, dry_run: DryRun) -> NodeGraph:
    """Of the whole model. Where blocks share state, only it can show which."""
    graph = dry_run.recall("nodes", lambda: trace_nodes(dry_run))
    readers = (node for (_, place), own in graph.readers.items() if place == INNER for node in own)
    if reduced.prototypes and any(name in graph.blocks for name, _ in readers):
        return trace_nodes(DryRun(model))

    def expanded(names: Sequence[str]) -> list[str]:
        return [own for name in names for own in (name, *reduced.followers.get(name, ()))]

    order = [(own, call) for name, call in graph.order for own in expanded([name])]
    costs = {(name, call): graph.costs[reduced.kept_name(name), call] for name, call in order}
    return replace(
        graph, blocks=expanded(graph.blocks), modules=expanded(graph.modules), order=order, costs=costs
    )


class Staging:
    """Which stage each event of a trace and each instant of its replay belong to."""

    def __init__(self, staged: StagedModel, events: Sequence[Event], replay: Replay, layout: Layout) -> None:
        self.ranks, self.count = staged.layout.ranks, staged.layout.count
        self.stage_of_event = stages = np.array(list(_stages(events, staged.layout)))
        turn = int((stages == stages.max()).argmax()) + 1
        self.first_events = np.array([int((stages[:turn] >= own).argmax()) for own in range(self.count)])
        self.stage_of_instant = stages[replay.event_of]
        self.rank_of_instant = self.stage_of_instant % self.ranks
        self.by_rank = self.rank_of_instant.argsort(kind="stable")
        starts = self.rank_of_instant[self.by_rank].searchsorted(np.arange(self.ranks))
        self.starts_of_ranks = starts.clip(max=len(self.by_rank) - 1)
        experts = [name for name in staged.held if enclosing(name, layout.experts.grids)]
        self.shares = (
            staged.share([name for name in staged.held if name not in experts]),
            staged.share(experts),
        )
        """Of the dense parameters and of the experts under EP."""
        self.root_elsewhere = 1 - staged.share(layout.units[ROOT].parameters)[0, self.rank_of_instant]

    def waiting(self, kept: np.ndarray, micro_batches: int) -> np.ndarray:
        """By stage, the most that its rank keeps of other passes while it runs. `kept` is one pass's."""
        return (_others(self.ranks, self.count, micro_batches) @ kept).max(1)


@functools.cache
def _others(ranks: int, stages: int, micro_batches: int) -> np.ndarray:
    """[stage that runs, case, stage that waits]"""
    steady = min(micro_batches, 4 * ranks + micro_batches % ranks)
    cases = defaultdict[int, set[tuple[int, ...]]](set)
    for rank in range(ranks):
        for stage, kept in in_flight(rank, ranks, stages, steady):
            cases[stage].add(kept)
    counts = np.zeros((stages, max(map(len, cases.values())), stages))
    for stage, own in cases.items():
        counts[stage, : len(own), stage % ranks :: ranks] = list(own)
    return counts


def schedule_length(busiest: float, ranks: int, stages: int, micro_batches: int) -> float:
    """In units of one micro-batch on the whole model, of which the busiest rank has that share."""
    turns = stages // ranks
    return max(micro_batches * busiest + (1 - busiest) / turns, 1 + (micro_batches - 1) * busiest / turns)


def _stages(events: Sequence[Event], layout: PipelineLayout) -> Iterator[int]:
    """Of each event. What follows the last block's forward, up to its backward, is the last stage's."""
    last_block = next(name for moment, name in reversed(events) if moment is Moment.BLOCK)
    stage = 0
    for moment, name in events:
        if moment in (Moment.BLOCK, Moment.BLOCK_BACKWARD):
            stage = min(layout.stages_of(name), default=stage)
        elif moment is Moment.FORWARD_ENDS and name == last_block:
            stage = layout.count - 1
        yield stage
