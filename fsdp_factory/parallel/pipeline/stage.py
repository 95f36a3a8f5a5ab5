"""One call of the model on one stage."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from fsdp_factory._base.chain import Forward
from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.plans import PPPlanConfig
from fsdp_factory.models.structure import ancestors
from ..context.mixers import Arguments
from ..forward_context import current_context
from ..rng import draw_seed, seeded
from . import caches
from .messages import Absent, Pickled
from .nodes import Node, intercepted, objects_in, places_in, repeat_writes, result_of
from .trace import END, Source


@dataclass(frozen=True)
class PipelineLayout:
    plan: PPPlanConfig
    ranks: int
    """Rank r has the stages r, r + ranks, and so on."""
    blocks: frozenset[str]
    nodes: Sequence[Sequence[Node]]
    """Of each stage, as they were traced."""
    costs: Sequence[float]
    stages: Mapping[str, tuple[int, ...]]
    """For each module whose calls may be nodes, the stage of each call. Further calls go with the last."""
    last_readers: Mapping[Source, int]
    weight_readers: Mapping[str, frozenset[int]]
    inputs: frozenset[str]
    """With which the model was traced."""

    @property
    def count(self) -> int:
        return len(self.nodes)

    def stages_of(self, name: str) -> set[int]:
        """Of a module or a tensor: those that call a module around it."""
        return {stage for own in (name, *ancestors(name)) for stage in self.stages.get(own, ())}


class Result(NamedTuple):
    value: Pickled
    last_readers: list[int]
    """For each of its tensors, a stage."""


@dataclass(frozen=True)
class Message:
    """What a stage tells the next. It has the model's output as the result of `END`, once there is one."""

    results: Mapping[Node, Result] = field(default_factory=dict)
    cache_changes: Sequence[Pickled] = ()
    """Of each stage so far, as shapes."""
    blank_cache: Pickled | None = None

    def tensors(self) -> list[Tensor]:
        """Those that travel, and whose gradients come back."""
        return [
            own for result in self.results.values() for own in result.value.tensors if isinstance(own, Tensor)
        ]


class StageEnds(BaseException):
    """At the first node of a later stage. No `except Exception` of the model's must catch it."""


class Stage:
    def __init__(self, layout: PipelineLayout, index: int, received: Message, device: torch.device) -> None:
        self._layout, self.index, self._received, self._device = layout, index, received, device
        self._results = dict(received.results)
        self.is_last = index == layout.count - 1
        self.seed_offsets: Mapping[str, int] | None = None
        """If set, each node draws from a seed of its own, so that the cuts change no dropout mask."""
        self.is_of_a_part = False
        self.cache: Cache | None = None
        self._blank_cache: Cache | None = None

    def answering(
        self, modules: Mapping[str, nn.Module], config: PreTrainedConfig, inputs: Mapping[str, Any]
    ) -> AbstractContextManager[None]:
        """Around the model's forward. What a call unlike the traced ones may read, it is sent."""

        def is_on(name: str) -> bool:
            given = inputs.get(name)
            return bool(
                getattr(config.get_text_config(), name, False) if given is None else given is not False
            )

        floats = (name for name, own in inputs.items() if isinstance(own, Tensor) and own.is_floating_point())
        is_new = any(name not in self._layout.inputs and inputs[name].ndim > 2 for name in floats)
        self._sends_all, self._may_cache = (
            is_on("output_hidden_states") or is_on("output_attentions"),
            is_on("use_cache"),
        )
        self._sends_inputs = is_new or self.is_of_a_part
        return intercepted(modules, self._on_node)

    def watch_cache(self, candidates: Collection[object]) -> None:
        if self.cache is None and (found := [own for own in candidates if caches.is_cache(own)]):
            self.cache = found[0]
            self._blank_cache = caches.copied(self.cache)

    def cache_changes(self) -> caches.Changes:
        return caches.changes(self._blank_cache, self.cache)

    def message(self) -> Message:
        """For the next stage, after this one has ended at its cut."""

        def passed_on(result: Result) -> Result:
            pairs = zip(result.value.tensors, result.last_readers, strict=True)
            tensors = [own if last > self.index else Absent.of(own) for own, last in pairs]
            return result._replace(value=result.value._replace(tensors=tensors))

        return Message({node: passed_on(own) for node, own in self._results.items()}, self._cache_changes())

    def message_of(self, output: object) -> Message:
        """After the forward has come to its end."""
        blank = None if self.cache is None else caches.as_shapes(self._blank_cache)
        value = Pickled.of(output, [self.cache] * (self.cache is not None))
        return Message({END: Result(value, [])}, self._cache_changes(), blank)

    def _cache_changes(self) -> list[Pickled]:
        return [*self._received.cache_changes, caches.as_shapes(self.cache_changes())]

    def _on_node(self, node: Node, call: Forward, arguments: Arguments) -> Any:
        name, turn = node
        stages = self._layout.stages.get(name) or [min(self._layout.stages_of(name))]
        stage, known = stages[min(turn, len(stages) - 1)], objects_in(arguments)
        self.watch_cache(known)
        seed = None if self.seed_offsets is None else draw_seed()
        if stage > self.index:
            raise StageEnds
        if stage < self.index:
            return self._replay(node, arguments, known)
        offset = self.seed_offsets.get(name, 0) if self.seed_offsets and current_context().sp else 0
        with nullcontext() if seed is None else seeded(seed + offset, self._device):
            if self.is_last:
                return call()
            result = result_of(call, arguments)
        value = Pickled.of(result, known)
        last_readers = list(self._last_readers(node, result, value.tensors))
        # A copy, since the code that follows may change it in place, and will do so again on later stages.
        tensors = [
            own.clone() if last > self.index else Absent.of(own)
            for own, last in zip(value.tensors, last_readers, strict=True)
        ]
        self._results[node] = Result(value._replace(tensors=tensors), last_readers)
        return result[0]

    def _last_readers(self, node: Node, result: object, tensors: Sequence[Tensor]) -> Iterator[int]:
        layout, places = self._layout, list(places_in(result))
        # A state that is no `Cache` is gathered from the blocks' results.
        has_state = self._may_cache and self.cache is None and not torch.is_grad_enabled()
        is_unknown = self._sends_all or (has_state if node[0] in layout.blocks else self._sends_inputs)
        for tensor in tensors:
            found = (
                layout.last_readers.get((node, place), layout.count) for own, place in places if own is tensor
            )
            yield layout.count if is_unknown else max(found, default=layout.count)

    def _replay(self, node: Node, arguments: Arguments, known: Sequence[object]) -> Any:
        if node not in self._results:
            raise PlanError(
                f"in this call {node[0]} runs after the first module of stage {self.index}, though an "
                "earlier stage has it. Choose other pp_cuts, or use pp_size=1."
            )

        def own_copy(tensor: Tensor | Absent) -> Tensor:
            filled = tensor.filled(self._device) if isinstance(tensor, Absent) else tensor
            return filled.clone(memory_format=torch.contiguous_format)

        output, writes = self._results[node].value.value(own_copy, known)
        repeat_writes(writes, arguments)
        return output
