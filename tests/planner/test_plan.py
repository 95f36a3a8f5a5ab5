"""The function and the command, as users meet them."""

import functools
import json
import shutil

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import fsdp_factory
from fsdp_factory import ModelFactory, ParallelArguments, ParallelEngine, PlanError, load_arguments
from fsdp_factory.planner import api
from fsdp_factory.toolkit.cli import main
from ..support import zoo
from ..support.pages import Page

ONE = {"tp_size": 1, "cp_size": 1, "ep_size": 1, "fsdp_size": 2, "recompute": False}
DEEP = {"num_hidden_layers": 12}
WIDE = {"hidden_size": 4096, "intermediate_size": 16384}
FLAGS = ["--world-size", "2", "--memory", "1GiB", "--seq-len", "16", "--device", "cpu"]
plan = functools.partial(fsdp_factory.plan, world_size=2, device="cpu", memory="1GiB", seq_len=16)


@pytest.fixture
def config_only(checkpoint, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    shutil.copy(checkpoint("llama") / "config.json", folder)
    return folder


def test_json_from_a_config_alone(config_only, capsys):
    main(
        [
            "plan",
            str(config_only),
            "--parallel.tp_size",
            "2",
            *FLAGS,
            "--parallel.sequence_parallel",
            "--json",
        ]
    )
    printed = json.loads(capsys.readouterr().out)
    assert printed["parameters"] == sum(p.numel() for p in zoo.build("llama").parameters())
    sizes = {"fsdp_size": 1, "tp_size": 2, "cp_size": 1, "ep_size": 1, "sequence_parallel": True}
    sizes |= {"pp_size": 1}
    first, *others = (layout["parallel"] for layout in printed["layouts"])
    assert first == sizes | {"recompute": False}
    assert sorted(others, key=len) == [
        sizes | {"recompute": True},
        sizes | {"recompute": True, "recompute_policy": "selective"},
    ]
    assert all(
        layout["fits"] and sum(layout["at_peak"].values()) == layout["peak_bytes"]
        for layout in printed["layouts"]
    )
    assert {"field": "tp_rowwise", "pattern": "model.layers.{*}.mlp.down_proj"} | {
        "modules": ["model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"]
    } in printed["matches"]
    assert not dist.is_initialized()


def shards_from_file(path):
    model = ModelFactory.from_file(path)
    shapes = {name: tuple(parameter.to_local().shape) for name, parameter in model.named_parameters()}
    return shapes, ParallelEngine.of(model).config.chunk_loss_size


def test_the_file_builds_the_placements_shown(ranks, checkpoint, tmp_path, capsys):
    path, out = str(checkpoint("mixtral", num_hidden_layers=5)), tmp_path / "new" / "run.yaml"
    given = ["--parallel.tp_size=2", "--parallel.ep_size=2", "--optimization.chunk_loss_size", "7"]
    main(
        [
            "plan",
            path,
            *FLAGS,
            "--world-size=4",
            *given,
            "--model.hf_hub_token=secret",
            "--out",
            str(out),
            "--json",
        ]
    )
    placements = json.loads(capsys.readouterr().out)["placements"]
    shown = {place["name"]: tuple(place["local_shape"]) for place in placements}
    assert ranks(4, "cpu").run(shards_from_file, out)[0] == (shown, 7)
    assert "secret" not in out.read_text()


@pytest.mark.parametrize("name", ["run.yaml", "run.json"])
def test_saved_arguments_come_back_unchanged(config_only, tmp_path, name):
    lora = {"r": 2, "target_modules": ["q_proj"]}
    model = {"model_name_or_path": str(config_only), "model_revision": "1e5", "peft_config": lora}
    found = plan(model | {"config_overrides": {"rms_norm_eps": 1e-5}}, ONE)
    found.save(tmp_path / name)
    args = load_arguments(tmp_path / name)
    assert args.parallel == found.best
    assert (args.model.model_revision, args.model.config_overrides) == ("1e5", {"rms_norm_eps": 1e-5})
    assert plan(*args).layouts[0].memory == found.layouts[0].memory


def test_no_file_is_written_when_nothing_fits(config_only, tmp_path, capsys):
    (out := tmp_path / "run.yaml").write_text("earlier")
    given = [f"--parallel.{field}={value}" for field, value in ONE.items()]
    with pytest.raises(SystemExit, match=r"No layout fits in 2\.0 KiB"):
        main(["plan", str(config_only), *FLAGS, *given, "--memory=2KiB", "--out", str(out)])
    assert out.read_text() == "earlier"
    assert "memory per rank" in capsys.readouterr().out


def test_fields_left_at_their_default_stay_open(config_only):
    layouts = plan(config_only, ParallelArguments(cp_size=1, param_dtype="bf16")).layouts
    chosen = [layout.parallel for layout in layouts]
    assert {(p.tp_size, p.cp_size, p.param_dtype) for p in chosen} == {(1, 1, "bf16"), (2, 1, "bf16")}


def plan_here_and_create(path):
    found = fsdp_factory.plan(path, {"cp_size": 1}, seq_len=16)
    ModelFactory.create({"model_name_or_path": path}, found.best)
    return found.to_json()


def test_all_ranks_plan_alike_for_their_own_cluster(ranks, checkpoint):
    first, second = ranks(2, "cpu").run(plan_here_and_create, str(checkpoint("llama")))
    assert first == second
    assert json.loads(first)["world_size"] == 2


def test_a_report_gives_the_figures(config_only, tmp_path):
    report = fsdp_factory.probe(out=tmp_path / "cluster.json")
    found = fsdp_factory.plan(config_only, ONE, seq_len=16, world_size=2, cluster=tmp_path / "cluster.json")
    assert found.memory == int(0.9 * report.free_memory)
    assert found.hardware.matmul_flops == report.figures.matmul_flops
    assert "measured speeds" in str(found)
    assert found.notes == ("The report has no speed for links between nodes, so a nominal one is used.",)


def test_an_accelerator_computes_in_bf16_with_fused_attention(checkpoint):
    def activations(device, length, **parallel):
        path, given = checkpoint("deepseek_v3"), ONE | parallel
        return plan(path, given, device=device, seq_len=length).layouts[0].memory.activations

    assert activations("h100", 2048) == activations("910b", 2048, param_dtype="bf16")
    assert activations("h100", 2048) == pytest.approx(2 * activations("h100", 1024), rel=0.02)
    assert activations("cpu", 2048) > 3 * activations("cpu", 1024)


def test_flash_attention_need_not_be_installed(checkpoint):
    model = {"model_name_or_path": str(checkpoint("llama"))}
    with_it = plan(model | {"attn_implementation": "flash_attention_2"}, ONE, device="h100")
    assert with_it.layouts == plan(model, ONE, device="h100").layouts


def test_fp8_halves_the_gathers_and_is_faster_only_with_kernels(checkpoint):
    def layout(device, recipe):
        model = {
            "model_name_or_path": checkpoint("llama"),
            "config_overrides": WIDE,
            "quant_recipe_name": recipe,
        }
        compiled = {"compile": True} if device == "h100" else None
        return plan(model, ONE, compiled, device=device, seq_len=8192).layouts[0]

    assert layout("h100", "float8").step_seconds < layout("h100", None).step_seconds
    emulated, plain = layout("a100", "float8"), layout("a100", None)
    assert emulated.step_seconds > plain.step_seconds
    weights = plain.memory.weights  # in fp32, and half of them are sent
    gathers = [own.sent_bytes["fsdp"] - weights for own in (emulated, plain)]
    assert gathers[0] == pytest.approx(gathers[1] / 2, rel=0.05)


def test_a_fused_optimizer_takes_less_time_and_memory(checkpoint):
    model = {"model_name_or_path": checkpoint("llama", **DEEP), "config_overrides": WIDE}
    usual, fused = (plan(model, ONE, device="h100", optimizer=name).layouts[0] for name in (None, "adamw"))
    assert fused.step_seconds < usual.step_seconds
    assert usual.at_peak.optimizer == 1.5 * usual.memory.optimizer
    assert fused.at_peak.optimizer == fused.memory.optimizer


def test_notes_name_what_would_save_memory(checkpoint):
    def notes(parallel=(), optimization=None, **step):
        given = ONE | {"fsdp_size": 8} | dict(parallel)
        return " ".join(plan(checkpoint("gpt_oss"), given, optimization, world_size=8, **step).notes)

    assert "Try use_flash_attn=True, which saves" in notes(seq_len=2048)
    assert "use_flash_attn" not in notes(seq_len=4)
    assert "use_flash_attn" not in notes(optimization={"compile": True}, seq_len=2048, device="h100")
    assert "experts.gate_up_proj" in notes()
    assert "Try" not in notes({"shard_placement_fn": "shard_by_dim_1"}, {"use_flash_attn": True})


def test_each_image_adds_its_towers_activations(checkpoint):
    path = checkpoint("llava")
    text, one, two = (plan(path, ONE, images=count).layouts[0].memory.activations for count in range(3))
    assert two - one == pytest.approx(one - text, rel=0.2)
    assert one > text
    with pytest.raises(PlanError, match="seq_len=16 must include them"):
        plan(path, ONE, images=16)
    with pytest.raises(PlanError, match="count each tile"):
        plan(path, ONE, images=1, image_size=64)


@pytest.mark.parametrize("layer", [-2, 4])
def test_an_image_may_be_read_from_inside_a_deep_tower(checkpoint, layer):
    changes = {"vision_config": {"num_hidden_layers": 8}, "vision_feature_layer": layer}
    model = {"model_name_or_path": checkpoint("llava"), "config_overrides": changes}
    assert "1 image(s)" in plan(model, ONE, images=1).work


def test_a_model_without_text_takes_a_batch(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "image_size": 32}
    transformers.ViTConfig(architectures=["ViTForImageClassification"], **sizes).save_pretrained(tmp_path)
    with pytest.raises(PlanError, match="takes no input_ids"):
        plan(tmp_path)

    def activations(rows):
        batch = {"pixel_values": torch.zeros(rows, 3, 32, 32), "labels": torch.zeros(rows, dtype=torch.long)}
        return plan(tmp_path, ONE, seq_len=None, batch=batch).layouts[0].memory.activations

    assert activations(8) == pytest.approx(2 * activations(4), rel=0.05)


def test_planning_leaves_the_caller_as_it_was(checkpoint):
    model = {"model_name_or_path": str(checkpoint("gpt2")), "config_overrides": {"resid_pdrop": 0.5}}
    expected, state = plan(model, ONE, device="h100").layouts, torch.get_rng_state()
    kernels = torch.nn.functional.scaled_dot_product_attention, torch.nn.functional.dropout
    with torch.inference_mode():
        assert plan(model, ONE, device="h100").layouts == expected
    assert torch.equal(torch.get_rng_state(), state)
    assert kernels == (torch.nn.functional.scaled_dot_product_attention, torch.nn.functional.dropout)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"memory": "64"}, "with a unit"),
        ({"memory": 80}, "with a unit"),
        ({"memory": "-1GiB"}, "not a size"),
        ({"memory": None}, "memory of a cpu rank is not known"),
        ({"world_size": 0}, "world_size must be a whole number"),
        ({"micro_batch": 1.5}, "micro_batch must be a whole number"),
        ({"seq_len": None}, "give either seq_len"),
        ({"seq_len": 33}, "32 positions, and a row has 33 tokens"),
        ({"seq_len": None, "batch": {"input_ids": torch.ones(1, 4).long()}}, "Add labels"),
        (
            {"seq_len": None, "batch": {"input_ids": torch.ones(1, 4)}, "micro_batch": 2},
            "already has its rows",
        ),
        ({"images": 1}, "takes no pixel_values"),
        ({"seq_len": 2**30}, "past the planner's limit"),
        ({"batch_size": 3, "parallel_args": ONE}, "cannot be dealt evenly.* Use a multiple of 2"),
        ({"optimizer": "sgd"}, "'adamw', 'adamw_8bit', 'adafactor' or 'muon'"),
        ({"device": "h10"}, "Name the nearest of cpu, h100"),
        ({"world_size": None}, "needs a world size"),
        ({"cluster": "report.json"}, "Leave one of them out"),
        ({"parallel_args": {"tp_size": 3}}, "tp_size=3 does not divide the world size, 2"),
        ({"parallel_args": {"ep_size": 2}}, "has no experts"),
        ({"parallel_args": {"fsdp_modules": ["transformer.blocks.{*}"]}}, "matches no module"),
    ],
)
def test_bad_input_is_refused(checkpoint, arguments, words):
    with pytest.raises(PlanError, match=words):
        plan(checkpoint("gpt2"), **arguments)


@pytest.mark.parametrize(("memory", "size"), [("1.5GiB", 3 * 2**29), ("80 GB", 80 * 10**9), (2**30, 2**30)])
def test_sizes_of_memory(config_only, memory, size):
    assert plan(config_only, ONE, memory=memory).memory == size


def test_names_stay_text(config_only, monkeypatch):
    name, build = '<img src=x onerror="alert(1)">&amp;\x1b[2J', api.build_skeleton

    def with_a_strange_module(*args):
        model = build(*args)
        model.add_module(name, nn.Linear(2, 2, device="meta"))
        return model

    monkeypatch.setattr(api, "build_skeleton", with_a_strange_module)
    found = plan(config_only.rename(config_only.with_name("<script>")), ONE)
    for page in map(Page, (found.to_html(), found._repr_html_())):
        assert page.tags.isdisjoint({"img", "script", "link"})
        assert f"{name}.weight" in page.text
        assert "<script>" in page.text
        assert page.attributes.count(("class", "bar")) == 1
        assert page.attributes.count(("class", "rank")) == 4
    assert "\x1b" not in str(found)
