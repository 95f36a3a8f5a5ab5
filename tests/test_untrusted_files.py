"""What a model's folder cannot do to its user, and where a Hub token never goes."""

import contextlib
import json
import os
import shutil
import traceback

import pytest
import torch

from fsdp_factory import ModelArguments, ModelLoader, ParallelEngine, PlanError, load_arguments
from fsdp_factory.config import limits
from fsdp_factory.config.files import save_arguments
from fsdp_factory.models.adapters.files import read_adapter_settings
from fsdp_factory.models.hf_files.files import INDEX_FILE, SINGLE_FILE, files_behind, open_weights
from fsdp_factory.toolkit.cli import main
from fsdp_factory.training.checkpoint.store import Checkpoint
from .support.custom import as_remote_code
from .support.parity import create

SHARD = "shard.safetensors"
SECRET = "s3cr3t"
REAL_SHAPE = "hf_" + SECRET * 6


def skeleton(path, **model_args):
    return ModelLoader({"model_name_or_path": path, **model_args}, "meta").create_model()[0]


def write_index(file, *names):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"weight_map": dict(enumerate(names))}))
    return file


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def llama(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "llama")


@pytest.mark.parametrize("folder", ["model", "cache/models--a--b/snapshots/commit"])
@pytest.mark.parametrize("way", ["dots", "absolute", "link", "linked folder", "link in blobs"])
def test_an_index_cannot_point_outside_its_folder(llama, tmp_path, folder, way):
    (folder := tmp_path / folder).mkdir(parents=True)
    (blobs := tmp_path / "cache/models--a--b/blobs").mkdir(parents=True)
    outside = llama / SINGLE_FILE
    links = {folder / SHARD: outside, folder / "sub": llama, blobs / "x": outside, folder / "x": blobs / "x"}
    for link, target in links.items():
        link.symlink_to(target)
    names = {
        "dots": os.path.relpath(outside, folder),
        "absolute": str(outside),
        "link": SHARD,
        "linked folder": f"sub/{SINGLE_FILE}",
        "link in blobs": "x",
    }
    write_index(folder / INDEX_FILE, names[way])
    with pytest.raises(PlanError, match="outside its folder"):
        open_weights(folder)


@pytest.mark.parametrize("has_shared_store", [False, True])
def test_links_of_the_hub_cache_work(llama, tmp_path, has_shared_store):
    expected, inner = open_weights(llama).keys(), "models--a--b/snapshots/commit"
    (snapshot := tmp_path / "cache" / inner).mkdir(parents=True)
    blobs = write_index(tmp_path / "cache/models--a--b/blobs/index", SHARD).parent
    if has_shared_store:
        (store := tmp_path / "cache/blobs/ab").mkdir(parents=True)
        (blobs / "weights").symlink_to("../../blobs/ab/weights")
    shutil.copy(llama / SINGLE_FILE, (store if has_shared_store else blobs) / "weights")
    (snapshot / INDEX_FILE).symlink_to("../../blobs/index")
    (snapshot / SHARD).symlink_to("../../blobs/weights")

    (tmp_path / "link").symlink_to(snapshot)
    (tmp_path / "linked_cache").symlink_to("cache")
    (one_by_one := tmp_path / "one_by_one").mkdir()
    for file in snapshot.iterdir():
        (one_by_one / file.name).symlink_to(file)
    edited = shutil.copytree(tmp_path / "cache", tmp_path / "copy", symlinks=True) / inner
    (edited / INDEX_FILE).unlink()
    write_index(edited / INDEX_FILE, SHARD)
    for folder in (snapshot, tmp_path / "link", tmp_path / "linked_cache" / inner, one_by_one, edited):
        assert open_weights(folder).keys() == expected


@pytest.mark.parametrize("name", ["a\0", "a" * 300, "\ud800", "loop", 3], ids=range(5))
def test_an_index_with_an_impossible_name_is_refused(tmp_path, name):
    (tmp_path / "loop").symlink_to("loop")
    write_index(tmp_path / INDEX_FILE, name)
    with pytest.raises(PlanError, match=r"is damaged|loop is missing"):
        open_weights(tmp_path)


