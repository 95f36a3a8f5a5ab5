"""One model and batch on one kind of hardware: the layouts, traces and storage that a search asks for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.plans import ParallelEngineConfig
from fsdp_factory.models.adapters.wrappers import adapted_names
from fsdp_factory.models.reduced_depth import ReducedDepth
from fsdp_factory.models.structure import enclosing
from fsdp_factory.parallel.dry_run.run import DryRun, Memo
from fsdp_factory.parallel.fsdp.units import ROOT
from fsdp_factory.parallel.layout import Layout, resolve_layout
from fsdp_factory.parallel.pipeline.resolve import holders_of, resolve_pipeline_layout
from fsdp_factory.training.optim.roles import roles_of
from .costs import Shares, UnitCosts, unit_costs
from .hardware import Hardware
from .replay import REPLICATED, Held, Replay, storage_of
from .stages import StagedModel
from .trace import Trace, runnable_copy, tokens_in, trace_step


class Choice(NamedTuple):
    """The fields of `ParallelArguments` that a search fills in. None shards over all ranks that are left."""

    fsdp_size: int | None = None
    tp_size: int = 1
    cp_size: int = 1
    ep_size: int = 1
    ep_fsdp_size: int | None = None
    recompute: bool = False
    pp_size: int = 1

    def as_computed(self) -> "Choice":
        """Without what only changes where weights are stored."""
        return self._replace(fsdp_size=None, ep_fsdp_size=None, pp_size=1)


class Untraceable(PlanError):
    """The model failed on fake tensors, which says nothing against training it."""


class Study:
    def __init__(
        self,
        model: PreTrainedModel,
        reduced: ReducedDepth,
        plan: ParallelEngineConfig,
        hardware: Hardware,
        batch: Mapping[str, Any],
        micro_batches: int,
        optimizer: str | None = None,
        has_reference: bool = False,
    ) -> None:
        self._held = Held(optimizer, has_reference, roles_of(reduced.model))
        self.reduced, self.hardware, self.batch, self.micro_batches = reduced, hardware, batch, micro_batches
        self.tokens = tokens_in(batch)
        self._plan, self._dry_run, self._memo = plan, DryRun(reduced.model), Memo()
        self._model, self._traced = model, set[Choice]()

    def config(self, choice: Choice) -> ParallelEngineConfig:
        """That of the whole model on the ranks of one stage."""
        return self._plan.model_copy(
            update={
                "fully_shard_parallel_size": choice.fsdp_size,
                "tensor_parallel_size": choice.tp_size,
                "context_parallel_size": choice.cp_size,
                "expert_parallel_size": choice.ep_size,
                "expert_fully_shard_parallel_size": choice.ep_fsdp_size,
                "recompute": choice.recompute,
                "pipeline_parallel_size": 1,
            }
        )

    def layout(self, choice: Choice, world: int) -> Layout:
        model, device_type = self.reduced.model, self.hardware.device_type
        return self._memo.recall(
            ("layout", choice, world),
            lambda: resolve_layout(
                self.config(choice), model, world // choice.pp_size, device_type, self._dry_run
            ),
        )

    def staged(self, pp_size: int, recompute: bool) -> StagedModel:
        def cut() -> StagedModel:
            model, plan = (
                self._model,
                self._plan.model_copy(update={"pipeline_parallel_size": pp_size, "recompute": recompute}),
            )
            layout = resolve_pipeline_layout(plan, self._memo.recall("full depth", lambda: DryRun(model)))
            assert layout is not None
            return StagedModel(model, layout, holders_of(model, layout, adapted_names(model)))

        return self._memo.recall(("staged", pp_size, recompute), cut)

    def shares(self, staged: StagedModel, layout: Layout) -> Shares:
        def find() -> Shares:
            kept, root = self.reduced.kept_name, set(layout.units[ROOT].parameters)
            of_experts = {name for name in staged.holders if enclosing(kept(name), layout.experts.grids)}
            kinds = (
                lambda own: own not in of_experts,
                of_experts.__contains__,
                lambda own: kept(own) in root,
            )
            return Shares(*map(staged.shares, kinds))

        return self._memo.recall(("shares", id(staged), tuple(layout.experts.grids)), find)

    def hidden_bytes(self, layout: Layout) -> float:
        """Of a rank's hidden state between two blocks."""
        width = getattr(self._model.config.get_text_config(), "hidden_size", 0)
        shards = layout.sizes.cp * (layout.sizes.tp if layout.tensor.spans else 1)
        return self.tokens * width * layout.compute_dtype.itemsize / shards

    def has_traced(self, choice: Choice) -> bool:
        return choice.as_computed() in self._traced

    def trace(self, choice: Choice, world: int) -> Trace:
        """Any `world` on which the choice is valid gives the same."""
        choice = choice.as_computed()
        trace = self._memo.recall(("trace", choice), lambda: self._trace(choice, world))
        self._traced.add(choice)
        return trace

    def replay(self, trace: Trace, layout: Layout) -> Replay:
        return self._memo.recall(("replay", trace.events), lambda: Replay(trace.events, self.reduced, layout))

    def part(self, choice: Choice, world: int, replay: Replay, is_experts: bool) -> UnitCosts:
        """What the experts that are sharded by EP add to a step, or what all other parameters do."""

        def find() -> UnitCosts:
            layout = self.layout(choice, world)
            units = [u for u in (*layout.units, REPLICATED) if (u in layout.experts.grids) == is_experts]
            storage = storage_of(
                units, self.reduced, layout, self.hardware, self.micro_batches > 1, self._held
            )
            return unit_costs(storage, replay, layout, self.hardware, self.micro_batches, is_experts)

        return self._memo.recall(("part", choice, world, replay, is_experts), find)

    def _trace(self, choice: Choice, world: int) -> Trace:
        layout = self.layout(choice, world)
        try:
            runnable = self._memo.recall("runnable", lambda: runnable_copy(self.reduced.model))
            return trace_step(runnable, self.reduced, layout, self.batch, self.hardware)
        except PlanError:
            raise
        except Exception as error:
            model = self.reduced.model
            positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
            length = self.batch["input_ids"].shape[-1] if "input_ids" in self.batch else 0
            fix = (
                f"Its config has {positions} positions, and a row has {length} tokens. Use shorter rows."
                if positions and 0 < positions < length
                else "It needs a batch that it can train on; fsdp_factory.plan takes your own as `batch`."
            )
            raise Untraceable(
                f"{type(model).__name__} could not be traced on a batch of {', '.join(self.batch)} "
                f"({type(error).__name__}: {error}). {fix}"
            ) from error
