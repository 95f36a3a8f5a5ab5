import pytest

from fsdp_factory import ModelArguments, OptimizationArguments, ParallelArguments, PlanError, load_arguments
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.config.files import save_arguments

FILES = {
    "run.yaml": "model: {model_name_or_path: m, config_overrides: {eps: 1e-5}}\nparallel: {fsdp_size: 2}\n",
    "run.json": '{"model": {"model_name_or_path": "m", "config_overrides": {"eps": 1e-5}},'
    ' "parallel": {"fsdp_size": 2}}',
    "run.toml": 'version = 1\n[model]\nmodel_name_or_path = "m"\nconfig_overrides.eps = 1e-5\n'
    "[parallel]\nfsdp_size = 2\n",
}


def written(folder, name, text):
    (folder / name).write_text(text, "utf-8")
    return folder / name


@pytest.mark.parametrize("name", FILES)
def test_formats_agree(tmp_path, name):
    assert load_arguments(written(tmp_path, name, FILES[name])) == (
        ModelArguments(model_name_or_path="m", config_overrides={"eps": 1e-5}),
        ParallelArguments(fsdp_size=2),
        OptimizationArguments(),
    )


def test_overrides_win(tmp_path):
    overrides = (
        "--parallel.fsdp_size=4 --parallel.recompute --parallel.fsdp_modules a b "
        "--parallel.ignored_modules c --parallel.cpu_offload False --model.config_overrides.use_cache False "
        "--model.model_name_or_path 7"
    )
    model, parallel, _ = load_arguments(written(tmp_path, "run.yaml", FILES["run.yaml"]), overrides.split())
    assert (model.model_name_or_path, model.config_overrides) == ("7", {"eps": 1e-5, "use_cache": False})
    assert parallel == ParallelArguments(
        fsdp_size=4, recompute=True, fsdp_modules=["a", "b"], ignored_modules=["c"]
    )


def test_what_belongs_to_a_trainer_is_passed_over_in_one_line(tmp_path, caplog):
    text = """
    model: {model_name_or_path: m, tokenizer_name_or_path: None, trust_remote_code: 0}
    data: {cutoff_len: 4096}
    parallel: {cp_size: 1, cp_type: ulysses, chunk_mbs_batch_dim: 0, recompute: 1, ignored_modules: null}
    training: {lr: 1e-5, chunk_loss_size: 256, use_flash_attn: False}
    """
    with caplog.at_level("INFO", "fsdp_factory"):
        _, parallel, optimization = load_arguments(written(tmp_path, "run.yaml", text))
    assert (parallel, optimization.chunk_loss_size) == (ParallelArguments(recompute=True), 256)
    (line,) = caplog.messages
    assert all(name in line for name in ("data", "training", "tokenizer_name_or_path", "chunk_mbs_batch_dim"))


def test_a_parallel_field_among_a_trainers_draws_a_warning(tmp_path, caplog):
    file = written(tmp_path, "run.yaml", "model: {model_name_or_path: m}\ntraining: {lr: 1, tp_size: 2}")
    with caplog.at_level("WARNING", "fsdp_factory"):
        assert load_arguments(file).parallel == ParallelArguments()
    (line,) = caplog.messages
    assert "line 2: tp_size has no effect under 'training'" in line


