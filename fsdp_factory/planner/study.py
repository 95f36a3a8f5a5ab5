"""One model and step on one kind of hardware: the layouts, traces and storage that a search asks for."""

from collections.abc import Callable
from functools import cached_property

from transformers import PreTrainedModel

from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.plans import ParallelEngineConfig, PPPlanConfig
from fsdp_factory.models.reduced_depth import ReducedDepth
from fsdp_factory.parallel.dry_run.run import DryRun, Memo
from fsdp_factory.parallel.layout import Layout, resolve_layout
from fsdp_factory.training.optim.roles import roles_of
from .choice import Choice
from .costs import PipelinedStep, Step, UnitCosts, unit_costs
from .extrapolation import Traces
from .hardware import Hardware
from .replay import REPLICATED, Buffer, Held, Replay, storage_of
from .stages import StagedModel, Staging
from .trace import Trace, Untraceable, runnable_copy, trace_step
from .workload import Workload


class Study:
    def __init__(
        self,
        model: PreTrainedModel,
        reduced: ReducedDepth,
        dry_run: DryRun,
        plan: ParallelEngineConfig,
        hardware: Hardware,
        work: Workload,
        report: Callable[[str], None],
    ) -> None:
        """`report` is told of each piece of work that may take seconds."""
        self.model, self.reduced, self.dry_run, self.plan = model, reduced, dry_run, plan
        self.hardware, self.work, self.report = hardware, work, report
        self.traces = Traces(work, plan.chunk_loss_size)
        self._held = Held(work.step.optimizer, work.step.reference, roles_of(reduced.model))
        self._memo = Memo()

    @cached_property
    def least_bytes(self) -> tuple[float, float, float]:
        """The whole model's weights, gradients and optimizer state; its update's peak; its largest unit."""
        layout = self.layout(Choice(), 1)
        own = storage_of([*layout.units, REPLICATED], self.reduced, layout, self.hardware, False, self._held)
        largest = max(sizes[Buffer.UNSHARDED] + sizes[Buffer.REDUCE_INPUT] for sizes in own.buffers.values())
        state = own.weights + own.optimizer + own.gradients
        scratch = own.optimizer_scratch if self._held.optimizer is None else 0  # the others' is not sharded
        return state, state + scratch, float(largest)

    def config(self, choice: Choice) -> ParallelEngineConfig:
        plan = self.plan
        return plan.model_copy(
            update={
                "fully_shard_parallel_size": choice.fsdp_size,
                "fsdp_plan": plan.fsdp_plan.model_copy(update={"cpu_offload": choice.cpu_offload}),
                "tensor_parallel_size": choice.tp_size,
                "tp_plan": plan.tp_plan.model_copy(update={"sequence_parallel": choice.sequence_parallel}),
                "context_parallel_size": choice.cp_size,
                "cp_plan": plan.cp_plan.model_copy(update={"context_parallel_type": choice.cp_type}),
                "expert_parallel_size": choice.ep_size,
                "expert_fully_shard_parallel_size": choice.ep_fsdp_size,
                "pipeline_parallel_size": choice.pp_size,
                "pp_plan": plan.pp_plan.model_copy(update={"schedule": choice.pp_schedule}),
                "recompute": choice.recompute,
                "recompute_policy": choice.recompute_policy,
                "activation_offload": choice.activation_offload,
            }
        )

    def layout(self, choice: Choice, world: int) -> Layout:
        """That of the whole model on the ranks of one stage."""
        ranks, choice = world // choice.pp_size, choice._replace(pp_size=1, pp_schedule="1f1b", micro_batch=1)
        return self._memo.recall(("layout", choice, ranks), lambda: self._resolve(self.config(choice), ranks))

    def staged(self, choice: Choice) -> StagedModel:
        def cut() -> StagedModel:
            return StagedModel.of(self.model, self.reduced, self.dry_run, self.config(choice), self._memo)

        # Two stages of the reduced model show whether any can be cut.
        two = Choice(pp_size=2, recompute=choice.recompute)
        plain = self.config(two).model_copy(update={"pp_plan": PPPlanConfig()})
        self._memo.recall(("layout", two), lambda: self._resolve(plain, 2))
        return self._memo.recall(("staged", choice.pp_size, choice.pp_schedule, choice.recompute), cut)

    def trace(self, choice: Choice, world: int) -> Trace:
        """Any `world` on which the choice is valid gives the same."""
        own = choice.as_computed()._replace(
            activation_offload=choice.recompute and self.hardware.is_accelerator
        )

        def both() -> tuple[Trace, Trace]:
            self.traces.add(own, traces := self._trace(own, world // choice.pp_size))
            return traces

        return self._memo.recall(("trace", own), both)[choice.activation_offload]

    def step(self, choice: Choice, world: int, trace: Trace, micro_batches: int) -> Step:
        layout = self.layout(
            Choice(ep_size=choice.ep_size), choice.ep_size
        )  # for its units, whatever their sizes
        replay = self._memo.recall(("replay", trace.key), lambda: Replay(trace.events, self.reduced, layout))
        if choice.pp_size == 1:
            return Step(trace, replay, choice, self.hardware, micro_batches)
        staged = self.staged(choice)
        staging = self._memo.recall(
            ("staging", trace.key, id(staged)),
            lambda: Staging(staged, trace.events, replay, layout),
        )
        width = getattr(self.model.config.get_text_config(), "hidden_size", 0)
        shards = choice.cp_size * (choice.tp_size if choice.sequence_parallel else 1)
        hidden_bytes = self.work.tokens(choice.micro_batch) * width * layout.compute_dtype.itemsize / shards
        return PipelinedStep(
            trace, replay, choice, self.hardware, micro_batches, staging, hidden_bytes, world
        )

    def part(self, choice: Choice, world: int, step: Step, is_experts: bool) -> UnitCosts:
        """What the experts that are sharded by EP add to a step, or what all other parameters do."""
        ranks, accumulates = world // choice.pp_size, step.micro_batches > 1
        # Only FP8 gathers otherwise under recomputation.
        recompute = choice.recompute and self.plan.quantization_plan.recipe_name is not None
        alike = (
            (choice.ep_size, choice.ep_fsdp_size)
            if is_experts
            else (choice.fsdp_size, choice.tp_size, choice.ep_size > 1)
        )

        def stored() -> Layout:
            own = choice._replace(
                cp_size=1, recompute=recompute, recompute_policy="full", activation_offload=False
            )
            return self.layout(own, world)

        def find() -> UnitCosts:
            layout = self._memo.recall(("stored", *question), stored)
            units = [u for u in (*layout.units, REPLICATED) if (u in layout.experts.grids) == is_experts]
            storage = self._memo.recall(
                ("storage", *question, accumulates),
                lambda: storage_of(units, self.reduced, layout, self.hardware, accumulates, self._held),
            )
            return unit_costs(storage, step.replay, layout, self.hardware, is_experts)

        question = (*alike, ranks, recompute, choice.cpu_offload)
        return self._memo.recall(("part", *question, accumulates, step.replay), find)

    def _resolve(self, config: ParallelEngineConfig, world: int) -> Layout:
        return resolve_layout(config, self.reduced.model, world, self.hardware.device_type, self.dry_run)

    def _trace(self, choice: Choice, world: int) -> tuple[Trace, Trace]:
        self.report(f"tracing {choice._replace(activation_offload=False)}")
        layout, batch = self.layout(choice, world), self.work.batch(choice.micro_batch)
        try:
            runnable = self._memo.recall("runnable", lambda: runnable_copy(self.reduced.model))
            return trace_step(
                runnable, self.reduced, layout, batch, self.hardware, self.work.step.full_logits
            )
        except PlanError:
            raise
        except Exception as error:
            model = self.reduced.model
            positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
            length = batch["input_ids"].shape[-1] if "input_ids" in batch else 0
            fix = (
                f"Its config has {positions} positions, and a row has {length} tokens. Use shorter rows."
                if positions and 0 < positions < length
                else "It needs a batch that it can train on; fsdp_factory.plan takes your own as `batch`."
            )
            raise Untraceable(
                f"{type(model).__name__} could not be traced on a batch of {', '.join(batch)} "
                f"({type(error).__name__}: {error}). {fix}"
            ) from error
