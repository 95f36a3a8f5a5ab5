"""PP's dry run: the nodes in their order, what each costs, and whose results and weights each reads."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fsdp_factory._base.chain import Forward
from fsdp_factory._base.compat.torch_dispatch import DispatchMode, is_in_place
from fsdp_factory._base.compat.torch_internals import tensors_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.structure import ancestors, enclosing, find_blocks, is_callable
from ..context.mixers import Arguments
from ..dry_run.proxy import BATCH, LENGTH, ProxyModel
from ..dry_run.run import DryRun
from ..rng import seeded
from .messages import Pickled
from .nodes import Node, Place, intercepted, objects_in, places_in, repeat_writes, result_of

END: Node = ("", 0)
"""Stands for the model's output, and for the code between nodes, which runs up to there."""
INNER: Place = ("inner",)
"""Stands for any tensor that a node makes or changes, and that is no part of its result."""
Source = tuple[Node, Place]


@dataclass
class NodeGraph:
    blocks: list[str]
    """Without those of towers, which count as one node each."""
    modules: list[str]
    """Those whose calls may be nodes."""
    order: list[Node] = field(default_factory=list)
    costs: dict[Node, float] = field(default_factory=dict)
    """The weights by which a token is multiplied."""
    readers: defaultdict[Source, set[Node]] = field(default_factory=lambda: defaultdict(set))
    weight_readers: defaultdict[str, set[Node]] = field(default_factory=lambda: defaultdict(set))
    inputs: set[str] = field(default_factory=set)


def trace_nodes(dry_run: DryRun) -> NodeGraph:
    """On text in both modes, and with each other modality. Raises a `PlanError` that is a clause."""
    try:
        proxy, graph = dry_run.proxy, _modules_of(dry_run)
        inputs, takes = proxy.usual_inputs(), inspect.signature(proxy.model.forward).parameters
        further: dict[str, Any] = {}
        if hasattr(proxy.model.config.get_text_config(), "output_router_logits"):
            further["output_router_logits"] = True
        labels = {"labels": proxy.tokens()} if "labels" in takes and proxy.model.can_generate() else {}
        _NodeTrace(proxy, graph, True).run(inputs | labels if _runs(proxy, inputs | labels, True) else inputs)
        if _runs(proxy, inputs | further, False):  # not if it rescales its weights for that mode
            _NodeTrace(proxy, graph, False).run(inputs | further)
        for batch in dry_run.media.values():
            _NodeTrace(proxy, graph, True).run(batch)
    except PlanError:
        raise
    except Exception as error:
        raise PlanError(
            f"it could not be traced without weights ({type(error).__name__}: {error})"
        ) from error
    return graph


def output_of(proxy: ProxyModel, inputs: Mapping[str, Any], is_training: bool = True) -> Any:
    proxy.on_linear = proxy.linear
    try:
        with torch.no_grad(), seeded(0, torch.device("cpu")):
            return proxy.model.train(is_training)(**inputs)
    finally:
        proxy.model.train()


def _runs(proxy: ProxyModel, inputs: Mapping[str, Any], is_training: bool) -> bool:
    """It also has the model make the tables that it keeps, which would look like results of their nodes."""
    with suppress(Exception):
        output_of(proxy, inputs, is_training)
        return True
    return False


def _modules_of(dry_run: DryRun) -> NodeGraph:
    model, every = dry_run.proxy.model, find_blocks(dry_run.proxy.model)
    lists = {next(ancestors(name)) for name in every if name not in dry_run.idle}
    blocks = [name for name in every if next(ancestors(name)) in lists]
    around, inside = {outer for name in blocks for outer in ancestors(name)}, set(every)
    modules = [
        name
        for name, module in model.named_modules()
        if name and name not in around and not enclosing(name, inside)
        if is_callable(module) and any(True for _ in module.parameters())
    ]
    return NodeGraph(blocks, modules)


