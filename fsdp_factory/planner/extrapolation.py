"""Guessing a trace from the nearest that was made. Guesses lean to the fast side, so that none is missed."""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .choice import Choice
from .trace import Trace
from .tracker import AXES
from .workload import Workload

_UNSPLIT, _UNSPLIT_IF_RECOMPUTED = 0.25, 0.6
"""About the share of activations that TP leaves whole without SP."""
_PASSES = {None: 3.0, "selective": 3.2, "full": 3.9}
"""A step's time under each policy of recomputation, in forward passes."""
_KEPT = {None: 1.0, "selective": 0.4, "full": 0.03}
"""The share of activations that each keeps."""
_SET_UP = 8000
"""Making a model ready to trace takes as long as this many operators."""


class Guess(NamedTuple):
    source: Trace
    by_use: tuple[float, float, float]
    """What the bytes of each `Use` are multiplied by."""
    seconds: float
    kept: float
    """The most activations that a micro-batch keeps."""
    volumes: list[float]
    calls: list[float]

    def trace(self) -> Trace:
        source, factors = self.source, np.array(self.by_use)
        return replace(
            source,
            starts=source.starts * factors,
            peaks=source.peaks * factors,
            times=source.times * (self.seconds / (source.seconds or 1)),
            volumes=np.array(self.volumes),
            calls=np.array(self.calls),
        )


class Traces:
    """By `Choice.as_computed`."""

    def __init__(self, work: Workload, chunk_loss_size: int) -> None:
        self._work, self._chunk = work, math.inf if work.step.full_logits else chunk_loss_size
        self._made: dict[Choice, tuple[Trace, Trace]] = {}
        """Without offloading, and with it."""
        self._guesses: dict[Choice, Guess] = {}
        self.operators = 0

    def __contains__(self, choice: Choice) -> bool:
        return choice.as_computed()._replace(activation_offload=False) in self._made

    def __len__(self) -> int:
        return len(self._made)

    def add(self, choice: Choice, traces: tuple[Trace, Trace]) -> None:
        self._made[choice._replace(activation_offload=False)] = traces
        self.operators += _SET_UP + traces[0].operators
        self._guesses.clear()

    def has_units_of(self, choice: Choice) -> bool:
        """Under EP the experts are units of their own. Without such a trace, a guess has other events."""
        return any((own.ep_size > 1) == (choice.ep_size > 1) for own in self._made)

    def guess(self, choice: Choice) -> Guess:
        """Exact if it was traced."""
        if (choice := choice.as_computed()) not in self._guesses:
            self._guesses[choice] = self._from(_nearest(self._made, choice), choice)
        return self._guesses[choice]

    def _from(self, known: Choice, choice: Choice) -> Guess:
        trace, (old, new) = self._made[known][choice.activation_offload], map(self._tokens, (known, choice))
        by_tp = known.tp_size / choice.tp_size
        activations = new / old * _share(choice) / _share(known)
        gradients = known.ep_size / choice.ep_size if choice.ep_size > 1 else by_tp
        volumes, calls = [0.0] * len(AXES), [0.0] * len(AXES)
        for index, axis in enumerate(AXES[:-1]):
            # An axis that no trace has yet costs nothing, and so is tried if it could help.
            size = operator.attrgetter(f"{axis}_size")
            if size(choice) > 1 and (having := [own for own in self._made if size(own) > 1]):
                other = known if size(known) > 1 else _nearest(having, choice)
                sent, growth = self._made[other][0], self._volume(axis, choice) / self._volume(axis, other)
                volumes[index], calls[index] = float(sent.volumes[index]) * growth, float(sent.calls[index])
        volumes[-1] = float(trace.volumes[-1]) * activations
        if choice.activation_offload and not known.recompute:
            volumes[-1], activations = trace.kept * activations, activations * _KEPT["full"]
        by_use = activations, by_tp * min(new, self._chunk) / min(old, self._chunk), gradients
        seconds = trace.launching + (trace.seconds - trace.launching) * new / old * by_tp
        seconds *= _PASSES[_policy(choice)] / _PASSES[_policy(known)]
        return Guess(trace, by_use, seconds, trace.kept * activations, volumes, calls)

    def _tokens(self, choice: Choice) -> float:
        return self._work.tokens(choice.micro_batch) / choice.cp_size

    def _volume(self, axis: str, choice: Choice) -> float:
        """What it is proportional to."""
        keys = choice.cp_size if axis == "cp" and choice.cp_type != "ulysses" else 1
        return self._tokens(choice) * keys / (1 if axis == "tp" else choice.tp_size)


def _policy(choice: Choice) -> str | None:
    return choice.recompute_policy if choice.recompute else None


def _share(choice: Choice) -> float:
    is_full = _policy(choice) == "full"
    whole = 0 if choice.sequence_parallel else _UNSPLIT_IF_RECOMPUTED if is_full else _UNSPLIT
    return _KEPT[_policy(choice)] * (whole + (1 - whole) / choice.tp_size)


def _nearest(known: Iterable[Choice], choice: Choice) -> Choice:
    return min(known, key=functools.partial(_distance, choice))


def _distance(first: Choice, second: Choice) -> float:
    """A size of 1 runs other code than the rest."""
    total = 100.0 * ((first.ep_size > 1) != (second.ep_size > 1)) + 10 * (_policy(first) != _policy(second))
    total += 4 * (
        ((first.tp_size > 1) != (second.tp_size > 1)) + ((first.cp_size > 1) != (second.cp_size > 1))
    )
    total += 2 * ((first.sequence_parallel != second.sequence_parallel) + (first.cp_type != second.cp_type))
    total += abs(math.log2(first.tp_size / second.tp_size)) + abs(math.log2(first.cp_size / second.cp_size))
    total += abs(math.log2(first.micro_batch / second.micro_batch))
    return total + abs(math.log2(first.ep_size / second.ep_size)) / 2
