"""TRL's trainers that generate, distil or rank, beside the stock trainer in one process."""

import functools
import random
import warnings

import datasets
import pytest
import torch
import transformers
import trl

from fsdp_factory import ParallelEngine, PlanError, StepMeter
from fsdp_factory.integrations import ParallelTrainerMixin
from .support import trainers, zoo
from .support.parity import assert_tensors_close, create

TP, CP = {"tp_size": 2}, {"cp_size": 2}
GREEDY = {"top_k": 1, "max_completion_length": 4}
GROUPS = GREEDY | {"num_generations": 2, "beta": 0.0, "learning_rate": 0.05}
SETTINGS = {"GRPO": GROUPS, "RLOO": GROUPS, "Distillation": GREEDY, "KTO": {}, "DPO": {}, "Reward": {}}
UNLIKE = ("time", "second", "flos", "num_tokens", "runtime")


def rows_of(kind, count):
    draw = random.Random(0)

    def text():
        return "".join(f" w{draw.randrange(4, zoo.VOCAB)}" for _ in range(4))

    def row(index):
        if kind == "Reward":
            return {"chosen": text(), "rejected": text()}
        if kind == "DPO":
            return {"prompt": text(), "chosen": text(), "rejected": text()}
        if kind == "KTO":
            return {"prompt": text(), "completion": text(), "label": index % 3 > 0}
        return {"prompt": text(), "number": index}

    return datasets.Dataset.from_list([row(index) for index in range(count)])


