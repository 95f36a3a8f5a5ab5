import importlib
import subprocess
import sys

import pytest
import torch

from fsdp_factory import (
    AutoModelFactory,
    Feature,
    FeatureAdaptor,
    ParallelEngine,
    ParallelEngineConfig,
    PlanError,
    repatch,
)
from fsdp_factory.features.models import apply_features, apply_kernels
from ..support import zoo
from ..support.parity import create

PLUGIN = {
    "toy_lib.py": "def greet():\n    return 'hello'",
    "toy_needy.py": "import toy_absent\ndef version():\n    return 0",
    "toy_plugin.py": """
        from fsdp_factory import Feature

        class Shout(Feature):
            name = "shout"

            def register_args(self, parser):
                parser.add_argument("--shout-times", type=int, default=1)

            def pre_register_patches(self, patches, args):
                patches.register_patch("toy_absent.run", create_dummy=True)

            def register_patches(self, patches, args):
                import toy_needy
                assert args.shout_times < 9, "too loud"
                patches.register_wrapper("toy_lib.greet", lambda own: lambda: own() + "!" * args.shout_times)

        def bridge(patches, args):
            patches.register_patch("toy_lib.greet", lambda: "bonjour")
    """,
    "toy_plugin-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: toy-plugin\nVersion: 1.0\n",
    "toy_plugin-1.0.dist-info/entry_points.txt": """
        [fsdp_factory.features]
        shout = toy_plugin:Shout
        [fsdp_factory.backends]
        french = toy_plugin:bridge
    """,
}


@pytest.fixture
def library(write):
    write(PLUGIN)
    return importlib.import_module("toy_lib")


def feature(name, **settings):
    return FeatureAdaptor.register(type(name, (Feature,), {"name": name, **settings}))


def names():
    return [feature.name for feature in FeatureAdaptor.features()]


def test_execute_repatch_and_remove(library, monkeypatch):
    original = library.greet
    monkeypatch.setattr(sys, "argv", ["train.py", "--shout", "--shout-times", "2"])
    FeatureAdaptor.execute()
    FeatureAdaptor.execute()
    assert library.greet() == "hello!!"
    assert [patch.path for patch in FeatureAdaptor.list_patches()] == ["toy_absent.run", "toy_lib.greet"]
    repatch({"shout-times": 3})
    assert repatch({"ai_framework": "french"}) is FeatureAdaptor.get_args()
    assert library.greet() == "bonjour!!!"
    repatch({"shout": False})
    assert (library.greet(), "toy_absent" in sys.modules) == ("bonjour", False)
    FeatureAdaptor.remove()
    assert (library.greet, names()) == (original, [])


def test_flags_of_all_shapes(library):
    ours = "--use_flash_attn True --use-fused-swiglu false --shout_times=4"
    args = FeatureAdaptor.execute(f"run.yaml {ours} --dry-run --lr -1e-3 --data a b".split())
    assert (names(), args.shout_times) == (["use_flash_attn"], 4)
    assert (args.dry_run, args.lr, args.data) == (True, "-1e-3", ["a", "b"])


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"shout_times": "often"}, PlanError, "invalid int"),
        ({"shout": "maybe"}, PlanError, "True or False"),
        ({"optimization_level": 7}, PlanError, "invalid choice"),
        ({"ai_framework": "mindspore"}, PlanError, "Installed: pytorch, french"),
        ({"shout_times": 9}, AssertionError, "too loud"),
    ],
)
def test_an_error_leaves_the_patches_as_they_were(library, changes, kind, words):
    args = FeatureAdaptor.execute(["--shout"])
    with pytest.raises(kind, match=words):
        repatch(changes)
    assert (library.greet(), FeatureAdaptor.get_args()) == ("hello!", args)


def test_levels_and_order(library, caplog):
    feature("upper", requires=["lower"])
    feature("lower", optimization_level=1)
    feature("always", optimization_level=0)
    feature("elsewhere", optimization_level=0, devices=["npu"])
    FeatureAdaptor.execute(["--upper", "--lower", "--use-flash-atn"])
    assert names() == ["lower", "always", "upper"]
    repatch({"optimization_level": 1})
    assert names() == ["lower", "always"]
    assert "upper stays off" in caplog.text
    assert "Did you mean use_flash_attn" in caplog.text


