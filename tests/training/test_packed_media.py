"""Packed samples with images, video or audio train as each does by itself."""

import pytest
import torch
import torch.nn.functional as F
from transformers import TrainingArguments

from fsdp_factory import PackingCollator, ParallelEngine, PlanError
from fsdp_factory.models.initialize import construct_on_meta
from fsdp_factory.models.inputs import media_for
from fsdp_factory.toolkit.verify.model_under_test import build_tiny_model
from sweep.starters import starter
from ..support.parity import assert_parity, create, finish_reference, finish_step
from ..support.releases import needs_trainers, trainers

FAMILIES = {
    "qwen3_vl": ["pixel_values", None, "pixel_values_videos", None, "pixel_values", None],
    "llava": [None, "pixel_values", None, "pixel_values", None, None],
}


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, tmp_path_factory):
    model = build_tiny_model(construct_on_meta(*starter(f"{request.param}+image-text-to-text")), 2, 1)
    model.save_pretrained(path := tmp_path_factory.mktemp(request.param))
    generator, samples = torch.Generator().manual_seed(0), []
    words = torch.arange(10, 30)
    for index, name in enumerate(FAMILIES[request.param]):
        media = name and media_for(model.eval(), name, words)[0]
        count = 5 + 2 * index + (media.tokens if media else 0)
        sample = {"input_ids": words[torch.randint(20, (1, count), generator=generator)]}
        if media:
            sample = media.added_to(sample, lambda *shape: torch.randn(shape, generator=generator))
            del sample["token_type_ids"]
            if request.param == "llava":
                del sample["mm_token_type_ids"]
        samples.append(sample)
    logits = torch.cat([model.train()(**sample).logits[0, :-1] for sample in samples])
    targets = torch.cat([sample["input_ids"][0, 1:] for sample in samples])
    return path, samples, finish_reference(model, F.cross_entropy(logits, targets))


def _step(path, samples, parallel, max_length):
    engine = ParallelEngine.of(create(path, parallel))
    batch = PackingCollator(max_length)(samples[engine.dp_rank :: engine.dp_size])
    return finish_step(engine, engine.forward_backward([batch]))


@pytest.mark.parametrize(
    ("world", "parallel", "is_one_row"),
    [(2, {"cp_size": 2, "cp_type": "ring"}, False), (4, {"cp_size": 2}, True), (4, {}, False)],
    ids=["ring, in rows", "a data rank without images", "rows of one document"],
)
def test_parity(ranks, case, world, parallel, is_one_row):
    path, samples, expected = case
    max_length = None if is_one_row else max(sample["input_ids"].numel() for sample in samples) + 8
    assert_parity(ranks(world).run(_step, path, samples, parallel, max_length), expected)


def _with_trainer(path, samples, out):
    from fsdp_factory.integrations import ParallelTrainer

    settings = trainers.SETTINGS | {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    args = TrainingArguments(
        out, use_cpu=True, **settings | {"gradient_accumulation_steps": 3, "learning_rate": 0.0}
    )
    trainer = ParallelTrainer(create(path, {}), args, PackingCollator(), samples)
    trainer.train()
    with pytest.raises(PlanError, match="more outputs on some data ranks"):
        trainer.predict(samples[:2])
    trainer.model.config.keys_to_ignore_at_inference = ["cache", "image_outputs", "image_hidden_states"]
    return trainers.history(trainer), len(trainer.predict(samples[:2]).predictions)


@needs_trainers
def test_a_trainer_takes_the_mean_over_a_steps_tokens(ranks, case, tmp_path):
    path, samples, expected = case
    for logs, predictions in ranks(2).run(_with_trainer, path, samples, str(tmp_path)):
        assert logs["loss"].item() == pytest.approx(float(expected.loss), rel=1e-5)
        assert logs["grad_norm"].item() == pytest.approx(float(expected.norm), rel=1e-4)
        assert predictions == 2


def test_only_plain_text_gets_token_types_made_up():
    text, image = {"input_ids": [1, 2]}, {"input_ids": [1, 3], "pixel_values": torch.ones(1, 3, 2, 2)}
    typed = image | {"mm_token_type_ids": [0, 1]}
    assert PackingCollator()([text, typed])["mm_token_type_ids"].tolist() == [[0, 0, 0, 1]]
    with pytest.raises(PlanError, match="only some samples have mm_token_type_ids"):
        PackingCollator()([image, typed])


def test_media_follow_their_documents_into_rows():
    samples = [
        {"input_ids": [n] * n, "pixel_values": torch.full((3, 2, 2), n), "image": "dropped"}
        for n in (4, 3, 2)
    ]
    batch = PackingCollator(6)(samples)
    assert (batch["input_ids"][0].tolist(), "image" in batch) == ([4, 4, 4, 4, 2, 2], False)
    assert batch["pixel_values"][:, 0, 0, 0].tolist() == [4, 2, 3]


def test_sounds_are_padded_with_their_masks():
    samples = [
        {"input_ids": [[1, 2]], "input_features": torch.ones(1, 4, n), "input_features_mask": [[1] * n]}
        for n in (2, 3)
    ]
    batch = PackingCollator()(samples)
    assert batch["input_features"].shape == (2, 4, 3)
    assert batch["input_features_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"pixel_values": torch.ones(1, 3, 4, 4)}, "nothing says how to pad them"),
        ({"pixel_values": "cat.png"}, "not an array of numbers"),
        ({"cross_attention_mask": [[1]]}, "cross-attention"),
    ],
)
def test_what_cannot_be_joined_is_refused(fields, cause):
    with pytest.raises(PlanError, match=cause):
        PackingCollator()(
            [{"input_ids": [1], "pixel_values": torch.ones(1, 3, 2, 2)}, {"input_ids": [1], **fields}]
        )
