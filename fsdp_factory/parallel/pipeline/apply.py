"""The model's calls under PP: a step's micro-batches by the schedule, and any other call stage by stage."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fsdp_factory._base.chain import Forward, by_name, chain
from fsdp_factory._base.compat.torch_autograd import backward_keeps_graph
from fsdp_factory._base.compat.torch_internals import leaves_in, map_leaves, map_tensors, put, tensors_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.phases import phase
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.structure import parameter_aliases
from ..fsdp.backward import leading_to
from ..fsdp.gathering import within_a_stage
from ..fsdp.lifecycle import FullySharded
from ..fsdp.units import ROOT
from ..layout import Layout
from ..lockstep import digest_of
from ..mesh import Mesh
from ..rng import draw_seed, seeded
from . import caches
from .executor import Executor
from .messages import Absent
from .schedule import Work, actions_of
from .stage import Message, Stage, StageEnds
from .trace import END

Gradients = Sequence[Tensor | None]
Graphs = dict[tuple[int, int], tuple[list[Tensor], list[Tensor]]]
"""By stage and micro-batch, the tensors that a forward has received and sent, until its backward."""
Leaves = dict[Tensor, Tensor]
"""For each input that needs a gradient, what the stages get in its place."""


class Pipeline:
    def __init__(self, model: PreTrainedModel, layout: Layout, mesh: Mesh, sharded: FullySharded) -> None:
        assert layout.pipeline is not None
        self._model, self._layout, self._mesh, self._sharded = model, layout.pipeline, mesh, sharded
        self._executor = Executor(mesh, self._layout.count)
        self._modules = {name: model.get_submodule(name) for name in self._layout.stages}
        self._stand_ins = list(_stand_ins(model, layout, mesh))
        stored = model.state_dict().keys()
        self._buffers = [name for name, _ in model.named_buffers() if name in stored]
        """Which a stage may update, as batch normalisation does."""
        # Within an SP span, the TP ranks have tokens of their own.
        self._seed_offsets = {name: mesh.tp.rank for span in layout.tensor.spans for name in span.blocks[1:]}
        self.stage: Stage | None = None
        """The one that runs."""
        self.part: str | None = None
        """The module that is called in place of the model."""
        self._is_entered = self._has_nodes = False
        self._cut: list[Message] = []
        """That of the call under way, once it has ended at its cut."""
        self._leaves = Leaves()
        """Of the step under way."""
        chain(model).wrap("pp.stage", self._until_cut)
        chain(model).wrap("pp.nodes", self._with_nodes)

    def call(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """A call of the model with its hooks. In a step, one that is cut short gives its `Message`."""
        if self.stage is None:
            return self._in_turn(forward, args, kwargs)
        if self._is_entered:
            return forward(*args, **kwargs)
        return self._on_stage(self.stage, forward, *_detached((args, kwargs), self._leaves))

    def step(self, batches: Sequence[Mapping[str, Any]], loss_of: Callable[[int], Tensor]) -> None:
        """Both passes of each. `loss_of` calls the model, and returns only on the last stage."""
        seed, graphs, count = self._agreed_seed(batches), Graphs(), len(batches)

        def compute(work: Work, received: Any) -> Any:
            if work.is_backward:
                is_last = work.micro_batch == count - 1
                with nullcontext() if is_last else self._sharded.micro_batch_follows():
                    ones = [torch.ones_like(own) for own in graphs[work[1:]][1] if received is None]
                    return self._backward(work.stage, *graphs.pop(work[1:]), received or ones)
            with self._running(work, received or Message(), seed):
                try:
                    message, sent = None, [loss_of(work.micro_batch)]
                except StageEnds as end:
                    message, sent = end.args[0], end.args[0].tensors()
            graphs[work[1:]] = (received or Message()).tensors(), sent
            return message

        with self._sharded.pipelined(), overridden(self, "_leaves", leaves := Leaves()):
            self._executor.run(self._actions(count), compute)
            if leaves:
                torch.autograd.backward(list(leaves), self._summed_gradients(list(leaves.values())))
        self._sharded.shards.broadcast_buffers(self._buffers)

    def from_last_stage(self, value: Any) -> Any:
        return self._executor.from_last_rank(value)

    def _in_turn(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        """Every rank gets the output. Its backward runs those of the stages."""
        given = next(filter(caches.is_cache, leaves_in((args, kwargs))), None)
        if given is not None and torch.is_grad_enabled():
            raise PlanError(
                "with pp_size, a call that goes on from a cache has no gradient. Use torch.no_grad()."
            )
        seed, graphs = self._agreed_seed((args, kwargs)), Graphs()
        inputs = _detached((args, kwargs), leaves := Leaves())
        messages, own_changes = [Message()], dict[int, caches.Changes]()

        def compute(work: Work, received: Message | None) -> Message:
            message = received = received or Message()
            if END not in received.results:
                with self._running(work, received, seed) as stage:
                    own = map_leaves(
                        lambda leaf: caches.copied(leaf) if caches.is_cache(leaf) else leaf, inputs
                    )
                    stage.watch_cache(leaves_in(own))
                    output = self._on_stage(stage, forward, *own)
                    message = output if isinstance(output, Message) else stage.message_of(output)
                    own_changes[work.stage] = stage.cache_changes()
            graphs[work.stage, 0], messages[0] = (received.tensors(), message.tensors()), message
            return message

        self._executor.run((own for own in self._actions(1) if not own.work.is_backward), compute)
        message = self.from_last_stage(messages[0])
        if self._model.training:
            self._sharded.shards.broadcast_buffers(self._buffers)
        tensors = message.tensors()
        if any(own.requires_grad for own in tensors):
            anchor, refuse_inputs = leading_to(self._sharded.shards.parameters.values())
            backward = functools.partial(self._backward_in_turn, graphs, list(leaves.values()), refuse_inputs)
            tensors = _Stages.apply(backward, tensors, anchor, *leaves)
        cache, outputs, device = (
            self._cache_after(message, given, own_changes),
            iter(tensors),
            self._mesh.device,
        )
        if given is not None and any(own.isnan().any() for own in tensors[:1]):
            raise PlanError(
                "a call that goes on from a cache gave NaN. With pp_size, that also happens if a layer reads "
                "the cache of another stage's layer. Try use_cache=False."
            )
        return message.results[END].value.value(
            lambda own: own.filled(device) if isinstance(own, Absent) else next(outputs), [cache]
        )

    def _cache_after(self, message: Message, given: Any, own_changes: Mapping[int, caches.Changes]) -> Any:
        if given is None and message.blank_cache is None:
            return None
        device = self._mesh.device
        cache = (
            caches.from_shapes(message.blank_cache, device)
            if given is None and message.blank_cache
            else given
        )
        for stage, shapes in enumerate(message.cache_changes):
            caches.apply_changes(
                cache, own_changes[stage] if stage in own_changes else caches.from_shapes(shapes, device)
            )
        return cache

    def _backward_in_turn(
        self, graphs: Graphs, leaves: Sequence[Tensor], refuse_inputs: Forward, grads: Gradients
    ) -> Gradients:
        """From the gradients of the output, of which the last stage's count, to those of the inputs."""
        refuse_inputs()
        keeps = backward_keeps_graph()
        if not graphs:
            raise RuntimeError("this call's backward has run already. Give the first one retain_graph=True.")
        self._sharded.check_backward(next((own for own in grads if own is not None), torch.zeros(())))

        def compute(work: Work, received: Gradients | None) -> Gradients:
            own = graphs[work[1:]] if keeps else graphs.pop(work[1:])
            return self._backward(work.stage, *own, grads if received is None else received, keeps)

        try:
            with self._sharded.pipelined():
                self._executor.run((own for own in self._actions(1) if own.work.is_backward), compute)
        except BaseException:
            self._sharded.recover()
            self._sharded.drop_gradients()
            raise
        return self._summed_gradients(leaves)

    def _summed_gradients(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        """Any stage may have read an input."""
        found = zip(leaves, _taken(leaves), strict=True)
        return [
            self._mesh.pp.all_reduce(torch.zeros_like(own) if grad is None else grad) for own, grad in found
        ]

    @phase("backward")
    def _backward(
        self,
        stage: int,
        received: Sequence[Tensor],
        sent: Sequence[Tensor],
        grads: Gradients,
        keeps: bool = False,
    ) -> Gradients:
        pairs = [
            (own, grad)
            for own, grad in zip(sent, grads, strict=True)
            if grad is not None and own.requires_grad
        ]
        if pairs:
            with self._sharded.backward_of_stage(stage), within_a_stage():
                torch.autograd.backward(*map(list, zip(*pairs, strict=True)), retain_graph=keeps)  # type: ignore[arg-type, misc]
        return _taken(received)

    def _actions(self, micro_batches: int) -> Any:
        return actions_of(self._mesh.pp_rank, self._layout.ranks, self._layout.count, micro_batches)

    def _agreed_seed(self, inputs: Sequence[Any]) -> int | None:
        """That of the first stage, if anything may be drawn. Also checks that all stages have one batch."""
        draws, mesh = self._model.training or torch.is_grad_enabled(), self._mesh
        own = (digest_of(inputs, with_floats=False), draw_seed() if draws else 0)
        digests, seeds = mesh.of_each_rank(own).view(mesh.sizes.pp, -1, 2).unbind(2)
        if len(odd := (digests != digests[0]).nonzero()):
            stage, place = odd[0].tolist()
            raise PlanError(
                f"ranks {place} and {place + stage * mesh.stage.size} are stages of one pipeline "
                f"(pp_size={mesh.sizes.pp}) but got different batches. Choose rows by engine.dp_rank and "
                "engine.dp_size, as engine.dataloader does, and seed any randomness in making them by "
                "engine.dp_rank."
            )
        return int(seeds[0, mesh.stage.rank]) if draws else None

    @contextmanager
    def _running(self, work: Work, received: Message, seed: int | None) -> Iterator[Stage]:
        stage, device = Stage(self._layout, work.stage, received, self._mesh.device), self._mesh.device
        stage.is_of_a_part = self.part is not None
        self._sharded.show_gathered()
        with ExitStack() as stack, overridden(self, "stage", stage), within_a_stage():
            if seed is not None:
                stack.enter_context(seeded(hash((seed, work.micro_batch)) % 2**31, device))
                stage.seed_offsets = self._seed_offsets
            yield stage

    def _on_stage(self, stage: Stage, forward: Forward, args: Any, kwargs: Any) -> Any:
        with overridden(self, "_is_entered", True), overridden(self, "_cut", cut := list[Message]()):
            output = forward(*args, **kwargs)
        if not cut:
            return output
        # FSDP's backward begins at the tensors that the root has returned.
        tensors, results = iter(output), {}
        for node, result in cut[0].results.items():
            own = [next(tensors) if isinstance(each, Tensor) else each for each in result.value.tensors]
            results[node] = result._replace(value=result.value._replace(tensors=own))
        return replace(cut[0], results=results)

    def _until_cut(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Inside the root's hooks, so that FSDP sees a call like any other."""
        if self.stage is None or self._has_nodes:  # or a later forward calls the model again
            return forward(*args, **kwargs)
        stored = [getattr(module, leaf) for module, leaf, _ in self._stand_ins]
        try:
            for module, leaf, stand_in in self._stand_ins:
                put(module, leaf, stand_in)
            return forward(*args, **kwargs)
        except StageEnds:
            self._cut.append(message := self.stage.message())
            return message.tensors()
        finally:
            for (module, leaf, _), parameter in zip(self._stand_ins, stored, strict=True):
                put(module, leaf, parameter)

    def _with_nodes(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self.stage is None or self._has_nodes:
            return forward(*args, **kwargs)
        modules = self._modules
        if self.part and self._layout.stages_of(self.part):
            modules = {self.part: self._model.get_submodule(self.part)} | modules
        answering = self.stage.answering(modules, self._model.config, by_name(forward, args, kwargs))
        with overridden(self, "_has_nodes", True), answering:
            return forward(*args, **kwargs)


def _stand_ins(model: nn.Module, layout: Layout, mesh: Mesh) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """For other stages' weights outside the blocks, whose dtype the code between nodes may ask for."""
    aliases = parameter_aliases(model)
    for name in (*layout.units[ROOT].parameters, *layout.replicated):
        if not layout.placements[name].is_on(mesh.rank):
            stored = layout.stored_dtypes[name]
            dtype = layout.dtype_of(name) if stored.is_floating_point else stored
            filled = Absent(layout.placements[name].shape, dtype, False).filled(mesh.device)
            for path, _, leaf in (alias.rpartition(".") for alias in aliases[name]):
                yield model.get_submodule(path), leaf, nn.Parameter(filled, False)


def _detached(inputs: Any, leaves: Leaves) -> Any:
    """The caller's graph is the same on all ranks, and may hold calls of the model. No stage enters it."""
    for own in tensors_in(inputs):
        if own.requires_grad and torch.is_grad_enabled() and own not in leaves:
            leaves[own] = own.detach().requires_grad_()
    return map_tensors(lambda own: leaves.get(own, own), inputs) if leaves else inputs


def _taken(leaves: Sequence[Tensor]) -> Gradients:
    grads = [own.grad for own in leaves]
    for leaf in leaves:
        leaf.grad = None
    return grads


class _Stages(torch.autograd.Function):
    """Stands for all stages in the caller's graph."""

    @staticmethod
    def forward(
        ctx: Any, backward: Callable[[Gradients], Gradients], outputs: list[Tensor], *_: Tensor
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.run = backward
        detached = [own.detach() for own in outputs]
        ctx.mark_non_differentiable(
            *(new for new, own in zip(detached, outputs, strict=True) if not own.requires_grad)
        )
        return tuple(detached)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, None, *ctx.run(grads)
