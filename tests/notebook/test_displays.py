import math

from torch import nn

from fsdp_factory import ModelArguments, ParallelEngine, ParallelEngineConfig, Verification, load_arguments
from fsdp_factory.parallel.fsdp.shards import local
from fsdp_factory.toolkit.verify.result import Check
from ..support import zoo
from ..support.pages import Page

NAME = '<img src=x onerror="alert(1)">&amp;'


def as_text(value):
    page = Page(value._repr_html_())
    assert page.tags.isdisjoint({"img", "script", "link"})
    return page.text


def test_arguments_show_what_was_given_first_and_no_token():
    text = as_text(ModelArguments(model_name_or_path=NAME, seed=7, hf_hub_token="hf_secret"))
    given, _, rest = text.partition("At their defaults")
    assert (NAME in given, "seed7" in given, "vocab_size" in rest) == (True, True, True)
    assert "hf_secret" not in text
    arguments = load_arguments(None, ["--model.model_name_or_path", NAME, "--parallel.tp_size", "2"])
    assert "tp_size2" in as_text(arguments)
    assert f"fsdp_plan.ignored_modules{('*norm',)}" in as_text(
        ParallelEngineConfig(fsdp_plan={"ignored_modules": ["*norm"]})
    )


def test_a_verification_shows_its_verdict():
    checks = [Check("loss", 0.0, 1e-4), Check("gradients", math.nan, 1e-4, NAME)]
    result = Verification(NAME, NAME, 1, {"ranks": 2}, "departs", NAME, f"{NAME}\n{NAME}", checks, [NAME])
    assert as_text(result).count(NAME) == 7
    kinds = [value for name, value in Page(result._repr_html_()).attributes if name == "class"]
    assert [kinds.count(kind) for kind in ("passes", "fails", "reason none")] == [1, 1, 1]


def _page_and_bytes(path):
    model = zoo.plain(path)
    model.add_module(NAME, nn.Linear(3, 301).requires_grad_(False))
    engine = ParallelEngine(
        ParallelEngineConfig(tensor_parallel_size=2, fsdp_plan={"param_dtype": "fp32"}), model
    )
    return as_text(engine), sum(local(parameter).nbytes for parameter in model.parameters())


def test_an_engine_shows_its_mesh_placements_and_the_bytes_that_ranks_hold(ranks, checkpoint):
    results = ranks(4).run(_page_and_bytes, checkpoint("llama"))
    text = results[0][0]
    assert f"{NAME}.weight1301 x 3151 x 3fsdp 2 on dim 0, 2 copies" in text
    assert "Weights: replica 1 x fsdp 2 x tp 2" in text
    for rank, (_, held) in enumerate(results):
        assert f"{rank}{held / 1024:.1f} KiB" in text
