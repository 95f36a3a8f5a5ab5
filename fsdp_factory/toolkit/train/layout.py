"""The step that a run file asks the planner for, and the run once that has chosen."""

from fsdp_factory.config.arguments import Arguments, ParallelArguments, step_with
from fsdp_factory.config.run import RunArguments


def for_the_planner(run: RunArguments, longest: int) -> Arguments:
    """With all that the data and the training say of a step in `auto`."""
    training, given, is_dpo = run.training, run.parallel.auto, run.training.stage == "dpo"
    step = step_with(
        given,
        seq_len=max(longest, (given and given.seq_len) or 0),
        batch_size=training.global_batch_size,
        micro_batch=training.per_device_train_batch_size,
        micro_batches=training.gradient_accumulation_steps,
        optimizer=training.optimizer.removeprefix("fused_"),
        pairs=is_dpo or None,
        full_logits=is_dpo or None,
        reference=(is_dpo and run.model.peft_config is None) or None,
    )
    return Arguments(run.model, run.parallel.model_copy(update={"auto": step}), run.optimization)


def with_layout(run: RunArguments, parallel: ParallelArguments) -> RunArguments:
    assert parallel.auto is not None
    training = run.training.model_copy(update={"per_device_train_batch_size": parallel.auto.micro_batch})
    return run._replace(parallel=parallel, training=training)
