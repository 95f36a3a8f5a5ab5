import dataclasses
import pickle
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch

from fsdp_factory import FSDPPlanConfig, ModelArguments, ParallelArguments, ParallelEngineConfig, PlanError
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.config.sizes import Sizes, resolve_sizes


@dataclasses.dataclass
class TheirParallelArguments:
    fsdp_size: int = 2
    tp_size: int = 1
    ep_modules: tuple = ("model.layers.{*}.mlp.experts",)
    ignored_modules: None = None


@pytest.mark.parametrize(
    "given",
    [{"fsdp_size": 2}, Namespace(fsdp_size=2), ParallelArguments(fsdp_size=2), TheirParallelArguments()],
)
def test_every_form_gives_the_same_arguments(given):
    assert Arguments.parse({"model_name_or_path": "m"}, given).parallel == ParallelArguments(fsdp_size=2)


def test_all_problems_come_in_one_error():
    with pytest.raises(PlanError) as caught:
        Arguments.parse({"recompute": True}, {"fsdp_sise": 2, "param_dtype": "fp8", "cp_size": 2}, "fast")
    expected = [
        "belongs in the parallel",
        "needs model_name_or_path",
        "cp_size=2",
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
        ({"enable_chunk_batch": True}, "not supported"),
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


def test_sizes_fill_the_world():
    assert resolve_sizes(6) == Sizes(replicas=1, fsdp=6)
    assert resolve_sizes(6, fsdp=2) == resolve_sizes(6, replicas=3) == Sizes(replicas=3, fsdp=2)
    with pytest.raises(PlanError, match=r"fsdp_size=4 .* 1, 2, 3, 6"):
        resolve_sizes(6, fsdp=4)
    with pytest.raises(PlanError, match="Use data_parallel_size=3"):
        resolve_sizes(6, fsdp=2, replicas=2)


def test_arguments_need_no_torch():
    code = (
        "import sys; from fsdp_factory import ParallelEngineConfig, load_arguments;"
        "load_arguments(None, ['--model.model_name_or_path', 'm', '--data.path', 'x']);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
