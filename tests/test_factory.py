import contextlib
import io

import pytest
import torch
import torch.distributed as dist

import fsdp_factory
from fsdp_factory import (
    AutoModelFactory,
    ModelFactory,
    ModelLoader,
    ParallelEngine,
    ParallelEngineConfig,
    PlanError,
)
from .support import zoo
from .support.parity import assert_parity, create, finish_step, reference_step, text_batches


def test_every_export_resolves():
    assert all(getattr(fsdp_factory, name).__name__ == name for name in fsdp_factory.__all__)


def _from_file(path, folder):
    file = folder / f"run{dist.get_rank()}.yaml"
    file.write_text("parallel: {fsdp_size: 1, recompute: true}\n")
    return ModelFactory.from_file(file, ["--model.model_name_or_path", path, "--parallel.fsdp_size", "2"])


def _auto(path, folder):
    return AutoModelFactory.create({"model_name_or_path": path})


def _stored_plan(path, folder):
    plan = ParallelEngine.of(create(path, {"recompute": True, "fsdp_size": 1})).config
    model, weights_path = ModelLoader({"model_name_or_path": path}, "meta").create_model()
    engine = ParallelEngine(
        ParallelEngineConfig.model_validate_json(plan.model_dump_json()), model, "meta", weights_path
    )
    assert engine.config == plan
    assert (plan.data_parallel_size, plan.fsdp_plan.param_dtype) == (2, "fp32")
    return model


def _own_model(path, folder):
    model = zoo.plain(path)
    if dist.get_rank():
        zoo.randomized(model)  # rank 0's weights count
    return ParallelEngine(ParallelEngineConfig(), model).model


def _own_meta_model(path, folder):
    like = zoo.plain(path)
    with torch.device("meta"):
        model = type(like)(like.config)
    return ParallelEngine(ParallelEngineConfig(), model, "meta", path).model


def _step_beside_a_second_model(build, path, folder, batches):
    engine = ParallelEngine.of(build(path, folder))
    other = create(path, {"fsdp_size": 1})
    with torch.no_grad():
        other(**batches[engine.dp_rank][0])
    engine.model.save_pretrained(folder / "out")
    return finish_step(engine, engine.forward_backward(batches[engine.dp_rank]))


@pytest.mark.parametrize("build", [_from_file, _auto, _stored_plan, _own_model, _own_meta_model])
def test_every_way_in_has_parity(ranks, checkpoint, tmp_path, build):
    path, batches = checkpoint("granitemoe"), text_batches(2)
    steps = ranks(2).run(_step_beside_a_second_model, build, path, tmp_path, batches)
    for folder in (path, tmp_path / "out"):
        assert_parity(steps, reference_step(zoo.plain(folder), batches))


def _frozen_embedding(path):
    model = zoo.plain(path)
    model.model.embed_tokens.requires_grad_(False)
    engine = ParallelEngine(ParallelEngineConfig(fsdp_plan={"param_dtype": "bf16"}, recompute=True), model)
    engine.forward_backward(text_batches(2)[engine.dp_rank])
    return {(p.dtype, p.requires_grad, p.grad is not None) for p in model.parameters()}


def test_frozen_weights_are_held_in_the_compute_dtype(ranks, checkpoint):
    expected = {(torch.bfloat16, False, False), (torch.float32, True, True)}
    assert ranks(2).run(_frozen_embedding, checkpoint("llama")) == [expected] * 2


def _generate(model, rank):
    return model.generate(torch.tensor([[5, 6, 7][rank:]]), max_new_tokens=2 + 3 * rank, do_sample=False)


def _generate_sharded(path):
    return _generate(create(path, {"recompute": True}), dist.get_rank())


def test_generate_with_uneven_lengths(ranks, checkpoint):
    for rank, tokens in enumerate(ranks(2).run(_generate_sharded, checkpoint("llama"))):
        assert torch.equal(tokens, _generate(zoo.plain(checkpoint("llama")), rank))