class _NodeTrace(DispatchMode):
    """Labels each storage with the results from which the code between nodes has made it."""

    def __init__(self, proxy: ProxyModel, graph: NodeGraph, is_training: bool) -> None:
        super().__init__()
        self._proxy, self._graph, self._is_training = proxy, graph, is_training
        self._sources = WeakKeyDictionary[Any, frozenset[Source]]()
        self._weights = {own.untyped_storage(): name for name, own in proxy.model.named_parameters()}
        self._node, self._order, self._cost = END, list[Node](), 0.0

    def run(self, inputs: Mapping[str, Any]) -> None:
        model, graph = self._proxy.model, self._graph
        with ExitStack() as stack:
            for name, module in model.named_modules():
                if next(module.parameters(recurse=name in self._proxy.customs), None) is not None:
                    hook = functools.partial(self._count, name)
                    stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            stack.enter_context(
                intercepted({name: model.get_submodule(name) for name in graph.modules}, self._on_node)
            )
            with self:
                output = output_of(self._proxy, inputs, self._is_training)
        self._read(self._sources_of(Pickled.of(output).tensors))
        graph.inputs.update(inputs)
        position = len(graph.order)
        for node in reversed(self._order):  # a new one goes before the next that is known
            if node not in graph.order:
                graph.order.insert(position, node)
            position = graph.order.index(node)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, given = operator(*args, **kwargs or {}), list(tensors_in((args, kwargs)))
        name = operator.overloadpacket.__name__
        read = [] if name.endswith("_like") or name.startswith("new_") else given
        for weight in filter(None, (self._weights.get(own.untyped_storage()) for own in read)):
            self._graph.weight_readers[weight].add(self._node)
        sources = self._sources_of(read)
        if self._node != END or torch.Tag.data_dependent_output in operator.tags:
            self._read(sources)
        else:  # integers may decide a shape, or a branch
            self._read(self._sources_of([own for own in read if not own.is_floating_point()]))
        storages = {own.untyped_storage() for own in given}
        for storage in (own.untyped_storage() for own in tensors_in(output)):
            if is_in_place(operator) or storage not in storages:
                self._sources[storage] = sources if self._node == END else frozenset([(self._node, INNER)])
        return output

    def _on_node(self, node: Node, call: Forward, arguments: Arguments) -> Any:
        self._order.append(node)
        self._node, self._cost = node, 0.0
        result, known = result_of(call, arguments), objects_in(arguments)
        pickled = Pickled.of(result, known)
        copies = {
            own: own.clone() for own in pickled.tensors
        }  # which counts an input that is handed on as read
        places = defaultdict[Tensor, set[Source]](set)
        for tensor, place in places_in(result):
            places[tensor].add((node, place))
            self._graph.readers.setdefault((node, place), set())
        for tensor, copy in copies.items():
            self._sources[copy.untyped_storage()] = frozenset(places[tensor])
        self._node = END
        self._graph.costs.setdefault(node, self._cost)
        output, writes = pickled.value(copies.__getitem__, known)
        repeat_writes(writes, arguments)
        return output

    def _count(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        proxy, graph = self._proxy, self._graph
        if self._node == END and enclosing(name, graph.blocks):  # the proxy's layers read no weight
            graph.weight_readers[next(module.named_parameters(name))[0]].add(END)
        if not isinstance(module, nn.Embedding):
            weights = module.parameters(recurse=name in proxy.customs)
            self._cost += sum(own.numel() for own in weights if own.ndim > 1) * self._share(
                name, (args, kwargs)
            )

    def _share(self, name: str, inputs: object) -> float:
        """Of a module's weights and of the batch's tokens. A tower counts as if each token passed it."""
        tensors = iter(tensors_in(inputs))
        if (first := next(tensors, None)) is None or self._graph.order:
            return 1.0
        rows = first.shape[:-1].numel() / (BATCH * LENGTH)
        if name in self._proxy.expert_counts:
            choices = (own.shape[-1] for own in tensors if own.shape[:-1] == first.shape[:-1])
            return rows * next(choices, 1) / self._proxy.expert_counts[name]
        return rows if name in self._proxy.linears else 1.0

    def _sources_of(self, tensors: list[Tensor]) -> frozenset[Source]:
        return frozenset().union(*(self._sources.get(own.untyped_storage(), ()) for own in tensors))

    def _read(self, sources: frozenset[Source]) -> None:
        for source in sources:
            if source[0] != self._node:
                self._graph.readers[source].add(self._node)
