"""Vision-language models, on ranks of which only some have an image."""

import pytest
import torch
import transformers

from fsdp_factory import ModelLoader, ParallelEngine, PlanError
from fsdp_factory.config.plans import ParallelEngineConfig
from fsdp_factory.models.initialize import construct_on_meta
from fsdp_factory.parallel.dry_run.run import DryRun, find_modalities
from fsdp_factory.parallel.layout import resolve_layout
from fsdp_factory.toolkit.verify.batches import Inputs
from fsdp_factory.toolkit.verify.model_under_test import build_tiny_model
from sweep.starters import starter
from ..support import zoo
from ..support.custom import SensingForCausalLM
from ..support.parity import (
    assert_parity,
    assert_tensors_close,
    create,
    finish_reference,
    full_tensors,
    lean_step,
    plain_step,
    text_batches,
)

IMAGE_TOKEN = 2
FROZEN = {
    "nothing": None,
    "the tower": ["*.vision_tower"],
    "all but the projector": ["*.vision_tower", "*.language_model", "lm_head"],
}


def with_image(batch, family, seed):
    pixels = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    if family == "mllama":
        tiles = {"aspect_ratio_ids": torch.ones(2, 1).long(), "aspect_ratio_mask": torch.ones(2, 1, 1).long()}
        return batch | tiles | {"pixel_values": pixels[:, None, None]}
    tokens = batch["input_ids"].clone()
    tokens[1, 1:5] = IMAGE_TOKEN
    return batch | {"input_ids": tokens, "pixel_values": pixels[:1]}


def mixed_batches(family, ranks, has_image):
    """`has_image` is a set of (rank, micro-batch)."""
    batches = text_batches(ranks + 1, 2)[:ranks]
    return [
        [
            with_image(batch, family, rank) if (rank, turn) in has_image else batch
            for turn, batch in enumerate(own)
        ]
        for rank, own in enumerate(batches)
    ]


def reference_loss(model, batches):
    """Batch by batch, since Mllama cannot mix rows with and without images."""
    batches = [batch for own in batches for batch in own]
    counts = [(batch["labels"][:, 1:] != -100).sum() for batch in batches]
    return sum(model(**batch).loss * n for batch, n in zip(batches, counts, strict=True) if n) / sum(counts)


def plain(path, frozen=None):
    model = zoo.plain(path)
    loaded, _ = ModelLoader({"model_name_or_path": path, "freeze_modules": frozen}, "meta").create_model()
    for name, parameter in loaded.named_parameters():
        model.get_parameter(name).requires_grad_(parameter.requires_grad)
    return model


@pytest.mark.parametrize(
    ("family", "world", "parallel", "frozen"),
    [
        *((family, 2, {}, frozen) for family in ("gemma3_vision", "llava") for frozen in FROZEN),
        ("mllama", 2, {"recompute": True}, "nothing"),
        ("llava", 2, {"ignored_modules": ["*.vision_tower"]}, "nothing"),
        ("gemma3_vision", 4, {"tp_size": 2, "recompute": True}, "nothing"),
        ("llava", 4, {"cp_size": 2, "fsdp_size": 2}, "all but the projector"),
    ],
)
def test_one_rank_has_an_image(ranks, checkpoint, family, world, parallel, frozen):
    path, batches = checkpoint(family), mixed_batches(family, 2, {(1, 0)})
    model = plain(path, FROZEN[frozen])
    steps = ranks(world).run(lean_step, path, batches, parallel, freeze_modules=FROZEN[frozen])
    assert_parity(steps, finish_reference(model, reference_loss(model, batches)))


