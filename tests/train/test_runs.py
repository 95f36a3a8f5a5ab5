"""Whole runs on real ranks, against plain transformers in one process."""

import json
import math
import shutil
from itertools import pairwise

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from fsdp_factory import PlanError
from fsdp_factory.config.run import load_run
from fsdp_factory.planner.auto import is_settled
from .support import VOCAB, RunFile, alpaca, make_tokenizer, plain_training, texts, write_megatron, write_rows

LAYOUTS = {
    "fsdp": (2, {}),
    "accumulated": (2, {"training__per_device_train_batch_size": 1}),
    "tp": (2, {"parallel__tp_size": 2, "parallel__sequence_parallel": True}),
    "cp": (2, {"parallel__cp_size": 2, "parallel__recompute": True}),
    "pp": (2, {"parallel__pp_size": 2, "training__gradient_accumulation_steps": 2}),
    "ep": (2, {"parallel__ep_size": 2}),
    "auto": (2, {"parallel__auto": True, "parallel__tp_size": 2}),
    "fsdp+cp": (4, {"parallel__cp_size": 2, "parallel__cp_type": "ring"}),
}


def same(losses):
    return pytest.approx(losses, rel=2e-5)


def by_hand(row):
    tokenizer = make_tokenizer()
    turns = ("system\ns<|im_end|>\n", f"user\n{row['instruction']}<|im_end|>\n", "assistant\n")
    prompt = "".join(f"<|im_start|>{own}" for own in turns)
    given, learnt = (tokenizer.encode(own) for own in (prompt, f"{row['output']}<|im_end|>"))
    return (given + learnt)[:-1], [-100] * (len(given) - 1) + learnt


def file_for(kind, folder, model, **training):
    data, training = {"dataset": folder / "rows.jsonl"}, {"global_batch_size": 4} | training
    rows = alpaca(13)
    if "pt" in kind:
        rows, data["cutoff_len"] = [{"text": own} for own in texts(40)], 24
        training = {"stage": "pt", "max_steps": 6} | training
    elif "dpo" in kind:
        worse = texts(13, seed=5)
        rows = [
            {"prompt": own["instruction"], "chosen": own["output"], "rejected": worse.pop()} for own in rows
        ]
        training = {"stage": "dpo", "lr": 1e-3} | training
    if "packed" in kind:
        data |= {"reset_attention_mask": True} if "pt" in kind else {"packing": True, "cutoff_len": 150}
    if "stream" in kind:
        data, training = data | {"streaming": True, "buffer_size": 5}, {"max_steps": 6} | training
    else:
        data["val_size"] = 8 if "pt" in kind else 2  # the last step's micro-batches are then uneven
    write_rows(data["dataset"], rows)
    return RunFile(folder, model, data, {"num_train_epochs": 2} | training)


@pytest.mark.parametrize("packs", [False, True])
def test_fine_tuning_is_that_of_plain_transformers(ranks, chat_model, tmp_path, packs):
    rows, held = alpaca(7), alpaca(5, seed=7)
    data = {
        "dataset": write_rows(tmp_path / "a.jsonl", rows),
        "eval_dataset": write_rows(tmp_path / "b.json", held),
    }
    data |= {"packing": packs, "preprocessing_batch_size": 2}
    training = {"global_batch_size": 2 if packs else 4, "num_train_epochs": 2, "disable_shuffling": True}
    file = RunFile(tmp_path, chat_model(), data, training | {"warmup_ratio": 0.3, "min_lr": 1e-3})
    losses = file.train(ranks(2))

    rates = [0, *(1e-3 + 9e-3 * (1 + math.cos(math.pi * n / 3)) / 2 for n in range(3))]
    rows = list(map(by_hand, rows))
    expected, model = plain_training(chat_model(), [rows[:4], rows[4:]] * 2, rates)
    assert losses == same(expected)
    assert file.column(key="learning_rate") == pytest.approx(rates)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), atol=2e-4, rtol=0)
    assert file.column(key="eval_loss") == same(
        plain_training(tmp_path / "out", [list(map(by_hand, held))], [0])[0]
    )
    assert saved.config.use_cache
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == make_tokenizer().chat_template
    assert (tmp_path / "out/loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
@pytest.mark.parametrize("separates", [False, True])
def test_every_token_of_a_pretraining_row_has_a_target(ranks, chat_model, tmp_path, family, separates):
    generator = torch.Generator().manual_seed(0)
    documents = [torch.randint(3, VOCAB, (size,), generator=generator).tolist() for size in (5, 30, 9, 21)]
    data = {"dataset": write_megatron(tmp_path / "web", documents), "cutoff_len": 16}
    training = {"stage": "pt", "max_steps": 3, "global_batch_size": 2, "disable_shuffling": True}
    data["reset_attention_mask"], training["lr_scheduler_type"] = separates, "constant"
    losses = RunFile(tmp_path, chat_model(family), data, training).train(ranks(2))

    tokens, starts = [token for own in documents for token in own], {5, 35, 44} if separates else set()
    steps, targets = [], [-100 if n in starts else token for n, token in enumerate(tokens)]
    for first in (0, 32, 0):
        edges = sorted({first, first + 16, first + 32} | {own for own in starts if first < own < first + 32})
        steps.append([(tokens[a:b], targets[a + 1 : b + 1]) for a, b in pairwise(edges)])
    assert losses == same(plain_training(chat_model(family), steps, [1e-2] * 3)[0])


@pytest.mark.grid
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["sft", "packed", "stream", "pt", "packed pt stream", "dpo"])
def test_one_file_gives_the_same_losses_in_every_layout(ranks, chat_model, tmp_path, kind, layout):
    model = chat_model("qwen3_moe", output_router_logits=False) if layout == "ep" else chat_model()
    file, (size, overrides) = file_for(kind, tmp_path, model), LAYOUTS[layout]
    alone = file.train(ranks(1), "alone")
    assert file.train(ranks(size), **overrides) == same(alone)
    assert file.column(key="eval_loss") == same(file.column("alone", "eval_loss"))
    assert len(set(alone)) == len(alone) > 1


