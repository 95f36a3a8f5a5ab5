"""From a run file to its rows, and what is refused on the way. No weights are read."""

import datetime
import json
from collections import Counter
from itertools import islice

import datasets
import jsonschema
import pytest
import yaml

from fsdp_factory import PlanError, load_arguments
from fsdp_factory.config.run import load_run
from fsdp_factory.config.schema import file_schema
from fsdp_factory.toolkit.train import sources, tables
from fsdp_factory.toolkit.train.data import load_data
from fsdp_factory.toolkit.train.dry_run import dry_run
from fsdp_factory.toolkit.train.folder import RunFolder
from fsdp_factory.toolkit.train.setup import set_up
from ..support.launch import ROOT
from .support import RunFile, alpaca, make_tokenizer, write_megatron, write_rows


@pytest.fixture
def load(chat_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in (("a", 10), ("b", 30)):
        write_rows(tmp_path / f"{name}.jsonl", [{"text": f"{name}{n}"} for n in range(count)])

    def loaded(dataset="a.jsonl", model=None, **overrides):
        run = RunFile(tmp_path, model or chat_model(), {"dataset": dataset}).load(**overrides)
        return load_data(set_up(run, datetime.date(2030, 1, 1)))

    return loaded


def words(rows):
    return make_tokenizer().batch_decode([row["input_ids"] for row in rows], skip_special_tokens=True)


def test_names_come_from_dataset_info(load, tmp_path):
    (folder := tmp_path / "sets").mkdir()
    write_rows(folder / "c.json", [{"body": "c0"}])
    info = {
        "mine": {"file_name": "c.json", "formatting": "text", "columns": {"prompt": "body"}, "num_samples": 2}
    }
    (folder / "dataset_info.json").write_text(json.dumps(info | {"other": {"ms_hub_url": "x"}}), "utf-8-sig")
    assert words(load("mine, a.jsonl", data__dataset_dir="sets", data__max_samples=2).train) == [
        "c0",
        "c0",
        "a0",
        "a1",
    ]
    for name, cause in (
        ("mien", "Did you mean 'mine'"),
        ("other", "entry 'other': ms_hub_url='x' is not supported"),
    ):
        with pytest.raises(PlanError, match=cause):
            load(name, data__dataset_dir="sets")


def test_a_data_set_from_the_hub(load, monkeypatch):
    def from_hub(name, subset, **options):
        assert (name, subset, options["split"]) == ("owner/set", None, "train")
        return datasets.Dataset.from_list([{"text": "x"}, {"text": None}])

    monkeypatch.setattr(datasets, "load_dataset", from_hub)
    assert words(load("owner/set", data__max_samples=1).train) == ["x"]
    assert "dropped for no text (first: owner/set, row 2)" in load("owner/set").notes[0]


def test_mixing_and_holding_out(load):
    over = load("a.jsonl,b.jsonl", data__mix_strategy="interleave_over", data__val_size=0.2)
    held, used = words(over.evaluation[""]), words(over.train)
    assert (len(held), len(set(held + used))) == (8, 40)
    assert not set(held) & set(used)
    assert [own[0] for own in used[:4]] == list("abab")
    under = load("a.jsonl,b.jsonl", data__mix_strategy="interleave_under", data__interleave_probs="1,9")
    assert Counter(own[0] for own in words(under.train))["b"] == 30
    each = load(
        data__eval_dataset="a.jsonl,b.jsonl", data__eval_on_each_dataset=True, data__max_eval_samples=12
    )
    assert {name: len(own) for name, own in each.evaluation.items()} == {"a": 10, "b": 12}


def test_a_stream_has_each_row_once_in_each_epoch(load):
    data = load("a.jsonl,b.jsonl", data__streaming=True, training__max_steps=1)
    rows = words({"input_ids": data.collate([row])["input_ids"][0]} for row in islice(data.train, 80))
    assert rows[:40] != rows[40:]
    assert len(set(rows[:40])) == len(set(rows[40:])) == 40


def test_streamed_pretraining_rows_are_those_of_the_files(load):
    options = {"training__stage": "pt", "data__cutoff_len": 5, "training__disable_shuffling": True}
    whole, stream = load(**options).train, load(**options, data__streaming=True, training__max_steps=1).train
    assert [own["shift_labels"].tolist() for own in islice(stream, 5)] == [
        whole[n]["shift_labels"].tolist() for n in range(5)
    ]


@pytest.mark.parametrize("paths", ["0.75,x,0.25,y.bin", {"file_name": [3, "x.idx", 1, "y"]}])
def test_blends_and_splits(load, tmp_path, paths):
    write_megatron(tmp_path / "x", [[10] * 8] * 9 + [[11] * 8])
    write_megatron(tmp_path / "y", [[20] * 8] * 9 + [[21] * 8])
    data = load(paths, training__stage="pt", data__cutoff_len=4, data__split="9,1,0")
    assert Counter(int(data.train[n]["input_ids"][0]) for n in range(100)) == {10: 75, 20: 25}
    assert {int(own["input_ids"][0]) for own in data.evaluation[""]} == {11, 21}


def test_rows_that_are_cut_or_dropped_are_counted(load, tmp_path):
    rows = [*alpaca(3), {"prompt": "a" * 300, "response": "b"}, *[{"prompt": "a", "response": "b" * 300}] * 2]
    write_rows(tmp_path / "c.jsonl", [*rows, {"prompt": "a", "response": None}])
    [note] = load("c.jsonl", data__cutoff_len=200).notes
    assert note.startswith("c.jsonl: 5 samples")
    assert "1 row dropped for no target within the length limit (first: c.jsonl, line 4)" in note
    assert "2 rows cut to cutoff_len (first: c.jsonl, line 5)" in note
    assert "1 row dropped for no answer (first: c.jsonl, line 7)" in note


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"training__stage": "pt", "data__cutoff_len": 2},
        {"data__streaming": True, "training__max_steps": 1},
    ],
)
def test_columns_are_checked_in_each_pipeline_and_not_again_once_cached(load, tmp_path, monkeypatch, options):
    write_rows(tmp_path / "c.jsonl", [{"text": "abc", "id": 1}])
    notes = load("c.jsonl", **options).notes
    assert "c.jsonl, line 1: these columns are not read: 'id'." in notes
    if "data__streaming" not in options:
        monkeypatch.delattr(sources, "rows_of")
    assert load("c.jsonl", **options).notes == notes