def _fine_tune(path, steps):
    engine = ParallelEngine.of(create(path))
    optimizer = torch.optim.SGD(engine.model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    for batches in steps:
        engine.forward_backward(batches[engine.dp_rank])
        optimizer.step()
        optimizer.zero_grad()
    return full_tensors(engine)


@pytest.mark.parametrize("family", ["gemma3_vision", "llava"])
def test_a_step_without_images_leaves_the_tower_alone(ranks, checkpoint, family):
    """Momentum and weight decay would move a weight whose gradient is zero and not None."""
    images = [set(), {(0, 0)}, set(), {(0, 1), (1, 0), (1, 1)}]
    path, steps = checkpoint(family), [mixed_batches(family, 2, has_image) for has_image in images]
    model = plain(path)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    for batches in steps:
        reference_loss(model, batches).backward()
        optimizer.step()
        optimizer.zero_grad()
    for weights in ranks(2).run(_fine_tune, path, steps):
        assert_tensors_close(weights, {name: p.detach() for name, p in model.named_parameters()})


def test_a_tower_in_units_of_its_own_needs_an_image_on_all_ranks(ranks, checkpoint):
    path, parallel = checkpoint("llava"), {"fsdp_modules": ["*.layers.{*}"]}
    uneven, even = ([own[:1] for own in mixed_batches("llava", 2, at)] for at in ({(1, 0)}, {(0, 0), (1, 0)}))
    for message in ranks(2).refusals(PlanError, plain_step, path, uneven, parallel):
        assert "only 1 of 2 ranks have pixel_values" in message
    model = plain(path)
    steps = ranks(2).run(plain_step, path, even, parallel)
    assert_parity(steps, finish_reference(model, reference_loss(model, even)))


def test_a_tower_of_ones_own_that_runs_never_or_twice(ranks, tmp_path):
    model = zoo.randomized(SensingForCausalLM(zoo.build("llama").config))
    model.save_pretrained(tmp_path)
    batches = text_batches(3, 2)[:2]
    batches[0][1]["readings"] = torch.randn(2, 1, 32)
    steps = ranks(2).run(lean_step, tmp_path, batches, model_id="with-sensors")
    assert_parity(steps, finish_reference(model, reference_loss(model, batches)))


def test_blocks_that_text_skips_are_found_wherever_they_are():
    optional = find_modalities(DryRun(zoo.build("mllama"))).optional
    assert [name for name in optional if "vision" not in name] == ["model.language_model.layers.1"]
    assert len(optional) == 3


def _tiny(name):
    return build_tiny_model(construct_on_meta(*starter(name)), 2, 1)


@pytest.mark.parametrize(
    ("name", "fed", "unsplit"),
    [
        ("gemma3", ["pixel_values"], ()),
        ("qwen3_vl+image-text-to-text", *[("pixel_values", "pixel_values_videos")] * 2),
    ],
)
def test_the_dry_run_feeds_images_and_videos(name, fed, unsplit):
    config = ParallelEngineConfig(tensor_parallel_size=2, tp_plan={"sequence_parallel": True})
    dry_run = DryRun(model := _tiny(name))
    tensor = resolve_layout(config, model, 2, "cpu", dry_run).tensor
    assert (list(dry_run.media), tensor.unsplit_inputs) == (list(fed), unsplit)
    assert len(tensor.regions) == 2 * model.config.text_config.num_hidden_layers


def test_the_dry_run_feeds_sound():
    text = {
        "model_type": "llama",
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_hidden_layers": 1,
        "vocab_size": 99,
    }
    audio = {
        "hidden_size": 16,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_source_positions": 8,
    }
    config = transformers.VoxtralConfig(audio_config=audio, text_config=text, audio_token_id=98)
    assert list(DryRun(construct_on_meta(transformers.VoxtralForConditionalGeneration, config)).media) == [
        "input_features"
    ]


def test_image_features_that_are_added_between_blocks_under_sp(ranks, tmp_path):
    (model := _tiny("qwen3_vl+image-text-to-text")).save_pretrained(tmp_path)
    batches = [step.batches for step in Inputs(model.eval()).rounds(1)][-1]
    assert ["pixel_values" in batch for batch in batches[0]] == [True, False]
    expected = finish_reference(model.train(), reference_loss(model, batches))
    assert_parity(
        ranks(2).run(lean_step, tmp_path, batches, {"tp_size": 2, "sequence_parallel": True}), expected
    )
