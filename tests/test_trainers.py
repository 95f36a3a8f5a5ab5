"""Trainers on real ranks, against the stock trainer in one process."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory.integrations import ParallelTrainerMixin
from fsdp_factory.models.head import DeferredLogits
from fsdp_factory.training.checkpoint.export import checkpoint_saver
from .support import trainers, zoo
from .support.parity import (
    assert_identical,
    assert_parity,
    assert_tensors_close,
    create,
    finish_step,
    reference_step,
    text_batches,
)
from .support.trainers import build, history, train, weights

LORA = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
LAYOUTS = {
    "one": (1, {}),
    "fsdp2": (2, {}),
    "fsdp4": (4, {}),
    "replicas": (4, {"fsdp_size": 2, "ignored_modules": "*norm"}),
    "tp2": (4, {"tp_size": 2, "sequence_parallel": True}),
    "cp2": (4, {"cp_size": 2, "cp_type": "ring"}),
    "ep2": (2, {"ep_size": 2}),
    "tp2 x cp2 x ep4": (4, {"tp_size": 2, "cp_size": 2, "ep_size": 4}),
    "pp2": (4, {"pp_size": 2}),
}
EVALUATED = {"eval_on_start": True, "eval_strategy": "epoch"}


def assert_same_run(actual, expected, keys=("loss", "grad_norm", "eval_loss")):
    for key in keys:
        torch.testing.assert_close(
            actual[0][key], expected[0][key], rtol=2e-5, atol=0, msg=lambda m, k=key: k + m
        )
    assert_tensors_close(actual[1], expected[1])


@pytest.fixture
def check(ranks, checkpoint, tmp_path):
    def run(kind, family, layout, keys=("loss", "grad_norm", "eval_loss"), **options):
        (world, parallel), path = LAYOUTS[layout], checkpoint(family)
        (expected,) = ranks(1).run(train, kind, path, tmp_path, **options)
        assert len(expected[0]["loss"]) > 1
        for actual in ranks(world).run(train, kind, path, tmp_path, parallel, **options):
            assert_same_run(actual, expected, keys)

    return run


@pytest.mark.grid
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", "fsdp4"),
        ("phi", "tp2"),
        ("gemma2", "cp2"),
        ("mixtral", "ep2"),
        ("granitemoe", "pp2"),
        ("qwen3_moe", "tp2 x cp2 x ep4"),
    ],
)
@pytest.mark.parametrize("kind", ["trainer", "sft"])
def test_the_mixin_trains_as_one_process(check, kind, family, layout, smoothing):
    """19 samples leave a last step in which some ranks have none."""
    check(kind, family, layout, label_smoothing_factor=smoothing, **EVALUATED)


@pytest.mark.grid
@pytest.mark.parametrize(
    ("kind", "family", "layout", "options"),
    [
        ("sft", "qwen3", "fsdp2", {"peft_config": LORA}),
        ("sft", "llama", "tp2", {"peft_config": LORA, "loss_type": "dft"}),
        ("trainer", "mixtral", "tp2 x cp2 x ep4", {"peft_config": LORA, "activation_checkpointing": True}),
        ("trainer", "llama", "one", {"num_train_epochs": 2, "max_grad_norm": 0.0}),
        ("sft", "qwen3", "cp2", {"packing": True, "max_length": 12, "count": 40}),
        ("sft", "llama", "fsdp4", {"padding_free": True, "max_length": None}),
        ("sft", "llama", "fsdp2", {"padding_free": True, "max_length": None}),
        ("dpo", "mamba2", "cp2", {"count": 16}),
        ("trainer", "llama", "tp2", {"streamed": True, "max_steps": 4}),
        ("dpo", "qwen3", "fsdp2", {"count": 19}),
        ("dpo", "llama", "pp2", {"count": 16}),
        (
            "sft",
            "qwen3",
            "pp2",
            {"count": 16, "peft_config": LORA, "keys": ("loss", "grad_norm", "num_tokens")},
        ),
        ("dpo", "qwen3", "tp2", {"count": 17, "sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("dpo", "llama", "cp2", {"count": 16, "precompute_ref_log_probs": True}),
    ],
)
def test_further_settings(check, kind, family, layout, options):
    check(kind, family, layout, **EVALUATED | options)


def test_a_hybrid_without_padding_trains_as_with_it(ranks, checkpoint, tmp_path):
    """The stock trainer's flattened rows would leak between documents."""
    (world, parallel), path = LAYOUTS["cp2"], checkpoint("qwen3_next")
    (expected,) = ranks(1).run(train, "sft", path, tmp_path, max_length=None)
    for actual in ranks(world).run(
        train, "sft", path, tmp_path, parallel, padding_free=True, max_length=None
    ):
        assert_same_run(actual, expected, ("loss", "grad_norm"))