def test_columns_that_are_not_read_or_not_there(load, tmp_path):
    row = {"instruction": "a", "Context": "b", "response": "c", "id": ""}
    write_rows(tmp_path / "c.jsonl", [row, row | {"rare": "d"}])
    assert load("c.jsonl").notes[-1] == "c.jsonl, line 1: these columns are not read: 'Context'."
    assert len(load({"file_name": "c.jsonl", "columns": {"query": "context", "system": "rare"}}).notes) == 1
    with pytest.raises(PlanError, match=r"columns names 'contxt', .* Did you mean 'Context'"):
        load({"file_name": "c.jsonl", "columns": {"query": "contxt"}})


def test_a_pair_ends_with_its_end_tokens(load, tmp_path):
    write_rows(tmp_path / "c.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    [row] = load("c.jsonl", training__stage="dpo").train
    answers = make_tokenizer().batch_decode([row["chosen_ids"], row["rejected_ids"]])
    assert answers == ["b<|im_end|>", "c<|im_end|>"]


def test_the_cache_is_used_and_is_never_stale(load, tmp_path, monkeypatch, chat_model):
    first = load()
    with monkeypatch.context() as patch:
        patch.delattr(tables, "tokenized")
        assert load().digest == first.digest
    (path := tmp_path / "a.jsonl").write_text(path.read_text().replace("a0", "z0"))
    assert words(load().train)[0] == "z0"
    write_rows(path, alpaca(1))
    assert words(load().train) != words(load(model=chat_model(template="llama3")).train)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data__cutof_len": 3}, "the override --data.cutof_len: .* Did you mean 'cutoff_len'"),
        ({"training__tp_size": 2}, "belongs in the parallel arguments"),
        ({"training__lr": "nan"}, "finite"),
        ({"data__data_manager_type": "mg"}, "is for stage: pt"),
        ({"data__streaming": True}, "Give training.max_steps"),
        ({"data__streaming": True, "training__max_steps": 1, "data__val_size": 1}, "in place of val_size"),
        ({"training__learning_rate": 1}, "write training.lr in place of learning_rate"),
        ({"training__cutoff_len": 9}, "write data.cutoff_len"),
        ({"data__ignore_pad_token_for_loss": False}, "is not supported"),
        ({"data__interleave_probs": "1,2"}, "each of the 1 data set"),
        ({"data__template": "llama3"}, "Leave it out"),
        ({"data__val_size": 10}, "nothing to train on"),
        ({"dataset": "{'file_name': 'a'}"}, "double quotes"),
        ({"dataset": {"filename": "a"}}, "Did you mean 'file_name'"),
        ({"dataset": "c.jsonl"}, "there is no data file or folder 'c.jsonl'"),
        ({"training__stage": "pt"}, "Lower data.cutoff_len"),
        ({"training__stage": "dpo"}, "a.jsonl, line 1: there is no column 'chosen'"),
        ({"training__router_aux_loss_coef": 0.1}, "asks for a balance loss"),
        ({"model__vocab_size": 20}, "a.jsonl, line 1: the token [0-9]+ is outside"),
        ({"model__task": "sequence-classification"}, "causal language models"),
        ({"model__tokenizer_name_or_path": "."}, "no tokenizer can be read"),
    ],
)
def test_refusals(load, options, cause):
    with pytest.raises(PlanError, match=cause):
        load(**options)