@pytest.mark.slow
def test_dropping_the_last_step_does_not_depend_on_accumulation(ranks, chat_model, tmp_path):
    file = file_for("sft", tmp_path, chat_model(), dataloader_drop_last=True)
    alone = file.train(ranks(1), "alone")
    assert file.train(ranks(2), training__per_device_train_batch_size=1) == same(alone)
    assert len(alone) == 4


@pytest.mark.slow
def test_dpo_begins_at_log_two_and_learns_to_prefer(ranks, chat_model, tmp_path):
    file = file_for("dpo", tmp_path, chat_model(), global_batch_size=12, num_train_epochs=4)
    lora = {"model__peft_config__target_modules": "all-linear", "training__lr": 0.03}
    losses = file.train(ranks(2), **lora)
    assert losses[0] == pytest.approx(math.log(2))
    assert losses[-1] < 0.9 * losses[0]
    assert [own.parent.name for own in (tmp_path / "out").rglob("adapter_model.safetensors")] == ["out"]
    assert "holds an adapter" in file.refusal(ranks(1), "next", model__model_name_or_path=tmp_path / "out")


def interrupt(folder, after):
    """As if the run had been killed once it had logged its last step, and later saves had been lost."""
    state = json.loads((folder / "run_state.json").read_text())
    (folder / "run_state.json").write_text(json.dumps(state | {"finished": False}))
    for own in folder.glob("checkpoint-*"):
        if int(own.name.partition("-")[2]) > after:
            shutil.rmtree(own)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "step"),
    [("sft", 2), ("sft", 3), ("sft", 6), ("pt", 4), ("stream", 4), ("pt stream", 2), ("dpo", 2)],
)
def test_a_rerun_goes_on_with_the_same_losses_on_other_ranks(ranks, chat_model, tmp_path, kind, step):
    file = file_for(kind, tmp_path, chat_model(), save_steps=2, save_epochs=1, save_total_limit=0)
    whole = file.train(ranks(2))
    weights, times = (tmp_path / "out/model.safetensors").read_bytes(), file.column(key="tokens_per_second")
    interrupt(tmp_path / "out", step)
    assert file.train(ranks(1), training__per_device_train_batch_size=2) == same(whole)
    assert file.column(key="tokens_per_second")[:step] == times[:step]  # these steps were not taken again
    assert step < len(whole) or (tmp_path / "out/model.safetensors").read_bytes() == weights


def contents(folder):
    return {own: own.read_bytes() for own in folder.rglob("*") if own.is_file()}


@pytest.mark.slow
def test_a_rerun_of_dpo_with_lora_keeps_its_reference(ranks, chat_model, tmp_path):
    file = file_for("dpo", tmp_path, chat_model(), save_steps=2, save_total_limit=0, lr=0.03)
    lora = {"model__peft_config__target_modules": "all-linear"}
    whole = file.train(ranks(2), **lora)
    interrupt(tmp_path / "out", 2)
    (tmp_path / "out/README.md").write_text("mine")
    assert file.train(ranks(1), **lora) == same(whole)
    assert (tmp_path / "out/README.md").read_text() == "mine"


