"""`compile=True` gives the numbers of one process, with graphs that layers and lengths share.

Most cases trace both passes but generate no code, which would take a minute each.
"""

import functools
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory._base import log
from fsdp_factory.parallel.compile import check_compiler
from .support import zoo
from .support.packed import packed_batches, reference_by_document
from .support.parity import (
    assert_identical,
    assert_parity,
    create,
    finish_reference,
    finish_step,
    full_tensors,
    reference_step,
    state_of,
    text_batches,
)

SWITCHES = dict.fromkeys(
    ["use_fused_rmsnorm", "use_fused_rotary_pos_emb", "use_fused_swiglu", "use_flash_attn"], True
)


def compiled(path, parallel=None, optimization=None, backend="aot_eager", **model_args):
    with mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=backend)):
        return ParallelEngine.of(
            create(path, parallel, {"compile": True} | (optimization or {}), **model_args)
        )


def graphs():
    return counters["stats"]["unique_graphs"]


def _steps(path, turns, *args, **kwargs):
    """Each step, with the number of graphs that it made."""
    torch.compiler.reset()  # on torch 2.10, all models share their graphs
    engine, steps = compiled(path, *args, **kwargs), []
    for batches in turns:
        engine.model.zero_grad()
        before = graphs()
        steps.append(
            (finish_step(engine, engine.forward_backward(batches[engine.dp_rank])), graphs() - before)
        )
    return steps


def check(pool, path, parallel, *args, **kwargs):
    data_ranks = pool.size // parallel.get("tp_size", 1) // parallel.get("cp_size", 1)
    turns = [text_batches(data_ranks, length=length) for length in (8, 14, 19)]  # first, a head's width
    by_turn = list(zip(*pool.run(_steps, path, turns, parallel, *args, **kwargs), strict=True))
    for batches, results in zip(turns, by_turn, strict=True):
        assert_parity([step for step, _ in results], reference_step(zoo.plain(path), batches))
    first, *later = (results[0][1] for results in by_turn)
    assert first > 0
    assert later == [0, 0], "a new length was compiled"
    return first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "world", "parallel", "optimization"),
    [
        ("qwen3_moe", 4, {"tp_size": 2, "cp_size": 2, "ep_size": 4, "recompute": True}, {}),
        ("gpt2", 2, {"tp_size": 2, "sequence_parallel": True, "recompute": True}, {}),
        ("gemma2", 2, {"cp_size": 2, "cp_type": "ring"}, SWITCHES),
        pytest.param("gpt_oss", 2, {"ep_size": 2}, {}, marks=pytest.mark.long),
        pytest.param("deepseek_v3", 2, {"fsdp_size": 1}, {}, marks=pytest.mark.long),
        pytest.param("bert", 2, {"recompute": True}, {}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_parity(ranks, checkpoint, family, world, parallel, optimization):
    check(ranks(world), checkpoint(family), parallel, optimization)


@pytest.mark.slow
def test_parity_of_generated_code(ranks, checkpoint):
    check(ranks(2), checkpoint("llama"), {"recompute": True}, backend="inductor")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "parallel"),
    [("llama", {"tp_size": 2}), pytest.param("mixtral", {"ep_size": 2}, marks=pytest.mark.long)],
)
def test_more_layers_need_no_more_graphs(ranks, checkpoint, family, parallel):
    shallow, deep = (check(ranks(2), checkpoint(family, num_hidden_layers=n), parallel) for n in (1, 4))
    assert shallow == deep


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "llama4"], ids=["compiled", "counts positions itself"])
def test_packed_documents(ranks, checkpoint, family):
    batches = packed_batches(2)
    steps = [step for ((step, _),) in ranks(2).run(_steps, checkpoint(family), [batches])]
    assert_parity(steps, reference_by_document(zoo.plain(checkpoint(family)), batches))


def _graphs_over_20_lengths(path, model_args):
    torch.compiler.reset()
    engine, made = compiled(path, **model_args), []
    for length in range(9, 49, 2):
        ids, before = torch.randint(3, zoo.VOCAB, (2, length)), graphs()
        positions = {"position_ids": torch.arange(length).repeat(2, 1) % 6}
        engine.forward_backward([{"input_ids": ids, "labels": ids} | positions])
        made.append(graphs() - before)
    return made[0], sum(made[1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "model_args", "expected"),
    [
        ("llama", {"intermediate_size": 64, "num_key_value_heads": 4}, {"quant_recipe_name": "float8"}, 1),
        ("mixtral", {"output_router_logits": False}, {}, 3),
    ],
    ids=["packed and in float8", "experts"],
)
def test_graphs_in_a_block(ranks, checkpoint, family, changes, model_args, expected):
    path = checkpoint(family, **changes)
    assert ranks(1).run(_graphs_over_20_lengths, path, model_args) == [(expected, 0)]