@pytest.mark.grid
@pytest.mark.parametrize("peft_config", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
@pytest.mark.parametrize("kind", ["trainer", "sft"])
def test_stock_trainers_train_an_fsdp_model(check, kind, family, peft_config):
    # TRL's evaluation loss is a mean of each rank's mean, as under DDP.
    keys = ("loss", "grad_norm", "eval_loss" if kind == "trainer" else "num_tokens")
    check(kind, family, "fsdp2", keys, stock=True, count=16, peft_config=peft_config, **EVALUATED)


def _of_logits(model, inputs, return_outputs=False, num_items_in_batch=None):
    output = model(input_ids=inputs["input_ids"])
    loss = (output.logits[:, 0] - inputs["labels"]).square().mean()
    return (loss, output) if return_outputs else loss


def _of_the_model(model, inputs, return_outputs=False, num_items_in_batch=None):
    output = model(**inputs)
    return (2 * output.loss, output) if return_outputs else 2 * output.loss


def _over_items(output, labels, num_items_in_batch=None):
    return (output.logits[:, 0] - labels).square().sum() / num_items_in_batch


def _regress(path, out, parallel, loss, count):
    generator = torch.Generator().manual_seed(0)
    rows = [
        {"input_ids": ids, "labels": float(ids[0] % 3)}
        for ids in torch.randint(3, 60, (count, 5), generator=generator)
    ]
    model = zoo.plain(path) if parallel is None else create(path, parallel)
    size = 4 if parallel is None else 4 // ParallelEngine.of(model).dp_size
    sizes = {
        "per_device_train_batch_size": size,
        "per_device_eval_batch_size": size,
        "gradient_accumulation_steps": 1,
    }
    args = transformers.TrainingArguments(str(out), use_cpu=True, **trainers.SETTINGS | sizes | EVALUATED)
    members = {"compute_loss": staticmethod(loss)} if loss in (_of_logits, _of_the_model) else {}
    cls = type("Mine", (transformers.Trainer if parallel is None else trainers.ParallelTrainer,), members)
    function = loss if loss is _over_items else None
    trainer = cls(model, args, train_dataset=rows, eval_dataset=rows, compute_loss_func=function)
    trainer.train()
    return history(trainer), weights(model), torch.as_tensor(trainer.predict(rows).predictions)


@pytest.mark.grid
@pytest.mark.parametrize("loss", [None, _of_logits, _of_the_model, _over_items])
@pytest.mark.parametrize(("layout", "count"), [("fsdp2", 7), ("fsdp4", 7), ("tp2", 5)])
def test_each_row_of_a_short_last_step_counts_once(ranks, checkpoint, tmp_path, loss, layout, count):
    (world, parallel), path = LAYOUTS[layout], checkpoint("bert_regressor")
    (expected,) = ranks(1).run(_regress, path, tmp_path, None, loss, count)
    for actual in ranks(world).run(_regress, path, tmp_path, parallel, loss, count):
        assert_same_run(actual, expected)
        torch.testing.assert_close(actual[2], expected[2], rtol=1e-4, atol=1e-5)


def _train_and_save(*args, **options):
    trainer = build(*args, **options)
    trainer.train()
    trainer.save_model()
    return weights(trainer.model)


def test_a_stock_trainer_saves_plain_files(ranks, checkpoint, tmp_path):
    options = {"stock": True, "save_strategy": "epoch", "save_only_model": True}
    trained = ranks(2).run(_train_and_save, "sft", checkpoint("llama"), tmp_path, {}, **options)[0]
    for folder in (tmp_path, tmp_path / "checkpoint-3"):
        assert_identical(weights(zoo.plain(folder)), trained)


@pytest.mark.parametrize(
    ("parallel", "options", "cause"),
    [
        (
            {"tp_size": 2},
            {"stock": True},
            "wrongly with tp_size=2. Use fsdp_factory.integrations.ParallelTrainer",
        ),
        ({"cp_size": 2}, {"stock": True, "peft_config": LORA}, "ParallelTrainerMixin, SFTTrainer"),
        ({"ep_size": 2}, {"stock": True}, "ep_size=2"),
        ({}, {"stock": True, "save_strategy": "steps"}, "only rank 0's part of the optimizer"),
        ({}, {"optim": "lion_8bit"}, "not made for shards"),
        ({}, {"auto_find_batch_size": True}, "auto_find_batch_size=True cannot be used"),
    ],
)
def test_what_would_go_wrong_is_refused(ranks, checkpoint, tmp_path, parallel, options, cause):
    messages = ranks(2).refusals(
        PlanError, build, "sft", checkpoint("mixtral"), tmp_path, parallel, **options
    )
    assert cause in messages[1]


def test_the_mixin_comes_first():
    with pytest.raises(PlanError, match="must come before"):
        type("Late", (transformers.Trainer, ParallelTrainerMixin), {})


def _logits_of_a_step(path, out, parallel, **options):
    trainer, seen = build("trainer", path, out, parallel, max_steps=1, **options), []
    trainer.model.register_forward_hook(lambda *call: seen.append(call[-1].logits))
    trainer.train()
    return [isinstance(logits, DeferredLogits) and logits.computed is None for logits in seen]


def test_the_trainer_computes_no_full_logits(ranks, checkpoint, tmp_path):
    assert ranks(2).run(_logits_of_a_step, checkpoint("gemma2"), tmp_path, {"cp_size": 2})[0] == [True, True]


def _predict(*args, **options):
    trainer = build(*args, max_steps=1, **options)
    output = trainer.predict(trainer.eval_dataset)
    return output.predictions, output.label_ids


@pytest.mark.slow
def test_generated_predictions_have_each_sample_once(ranks, checkpoint, tmp_path):
    (expected,) = ranks(1).run(_predict, "seq2seq", checkpoint("t5"), tmp_path)
    actual = ranks(4).run(_predict, "seq2seq", checkpoint("t5"), tmp_path, {"tp_size": 2})[3]
    np.testing.assert_array_equal(actual[0], expected[0])


@pytest.mark.parametrize(("layout", "streamed"), [("tp2", False), ("cp2", True)])
def test_predict_has_each_sample_once(ranks, checkpoint, tmp_path, layout, streamed):
    ((logits, labels),) = ranks(1).run(_predict, "trainer", checkpoint("llama"), tmp_path)
    actual = ranks(4).run(
        _predict, "trainer", checkpoint("llama"), tmp_path, LAYOUTS[layout][1], streamed=streamed
    )[3]
    assert len(actual[0]) == 9
    np.testing.assert_array_equal(actual[1][actual[1] != -100], labels[labels != -100])
    np.testing.assert_allclose(actual[0][actual[1] != -100], logits[labels != -100], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"bf16": True}, {}], ids=["autocast", "fp16"])