def test_an_index_lists_a_limited_number_of_files(tmp_path):
    with pytest.raises(PlanError, match="limit of 100,000 files"):
        files_behind(write_index(tmp_path / INDEX_FILE, *map(str, range(limits.INDEX_FILES + 1))))


READERS = {
    INDEX_FILE: lambda folder: files_behind(folder / INDEX_FILE),
    "config.json": skeleton,
    "generation_config.json": skeleton,
    "checkpoint.json": Checkpoint.at,
    "adapter_config.json": read_adapter_settings,
}


@pytest.mark.parametrize("name", READERS)
def test_small_files_have_limits(llama, name):
    too_much = [
        ("[" * 10**5, "limit of 32 levels"),
        ('{"a":' * 500 + "1" + "}" * 500, "limit of 32 levels"),  # parses, but breaks copy.deepcopy
        ("[" + "[]," * (limits.JSON_VALUES // 2) + "0]", "limit of 4,000,000 values"),
    ]
    for text, words in too_much:
        (llama / name).write_text(text)
        with pytest.raises(PlanError, match=words):
            READERS[name](llama)
    os.truncate(llama / name, limits.INDEX_BYTES + 1)
    with pytest.raises(PlanError, match="larger than the limit"):
        READERS[name](llama)


@pytest.mark.parametrize("changes", [{"model_type": []}, {"auto_map": 3}, {"hidden_size": "wide"}], ids=str)
def test_a_config_with_a_wrong_type_is_named(llama, changes):
    change_config(llama, **changes)
    with pytest.raises(PlanError, match=rf"(?s)config\.json is .*{next(iter(changes))}"):
        skeleton(llama)


def test_config_overrides_are_not_misread(llama):
    quoted = {"rms_norm_eps": "1e-3", "use_cache": "False", "num_labels": "3"}
    config = skeleton(llama, config_overrides=quoted).config
    assert (config.rms_norm_eps, config.use_cache, config.num_labels) == (1e-3, False, 3)
    with pytest.raises(PlanError, match="in quotes"):
        skeleton(llama, config_overrides={"id2label": {0: False, 1: True}})


def test_code_in_a_models_folder_does_not_run_untrusted(checkpoint, tmp_path):
    folder, mark = as_remote_code(checkpoint("llama"), tmp_path / "remote"), tmp_path / "ran"
    (folder / "custom_generate").mkdir()
    for name in ("far.py", "custom_generate/generate.py"):
        (folder / name).write_text(f"open({str(mark)!r}, 'w').close()")
    with pytest.raises(PlanError, match="trust_remote_code=True"):
        skeleton(folder)
    change_config(folder, model_type="llama")  # transformers' own classes serve instead
    for task in (None, "causal-lm"):
        model = ModelLoader({"model_name_or_path": folder, "task": task}).create_model()[0]
        model.generate(torch.tensor([[1, 2]]), max_new_tokens=1)
        assert type(model).__module__.startswith("transformers.")
    assert not mark.exists()


def test_a_config_cannot_choose_a_kernel_from_the_hub(llama):
    change_config(llama, attn_implementation="someone/kernel")
    with pytest.raises(PlanError, match="trust_remote_code=True"):
        skeleton(llama)
    assert skeleton(llama, attn_implementation="eager").config._attn_implementation == "eager"
    change_config(llama, attn_implementation=None, _attn_implementation="someone/kernel")
    with contextlib.suppress(PlanError):  # newer releases of transformers drop this key, and others read it
        assert skeleton(llama).config._attn_implementation == "sdpa"


SLIPS_IN_FILES = [
    "model: {hf_hub_tokn: TOKEN}",
    "parallel: {hf_hub_token: TOKEN}",
    "hf_hub_token: TOKEN",
    "optimization: {om_hub_token: TOKEN}",
    "model: {hf_hub_token: [TOKEN]}",
    "model: {hf_hub_token: 'TOKEN TOKEN'}",
    "model: {hf_hub_token: TOKEN, hf_hub_token: TOKEN}",
    "model: {hf_hub_token: 'TOKEN",
    "model: {hf_hub_token: *TOKEN }",
    "model: {hf_hub_token: !TOKEN }",
    "model: {hf_hub_token:TOKEN}",
    "model:\n  model_revision: main\n    hf_hub_token:TOKEN",
    "model: {config_overrides: {ms_hub_token: TOKEN}}",
    "parallel: {data_parallel_mode: {hf_hub_token: TOKEN}}",
    f"model: {{model_revision: {REAL_SHAPE}}}",
    f"model: {{{REAL_SHAPE}: 1}}",
]
SLIPS_IN_OVERRIDES = [
    ["--model.hf_hub_token TOKEN"],
    ["--model.hf_hub_tokn:TOKEN"],
    ["model.ms_hub_token=TOKEN"],
    ["--hf_hub_token=TOKEN"],
    ["--model.hf_hub_token", "TOKEN", "TOKEN"],
    ["--parallel.tp_size", "2", "-model.hf_hub_token", "TOKEN"],
    ["--parallel.fsdp_modules", "a", "model.om_hub_token=TOKEN"],
]


@pytest.mark.parametrize("slip", [*SLIPS_IN_FILES, *SLIPS_IN_OVERRIDES], ids=str)
def test_a_refusal_never_shows_the_token(tmp_path, slip):
    text, words = (slip, []) if isinstance(slip, str) else ("", slip)
    (path := tmp_path / "run.yaml").write_text(text.replace("TOKEN", SECRET))
    words = [word.replace("TOKEN", SECRET) for word in words]
    with pytest.raises(PlanError) as caught:
        load_arguments(path, [*words, "--model.model_name_or_path", "m"])
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("flag", ["--model.hf_hub_token", "--hf-token"])
def test_the_command_does_not_echo_the_token(capsys, flag):
    with pytest.raises(SystemExit):
        main(["schema", flag, SECRET])
    assert f"unrecognized arguments: {flag} <hidden>\n" in capsys.readouterr().err


def test_no_refusal_at_all_shows_what_looks_like_a_token():
    assert str(PlanError(f"no folder {REAL_SHAPE}.")) == "no folder <hidden>."


def test_a_token_loses_the_line_end_that_an_http_client_would_quote():
    args = ModelArguments(model_name_or_path="m", hf_hub_token=f"{SECRET}\n")
    assert args.hf_hub_token.get_secret_value() == SECRET


def _save_everything(model_args, out):
    model = create(model_args.pop("model_name_or_path"), **model_args)
    engine = ParallelEngine.of(model)
    model.save_pretrained(out / "model")
    engine.save_checkpoint(out / "checkpoint")
    return f"{model!r} {model.config!r} {engine!r} {engine.config!r} {engine._repr_html_()}"


def test_tokens_reach_no_log_page_or_saved_file(ranks, checkpoint, tmp_path, caplog):
    tokens = dict.fromkeys(("hf_hub_token", "ms_hub_token", "om_hub_token"), SECRET)
    given = {"model_name_or_path": checkpoint("llama"), **tokens}
    with caplog.at_level("DEBUG"):
        arguments = load_arguments(None, [f"--model.{name}={value}" for name, value in given.items()])
        ModelLoader(arguments.model).create_model()
    save_arguments(tmp_path / "plan.yaml", arguments)
    (shown,) = ranks(1).run(_save_everything, given, tmp_path)
    assert "om_hub_token" in caplog.text
    assert SECRET not in f"{caplog.text} {arguments!r} {arguments._repr_html_()} {shown}"
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert {"plan.yaml", "config.json", "run.json"} <= {file.name for file in files}
    assert not [file for file in files if SECRET.encode() in file.read_bytes()]