def _printed(path, parallel):
    with contextlib.redirect_stderr(io.StringIO()) as text:
        create(path, parallel)
    return text.getvalue()


def test_rank_0_alone_reports(ranks, checkpoint):
    first, second = ranks(2).run(_printed, checkpoint("bamba"), {"ignored_modules": ["mtp.*"]})
    assert second == ""
    for words in ["Loading weights", "2 shard", "model.layers.{*} (2)", "model's own", "'mtp.*' matches no"]:
        assert words in first


@pytest.mark.parametrize(
    ("parallel", "expected"),
    [
        ({"fsdp_sise": 2}, ["Did you mean 'fsdp_size'"]),
        ({"fsdp_modules": ["model.layers"]}, ["never called", "'model.layers.{*}'"]),
        (
            {"fsdp_size": 3, "fsdp_modules": ["lm_head", "model.layer.{*}"]}
            | {"recompute": True, "recompute_modules": ["*.ffn"]},
            [
                "3 problems",
                "fsdp_size=3",
                "Did you mean 'model.layers.{*}'",
                "recompute_modules: the pattern '*.ffn'",
            ],
        ),
    ],
)
def test_a_bad_plan_is_refused_before_weights_are_looked_for(ranks, tmp_path, parallel, expected):
    zoo.build("llama").config.save_pretrained(tmp_path)
    for message in ranks(2).refusals(PlanError, create, tmp_path, parallel):
        assert all(words in message for words in expected)


def test_a_plan_that_is_off_is_not_checked(ranks, checkpoint):
    assert "Llama" in ranks(1).run(_printed, checkpoint("llama"), {"recompute_modules": ["nothing"]})[0]


@pytest.mark.parametrize(
    ("name", "words"),
    [("nowhere", "is no folder"), (".", "holds no config.json"), ("bare", "train_from_scratch")],
)
def test_a_wrong_path_is_refused(ranks, tmp_path, name, words):
    zoo.build("llama").config.save_pretrained(tmp_path / "bare")
    for message in ranks(2).refusals(PlanError, create, tmp_path / name):
        assert words in message
        assert str(tmp_path) in message


def _shard_twice(path):
    ParallelEngine(ParallelEngineConfig(), create(path))


def _forget_the_weights(path):
    ParallelEngine(
        ParallelEngineConfig(), ModelLoader({"model_name_or_path": path}, "meta").create_model()[0]
    )


def _engine_of_a_plain_model(path):
    ParallelEngine.of(zoo.plain(path))


def _resize(path):
    create(path).resize_token_embeddings(80)


def _own_seed(path):
    create(path, seed=dist.get_rank())


def _unknown_parameter(path):
    ParallelEngine.of(create(path)).full_tensor("model.nrom.weight")


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (_resize, "vocab_size"),
        (_own_seed, "rank 0 has seed=0 and rank 1 has seed=1"),
        (_shard_twice, "already sharded"),
        (_forget_the_weights, "has parameters on meta"),
        (_engine_of_a_plain_model, "has no engine"),
        (_unknown_parameter, "Did you mean 'model.norm.weight'"),
    ],
)
def test_misuse_of_the_engine_is_refused(ranks, checkpoint, misuse, words):
    assert all(words in message for message in ranks(2).refusals(PlanError, misuse, checkpoint("llama")))


def test_the_facade_forwards_by_framework(monkeypatch):
    class Other:
        @staticmethod
        def create(model_args, parallel_args, optimization_args):
            return model_args.model_name_or_path

    monkeypatch.setattr("fsdp_factory.features.plugins.registered_factories", {})
    arguments = ({"model_name_or_path": "m"}, None, {"ai_framework": "other"})
    with pytest.raises(PlanError, match="Installed: pytorch"):
        AutoModelFactory.create(*arguments)
    AutoModelFactory.register("other", Other)
    assert AutoModelFactory.create(*arguments) == "m"