@pytest.mark.parametrize("kind", ["trainer", "sft"])
def test_half_precision_stays_near(ranks, checkpoint, tmp_path, kind, settings):
    path, parallel = checkpoint("qwen3"), {"tp_size": 2, "param_dtype": "bf16" if settings else "fp16"}
    ((expected, _),) = ranks(1).run(train, kind, path, tmp_path)
    actual, _ = ranks(2).run(train, kind, path, tmp_path, parallel, **settings)[0]
    for key in ("loss", "grad_norm"):
        torch.testing.assert_close(actual[key], expected[key], rtol=5e-2 if settings else 5e-3, atol=0)


RESUMABLE = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "optim": "adamw_torch"}
RESUMABLE |= {"learning_rate": 1e-2, "adam_epsilon": 1e-2, "weight_decay": 0.1}


def _run_seeing_samples(resume, *args, **options):
    trainer, seen = build(*args, **options), []

    def note(_, args, inputs):
        if trainer.model.training and torch.is_grad_enabled():
            seen.extend(tuple(row[row > 0].tolist()) for row in inputs["labels"] if (row > 0).any())

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train(resume)
    return history(trainer), weights(trainer.model), seen


@pytest.mark.grid
@pytest.mark.parametrize(
    ("kind", "family", "first", "second", "options"),
    [
        ("trainer", "llama", "fsdp2", "one", {}),
        ("trainer", "llama", "fsdp2", "fsdp4", {"optim": "adamw_torch_fused", "count": 16}),
        ("trainer", "phi3", "tp2", "cp2", {"optim": "adamw_torch_fused"}),
        ("sft", "mixtral", "fsdp2", "tp2 x cp2 x ep4", {"peft_config": LORA}),
        ("trainer", "mixtral", "ep2", "tp2", {}),
    ],
)
def test_resuming_on_another_layout(ranks, checkpoint, tmp_path, kind, family, first, second, options):
    def run(layout, resume):
        world, parallel = LAYOUTS[layout]
        arguments = (resume, kind, checkpoint(family), tmp_path, parallel)
        return ranks(world).run(_run_seeing_samples, *arguments, **RESUMABLE | options)[0]

    expected = run(first, None)
    assert_same_run(run(second, str(tmp_path / "checkpoint-2")), expected)


