"""`generate` on all ranks gives each what one process would, however unlike their prompts and lengths."""

import pytest
import torch

from fsdp_factory import ParallelEngine

from .support.parity import assert_identical, assert_parity, create, finish_step, reference_step, text_batches
from .support.trainers import plain_model

LORA = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}


def generate(model, dp_rank, beams):
    prompt = torch.arange(5, 13 + 6 * dp_rank).view(2, -1)
    mask = torch.ones_like(prompt)
    mask[0, :2] = 0
    options = {"max_new_tokens": 8 if dp_rank == 0 else 1, "num_beams": beams, "do_sample": False}
    return model.generate(input_ids=prompt, attention_mask=mask, **options)


def _generate_then_train(path, parallel, peft_config, batches):
    model = create(path, parallel, peft_config=peft_config)
    engine = ParallelEngine.of(model)
    tokens = [generate(model, engine.dp_rank, beams) for beams in (1, 2)]
    return engine.dp_rank, tokens, finish_step(engine, engine.forward_backward(batches[engine.dp_rank]))


@pytest.mark.parametrize("peft_config", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("family", "world", "parallel"),
    [
        ("llama", 2, {"recompute": True}),
        ("t5", 2, {"ignored_modules": ["*.final_layer_norm"]}),
        ("gemma2", 4, {"tp_size": 2, "sequence_parallel": True}),
        ("qwen3", 4, {"cp_size": 2}),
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
        assert_identical(tokens, [generate(model, dp_rank, beams) for beams in (1, 2)])
    assert_parity([step for *_, step in results], expected)
