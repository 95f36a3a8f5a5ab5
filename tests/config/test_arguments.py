import dataclasses
import pickle
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch

from fsdp_factory import (
    FSDPPlanConfig,
    ModelArguments,
    OptimizationArguments,
    ParallelArguments,
    ParallelEngineConfig,
    PlanError,
)
from fsdp_factory.config import mindspeed
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.config.sizes import Grid, Sizes, resolve_sizes


@dataclasses.dataclass
class TheirParallelArguments:
    fsdp_size: int = 2
    cp_size: int = 1
    hook_modules: tuple = ("model.layers.{*}",)
    ignored_modules: None = None


@pytest.mark.parametrize(
    "given",
    [{"fsdp_size": 2}, Namespace(fsdp_size=2), ParallelArguments(fsdp_size=2), TheirParallelArguments()],
)
def test_every_form_gives_the_same_arguments(given):
    assert Arguments.parse({"model_name_or_path": "m"}, given).parallel == ParallelArguments(fsdp_size=2)


def test_all_problems_come_in_one_error():
    with pytest.raises(PlanError) as caught:
        Arguments.parse(
            {"recompute": True}, {"fsdp_sise": 2, "param_dtype": "fp8", "data_parallel_mode": "ddp"}, "fast"
        )
    expected = [
        "belongs in the parallel",
        "needs model_name_or_path",
        "data_parallel_mode='ddp'",
        "'bf16'",
        "'fsdp_size'",
        "str",
    ]
    assert len(caught.value.problems) == len(expected)
    for problem, words in zip(caught.value.problems, expected, strict=True):
        assert words in problem
    assert pickle.loads(pickle.dumps(caught.value)).problems == caught.value.problems


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"fsdp_size": 0}, "fsdp_size=0"),
        ({"fsdp_size": True}, "should be a number"),
        ({"fsdp_modules": []}, "fsdp_modules"),
        ({"fsdp_modules": ["layers.{3-1}"]}, "rising range"),
        ({"shard_placement_fn": "rows"}, "shard_by_dim_1"),
        ({"data_parallel_mode": "ddp"}, "not supported"),
        ({"recomptue": None}, "Did you mean 'recompute'"),
    ],
)
def test_bad_values_are_refused(values, words):
    with pytest.raises(PlanError, match=words):
        ParallelArguments(**values)


def test_assignment_is_checked():
    args = ParallelArguments()
    with pytest.raises(PlanError, match="fsdp_size=-1"):
        args.fsdp_size = -1


def test_common_spellings():
    args = ParallelArguments(
        param_dtype=torch.bfloat16, reduce_dtype="float16", fsdp_modules="h.{*}", fsdp_size="None"
    )
    assert args == ParallelArguments(param_dtype="bf16", reduce_dtype="fp16", fsdp_modules=["h.{*}"])
    assert ModelArguments(model_name_or_path=Path("a/b")).model_name_or_path == "a/b"


def test_the_token_is_never_shown():
    args = ModelArguments(model_name_or_path="m", hf_hub_token="hf_secret", ms_hub_token="ms_secret")
    assert Arguments.parse(args).model.hf_hub_token.get_secret_value() == "hf_secret"
    with pytest.raises(PlanError) as caught:
        ModelArguments(hf_hub_token=["hf_secret"], hub_token="hf_secret")
    assert "secret" not in f"{args!r} {args} {args.model_dump()} {args.model_dump_json()} {caught.value}"


def test_plans_are_frozen_and_survive_json():
    plan = ParallelEngineConfig(
        fsdp_plan=FSDPPlanConfig(apply_modules={"h.{*}": {"reshard_after_forward": False}})
    )
    assert ParallelEngineConfig.model_validate_json(plan.model_dump_json()) == plan
    with pytest.raises(PlanError, match="frozen"):
        plan.recompute = True
    with pytest.raises(PlanError, match=r"fsdp_plan: .*Did you mean 'param_dtype'"):
        ParallelEngineConfig.model_validate_json('{"fsdp_plan": {"param_type": "bf16"}}')
    with pytest.raises(PlanError, match="version=2"):
        ParallelEngineConfig.model_validate_json('{"version": 2}')


def sizes(world, **plan):
    return resolve_sizes(world, ParallelEngineConfig(**plan))


def test_sizes_fill_the_world():
    assert sizes(6) == Sizes(Grid(replicas=1, shards=6))
    assert sizes(6, fully_shard_parallel_size=2) == sizes(6, data_parallel_size=3) == Sizes(Grid(3, 2))
    assert sizes(12, tensor_parallel_size=2, expert_parallel_size=4) == Sizes(Grid(1, 6, 2), Grid(1, 3, 4))
    assert sizes(8, expert_parallel_size=2, expert_fully_shard_parallel_size=1).experts == Grid(4, 1, 2)
    assert sizes(2, expert_fully_shard_parallel_size=5).experts is None


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        ({"fully_shard_parallel_size": 4}, r"fsdp_size=4 .* 1, 2, 3, 6\."),
        ({"tensor_parallel_size": 2, "fully_shard_parallel_size": 2}, r"fsdp_size=2 .* tp_size=2 .* 1, 3\."),
        ({"fully_shard_parallel_size": 2, "data_parallel_size": 1}, "Use data_parallel_size=3"),
        ({"tensor_parallel_size": 4, "expert_parallel_size": 5}, r"(?s)tp_size=4.*ep_size=5"),
        ({"expert_parallel_size": 3, "expert_fully_shard_parallel_size": 3}, r"ep_fsdp_size=3 .* 1, 2\."),
    ],
)
def test_sizes_that_do_not_fit_name_those_that_do(plan, words):
    with pytest.raises(PlanError, match=words):
        sizes(6, **plan)


def test_arguments_need_no_torch():
    code = (
        "import sys; from fsdp_factory import ParallelEngineConfig, load_arguments;"
        "load_arguments(None, ['--model.model_name_or_path', 'm', '--data.path', 'x']);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_named_choice_may_be_in_any_case():
    parallel = {"param_dtype": "BF16", "reduce_dtype": "Float32", "cp_type": "Ring", "ep_dispatcher": "MC2"}
    parallel |= {"shard_placement_fn": "Shard_By_Dim_1"}
    model = {"model_name_or_path": "x", "quant_recipe_name": "MXFP8", "attn_implementation": "SDPA"}
    model |= {"fsdp_low_precision_all_gather_mode": "ALL"}
    lowered = ({name: value.lower() for name, value in own.items()} for own in (model, parallel))
    assert Arguments.parse(model, parallel) == Arguments.parse(*lowered)


def test_delayed_scaling_is_refused_and_a_stored_plan_keeps_its_meaning():
    with pytest.raises(PlanError, match="no delayed scaling"):
        ModelArguments(model_name_or_path="x", quant_recipe_name="delayed_hif8_pertensor")
    plan = ParallelEngineConfig(quantization_plan={"recipe_name": "delayed_hif8_pertensor"})
    assert plan.quantization_plan.recipe_name == "hif8_pertensor"


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_switch_that_only_chooses_a_kernel_warns_if_that_is_missing(monkeypatch, is_installed):
    warnings = []
    monkeypatch.setattr(mindspeed, "find_spec", lambda _: is_installed)
    monkeypatch.setattr(mindspeed.log, "warning_once", warnings.append)
    OptimizationArguments(use_triton_gdn=True, use_ascend_mhc="True", use_flash_gdn="false")
    assert [text.split()[0] for text in warnings] == ["use_triton_gdn", "use_ascend_mhc"][is_installed:]