def test_all_unmet_conditions_are_refused_together(library):
    feature("a", devices=["npu"], ai_frameworks=["french"])
    feature("b", versions={"toy-plugin": ">=2", "toy-absent": ""})
    feature("c", requires=["shout"], conflicts=["d"])
    feature("d", versions={"toy-plugin": "<2"})
    with pytest.raises(PlanError) as caught:
        FeatureAdaptor.execute(["--a", "--b", "--c", "--d"])
    expected = [
        "french (not pytorch) and the device npu",
        "(1.0 is installed) and toy-absent",
        "requires shout",
        "with d",
    ]
    assert all(words in problem for words, problem in zip(expected, caught.value.problems, strict=True))


def test_a_broken_entry_point_is_named(library, write):
    write({"toy_plugin.py": "import toy_gone"})
    with pytest.raises(PlanError, match="uninstall toy-plugin"):
        FeatureAdaptor.execute([])


def test_a_framework_that_nothing_provides(library):
    with pytest.raises(PlanError, match="Installed: pytorch, french"):
        AutoModelFactory.create({"model_name_or_path": "x"}, None, {"ai_framework": "mindspore"})


def test_nothing_runs_at_import_and_patches_can_precede_torch():
    code = """import sys, fsdp_factory as f
assert f.FeatureAdaptor.get_args() is None
assert f.FeatureAdaptor.execute().use_flash_attn and "torch" not in sys.modules"""
    assert subprocess.run([sys.executable, "-c", code, "--use-flash-attn"]).returncode == 0


class Halved(Feature):
    name = "halved"

    def patch_model(self, model, args):
        model.model.norm.register_forward_hook(lambda module, inputs, output: output / 2)


def _models_before_during_and_after(path):
    FeatureAdaptor.register(Halved)
    engines = [ParallelEngine.of(create(path))]
    FeatureAdaptor.execute(["--halved", "--use-fused-swiglu"])
    engines.append(ParallelEngine.of(create(path)))
    FeatureAdaptor.remove()
    stored = ParallelEngineConfig.model_validate_json(engines[1].config.model_dump_json())
    engines += [ParallelEngine(stored, zoo.plain(path)), ParallelEngine.of(create(path))]
    with pytest.raises(PlanError, match="not installed"):
        ParallelEngine(ParallelEngineConfig(features=["unheard_of"]), zoo.plain(path))
    return [
        (engine.config.features, engine.model(torch.arange(5)[None]).logits.detach()) for engine in engines
    ]


def test_the_adaptors_features_reach_models_and_their_plans(ranks, checkpoint):
    features, logits = zip(
        *ranks(2).run(_models_before_during_and_after, checkpoint("llama"))[0], strict=True
    )
    assert features == ((), *[("use_fused_swiglu", "halved")] * 2, ())
    torch.testing.assert_close(logits[1:], (logits[0] / 2, logits[0] / 2, logits[0]))


def test_kernels_see_what_other_features_have_changed(library):
    def to_gelu(self, model, args):
        model.model.layers[0].mlp.act_fn = torch.nn.GELU()

    feature("to_gelu", patch_model=to_gelu)
    apply_features(model := zoo.build("llama"), names := ["use_fused_swiglu", "to_gelu"])
    assert apply_kernels(model, ParallelEngineConfig(features=tuple(names)))["use_fused_swiglu"] == [
        "model.layers.1.mlp"
    ]


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ({"patch_model": lambda _, model, args: model}, "in place"),
        (
            {"patch_model": lambda self, model, args: setattr(model, "clumsy", torch.nn.Linear(1, 1))},
            "register",
        ),
        ({"versions": {"torch": "2.13"}}, "'>=2.13'"),
    ],
)
def test_a_features_mistakes_are_named(library, mistake, advice):
    feature("clumsy", **mistake)
    with pytest.raises(PlanError, match=f"clumsy.*{advice}"):
        apply_features(zoo.build("llama"), ["clumsy"])