def build(kind, path, out, parallel, seen, stock=False, optimization=None, **settings):
    def load(**model_args):
        return zoo.plain(path) if parallel is None else create(path, parallel, optimization, **model_args)

    def reward(prompts, number, **_):
        seen.extend(number)
        return [float(place % 2 * (10 + own)) for place, own in enumerate(number)]

    def generate(own, **inputs):
        """Ranks draw other samples than one process does, so a group's completions differ by a rule."""
        tokens, start = own(**inputs), inputs["input_ids"].shape[1]
        tokens[1::2, start] = 5
        return tokens

    model, options = load(), {}
    if kind in ("GRPO", "RLOO"):
        model.generate = functools.partial(generate, model.generate)
        options["reward_funcs"] = reward
    if kind in ("KTO", "DPO"):
        options["ref_model"] = load(freeze_modules="*")
    if kind == "Distillation":
        torch.manual_seed(1)
        options["teacher_model"] = teacher = zoo.plain(path)
        teacher.model.norm.weight.data.normal_()
    size = 4 // (1 if parallel is None else ParallelEngine.of(model).dp_size)
    settings = trainers.SETTINGS | SETTINGS[kind] | {"per_device_train_batch_size": size} | settings
    cls = getattr(trl, f"{kind}Trainer")
    cls = cls if parallel is None or stock else type("Mine", (ParallelTrainerMixin, cls), {})
    args = getattr(trl, f"{kind}Config")(str(out), use_cpu=True, **settings)
    trainer = cls(
        model=model,
        args=args,
        processing_class=trainers.tokenizer(),
        train_dataset=rows_of(kind, 16),
        **options,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _train(kind, path, out, parallel, **settings):
    trainer = build(kind, path, out, parallel, seen := [], **settings)
    trainer.train()
    return trainer.state.log_history[:-1], trainers.weights(trainer.model), seen


@pytest.mark.grid
@pytest.mark.parametrize(
    ("kind", "family", "world", "parallel", "settings"),
    [
        ("GRPO", "qwen3", 4, TP, {"num_train_epochs": 2, "scale_rewards": "none"}),
        ("GRPO", "llama", 2, CP, {"shuffle_dataset": False}),
        ("GRPO", "qwen3", 2, TP, {"cast_lm_head_to_fp32": True}),
        ("RLOO", "llama", 4, TP, {}),
        ("GRPO", "llama", 2, {"pp_size": 2}, {}),
        ("Distillation", "qwen3", 2, {"pp_size": 2}, {}),
        ("Distillation", "llama", 4, TP, {}),
        ("Distillation", "qwen3", 4, CP, {}),
        ("KTO", "qwen3", 2, TP, {}),
        ("KTO", "qwen3", 4, TP, {"loss_type": "apo_zero_unpaired", "train_sampling_strategy": "sequential"}),
        ("Reward", "llama_classifier", 4, TP, {}),
    ],
    ids=str,
)
def test_prompts_logs_and_weights_are_those_of_one_process(
    ranks, checkpoint, tmp_path, kind, family, world, parallel, settings
):
    path = checkpoint(family, num_labels=1) if kind == "Reward" else checkpoint(family)
    ((logs, weights, seen),) = ranks(1).run(_train, kind, path, tmp_path, None, **settings)
    results = ranks(world).run(_train, kind, path, tmp_path, parallel, **settings)
    assert len(logs) > 1
    assert all(log["grad_norm"] > 1e-2 for log in logs)
    share = 8 // (world // 2)
    by_data_rank = [own for *_, own in results[::2]]
    assert [
        n for at in range(0, len(seen), share) for own in by_data_rank for n in own[at : at + share]
    ] == seen
    for own_logs, own_weights, _ in results:
        for own, log in zip(own_logs, logs, strict=True):
            log = {key: value for key, value in log.items() if not any(word in key for word in UNLIKE)}
            assert {key: own[key] for key in log} == pytest.approx(log, rel=1e-4, abs=1e-5)
        assert_tensors_close(own_weights, weights)


def _train_sharing(kind, path, out, parallel):
    sharing = {"share_prefixes": True}
    trainer = build(kind, path, out, parallel, [], optimization=sharing)
    meter = StepMeter(trainer.model, 1.0) if parallel is not None else None
    trainer.train()
    return trainers.weights(trainer.model), meter and meter.read().tokens_saved


@pytest.mark.grid
@pytest.mark.parametrize("kind", ["GRPO", "DPO"])
def test_a_prompt_is_computed_once(ranks, checkpoint, tmp_path, kind):
    ((expected, _),) = ranks(1).run(_train_sharing, kind, checkpoint("qwen3"), tmp_path, None)
    for weights, saved in ranks(2).run(_train_sharing, kind, checkpoint("qwen3"), tmp_path, TP):
        assert_tensors_close(weights, expected)
        assert saved >= 16 * 4 if kind == "DPO" else saved > 0  # GRPO shuffles a group over micro-batches


@pytest.mark.parametrize(
    ("kind", "parallel", "settings", "cause"),
    [
        ("Distillation", {}, {"stock": True}, "a sharded output layer"),
        ("KTO", {}, {}, "would depend on the number of data ranks"),
        ("GRPO", TP, {"steps_per_generation": 4}, "counts 2 ranks, and 1 have batches"),
        ("GRPO", TP, {"num_generations": 16, "per_device_eval_batch_size": 8}, "does not divide"),
    ],
    ids=str,
)
def test_what_would_depart_is_refused(ranks, checkpoint, tmp_path, kind, parallel, settings, cause):
    for message in ranks(2).refusals(
        PlanError, build, kind, checkpoint("qwen3"), tmp_path, parallel, [], **settings
    ):
        assert cause in message


def _orpo(path, out):
    with warnings.catch_warnings(action="ignore"):
        from trl.experimental import orpo

    args = orpo.ORPOConfig(str(out), use_cpu=True, **trainers.SETTINGS)
    data = trainers.samples("dpo", 4)
    orpo.ORPOTrainer(create(path), args, processing_class=trainers.tokenizer(), train_dataset=data)


def test_an_experimental_trainer_is_refused_by_name(ranks, checkpoint, tmp_path):
    for message in ranks(2).refusals(PlanError, _orpo, checkpoint("qwen3"), tmp_path):
        assert "ORPOTrainer is not known to give the result of one process" in message