@pytest.mark.slow
def test_a_finished_run_is_replaced_or_continued_only_when_asked(ranks, chat_model, tmp_path):
    file = file_for("pt", tmp_path, chat_model(), max_steps=2, save_steps=1, lr_scheduler_type="constant")
    first, before = file.train(ranks(1)), contents(tmp_path / "out")
    file.train(ranks(1))
    for overrides, cause in [
        ({"training__lr": 0.5}, r"finished run with other settings: training.lr was 0.01 and is 0.5"),
        ({"training__max_steps": 4}, "To train it further"),
        ({"training__lr": 0.5, "training__resume_from_checkpoint": True}, "is of a run with other settings"),
        ({"training__overwrite_output_dir": True, "parallel__tp_size": 3}, "tp_size"),
    ]:
        assert cause in file.refusal(ranks(1), **overrides)
    assert contents(tmp_path / "out") == before

    longer = file.train(ranks(1), training__max_steps=4, training__resume_from_checkpoint=True)
    assert longer == same(file.train(ranks(1), "whole", training__max_steps=4))
    (tmp_path / "out/notes.txt").write_text("mine")
    assert file.train(ranks(1), training__max_steps=1, training__overwrite_output_dir=True) == first[:1]
    assert [own.name for own in (tmp_path / "out").glob("[cn]*[t1]")] in (
        ["checkpoint-1", "notes.txt"],
        ["notes.txt", "checkpoint-1"],
    )


def test_an_interrupted_run_is_not_resumed_on_other_data(ranks, chat_model, tmp_path):
    file = file_for("sft", tmp_path, chat_model(), save_steps=2)
    file.train(ranks(1))
    interrupt(tmp_path / "out", 4)
    write_rows(tmp_path / "rows.jsonl", alpaca(13, seed=3))
    assert "interrupted run with other settings: the samples or the tokenizer differ" in file.refusal(
        ranks(1)
    )


def test_a_run_is_not_resumed_from_other_weights_of_the_same_name(ranks, chat_model, tmp_path):
    file = file_for(
        "dpo", tmp_path, shutil.copytree(chat_model(), tmp_path / "base"), save_steps=2, max_steps=3
    )
    file.train(ranks(1))
    interrupt(tmp_path / "out", 2)
    shutil.copy(tmp_path / "out/model.safetensors", tmp_path / "base")
    assert "the weights or the config that it starts from differ" in file.refusal(ranks(2))


def test_a_finished_run_writes_a_model_that_it_lacks(ranks, chat_model, tmp_path):
    file = file_for("sft", tmp_path, chat_model(), save_steps=2, max_steps=1)
    file.train(ranks(1), training__save_hf_weights=False)
    file.train(ranks(1))
    (tmp_path / "out/model.safetensors").unlink()
    shutil.rmtree(tmp_path / "out/checkpoint-1")
    assert "is finished, but not its model" in file.refusal(ranks(1))


def test_later_checkpoints_are_given_up_only_when_asked(ranks, chat_model, tmp_path):
    file = file_for("sft", tmp_path, chat_model(), save_steps=1, max_steps=3)
    file.train(ranks(1))
    back = {"training__resume_from_checkpoint": tmp_path / "out/checkpoint-1", "training__max_steps": 2}
    assert "went on after checkpoint-1" in file.refusal(ranks(1), **back)
    assert len(file.train(ranks(1), **back, training__overwrite_output_dir=True)) == 2
    assert sorted(own.name[-1] for own in tmp_path.glob("out/checkpoint-*")) == ["1", "2"]


@pytest.mark.slow
def test_lora_learns_new_tokens_or_is_refused(ranks, chat_model, tmp_path):
    file, words = file_for("sft", tmp_path, chat_model(), max_steps=2), [f"<{n}>" for n in range(20)]
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "<18>", "response": "<19>"}] * 6)
    lora = {"model__peft_config__target_modules": "all-linear", "model__add_tokens": ",".join(words)}
    assert "modules_to_save: [embed_tokens, lm_head]" in file.refusal(ranks(1), **lora)
    file.train(ranks(2), **lora, model__peft_config__modules_to_save="embed_tokens, lm_head")
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        assert len(layer.weight) > VOCAB
        assert not torch.allclose(layer.weight[-1], layer.weight[-3], atol=1e-3)