def _with_and_without(path, batches, parallel, **model_args):
    steps, before = [], graphs()
    for engine in (
        compiled(path, parallel, **model_args),
        ParallelEngine.of(create(path, parallel, **model_args)),
    ):
        steps.append(finish_step(engine, engine.forward_backward(batches[engine.dp_rank])))
    return *steps, graphs() - before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parallel", "model_args"),
    [
        (
            {"tp_size": 2},
            {"peft_config": {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}},
        ),
        ({"recompute": True}, {"quant_recipe_name": "mxfp8"}),
        ({"recompute": True}, {"quant_recipe_name": "float8-rowwise"}),
    ],
    ids=["lora", "mxfp8", "float8"],
)
def test_it_changes_nothing_for(ranks, checkpoint, parallel, model_args):
    path, batches = checkpoint("llama", intermediate_size=64, num_key_value_heads=4), text_batches(2)
    for step, expected, made in ranks(2).run(_with_and_without, path, batches, parallel, **model_args):
        assert_parity([step], expected)
        assert made > 0


def _router_logits_asked_later(path, batches):
    engine = compiled(path)
    engine.forward_backward(batches[engine.dp_rank])
    engine.model.zero_grad()
    asking = [batch | {"output_router_logits": True} for batch in batches[engine.dp_rank]]
    return finish_step(engine, engine.forward_backward(asking))


@pytest.mark.slow
def test_hooks_that_come_after_the_graphs_run(ranks, checkpoint):
    path, batches = checkpoint("mixtral", output_router_logits=False), text_batches(2)
    reference = zoo.plain(path)
    reference.config.output_router_logits = True
    assert_parity(ranks(2).run(_router_logits_asked_later, path, batches), reference_step(reference, batches))


def _two_lengths_in_one_backward(path, batches):
    engine = compiled(path, {"recompute": True})
    loss = sum(engine.model(**batch).loss for batch in batches)
    loss.backward()
    return finish_step(engine, loss)


@pytest.mark.slow
def test_two_forwards_are_each_recomputed_by_their_own_graph(ranks, checkpoint):
    batches = [text_batches(1, 1, length=length)[0][0] for length in (11, 17)]
    model = zoo.plain(checkpoint("llama"))
    expected = finish_reference(model, sum(model(**batch).loss for batch in batches))
    assert_parity(ranks(2).run(_two_lengths_in_one_backward, checkpoint("llama"), batches), expected)


def _save_and_generate(path, folder):
    engine = compiled(path, {"recompute": True})
    optimizer = torch.optim.AdamW(engine.model.parameters())
    engine.forward_backward(text_batches(2)[engine.dp_rank])
    optimizer.step()
    engine.save_checkpoint(folder / "run", optimizer)
    engine.model.save_pretrained(folder / "out")
    resumed = ParallelEngine.of(create(path, {"tp_size": 2}))
    resumed.load_checkpoint(folder / "run", torch.optim.AdamW(resumed.model.parameters()))
    before, tokens = graphs(), engine.model.generate(torch.tensor([[3, 4]]), max_new_tokens=4)
    return full_tensors(engine), full_tensors(resumed), tokens, graphs() - before


@pytest.mark.slow
def test_files_and_generation_know_nothing_of_it(ranks, checkpoint, tmp_path):
    for trained, resumed, tokens, made in ranks(2).run(_save_and_generate, checkpoint("llama"), tmp_path):
        saved = zoo.plain(tmp_path / "out")
        assert_identical(resumed, trained)
        assert_identical({name: state_of(saved)[name] for name in trained}, trained)
        assert_identical(tokens, saved.generate(torch.tensor([[3, 4]]), max_new_tokens=4))
        assert made == 0


def _with_a_cache(path):
    with mock.patch.object(log, "warning_once") as warn:
        output = compiled(path).model(**text_batches(1, 1)[0][0], use_cache=True)
    return output.past_key_values.get_seq_length(), warn.call_args.args[0]


def test_a_call_with_a_cache_runs_uncompiled_and_says_so(ranks, checkpoint):
    ((length, warning),) = ranks(1).run(_with_a_cache, checkpoint("llama"))
    assert length == 11
    assert "not compiled" in warning


def _without_a_compiler(path):
    def broken(*_):
        raise RuntimeError("No working C++ compiler found")

    check_compiler.cache_clear()
    compiled(path, backend=broken)


def test_a_host_that_cannot_compile_is_refused_at_once(ranks, checkpoint):
    for message in ranks(2).refusals(PlanError, _without_a_compiler, checkpoint("llama")):
        assert "No working C++ compiler found" in message
        assert "compile=False" in message