@pytest.mark.parametrize(
    ("name", "text", "overrides", "words"),
    [
        ("run.yaml", "paralel: {}", [], "Did you mean 'parallel'"),
        ("run.yaml", "model:\n  a: [\n", [], "line 3"),
        ("run.yaml", "tp_size: 2", [], "put it under 'parallel'"),
        ("run.yaml", "parallel:\n  fsdp_modules: [model.layers.{*}]", [], "with \\* in quotes"),
        ("run.yaml", "parallel:\n  fsdp_modules:\n  - *.mlp", [], "with \\* in quotes"),
        ("run.yaml", "parallel:\n  tp_size:2\n  cp_size: 2", [], "a space after the colon"),
        ("run.yaml", "- a", [], "must hold the sections"),
        ("run.yaml", "parallel: 2", [], "must be a ParallelArguments"),
        ("run.yaml", "version: 2", [], "version=2"),
        ("run.yaml", "parallel: {fsdp_size: 1, fsdp_size: 2}", [], "given twice"),
        ("run.json", '{"parallel": {}, "parallel": {}}', [], "given twice"),
        ("run.yaml", "training: {fix_router: true}", [], "fix_router=True is not supported"),
        ("run.toml", "[model", [], "run.toml"),
        ("run.ini", "", [], "must end in"),
        ("run.yaml", "", ["--fsdp_size", "2"], "lacks its section"),
        ("run.yaml", "", ["2"], "follows no flag"),
        ("run.yaml", "", "--parallel.fsdp_size 2", "list of words"),
        ("run.yaml", "", ["--parallel.fsdp_size"], "should be a number"),
    ],
)
def test_bad_files_and_overrides_are_refused(tmp_path, name, text, overrides, words):
    with pytest.raises(PlanError, match=words):
        load_arguments(written(tmp_path, name, text), overrides)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(PlanError, match=r"cannot read .*nowhere\.yaml"):
        load_arguments(tmp_path / "nowhere.yaml")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, name, encoding):
    expected = load_arguments(written(tmp_path, name, FILES[name]))
    (tmp_path / name).write_text(FILES[name], encoding, newline="\r\n")
    assert load_arguments(tmp_path / name) == expected


def test_yaml_values_mean_what_they_look_like(tmp_path):
    text = """
model:
  model_name_or_path: m
  model_revision: 2024-01-02
  seed: 010
  config_overrides: {a: -.5, b: None, c: no, d: '010', e: [0, .inf], f: 007}
training: {limit: 12:00:00}
---
"""
    arguments = load_arguments(written(tmp_path, "run.yaml", text), ["--model.seed", "1"])
    assert arguments.model.model_revision == "2024-01-02"
    expected = {"a": -0.5, "b": None, "c": False, "d": "010", "e": [0, float("inf")]}
    assert arguments.model.config_overrides == expected | {"f": 7}


def test_saved_text_stays_text(tmp_path):
    texts = ["010", "09", "1:30", "None", "-.5", "1e5", "no", "2024-01-02", "<<"]
    arguments = Arguments.parse({"model_name_or_path": "m", "config_overrides": {"texts": texts}})
    save_arguments(tmp_path / "run.yaml", arguments)
    assert load_arguments(tmp_path / "run.yaml") == arguments


def test_aliases_are_copies_and_own_keys_win_over_merged_ones(tmp_path):
    text = """
    data: {first: &first {tp_size: 2, cp_size: 2}, second: &second {tp_size: 4, ep_size: 4}}
    parallel: {cp_size: 8, <<: [*first, *second]}
    model: {model_name_or_path: m, config_overrides: {a: &shared {x: 1}, b: *shared}}
    """
    path = written(tmp_path, "run.yaml", text)
    model, parallel, _ = load_arguments(path, ["--model.config_overrides.a.x", ".5"])
    assert parallel == ParallelArguments(tp_size=2, cp_size=8, ep_size=4)
    assert model.config_overrides == {"a": {"x": 0.5}, "b": {"x": 1}}


MINDSPEED = """
model:
  model_id: llama
  tokenizer_name_or_path: None
  train_from_scratch: False
parallel:
  ep_modules:
    - blocks.{*}.experts
  recompute : 1
  enable_chunk_batch: False
  fsdp_implementation: native
training:
  lr: 3e-04
optimization:
  use_flash_attn: False
"""


def test_a_mindspeed_launch_script_gives_the_rest_as_overrides(tmp_path):
    overrides = (
        "--model.model_name_or_path /weights --data.dataset.file_name a.parquet --training.lr 1e-5 "
        "--parallel.fsdp_size 16 --parallel.ep_fsdp_size None --parallel.fsdp_modules blocks.{*} head "
        "--optimization.use_fused_rmsnorm True --optimization.moe_grouped_gemm 1 --training.use_flash_attn"
    )
    assert load_arguments(written(tmp_path, "run.yaml", MINDSPEED), overrides.split()) == (
        ModelArguments(model_name_or_path="/weights", model_id="llama"),
        ParallelArguments(
            fsdp_size=16, fsdp_modules=["blocks.{*}", "head"], ep_modules="blocks.{*}.experts", recompute=True
        ),
        OptimizationArguments(use_fused_rmsnorm=True, moe_grouped_gemm=True, use_flash_attn=True),
    )