def test_a_folder_with_another_model_is_kept(ranks, chat_model, tmp_path):
    file = file_for("sft", tmp_path, chat_model())
    shutil.copytree(chat_model(), tmp_path / "out")
    assert "holds config.json" in file.refusal(ranks(1))
    assert "holds the model that the run starts from" in file.refusal(
        ranks(1), model__model_name_or_path=tmp_path / "out", training__overwrite_output_dir=True
    )


@pytest.mark.slow
def test_the_resolved_file_repeats_the_run_and_has_no_token(ranks, chat_model, tmp_path):
    file = file_for("packed", tmp_path, chat_model())
    losses = file.train(ranks(1), training__seed=3, model__hf_hub_token="hunter2")
    assert not any(b"hunter2" in own for own in contents(tmp_path / "out").values())
    file.path = tmp_path / "out/resolved.yaml"
    assert file.train(ranks(1), "again") == losses
    assert file.train(ranks(1), "other", training__seed=4) != losses


def test_a_loss_that_is_not_finite_ends_the_run_before_it_is_saved(ranks, chat_model, tmp_path):
    file = file_for("sft", tmp_path, chat_model(), lr=1e30, warmup_ratio=0, save_steps=1, logging_steps=50)
    assert "the loss is nan at step" in file.refusal(ranks(2))
    assert file.column()[-1] is None
    assert not (tmp_path / f"out/checkpoint-{len(file.column())}").exists()


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["muon", pytest.param("adafactor", marks=pytest.mark.long)])
def test_the_other_options_work_together(ranks, chat_model, tmp_path, optimizer):
    options = {"optimizer": optimizer, "max_steps": 100, "save_steps": 2, "save_async": True, "eval_steps": 4}
    options |= {"dataloader_num_workers": 1, "profile": True, "profile_step_end": 1, "profile_ranks": 1}
    file = file_for(
        "sft", tmp_path, chat_model(template=None), **options, profile_save_path=tmp_path / "trace"
    )
    new = {"model__add_special_tokens": ",".join(f"<{n}>" for n in range(20)), "data__template": "gpt"}
    assert len(file.train(ranks(2), **new, data__preprocessing_num_workers=2)) == 6  # two epochs end it
    assert len(file.column(key="eval_loss")) == 2
    assert [own.name[:5] for own in (tmp_path / "trace").iterdir()] == ["rank1"]
    model, tokenizer = (
        own.from_pretrained(tmp_path / "out") for own in (AutoModelForCausalLM, AutoTokenizer)
    )
    assert model.config.vocab_size == len(tokenizer) > VOCAB
    assert "<|channel|>" in tokenizer.chat_template
    assert tokenizer.convert_tokens_to_ids("<|return|>") in model.generation_config.eos_token_id


@pytest.mark.slow
def test_the_balance_loss_follows_its_weight(ranks, chat_model, tmp_path):
    file = file_for("pt", tmp_path, chat_model("qwen3_moe"), max_steps=1)
    none, one, two = (file.train(ranks(2), f"{n}", training__router_aux_loss_coef=n)[0] for n in range(3))
    assert two - one == pytest.approx(one - none, rel=1e-4)
    assert one - none > 1


def test_a_streamed_step_without_a_target_does_not_end_the_run(ranks, chat_model, tmp_path):
    file = file_for(
        "stream", tmp_path, chat_model(), global_batch_size=1, max_steps=3, disable_shuffling=True
    )
    write_rows(tmp_path / "rows.jsonl", [*alpaca(1), {"prompt": "a", "response": ""}])
    first, empty, last = file.train(ranks(1))
    assert empty == 0 < last < first


def test_auto_plans_for_the_data_and_its_layout_is_kept(ranks, chat_model, tmp_path):
    file = file_for("sft", tmp_path, chat_model())
    losses = file.train(ranks(2), parallel__auto=True)
    assert losses == same(file.train(ranks(1), "plain"))
    stored = load_run(tmp_path / "out/resolved.yaml")
    assert is_settled(stored)
    assert (stored.parallel.auto.batch_size, stored.parallel.auto.optimizer) == (4, "adamw")
    assert stored.parallel.auto.micro_batch == stored.training.per_device_train_batch_size
    assert "No layout fits" in file.refusal(ranks(2), "small", parallel__auto__memory="8KiB")
    with pytest.raises(PlanError, match=r"global_batch_size=4, and parallel\.auto has batch_size=8"):
        file.load(parallel__auto__batch_size=8)
    with pytest.raises(PlanError, match="auto needs the rows of a step"):
        file.load(parallel__auto=True, training__global_batch_size=None)
