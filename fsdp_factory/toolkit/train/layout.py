"""The step that a run file asks the planner for, and the run once that has chosen."""

from fsdp_factory.config.arguments import Arguments, AutoArguments, ParallelArguments
from fsdp_factory.config.run import RunArguments


def for_the_planner(run: RunArguments, longest: int) -> Arguments:
    """With all that the data and the training say of a step in `auto`."""
    training, is_dpo = run.training, run.training.stage == "dpo"
    given = run.parallel.auto.model_dump(exclude_unset=True) if run.parallel.auto else {}
    known = {
        "seq_len": max(longest, given.get("seq_len") or 0),
        "batch_size": training.global_batch_size,
        "micro_batch": training.per_device_train_batch_size,
        "micro_batches": training.gradient_accumulation_steps,
        "optimizer": training.optimizer.removeprefix("fused_"),
        **dict.fromkeys(("pairs", "full_logits") * is_dpo, True),
        "reference": (is_dpo and run.model.peft_config is None) or None,
    }
    step = AutoArguments(**given | {name: value for name, value in known.items() if value is not None})
    return Arguments(run.model, run.parallel.model_copy(update={"auto": step}), run.optimization)


def with_layout(run: RunArguments, parallel: ParallelArguments) -> RunArguments:
    assert parallel.auto is not None
    training = run.training.model_copy(update={"per_device_train_batch_size": parallel.auto.micro_batch})
    return run._replace(parallel=parallel, training=training)
