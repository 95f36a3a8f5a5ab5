"""One optimizer step's forward and backward passes, with gradient accumulation."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_factory._base import log
from fsdp_factory._base.compat.torch_internals import multiply_all_
from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.phases import phase
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.adapters.wrappers import inner_model
from fsdp_factory.models.inputs import ROUTED_EXPERTS
from fsdp_factory.parallel.context.apply import ContextParallel
from fsdp_factory.parallel.context.deferred_cache import fill_caches
from fsdp_factory.parallel.expert.replay import RouterReplay
from fsdp_factory.parallel.forward_context import TokenNormalizer, current_context
from fsdp_factory.parallel.lockstep import Calls
from fsdp_factory.parallel.pipeline.apply import Pipeline
from fsdp_factory.parallel.recompute import without_cache
from fsdp_factory.runtime.transfer import with_host_copies
from . import gradients
from .checkpoint.record import Run
from .loss.additivity import ITEMS, LocalNormalizer
from .loss.objective import Objective
from .loss.scores import Scores, TokenLogits
from .loss.targets import count_candidates, loss_of
from .scoring import Batch, ScoreRequest, inputs_of, whole_head

Teaching = Callable[[int], TokenLogits | None]
"""A teacher's logits, by micro-batch."""


class _MicroBatches(NamedTuple):
    given: list[Batch]
    inputs: list[Batch]
    """What the model gets of each."""
    counts: list[int]
    """As `count_candidates`, over all ranks."""
    scoring: ScoreRequest | None