def test_what_depends_on_the_model(load, chat_model, checkpoint):
    with pytest.raises(PlanError, match="the model has 32 positions"):
        load("b.jsonl", chat_model("gpt2"), training__stage="pt", data__cutoff_len=33)
    assert load("b.jsonl", chat_model("gpt2"), training__stage="pt").longest == 32
    with pytest.raises(PlanError, match="loss of the sparse attention's indexer"):
        load(model=chat_model("glm_moe_dsa"), optimization__indexer_loss_coeff=0.1)
    load(
        model=chat_model("glm_moe_dsa"), optimization__indexer_loss_coeff=0.1, training__indexer_loss_coeff=0
    )
    with pytest.raises(PlanError, match="no tokenizer can be read"):
        load(model=checkpoint("qwen3"))


def test_a_file_as_mindspeed_llm_has_them(tmp_path):
    (path := tmp_path / "a.yaml").write_text("""
model: {model_name_or_path: m, tokenizer_name_or_path: None, use_fast_tokenizer: True}
parallel: {fsdp_implementation: custom}
data:
  dataset: {file_name: "a,b"}
  overwrite_cache: True
  data_manager_type: mg
training:
  stage: pt
  disable_shuffling: 1
  dataloader_num_workers : 1
  lr: 1e-05
  num_train_epochs: 1000
  use_flash_attn: True
  log_throughput: True
""")
    run = load_run(path, ["--training.output_dir", "o", "--data.eval_dataset", '{"file_name": "c"}'])
    assert (run.training.lr, run.training.disable_shuffling, run.optimization.use_flash_attn) == (
        1e-5,
        True,
        True,
    )
    assert [own.file_name for own in run.data.dataset + run.data.eval_dataset] == [["a", "b"], ["c"]]
    for text in (path.read_text(), run.as_yaml()):
        jsonschema.validate(yaml.safe_load(text), file_schema())
    path.write_text(path.read_text().replace("stage: pt", "stag: pt"))
    with pytest.raises(jsonschema.ValidationError, match="stag"):
        jsonschema.validate(yaml.safe_load(path.read_text()), file_schema())
    with pytest.raises(PlanError, match=r"a\.yaml, line 9: .* Did you mean 'stage'"):
        load_run(path)
    assert load_arguments(path).model.model_name_or_path == "m"


def test_a_dry_run_shows_the_mask_and_the_verdict_and_writes_nothing(chat_model, tmp_path, capsys):
    rows = [{"system": "s", "prompt": "Who?", "response": "Tern\x1b."}]
    run = RunFile(tmp_path, chat_model(), {"dataset": write_rows(tmp_path / "a.jsonl", rows)}).load(
        parallel__tp_size=2
    )
    dry_run(run, 16, "h100", None)
    shown = capsys.readouterr().out
    assert "+     6 tokens | Tern\\x1b.<|im_end|>" in shown
    assert "8 data rank(s)" in shown
    assert "it fits" in shown
    with pytest.raises(PlanError, match="it does not fit"):
        dry_run(run, 2, None, "2KiB")
    assert not (tmp_path / "out").exists()
    (tmp_path / "out").touch()
    with pytest.raises(PlanError, match="is a file"):
        dry_run(run, 2, "h100", None)


def test_a_runs_state_of_version_1(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.safetensors").touch()
    (state := tmp_path / "out/run_state.json").write_text(
        (ROOT / "tests/formats/run_state-1.json").read_text()
    )
    folder = RunFolder(RunFile(tmp_path, "owner/model", {"dataset": "a"}).load())
    assert folder.start({"training.lr": 2e-4, "training.of_a_later_release": 1}) is False
    with pytest.raises(PlanError, match=r"training\.lr was 0\.0002"):
        folder.start({"training.lr": 1})
    state.write_text('{"version": 2}')
    with pytest.raises(PlanError, match="Upgrade"):
        folder.start({})
