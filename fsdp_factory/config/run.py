"""A run file: the arguments of `create`, with the data and the training of `fsdp-factory train`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fsdp_factory._base import log
from fsdp_factory._base.errors import Problems
from .arguments import (
    Arguments,
    AutoArguments,
    ModelArguments,
    OptimizationArguments,
    ParallelArguments,
    Section,
    as_dict,
)
from .data import DataArguments
from .files import FILE_VERSION, MOVED, load_sections, set_fields
from .formats.yaml_file import as_yaml
from .places import Problem, under
from .training import TokenizerArguments, TrainArguments

RUN_SECTIONS: tuple[type[Section], ...] = (TokenizerArguments, DataArguments, TrainArguments)

_FOR_ONE_COMMAND = {"overwrite_output_dir", "resume_from_checkpoint"}
_PLACES = {
    **{name: f"{cls.section}.{name}" for cls in RUN_SECTIONS for name in cls.model_fields},
    **dict.fromkeys(("bf16", "fp16"), "parallel.param_dtype"),
    **dict.fromkeys(("max_length", "max_seq_length"), "data.cutoff_len"),
    "learning_rate": "training.lr",
    "gradient_checkpointing": "parallel.recompute",
}
"""For keys in the wrong section, and for the Trainer's own names."""
_BATCH_NAMES = {
    "batch_size": "global_batch_size",
    "micro_batch": "per_device_train_batch_size",
    "micro_batches": "gradient_accumulation_steps",
}
_ONLY_IN_STAGES = {
    **dict.fromkeys(("train_on_prompt", "mask_history", "packing", "neat_packing"), ("sft",)),
    **dict.fromkeys(("append_eod", "reset_attention_mask"), ("pt",)),
    "streaming": ("pt", "sft"),
}


class RunArguments(NamedTuple):
    model: ModelArguments
    parallel: ParallelArguments
    optimization: OptimizationArguments
    tokenizer: TokenizerArguments
    data: DataArguments
    training: TrainArguments

    def check_batching(self, world_size: int) -> None:
        if not self.parallel.auto:
            self.training.batching(self.parallel.dp_size(world_size))

    def as_yaml(self) -> str:
        """With the defaults of the data and the training written out. Never the Hub token."""
        sections = {own.section: set_fields(own) for own in self[:3]}
        sections["model"] |= set_fields(self.tokenizer)
        for own in (self.data, self.training):
            sections[own.section] = own.model_dump(mode="json", exclude_none=True, exclude=_FOR_ONE_COMMAND)
        return as_yaml({"version": FILE_VERSION} | {name: own for name, own in sections.items() if own})


def load_run(path: str | os.PathLike[str] | None, overrides: Iterable[object] = ()) -> RunArguments:
    return load_sections(path, overrides, _parse, further=("data", "training"))


def _parse(sections: Mapping[str, Any]) -> RunArguments:
    problems, given = Problems(), {cls: dict[str, Any]() for cls in RUN_SECTIONS}
    for cls in RUN_SECTIONS:
        with problems.collect():
            given[cls] = as_dict(sections.get(cls.section), cls)
    problems.raise_if_any()
    model = given[TokenizerArguments]
    is_tokenizers = {*TokenizerArguments.model_fields, *TokenizerArguments.foreign.switches}.__contains__
    given[TokenizerArguments] = {name: model.pop(name) for name in list(model) if is_tokenizers(name)}
    training = {n: value for n, value in given[TrainArguments].items() if ("training", n) not in MOVED}
    if isinstance(optimization := sections.get("optimization"), dict):  # one of their examples has it there
        training.setdefault("indexer_loss_coeff", optimization.pop("indexer_loss_coeff", None))
    given[TrainArguments] = training
    for cls in (DataArguments, TrainArguments):
        for name in sorted((_PLACES.keys() & given[cls].keys()) - cls.model_fields.keys()):
            problems.append(Problem(f"write {_PLACES[name]} in place of {name}.", cls.section, name))
            del given[cls][name]

    parsed: list[Any] = []
    passed_over = ["inference"] * ("inference" in sections)
    for cls, values in given.items():
        own = Problems()
        with own.collect(), log.quiet():
            parsed.append(cls(**values))
        problems += under(cls.section, own)
        passed_over += [name for name in values if name in cls.foreign]
    with problems.collect():
        arguments = Arguments.parse(model, sections.get("parallel"), optimization, beside=passed_over)
    problems.raise_if_any()
    run = RunArguments(*arguments, *parsed)
    Problems(_conflicts(run.data, run.training)).raise_if_any()
    return _with_one_batch(run, run.parallel.auto) if run.parallel.auto else run


