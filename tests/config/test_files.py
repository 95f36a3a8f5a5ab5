import pytest

from fsdp_factory import ModelArguments, OptimizationArguments, ParallelArguments, PlanError, load_arguments

FILES = {
    "run.yaml": "model: {model_name_or_path: m, config_overrides: {eps: 1e-5}}\nparallel: {fsdp_size: 2}\n",
    "run.json": '{"model": {"model_name_or_path": "m", "config_overrides": {"eps": 1e-5}},'
    ' "parallel": {"fsdp_size": 2}}',
    "run.toml": 'version = 1\n[model]\nmodel_name_or_path = "m"\nconfig_overrides.eps = 1e-5\n'
    "[parallel]\nfsdp_size = 2\n",
}


def written(folder, name, text):
    (folder / name).write_text(text)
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
    parallel: {cp_size: 1, cp_type: ulysses, chunk_mbs: 1, recompute: 1, ignored_modules: null}
    training: {lr: 1e-5, chunk_loss_size: 256, use_flash_attn: False}
    """
    with caplog.at_level("INFO", "fsdp_factory"):
        _, parallel, optimization = load_arguments(written(tmp_path, "run.yaml", text))
    assert (parallel, optimization.chunk_loss_size) == (ParallelArguments(recompute=True), 256)
    (line,) = caplog.messages
    assert all(name in line for name in ("data", "training", "tokenizer_name_or_path", "chunk_mbs"))


@pytest.mark.parametrize(
    ("name", "text", "overrides", "words"),
    [
        ("run.yaml", "paralel: {}", [], "Did you mean 'parallel'"),
        ("run.yaml", "model:\n  a: [\n", [], "line 3"),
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
