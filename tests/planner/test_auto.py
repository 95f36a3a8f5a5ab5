"""`auto` on real ranks: through `create`, a stored file, the trainers and `train`."""

import logging
import re
from unittest import mock

import peft
import pytest
import torch
import transformers
import yaml

import fsdp_factory
from benchmarks.tensor_peak import steady_step
from fsdp_factory import ModelFactory, ParallelArguments, ParallelEngine, PlanError, load_arguments
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.integrations import ParallelTrainer
from fsdp_factory.planner import auto
from fsdp_factory.planner.choice import Choice
from fsdp_factory.toolkit.cli import main
from ..support import trainers, zoo
from ..support.parity import assert_parity, assert_tensors_close, create, finish_step, reference_step

STEP = {"seq_len": 128, "batch_size": 8}
TOKENS = torch.randint(3, zoo.VOCAB, (8, 128), generator=torch.Generator().manual_seed(0))


def stacked(rows):
    return {"input_ids": (tokens := torch.stack(rows)), "labels": tokens}


def step_as_chosen(path, parallel, out):
    with mock.patch.object(auto, "plan_on", wraps=auto.plan_on) as planning:
        engine = ParallelEngine.of(create(path, parallel))
        engine.auto.save(out)
        again = ParallelEngine.of(ModelFactory.from_file(out))
    assert again.config == engine.config
    assert (again.auto.micro_batch, again.auto.micro_batches) == (
        engine.auto.micro_batch,
        engine.auto.micro_batches,
    )
    (batches,) = engine.auto.steps(engine.dataloader(TOKENS, engine.auto.micro_batch, collate_fn=stacked))
    step = finish_step(engine, engine.forward_backward(batches))
    return step, steady_step(engine.model, batches)["peak"], planning.call_count, engine.auto


def plain_peak(path):
    given = {"fsdp_size": 4, "tp_size": 1, "cp_size": 1, "ep_size": 1, "recompute": False, "pp_size": 1}
    ask = {"world_size": 4, "device": "cpu", "memory": "1GiB", "seq_len": 128, "micro_batch": 2}
    return fsdp_factory.plan(path, given, {"chunk_loss_size": 5}, **ask).layouts[0].peak_bytes


