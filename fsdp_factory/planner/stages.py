"""Each PP rank's share of the weights, activations and time of a step that was traced on the whole model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedModel

from fsdp_factory.parallel.pipeline.schedule import Work, most_in_flight, timeline
from fsdp_factory.parallel.pipeline.stage import PipelineLayout
from .trace import Trace
from .tracker import Moment, Use

_COPIES = 3
"""Of a hidden state at a cut, until its backward: as it came, as the model got it, and as it left."""


@dataclass(frozen=True)
class StagedModel:
    """The model at its full depth, cut into stages."""

    model: PreTrainedModel
    layout: PipelineLayout
    holders: Mapping[str, tuple[int, ...]]

    def shares(self, counts: Callable[[str], bool]) -> np.ndarray:
        """Of the entries of the parameters that count: [all or those that train, PP rank]."""
        held, total = np.zeros((2, self.layout.ranks)), np.zeros((2, 1))
        for name, parameter in self.model.named_parameters():
            if counts(name):
                total += (entries := np.array([[1], [parameter.requires_grad]]) * parameter.numel())
                held[:, list(self.holders[name])] += entries
        return held / total.clip(min=1)


class StagedTrace:
    """Arrays are by stage, unless they say otherwise."""

    def __init__(self, trace: Trace, layout: PipelineLayout, micro_batches: int, hidden_bytes: float) -> None:
        ranks, count = layout.ranks, layout.count
        self.stage_of_event = stages = np.array(list(_stages(trace, layout)))
        activations = trace.starts[:, Use.ACTIVATIONS]
        turn = int((stages == stages.max()).argmax()) + 1
        self.before = np.array([activations[int((stages[:turn] >= own).argmax())] for own in range(count)])
        """What the earlier stages keep of a micro-batch."""
        kept = np.diff(self.before, append=activations.max()) + _COPIES * hidden_bytes
        self.waiting = np.array(
            [
                (most_in_flight(own, ranks, count, micro_batches) - 1) * kept[own::ranks].mean()
                for own in range(ranks)
            ]
        )
        """By PP rank, what it keeps of the micro-batches that wait for their backward."""
        times = np.bincount(stages, trace.times, count) / (trace.seconds or 1)

        def duration(work: Work) -> float:
            return float(times[work.stage]) * (1 + work.is_backward) / 3

        self.length = max(end for _, end in timeline(ranks, count, micro_batches, duration).values())
        """Of the schedule, in units of one micro-batch on the whole model."""
        self.idle_share = 1 - micro_batches / (ranks * self.length) if self.length else 0.0


def _stages(trace: Trace, layout: PipelineLayout) -> Iterator[int]:
    """Of each event. What follows the last block's forward, up to its backward, is the last stage's."""
    last_block = next(name for moment, name in reversed(trace.events) if moment is Moment.BLOCK)
    stage = 0
    for moment, name in trace.events:
        if moment in (Moment.BLOCK, Moment.BLOCK_BACKWARD):
            stage = min(layout.stages_of(name), default=stage)
        elif moment is Moment.FORWARD_ENDS and name == last_block:
            stage = layout.count - 1
        yield stage