def _with_one_batch(run: RunArguments, step: AutoArguments) -> RunArguments:
    """`auto` and the training both have names for a step's rows."""
    problems, changes = Problems(), {}
    for ours, theirs in _BATCH_NAMES.items():
        planned, trained = getattr(step, ours), getattr(run.training, theirs)
        if planned and trained and planned != trained:
            refusal = f"{theirs}={trained}, and parallel.auto has {ours}={planned}. Leave one of them out."
            problems.append(Problem(refusal, "training", theirs))
        changes[theirs] = trained or planned
    if not changes["global_batch_size"]:
        problems.append(
            Problem("auto needs the rows of a step. Give training.global_batch_size.", "parallel", "auto")
        )
    problems.raise_if_any()
    return run._replace(training=run.training.model_copy(update=changes))


def _conflicts(data: DataArguments, training: TrainArguments) -> Iterator[Problem]:
    stage, sets = training.stage, len(data.dataset)
    for name, stages in _ONLY_IN_STAGES.items():
        if getattr(data, name) and stage not in stages and not (stage == "pt" and "packing" in name):
            yield Problem(f"{name} is for stage {' or '.join(stages)}, and this is {stage}.", "data", name)
    is_split = data.split is not None and any(data.split[1:])
    weights = data.interleave_probs
    checks = {
        "data_manager_type": (
            data.data_manager_type == "mg" and stage != "pt",
            f"data_manager_type='mg' is for stage: pt, and this is {stage}. Leave it out, or set the stage.",
        ),
        "mask_history": (
            data.mask_history and data.train_on_prompt,
            "mask_history and train_on_prompt exclude each other.",
        ),
        "split": (
            (is_split and stage != "pt") or (data.split and not data.split[0]),
            "split is for stage: pt, and its first share is that of training. Other stages take val_size.",
        ),
        "eval_dataset": (
            sum(map(bool, (data.eval_dataset, data.val_size, is_split))) > 1,
            "eval_dataset, val_size and split each say what to evaluate on. Give one.",
        ),
        "val_size": (
            data.val_size > 1 and data.val_size % 1,
            f"val_size={data.val_size} must be a share below 1, or a whole number of samples.",
        ),
        "streaming": (
            data.streaming and (training.max_steps < 1 or data.val_size or is_split),
            "a stream has no known length. Give training.max_steps."
            if training.max_steps < 1
            else "nothing can be held out of a stream. Give eval_dataset in place of val_size or split.",
        ),
        "interleave_probs": (
            weights and (data.mix_strategy == "concat" or len(weights) != sets or not all(weights)),
            f"interleave_probs needs a positive weight for each of the {sets} data set(s), and a "
            "mix_strategy of interleave_under or interleave_over.",
        ),
    }
    yield from (Problem(text, "data", name) for name, (is_wrong, text) in checks.items() if is_wrong)
    if training.max_steps == 0:
        yield Problem("max_steps=0 trains nothing. Use -1 to count epochs.", "training", "max_steps")
    if training.eval_steps and not (data.eval_dataset or data.val_size or is_split):
        yield Problem("eval_steps needs data.eval_dataset or data.val_size.", "training", "eval_steps")
    if not (training.save_hf_weights or training.save_steps):
        refusal = "with save_hf_weights off and save_steps=0, the last steps would be lost. Set one of them."
        yield Problem(refusal, "training", "save_hf_weights")
