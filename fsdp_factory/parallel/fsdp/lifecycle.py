"""The life of a sharded model: allocated, prefetching, and kept sound between calls."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp
from transformers import PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.chain import Forward, wrap_method
from fsdp_factory._base.compat.torch_autograd import (
    before_unshard_in_backward,
    on_reduction,
    without_reduction,
)
from fsdp_factory._base.compat.torch_backports import reset_iter_state
from fsdp_factory._base.compat.torch_dtensor import follow_rebinding, local_of
from fsdp_factory._base.compat.torch_internals import (
    after_backward,
    backward_is_open,
    clear_unsharded_gradients,
    gathered_parameters,
    has_run,
    is_in_backward,
    map_tensors,
    reshard_every_parameter,
    show_gathered,
    tensors_in,
    writes_to,
)
from fsdp_factory._base.errors import PlanError, abridge
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.initialize import drop_parameters
from fsdp_factory.models.structure import contains
from fsdp_factory.runtime.device import free_memory
from fsdp_factory.runtime.watchdog import on_all_ranks
from ..forward_context import current_context
from ..layout import Layout
from ..mesh import Mesh
from .apply import allocate, shard_units
from .backward import BackwardEntries
from .reduced import ReducedGradients
from .replicated import ReplicatedParameters
from .shards import Shards
from .split import SplitParameters
from .units import ROOT, first_in_backward, plan_prefetch

_LEAST_LOSS_SCALE = 8
"""The gradient of an unscaled mean adds up to 1 at the loss, and to at most 2 at the logits."""


class FullySharded:
    """Shards a model, and allocates the shards without filling them."""

    def __init__(
        self, model: PreTrainedModel, layout: Layout, mesh: Mesh, kept: Mapping[str, Any] = {}
    ) -> None:
        layout = layout.on_rank(mesh.rank)
        self._layout, self._mesh, self.device = layout, mesh, mesh.device
        self._awaits_backward = self._is_in_backward = self._accumulates = self._is_pipelined = False
        self._loss_scale: float | None = None
        self._kept = {"forward": Counter[str](), "backward": Counter[str]()}
        """For how many reasons each unit stays gathered after that pass."""
        self._gathered_from: list[tuple[int, int]] | None = None
        """Within `gathered`, the state of the shards as of the last call."""
        self._depth = 0
        self._units: dict[str, Any] = {name: model.get_submodule(name) for name in layout.units}
        self._head = [
            name for name in self._units if name and contains(name, layout.head.output_layer or ROOT)
        ]
        self.is_asleep = self.is_replaced = self.has_had_backward = False
        drop_parameters(model)
        shard_units(model, layout, mesh)
        self._replicated = ReplicatedParameters(model, layout, mesh, kept)
        self._set_prefetch()
        allocate(model, layout, mesh, kept)
        self._replicated.attach()
        self.shards = Shards(model, layout, mesh)
        self._stored, self._reduced = self.shards.parameters.values(), ReducedGradients(self.shards, mesh)
        for unit in self._units.values():
            before_unshard_in_backward(unit, self._require_unchanged)
            on_reduction(unit, self._reduced.note_used)
        if any(own.split for own in layout.placements.values()):
            SplitParameters(model, layout, self.shards)
        self._unsharded_bytes = layout.compute_dtype.itemsize * sum(
            math.prod(own.unsharded_shape(0)) for own in layout.placements.values() if own.is_on(mesh.rank)
        )
        BackwardEntries(model, self._units, self._before_backward)
        self._first_call = model.register_forward_pre_hook(self._before_first_forward, prepend=True)
        self._guard = ParameterGuard(model, self._replicated.stand_ins())
        model.register_forward_pre_hook(self._check_parameters, prepend=True)
        model.register_forward_hook(self._after_forward)
        if model.can_generate():
            wrap_method(model, "generate", self._generate)

    @property
    def is_running(self) -> bool:
        """Whether a call of the model is under way."""
        return self._depth > 0

    def require_awake(self) -> None:
        if self.is_asleep:
            raise PlanError(
                "the engine is asleep, and its weights are on the host. Call engine.wake() first."
            )

    def require_idle(self, purpose: str) -> None:
        """Leaves the modules with their shards."""
        self.require_awake()
        if self.is_running or is_in_backward() or self._gathered_from is not None:
            raise PlanError(
                f"{purpose} cannot be done within a call of the model, or within engine.gathered()."
            )
        self.settle()
        self.reshard()

    def follow_shards(self) -> None:
        """After they have moved, lets go of the memory that they had."""
        self._replicated.release()
        for unit in self._units.values():
            follow_rebinding(unit)

    def reshard(self) -> None:
        self._awaits_backward = False
        for unit in self._units.values():
            unit.reshard()

    def recover(self) -> None:
        """After an error in a pass. Without this, FSDP's next backward is silently wrong."""
        if has_run(self._units[ROOT]):
            reset_iter_state(self._units[ROOT])
            reshard_every_parameter(self._units[ROOT])
        self._awaits_backward = self._is_in_backward = False
        self._replicated.reset()
        self._reduced.reset()
        clear_unsharded_gradients(self._units[ROOT])

    @contextmanager
    def recovering(self) -> Iterator[None]:
        """Around a call of the model, with its hooks."""
        self.settle()
        if not self.is_running:
            self._refresh()
        try:
            with overridden(self, "_depth", self._depth + 1):
                yield
        except BaseException:
            self.recover()
            raise

    def _refresh(self) -> None:
        """The weights may have changed since they were gathered."""
        is_fresh = False
        if self._gathered_from is not None:
            state = [(id(shard), writes_to(shard)) for shard in map(local_of, self._stored)]
            is_fresh, self._gathered_from = self._holds_everywhere(state == self._gathered_from), state
        if is_fresh:
            self._show_gathered(True)
        elif self._awaits_backward:
            self.reshard()
        for unit in self._units.values():
            follow_rebinding(unit)

    def _holds_everywhere(self, fact: bool) -> bool:
        return bool(self._mesh.stage_hosts.all_reduce_(torch.tensor(int(fact), device="cpu"), ReduceOp.MIN))

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Each unit stays gathered from its first use, unless a weight changes."""
        if self._gathered_from is not None:
            yield
            return
        try:
            with (
                overridden(self, "_gathered_from", []),
                self._keeping("forward", self._units),
                self._keeping("backward", self._units),
            ):
                yield
        finally:
            self.reshard()

    @contextmanager
    def _keeping(self, after: str, names: Collection[str]) -> Iterator[None]:
        def count(step: int) -> None:
            for name in names:
                self._kept[after][name] += step
                unit, reshards = self._units[name], not self._kept[after][name]
                if after == "backward":
                    unit.set_reshard_after_backward(reshards, recurse=False)
                else:
                    is_planned = self._layout.units[name].reshard_after_forward
                    unit.set_reshard_after_forward(reshards and is_planned, recurse=False)

        count(1)
        try:
            yield
        finally:
            count(-1)

    def settle(self) -> None:
        """A backward that the user started ends in no code of ours, so a failed one is found only later."""
        if is_in_backward() or not (backward_is_open(self._units[ROOT]) or self._is_in_backward):
            return
        self.recover()
        if self.drop_gradients():
            log.warning("The last backward did not finish, so the model's gradients were dropped.")

    def drop_gradients(self) -> bool:
        """Returns whether there were any."""
        had_some = any(parameter.grad is not None for parameter in self._stored)
        for parameter in self._stored:
            parameter.grad = None
        return had_some

    def loss_scaled(self, scale: float) -> AbstractContextManager[None]:
        """Around a backward whose loss has the engine's scale."""
        return overridden(self, "_loss_scale", scale)

    def backward_follows(self) -> AbstractContextManager[None]:
        """Keeps gathered the units with which backward starts at once."""
        return self._keeping("forward", first_in_backward(self._units, self._layout.head.output_layer))

    def head_kept(self) -> AbstractContextManager[None]:
        """Keeps the output layer gathered to the end of a call, for its deferred logits."""
        return self._keeping("forward", self._head)

    def unshard_head(self) -> None:
        """For a backward that computes deferred logits again. A call since their own may have freed it."""
        for name in self._head:
            self._units[name].unshard()

    @contextmanager
    def micro_batch_follows(self, keep_gathered: bool = True) -> Iterator[None]:
        """Around a backward that is not the step's last. Sums over replicas wait for that one.

        So do the gathers of units that stay whole between their passes, since there is room for them all.
        """
        units = self._layout.units
        kept = [name for name, unit in units.items() if keep_gathered and not unit.reshard_after_forward]
        with overridden(self, "_accumulates", True), ExitStack() as stack:
            if self._layout.defers_replicas:
                self._units[ROOT].set_requires_all_reduce(False)
                stack.callback(self._units[ROOT].set_requires_all_reduce, True)
                stack.enter_context(overridden(self._replicated, "defers", True))
            stack.enter_context(self._keeping("backward", kept))
            yield

    @contextmanager
    def pipelined(self) -> Iterator[None]:
        """Around all passes of all stages. No weight changes in it. Gradients are whole at its end."""
        if not is_in_backward():
            self._refresh()
        self.has_had_backward = True
        self._reduced.open()
        with overridden(self, "_accumulates", True), overridden(self, "_is_pipelined", True):
            yield
        if not self._accumulates:
            self._reduced.close(self._loss_scale or 1.0)

    def show_gathered(self) -> None:
        """For another stage's forward, or another micro-batch's, with the same weights."""
        if self._awaits_backward:
            self._show_gathered(True)

    def backward_of_stage(self, stage: int) -> AbstractContextManager[None]:
        pipeline = self._layout.pipeline
        assert pipeline is not None
        if stage == pipeline.count - 1 and self._kept["forward"].total():
            self.unshard_head()
        own = self._units_of(stage)
        return without_reduction(unit for name, unit in self._units.items() if name and name not in own)

    def _units_of(self, stage: int) -> list[str]:
        pipeline = self._layout.pipeline
        return [name for name in self._units if not (pipeline and name) or stage in pipeline.stages_of(name)]

    def _set_prefetch(self) -> None:
        layout, pipeline = self._layout, self._layout.pipeline
        forward, backward = dict[str, list[str]](), dict[str, list[str]]()
        for stage in range(self._mesh.pp_rank, pipeline.count, pipeline.ranks) if pipeline else [0]:
            experts = [name for name in layout.experts.grids if name in self._units_of(stage)]
            own = plan_prefetch(
                self._units_of(stage), experts, layout.config.fsdp_plan, has_default=not pipeline
            )
            forward, backward = forward | own[0], backward | own[1]
        for name, unit in self._units.items():
            if ahead := [self._units[own] for own in forward.get(name, ())]:
                unit.register_forward_pre_hook(functools.partial(_prefetch_in_forward, ahead), prepend=True)
            unit.set_modules_to_backward_prefetch([self._units[own] for own in backward.get(name, ())])

    @on_all_ranks("generate")
    def _generate(self, generate: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Runs inside a call of the root, since it calls parts such as an encoder before the model itself."""
        with self._mesh.together():
            self.require_awake()
        model, outputs = self._units[ROOT], list[Any]()
        args, kwargs = map_tensors(
            lambda tensor: tensor.to(self._mesh.device), (args, kwargs)
        )  # as a call does
        # With a static cache it would capture CUDA graphs, over weights that are freed after each token.
        kwargs = {"disable_compile": True} | kwargs

        def as_forward(**_: Any) -> None:
            stack.close()
            outputs.append(generate(*args, **kwargs))

        # Half, since the cache and the activations need room too.
        fits = self._holds_everywhere(self._unsharded_bytes <= free_memory(self._mesh.device) / 2)
        with (
            self.gathered() if fits else nullcontext(),
            self.recovering(),
            ExitStack() as stack,
            torch.no_grad(),
        ):
            stack.enter_context(overridden(model, "forward", as_forward))
            nn.Module.__call__(model, input_ids=None)  # torch 2.10 fails on a call with no argument
        return outputs[0]

    def _before_first_forward(self, *_: Any) -> None:
        self._first_call.remove()
        if torch.is_inference_mode_enabled():
            # FSDP keeps the buffers of its first gather for good, and inference tensors cannot be trained.
            with torch.inference_mode(False):
                for unit in self._units.values():
                    unit.unshard()
                    unit.reshard()

    def _check_parameters(self, model: nn.Module, _: Any) -> None:
        if self._depth <= 1:  # and not between two tokens
            self._guard.check(model)

    def _after_forward(self, model: nn.Module, args: Any, output: Any) -> None:
        """Units may stay gathered for a backward. Until it starts, users see the shards."""
        if self._gathered_from is not None:
            if self._depth == 1:  # and not between two tokens
                self._show_gathered(False)
        elif (model.training or current_context().loss) and any(
            tensor.requires_grad for tensor in tensors_in(output)
        ):
            self._show_gathered(False)
        else:
            self.reshard()

    def _show_gathered(self, is_shown: bool) -> None:
        self._awaits_backward = not is_shown
        for unit in self._units.values():
            show_gathered(unit, is_shown)

    def _before_backward(self, grad: Tensor) -> None:
        """Runs for each call of the model that the backward reaches."""
        if not self._is_in_backward:
            self._is_in_backward = self.has_had_backward = True
            if not self._layout.pipeline:
                self.check_backward(grad)
            elif not self._is_pipelined:
                raise PlanError(
                    "with pp_size, a backward must start from what the model returns, and this one starts "
                    "from a tensor within one stage. Ask for output_hidden_states, or use pp_size=1."
                )
            self._show_gathered(True)
            self._replicated.show_working()
            self._reduced.open()
            after_backward(self._after_backward)  # after FSDP's own, which was queued first

    def _after_backward(self) -> None:
        self._replicated.reduce(self._reduced.note_used)
        self._is_in_backward = False
        if self._gathered_from is not None:
            self._show_gathered(False)
        if not self._accumulates:
            self._reduced.close(self._loss_scale or 1.0)

    def _require_unchanged(self) -> None:
        self.require_awake()
        if self.is_replaced:
            raise PlanError(
                "an adapter was added or deleted between this forward and its backward. Do so before."
            )

    def check_backward(self, grad: Tensor) -> None:
        self._require_unchanged()
        if torch.is_grad_enabled():
            raise PlanError(
                "create_graph=True cannot be used on a sharded model: its weights are freed as backward "
                "passes them. For a gradient penalty, use a finite difference of two forward calls."
            )
        if self._layout.compute_dtype == torch.float16 and self._loss_scale is None:
            total = self._mesh.stage.all_reduce_(grad.abs().sum(dtype=torch.float32), ReduceOp.MAX)
            if 0 < total < _LEAST_LOSS_SCALE:
                raise PlanError(
                    "with param_dtype='fp16', this backward would flush small gradients to zero. Use "
                    "engine.forward_backward, which scales the loss, or a GradScaler, or bf16."
                )


def _prefetch_in_forward(ahead: list[Any], unit: Any, _: object) -> None:
    """While a unit is recomputed, those after it are done. Gathered again, they would stay to the end."""
    unit.set_modules_to_forward_prefetch([] if is_in_backward() else ahead)


class ParameterGuard:
    """`stand_ins` take the place of stored parameters during a pass."""

    def __init__(self, model: nn.Module, stand_ins: Iterable[nn.Parameter]) -> None:
        self._stored = dict(model.named_parameters())
        self._known = {*self._stored.values(), *stand_ins}

    def check(self, model: nn.Module) -> None:
        present = dict(model.named_parameters())
        if not self._known.issuperset(present.values()):
            self._known.update(gathered_parameters(model))
            if late := [name for name, parameter in model.named_parameters() if parameter not in self._known]:
                raise PlanError(
                    f"{abridge(late, 2)} came into the model after it was sharded, and would differ among "
                    "ranks. Give adapters as peft_config in the model arguments, or to engine.add_adapter. "
                    "For other layers, register a model class that has them."
                )
        if gone := [name for name in self._stored if name not in present]:
            raise PlanError(
                f"{abridge(gone, 2)} was removed, renamed or tied after the model was sharded. Drop layers "
                "with config_overrides, and make pruning permanent with prune.remove."
            )
        if coarse := [n for n, p in self._stored.items() if p.requires_grad and p.dtype != torch.float32]:
            raise PlanError(
                f"{abridge(coarse, 2)} is trainable but not stored in fp32: it was unfrozen or cast after "
                "sharding. Choose with freeze_modules and param_dtype, when you create the model."
            )