@pytest.mark.grid
@pytest.mark.parametrize("kind", ["trainer", "sft"])
def test_resuming_is_bit_for_bit_with_dropout_after_a_cut_save(ranks, checkpoint, tmp_path, kind):
    path = shutil.copytree(checkpoint("gpt2"), tmp_path / "model")
    config = json.loads((path / "config.json").read_text()) | {"resid_pdrop": 0.2}
    (path / "config.json").write_text(json.dumps(config))
    run = functools.partial(ranks(2).run, _run_seeing_samples, **RESUMABLE | {"eval_on_start": True})
    expected = run(None, kind, path, tmp_path, {})[0]
    (tmp_path / "checkpoint-4/checkpoint.json").unlink()
    (tmp_path / "checkpoint-2/trainer_state.json").write_text("{")
    actual = run(True, kind, path, tmp_path, {})[0]
    assert_identical((actual[0]["loss"], actual[1]), (expected[0]["loss"], expected[1]))
    assert actual[2] == expected[2][-len(actual[2]) :] != expected[2]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 12])
def test_another_global_batch_repeats_and_skips_no_sample(ranks, checkpoint, tmp_path, rows):
    options = RESUMABLE | {"max_steps": -1, "num_train_epochs": 2, "count": 29}
    run = functools.partial(ranks(2).run, _run_seeing_samples, **options)
    first = run(None, "trainer", checkpoint("llama"), tmp_path, {})
    second = run(str(tmp_path / "checkpoint-2"), "trainer", checkpoint("llama"), tmp_path, {}, rows=rows)
    seen = [row for *_, own in first for row in own[:8]] + [row for *_, own in second for row in own]
    assert sorted(seen) == sorted(2 * [tuple(row) for row in trainers.samples("trainer", 29)["labels"]])


def _best_of(path, out, parallel, **options):
    trainer = build("trainer", path, out, parallel, **options)
    trainer.train()
    return trainer.evaluate()["eval_loss"], history(trainer)["eval_loss"][:-1]


@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_best_model_is_loaded_and_kept(ranks, checkpoint, tmp_path, save_only_model):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "save_total_limit": 2}
    options |= {"load_best_model_at_end": True, "greater_is_better": True, "save_only_model": save_only_model}
    final, losses = ranks(2).run(_best_of, checkpoint("mixtral"), tmp_path, {"ep_size": 2}, **options)[1]
    assert torch.tensor(final) == losses.max() > losses[-1]
    kept = {folder.name for folder in tmp_path.glob("checkpoint-*")}
    assert kept == {f"checkpoint-{losses.argmax() + 1}", "checkpoint-3"}