@pytest.mark.parametrize(
    ("family", "share", "given"),
    [
        ("llama", 0.4, {}),
        pytest.param("qwen3_moe", 0.3, {"cp_size": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3", 2.0, {"pp_size": 2, "recompute": False}, marks=pytest.mark.slow),
    ],
)
def test_its_layout_fits_has_parity_and_is_repeated(ranks, checkpoint, tmp_path, family, share, given):
    path = checkpoint(
        family, num_hidden_layers=4, **{"output_router_logits": False} if "moe" in family else {}
    )
    memory = int(share * plain_peak(path))
    parallel = given | {"auto": STEP | {"memory": memory}}
    steps, peaks, plannings, chosen = zip(
        *ranks(4, "cpu").run(step_as_chosen, path, parallel, tmp_path / "run.yaml"), strict=True
    )
    assert_parity(steps, reference_step(zoo.plain(path), [[stacked(list(TOKENS))]]))
    assert max(peaks) <= 1.05 * memory
    assert plannings == (1, 0, 0, 0)
    assert all(own == chosen[0] for own in chosen)
    assert given.items() <= dict(chosen[0].parallel).items()
    assert "auto chose fsdp=" in chosen[0].reason


def refusal(path, parallel):
    ModelFactory.create(path, parallel)


@pytest.mark.parametrize(
    ("parallel", "words"),
    [
        ({"auto": STEP | {"memory": "8KiB"}}, "No layout fits in 8.0 KiB: the leanest, .* needs"),
        ({"auto": {"seq_len": 8}}, "auto needs seq_len, .* and batch_size"),
        ({"auto": True}, "auto needs seq_len"),
        ({"auto": STEP | {"seq_length": 8}}, "Did you mean 'seq_len'"),
        ({"auto": STEP | {"memory": 64}}, "with a unit"),
        ({"auto": STEP, "tp_size": 3}, "tp_size=3 does not divide"),
        ({"auto": STEP | {"micro_batch": 3}}, "cannot be dealt evenly"),
    ],
)
def test_all_ranks_hear_a_refusal(ranks, checkpoint, parallel, words):
    for heard in ranks(2, "cpu").refusals(PlanError, refusal, checkpoint("llama"), parallel):
        assert re.search(words, heard)


def test_a_cap_is_checked_even_if_nothing_is_left_to_choose(ranks, checkpoint):
    parallel = Choice(fsdp_size=2).settings(with_defaults=True)
    parallel["auto"] = STEP | {"micro_batch": 4, "memory": "64KiB"}
    assert "No layout fits" in ranks(2, "cpu").refusals(PlanError, refusal, checkpoint("llama"), parallel)[0]


def test_an_override_reaches_into_a_bare_auto(tmp_path):
    (file := tmp_path / "run.yaml").write_text("model: {model_name_or_path: x}\nparallel: {auto: true}")
    assert load_arguments(file, ["--parallel.auto.memory", "1GiB"]).parallel.auto.memory == 2**30


def test_only_what_was_set_counts_as_given():
    given = ParallelArguments(auto=STEP, cp_size=1)
    given.tp_size = 2
    parsed = Arguments.parse("name", given).parallel
    assert parsed.model_fields_set == {"auto", "cp_size", "tp_size"}


def warnings_of_a_large_batch(path):
    engine = ParallelEngine.of(create(path, {"auto": STEP | {"micro_batch": 2}}))
    with mock.patch("fsdp_factory._base.log.warning_once") as warn:
        for rows in (2, 4):
            engine.forward_backward([stacked(list(TOKENS[:rows]))])
    return [call.args[0] for call in warn.call_args_list]


def test_a_larger_micro_batch_than_planned_is_noted(ranks, checkpoint):
    ((warning,),) = ranks(1, "cpu").run(warnings_of_a_large_batch, checkpoint("llama"))
    assert "more tokens than the 2 x 128" in warning


def test_a_planned_file_is_refused_on_ranks_that_it_does_not_suit(ranks, checkpoint, tmp_path, capsys):
    out, flags = tmp_path / "run.yaml", ["--world-size=1", "--device=cpu", "--memory=1GiB", "--seq-len=16"]
    main(["plan", str(checkpoint("llama")), *flags, "--batch-size=3", "--out", str(out)])
    assert yaml.safe_load(out.read_text())["parallel"]["auto"]["micro_batch"] == 3
    assert auto.is_settled(load_arguments(out))
    assert "made for other ranks" in ranks(2, "cpu").refusals(PlanError, ModelFactory.from_file, out)[0]


def trained_by_name(kind, path, out, parallel, has_adapter):
    stock, ours, arguments = trainers.KINDS[kind]
    options = {"train_dataset": trainers.samples(kind, 16), "processing_class": trainers.tokenizer()}
    if kind == "trainer":
        options["data_collator"] = transformers.DataCollatorForSeq2Seq(trainers.tokenizer())
    if has_adapter:
        options["peft_config"] = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    args = arguments(str(out), use_cpu=True, per_device_train_batch_size=4, **trainers.SETTINGS)
    if parallel is None:
        torch.manual_seed(42)
        trainer = stock(model=zoo.plain(path) if kind == "trainer" else str(path), args=args, **options)
    else:
        trainer = ours(model=str(path), args=args, parallel_args=parallel, **options)
    trainer.train()
    step = parallel and ParallelEngine.of(trainer.model).auto.parallel.auto
    return trainers.history(trainer, ("loss", "grad_norm")), trainers.weights(trainer.model), step


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "has_adapter"), [("trainer", False), ("dpo", False), ("sft", True)])
def test_a_trainer_takes_its_micro_batches_from_it(ranks, checkpoint, tmp_path, kind, has_adapter):
    path, parallel = checkpoint("llama"), {"auto": {"seq_len": 32, "batch_size": 8}}
    ((history, weights, _),) = ranks(1, "cpu").run(trained_by_name, kind, path, tmp_path, None, has_adapter)
    assert len(history["loss"]) == 2
    for own_history, own_weights, step in ranks(4, "cpu").run(
        trained_by_name, kind, path, tmp_path, parallel, has_adapter
    ):
        torch.testing.assert_close(own_history, history, rtol=1e-4, atol=1e-5)
        assert_tensors_close(own_weights, weights)
        assert step.pairs == step.reference == step.full_logits == (kind == "dpo")


def with_a_stock_trainer(path, out):
    args = transformers.TrainingArguments(str(out), use_cpu=True, save_strategy="no")
    model = create(path, {"auto": STEP})
    ParallelTrainer(model, args)
    transformers.Trainer(model, args)


def test_a_stock_trainer_cannot_follow_it(ranks, checkpoint, tmp_path):
    (heard,) = ranks(1, "cpu").refusals(PlanError, with_a_stock_trainer, checkpoint("llama"), tmp_path)
    assert "a stock Trainer would train wrongly with auto" in heard


def test_a_long_search_shows_what_it_is_at(checkpoint, capsys, caplog, monkeypatch):
    monkeypatch.setattr("fsdp_factory._base.log._QUIET_SECONDS", 0)
    with caplog.at_level(logging.INFO, "fsdp_factory"):
        fsdp_factory.plan(checkpoint("llama"), world_size=2, device="cpu", memory="1GiB", seq_len=8)
    assert "tracing" in capsys.readouterr().err
