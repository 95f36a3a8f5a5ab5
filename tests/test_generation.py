"""`generate` on all ranks gives each what one process would, however unlike their prompts and lengths."""

import pytest
import torch

from fsdp_factory import ParallelEngine
from .support import zoo
from .support.parity import (
    assert_identical,
    assert_parity,
    create,
    finish_step,
    plain_model,
    reference_step,
    text_batches,
)

LORA = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}


def generate(model, dp_rank, **options):
    prompt = torch.arange(5, 13 + 6 * dp_rank).view(2, -1)
    mask = torch.ones_like(prompt)
    mask[0, :2] = 0
    options["max_new_tokens"] = 8 if dp_rank == 0 else 1
    return model.generate(input_ids=prompt, attention_mask=mask, **options)


def _generate_then_train(path, parallel, peft_config, batches):
    model = create(path, parallel, peft_config=peft_config)
    engine = ParallelEngine.of(model)
    tokens = [generate(model, engine.dp_rank, num_beams=beams) for beams in (1, 2)]
    return engine.dp_rank, tokens, finish_step(engine, engine.forward_backward(batches[engine.dp_rank]))


@pytest.mark.grid
@pytest.mark.parametrize("peft_config", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("family", "world", "parallel"),
    [
        ("llama", 2, {"recompute": True}),
        ("t5", 2, {"ignored_modules": ["*.final_layer_norm"]}),
        ("gemma2", 4, {"tp_size": 2, "sequence_parallel": True}),
        ("qwen3", 4, {"cp_size": 2}),
        *(
            (family, 4, {"pp_size": 2, "pp_schedule": "interleaved"})
            for family in ("gemma4", "t5", "qwen3_next")
        ),
        ("qwen3_moe", 4, {"tp_size": 2, "ep_size": 4}),
    ],
)
def test_generation_and_then_a_step(ranks, checkpoint, family, world, parallel, peft_config):
    path, batches = checkpoint(family), text_batches(2)
    results = ranks(world).run(_generate_then_train, path, parallel, peft_config, batches)
    model = plain_model(path, peft_config)
    expected = reference_step(model, batches)
    model.config.output_router_logits = False  # with which plain transformers cannot generate
    for dp_rank, tokens, _ in results:
        assert_identical(tokens, [generate(model, dp_rank, num_beams=beams) for beams in (1, 2)])
    assert_parity([step for *_, step in results], expected)


def _seeded(model, dp_rank, options):
    torch.manual_seed(3)
    return generate(model.eval(), dp_rank, **options)


def _on_two_data_ranks(path, axis, options):
    model = create(path, {axis: 2})
    return _seeded(model, ParallelEngine.of(model).dp_rank, options)


@pytest.mark.grid
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {"guidance_scale": 1.5},
        {"prefill_chunk_size": 2},
        {"cache_implementation": "static"},
        {"use_cache": False},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("axis", "dp_ranks"), [("tp_size", [0, 0, 1, 1]), ("pp_size", [0, 1, 0, 1])], ids=str
)
def test_other_ways_to_generate(ranks, checkpoint, axis, dp_ranks, options):
    expected = [_seeded(zoo.plain(checkpoint("llama")), rank, options) for rank in dp_ranks]
    assert_identical(ranks(4).run(_on_two_data_ranks, checkpoint("llama"), axis, options), expected)


def _fail_on_one_rank(path):
    model, rank = create(path), torch.distributed.get_rank()
    with pytest.raises((ValueError, RuntimeError), match="max_new_tokens"):
        model.generate(torch.ones(1, 3, dtype=torch.long), max_new_tokens=-rank or 3)
    return generate(model, rank)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_one_ranks_error_reaches_all_and_harms_nothing(ranks, checkpoint, family):
    expected = [generate(zoo.plain(checkpoint(family)), rank) for rank in range(2)]
    assert_identical(ranks(2).run(_fail_on_one_rank, checkpoint(family)), expected)


def _may_compile(path):
    model, seen = create(path).eval(), []
    model._valid_auto_compile_criteria = lambda _, config: seen.append(config.disable_compile)
    model.generate(torch.ones(1, 3).long(), max_new_tokens=2, cache_implementation="static")
    return set(seen)


def test_it_captures_no_graph_over_weights_that_are_freed(ranks, checkpoint):
    assert ranks(2).run(_may_compile, checkpoint("llama")) == [{True}] * 2
