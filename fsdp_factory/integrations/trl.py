"""TRL's trainers count ranks where they mean data ranks, and some read the output layer outside its call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import gather_object, set_seed

from fsdp_factory._base.chain import FOREIGN, existing_chain
from fsdp_factory._base.compat.trainers import redirect_with, replacing_in_trl, trl_trainer_of
from fsdp_factory._base.errors import Problems
from fsdp_factory._base.scoped import overridden
from fsdp_factory.engine.build import parts_of
from fsdp_factory.engine.root_module import run_within
from fsdp_factory.models.adapters.wrappers import inner_model
from fsdp_factory.training.loss.objective import FullHead
from .base import TrainerPart


class TRLTrainers(TrainerPart):
    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._over_data_ranks():
            return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._over_data_ranks():
            return super().evaluation_loop(*args, **kwargs)

    def _count_data_ranks(self, problems: Problems) -> None:
        """Before the trainer reads it. GRPO's and RLOO's configs take it from the size of the world."""
        args, dp_size = self.args, self._sharded_run.mesh.dp_size
        if not getattr(args, "generation_batch_size", None):
            return
        size = args.per_device_train_batch_size * dp_size * args.steps_per_generation
        if (
            args.generation_batch_size != size
            and args.steps_per_generation != args.gradient_accumulation_steps
        ):
            problems.append(
                f"generation_batch_size={args.generation_batch_size} counts {args.world_size} ranks, and "
                f"{dp_size} have batches of their own. Give steps_per_generation to the config, and then set "
                f"its generation_batch_size to per_device_train_batch_size x {dp_size} x that."
            )
        elif size % args.num_generations:
            problems.append(
                f"{dp_size} data rank(s) generate {size} completions at a time, which num_generations="
                f"{args.num_generations} does not divide. Raise per_device_train_batch_size."
            )
        else:
            args.generation_batch_size = size

    def _adapt_to_layout(self) -> None:
        """After the trainer's own constructor."""
        name, mesh = trl_trainer_of(self), self._sharded_run.mesh
        if name in ("GRPOTrainer", "RLOOTrainer", "DistillationTrainer"):
            set_seed(self.args.seed + mesh.dp_rank)  # ranks that share a batch must shuffle it alike
        if getattr(self.args, "cast_lm_head_to_fp32", False):
            # TRL's forward is a plain matmul, which gives a rank's logits from its part of the weight.
            for model in filter(None, (self.model, self.ref_model)):
                if own := existing_chain(head := model.get_output_embeddings()):
                    own.replace(FOREIGN, head.forward, supersedes=[own.implemented_by])
        if name == "DistillationTrainer":
            redirect_with(self, self._with_full_head)

    def _with_full_head(self, method: Callable[[], Any]) -> Any:
        model, parts = inner_model(self.model), parts_of(self.model)
        if "get_output_embeddings" in vars(model):  # a teacher's turn, within the student's
            return method()
        head = FullHead(model, parts.layout, parts.run.mesh)

        def full_head() -> Any:
            return head.of(run_within(model, head.tensors))

        with overridden(model, "get_output_embeddings", full_head):
            return method()

    @contextmanager
    def _over_data_ranks(self) -> Iterator[None]:
        batch = self._sharded_run.mesh.peers

        def first_ranks(_: object, tensor: Any) -> Any:
            """A reward may be drawn at random, and ranks that share a batch need the same."""
            return self.accelerator.gather(batch.all_gather(tensor[None], 0)[0])

        def once_a_batch(_: object, items: Any) -> Any:
            return gather_object(items if batch.rank == 0 else [])

        with (
            replacing_in_trl("gather", first_ranks),
            replacing_in_trl("gather_object", once_a_batch),
        ):
            yield