class Stepper:
    def __init__(
        self,
        run: Run,
        objective: Objective,
        context_parallel: ContextParallel,
        calls: Calls,
        replay: RouterReplay,
        pipeline: Pipeline | None,
        is_quantized: bool,
    ) -> None:
        self._model, self.pipeline = inner_model(run.model), pipeline
        self._objective = objective
        self._context_parallel, self._calls, self._replay = context_parallel, calls, replay
        self._sharded, self._shards, self._mesh, self._scaler = run.sharded, run.shards, run.mesh, run.scaler
        self._candidate_of_term: dict[int, int] = {}
        self.overflowed = False
        # A rank's backward carries dp_size times the gradient of one process, and FP8 rounds alike only if
        # that is a power of two. So it is made one, and put right afterwards.
        self._odd_factor = (
            run.mesh.dp_size / 2 ** (run.mesh.dp_size.bit_length() - 1) if is_quantized else 1.0
        )

    def forward_backward(self, micro_batches: Iterable[Batch], scoring: ScoreRequest | None) -> Tensor:
        step = self._admit(micro_batches, scoring, has_backward=True)
        self._sharded.settle()
        self._objective.additivity.find_rule(step.inputs, self._mesh.dp_size * len(step.inputs))
        # Earlier gradients stand aside while this step's may yet be unscaled, redone or dropped.
        earlier, scale = gradients.take(self._shards), self.loss_scale / self._odd_factor
        try:
            with self._sharded.backward_follows(), self._sharded.loss_scaled(scale):
                loss = self._run_with_true_counts(step)
        except BaseException:
            self._sharded.recover()
            gradients.take(self._shards)
            gradients.add_back(self._shards, earlier)
            raise
        if self._odd_factor != 1:
            multiply_all_(self._shards.gradients(), self._odd_factor)
        self.unscale()
        if not self.overflowed:
            gradients.add_back(self._shards, earlier)
        return loss

    @torch.no_grad()
    def token_logprobs(self, batch: Batch, scoring: ScoreRequest) -> Scores:
        step = self._admit([batch], scoring, has_backward=False)
        with self._sharded.head_kept(), self._replay.recording(scoring.records_routes) as recorded:
            _, scores = self._scores(step, 0, LocalNormalizer(), self._teaching(step))
        routes = self._replay.stacked(recorded, batch) if scoring.records_routes else None
        return replace(scores, routed_experts=routes)

    @torch.no_grad()
    def as_teacher(self, batch: Batch) -> TokenLogits | None:
        """None on all stages but the last."""
        own = {name: value for name, value in batch.items() if name != ROUTED_EXPERTS}
        with self._sharded.head_kept(), ExitStack() as stack:
            for module in self._model.modules():  # its dropout would be noise in the targets
                stack.enter_context(overridden(module, "training", False))
            (inputs,) = self._admit([own], ScoreRequest(), has_backward=False).inputs
            found = list[TokenLogits]()
            self._call(
                inputs, LocalNormalizer(), 1.0, lambda *own: found.append(whole_head(inputs["labels"], *own))
            )
        return found.pop() if found else None

    def before_call(self, inputs: Batch, is_of_a_part: bool) -> None:
        """Of the model, by anyone. What has to call the model itself does so here, outside FSDP's hooks."""
        fill_caches(inputs)
        lean = current_context().loss
        if (lean and lean.model is self._model and lean.normalizer) or (
            self.pipeline and self.pipeline.stage
        ):
            return  # the step has done the rest
        has_routes = inputs.get(ROUTED_EXPERTS) is not None
        self._calls.before_call(inputs, {ROUTED_EXPERTS: has_routes, "asleep": self._sharded.is_asleep})
        self._sharded.require_awake()
        if has_routes:
            with self._mesh.together():
                self._replay.admit(inputs)
        if not is_of_a_part:
            self._objective.additivity.find_rule([inputs], self._mesh.dp_size)

    def by_schedule(self, batches: Sequence[Batch], scaled_loss: Callable[[int], Tensor]) -> None:
        """For a trainer that makes each micro-batch's loss itself, from one call of the model."""
        assert self.pipeline is not None
        with self._mesh.together():
            self._sharded.require_awake()
            for batch in batches:
                self._replay.admit(batch)
        self._calls.before_step(batches, {}, is_plain=False)
        with self.loss_scaled():
            self.pipeline.step(batches, scaled_loss)

    def rows_weighted(self, weight: float) -> AbstractContextManager[None]:
        """Around a trainer's call whose loss it multiplies by `weight`, which the model's own undoes."""
        return overridden(self._objective, "row_weight", weight)

    def loss_scaled(self) -> AbstractContextManager[None]:
        """Around a trainer's backward."""
        return self._sharded.loss_scaled(self.loss_scale)

    @contextmanager
    def lean(self) -> Iterator[None]:
        """For a trainer that makes both passes itself, and looks at nothing but the loss."""
        with self._sharded.backward_follows(), self._objective.lean(None, self.loss_scale):
            yield

    @phase("check batches")
    def _admit(
        self, micro_batches: Iterable[Batch], scoring: ScoreRequest | None, has_backward: bool
    ) -> _MicroBatches:
        """Checks the batches on all ranks before any starts a pass."""
        mesh = self._mesh
        with mesh.together():
            self._sharded.require_awake()
            if has_backward:
                self._require_gradients()
            given = [] if isinstance(micro_batches, Mapping) else list(micro_batches)
            if not given or not all(isinstance(batch, Mapping) for batch in given):
                raise PlanError(
                    "forward_backward takes a list of one or more dicts, as in forward_backward([batch])."
                    if has_backward
                    else "token_logprobs takes one batch, as a dict."
                )
            if scoring:
                scoring.check(self._model)
            batches: list[Batch] = [inputs_of(batch, self._model) if scoring else batch for batch in given]
            batches = with_host_copies([{k: v for k, v in batch.items() if k != ITEMS} for batch in batches])
            batches = [self._context_parallel.admit(self._objective.admit(batch)) for batch in batches]
            for batch in batches:
                self._replay.admit(batch, bool(scoring and scoring.records_routes))
            counts = [sum(column) for column in zip(*map(count_candidates, batches), strict=True)]
        options = scoring.settings() if scoring else {}
        digest, has_hooks = self._calls.of_step(options)
        facts = [len(batches), sum(batch.get("labels") is not None for batch in batches), digest]
        totals = torch.tensor([*facts, *(n * n for n in facts), has_hooks, *counts], device="cpu")
        mesh.hosts.all_reduce_(totals)
        # Numbers are all equal exactly when the square of their mean is the mean of their squares.
        are_equal = totals[:3].square() == totals[3:6] * mesh.world.size
        same_number, same_labelled, *is_plain = torch.cat([are_equal, totals[6:7] == 0]).tolist()
        if not same_number:
            raise PlanError(
                f"all ranks must pass equally many micro-batches; rank {mesh.rank} passed {facts[0]}."
            )
        if not same_labelled:
            raise PlanError(
                "some ranks' batches have no labels. For a batch with no target, set them all to -100."
            )
        self._calls.before_step(batches, options, all(is_plain))
        return _MicroBatches(given, batches, (totals[7:] // mesh.sizes.ranks_per_batch).tolist(), scoring)

    def _require_gradients(self) -> None:
        if not torch.is_grad_enabled():
            raise PlanError(
                "forward_backward was called under no_grad. To evaluate, use model(**batch).loss."
            )
        if not any(parameter.requires_grad for parameter in self._shards.parameters.values()):
            raise PlanError("all of this model's parameters are frozen. To evaluate it, use token_logprobs.")

    def _run_with_true_counts(self, step: _MicroBatches) -> Tensor:
        """Accumulating needs the step's number of targets before the first backward.

        Only the head knows what it counts, so the number is predicted from the labels and then checked
        against what the head did count. A wrong prediction costs a second run, and is learnt from.
        """
        if len(step.inputs) == 1:
            return self._run(step, None)[0]
        candidates = torch.tensor(step.counts, dtype=torch.float32, device="cpu")

        def predicted(term: int) -> Tensor:
            return candidates[self._candidate_of_term.get(term, self._objective.usual_count)]

        loss, own_counts = self._run(step, predicted)
        counts = torch.tensor([[float(count) for count in own] for own in own_counts], device="cpu").sum(0)
        counts = self._mesh.hosts.all_reduce_(counts) / self._mesh.sizes.ranks_per_batch
        if all(_same(predicted(term), count) for term, count in enumerate(counts)):
            return loss
        for term, count in enumerate(counts):
            if fitting := [index for index, candidate in enumerate(candidates) if _same(candidate, count)]:
                self._candidate_of_term[term] = fitting[0]
            else:
                log.warning_once(
                    "This loss counts its targets in a way that the labels do not show, so a step with "
                    "several micro-batches runs twice. The result is exact; one batch a step runs once."
                )
        gradients.take(self._shards)
        return self._run(step, counts.__getitem__)[0]

    def _run(
        self, step: _MicroBatches, total_of_term: Callable[[int], Tensor] | None
    ) -> tuple[Tensor, list[list[Tensor]]]:
        """Returns the global loss, and for each batch the number of targets in each of its terms."""
        count, losses, counts = len(step.inputs), list[Tensor](), list[list[Tensor]]()
        scale, teaching = self.loss_scale / (count * self._odd_factor), self._teaching(step)

        def scaled_loss(turn: int) -> Tensor:
            batch, normalizer = step.inputs[turn], TokenNormalizer(self._mesh, total_of_term, count)
            if step.scoring:
                loss = self._users_loss(step, turn, normalizer, teaching, scale)
            elif (own := loss_of(self._call(batch, normalizer, scale))) is not None:
                loss = own
            else:
                raise PlanError(f"the model gave no loss for a batch with {', '.join(batch)}. Add labels.")
            losses.append(loss.detach().float() / normalizer.parts)
            counts.append(normalizer.counts)
            return loss * scale

        if self.pipeline:
            self.pipeline.step(step.inputs, scaled_loss)
            losses, counts = self.pipeline.from_last_stage((losses, counts))
        else:
            for turn in range(count):
                with self._sharded.micro_batch_follows() if turn + 1 < count else nullcontext():
                    loss = scaled_loss(turn)
                    with phase("backward"):
                        loss.backward()
        return self._mesh.sum_over_data_ranks(torch.stack(losses).sum()), counts

    def _teaching(self, step: _MicroBatches) -> Teaching:
        """A teacher's call takes all stages, so under PP it runs on all micro-batches first."""
        if not (teacher := step.scoring and step.scoring.teacher):
            return lambda _: None
        if not self.pipeline:
            return lambda turn: teacher.as_teacher(step.given[turn])
        found = [teacher.as_teacher(step.given[0])]
        for own in map(teacher.as_teacher, step.given[1:]):
            found.append(own and found[0] and replace(own, weight=found[0].weight, bias=found[0].bias))
        return found.__getitem__

    def _call(self, batch: Batch, normalizer: TokenNormalizer, scale: float, score: Any = None) -> Any:
        with self._objective.lean(normalizer, scale, score):
            return self._model(**without_cache(self._model, dict(batch)))

    def _scores(
        self,
        step: _MicroBatches,
        turn: int,
        normalizer: TokenNormalizer,
        teaching: Teaching,
        scale: float = 1.0,
    ) -> tuple[Tensor, Scores]:
        """Also returns the model's auxiliary loss."""
        scoring, inputs = step.scoring, step.inputs[turn]
        assert scoring is not None
        score = functools.partial(
            scoring.statistics, inputs["labels"], teaching(turn), self._objective.chunk_size
        )
        output = self._call(inputs, normalizer, scale, score)
        return output.loss, scoring.scores(
            output.scored, inputs["labels"], max(step.counts[0], 1), step.counts[2]
        )

    def _users_loss(
        self, step: _MicroBatches, turn: int, normalizer: TokenNormalizer, teaching: Teaching, scale: float
    ) -> Tensor:
        assert step.scoring is not None
        auxiliary, scores = self._scores(step, turn, normalizer, teaching, scale)
        # A sum of nothing, so that backward runs on a rank whose share does not depend on the scores.
        anchor = scores.logprobs[:0].sum()
        with self._mesh.together(in_stage=True):
            share = step.scoring.share(scores, step.given[turn])
        self._sharded.unshard_head()
        return share * normalizer.parts + auxiliary + anchor

    @property
    def loss_scale(self) -> float:
        return self._scaler.scale if self._scaler else 1.0

    def unscale(self) -> None:
        """If the gradients overflowed, every rank drops them."""
        if self._scaler is None:
            return
        multiply_all_(self._shards.gradients(), 1 / self._scaler.scale)
        self.overflowed = not gradients.global_norm(self._shards, self._mesh).isfinite()
        if self.overflowed:
            gradients.take(self._shards)
        self._scaler.update(self.overflowed)


def _same(a: Tensor, b: Tensor) -> bool:
    return bool(torch.isclose(a, b, rtol=1e-6))