@pytest.mark.slow
def test_a_stream_resumes_on_any_layout_with_the_same_global_batch(ranks, checkpoint, tmp_path):
    def arguments(resume, parallel):
        return _run_seeing_samples, resume, "trainer", checkpoint("llama"), tmp_path, parallel

    options, middle = RESUMABLE | {"streamed": True, "count": 41}, str(tmp_path / "checkpoint-2")
    expected = ranks(4).run(*arguments(None, {"tp_size": 2}), **options)[0]
    assert_same_run(ranks(4).run(*arguments(middle, {}), **options)[0], expected)
    assert (
        "can only skip batches" in ranks(4).refusals(PlanError, *arguments(middle, {}), rows=8, **options)[0]
    )


def test_replicas_are_summed_once_a_step(check):
    check("trainer", "llama", "replicas")


def _gradient_after_a_cut_step(path, out, batches):
    class Cut(transformers.TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    trainer = build("trainer", path, out, LAYOUTS["replicas"][1])
    trainer.add_callback(Cut)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.model.zero_grad()
    engine = ParallelEngine.of(trainer.model)
    return finish_step(engine, engine.forward_backward(batches[engine.dp_rank]))


def test_sums_of_a_step_that_was_cut_short_do_not_join_the_next(ranks, checkpoint, tmp_path):
    path, batches = checkpoint("llama"), text_batches(4)
    steps = ranks(4).run(_gradient_after_a_cut_step, path, tmp_path, batches)
    assert_parity(steps, reference_step(zoo.plain(path), batches))


def _asked_to_stop(path, out):
    class Signal(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 1 + torch.distributed.get_rank():
                manager.is_checkpoint_requested = True

    trainer = build("trainer", path, out, {}, enable_jit_checkpoint=True, count=40)
    (manager,) = (own.own.jit_manager for own in trainer.callback_handler.callbacks if hasattr(own, "own"))
    trainer.add_callback(Signal)
    trainer.train()
    return trainer.state.global_step


def test_sigterm_in_the_middle_of_different_steps_saves_one_whole_step(ranks, checkpoint, tmp_path):
    path = checkpoint("llama")
    assert ranks(2).run(_asked_to_stop, path, tmp_path) == [2, 2]
    assert [folder.name for folder in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    resumed, whole = (
        ranks(2).run(_run_seeing_samples, resume, "trainer", path, tmp_path, {}, count=40)[0]
        for resume in (True, None)
    )
    assert resumed[2] == whole[2][8:]
    assert_same_run(resumed, whole, ["loss"])


def _with_our_optimizer(path, out, parallel, options, **settings):
    trainer = trainers.build("trainer", path, out, parallel, learning_rate=0.01, weight_decay=0.1, **settings)
    vars(trainer).update(options)
    trainer.train(options.get("resume"))
    return type(trainer.optimizer.optimizer).__name__, trainers.weights(trainer.model)


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"optim": "adafactor"}, "Adafactor"),
        ({"optim": "muon", "optim_args": "ns_dtype=fp32, nesterov=false, split={'*.q_proj': 2}"}, "Muon"),
        ({"optim": "adamw_8bit"}, "AdamW8bit"),
    ],
)
def test_optim_reaches_ours_through_lean_checkpoints(ranks, checkpoint, tmp_path, settings, kind):
    path, options = checkpoint("qwen3"), {"save_asynchronously": True, "save_trainable_only": True}
    settings = settings | {
        "adam_epsilon": 1e-3,
        "save_strategy": "steps",
        "save_steps": 1,
        "save_total_limit": 2,
    }
    found, weights = ranks(2).run(_with_our_optimizer, path, tmp_path, {"tp_size": 2}, options, **settings)[0]
    assert (found, sorted(own.name for own in tmp_path.iterdir())) == (kind, ["checkpoint-2", "checkpoint-3"])
    checkpoint_saver(tmp_path / "checkpoint-2", None, False).save_pretrained(tmp_path / "exported")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "exported").eos_token == "w2"
    options |= {"resume": tmp_path / "checkpoint-2"}
    assert_tensors_close(
        ranks(2).run(_with_our_optimizer, path, tmp_path, {}, options, **settings)[0][1], weights, 1e-4
    )
    if kind == "Adafactor":
        ((_, stock),) = ranks(1).run(
            _with_our_optimizer, path, tmp_path / "stock", None, {}, optim="adafactor"
        )
        assert_tensors_close(weights, stock, 1e-4)
