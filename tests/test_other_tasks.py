"""Pretrained models that are no causal language models, fine-tuned on two ranks beside one process."""

from contextlib import closing

import pytest
import torch
import transformers

from fsdp_factory import ModelFactory, ParallelEngine
from fsdp_factory.models.structure import silence_noise
from .support.parity import joined
from .support.ranks import Ranks

pytestmark = pytest.mark.real

RATE, STEPS = 0.02, 3
SENTENCES = {
    "The tide turns at noon.": "Die Gezeiten wechseln am Mittag.",
    "Seals sleep on the rock all afternoon.": "Robben schlafen.",
    "Fog is coming.": "Es kommt Nebel auf.",
    "The keeper lights the lamp.": "Der Wärter zündet die Lampe an, wie jeden Abend.",
}


def translations(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(
        list(SENTENCES), text_target=list(SENTENCES.values()), padding=True, return_tensors="pt"
    )
    return {**batch, "labels": batch["labels"].masked_fill(batch["labels"] == tokenizer.pad_token_id, -100)}


def classes(name):
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        list(SENTENCES), padding=True, return_tensors="pt"
    )
    return {**batch, "labels": torch.tensor([0, 2, 1, 2])}


def pictures(name):
    coarse = torch.randn(2, 3, 7, 7, generator=torch.Generator().manual_seed(0))
    return {
        "pixel_values": torch.nn.functional.interpolate(coarse, 224),
        "labels": torch.tensor([50, 900]),
    }


CASES = {
    "google-t5/t5-small": (translations, {}),
    "google-bert/bert-base-uncased": (
        classes,
        {"task": "sequence-classification", "config_overrides": {"num_labels": 3}},
    ),
    "google/vit-base-patch16-224": (pictures, {}),
}


def _fine_tune(args, rows, folder):
    model = ModelFactory.create(args)
    silence_noise(model)
    model.save_pretrained(folder / "start")  # with the new head
    engine, optimizer, history = ParallelEngine.of(model), torch.optim.SGD(model.parameters(), RATE), []
    for _ in range(STEPS):
        history.append((engine.forward_backward(rows[engine.dp_rank :: 2]), engine.clip_grad_norm_(1.0)))
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "end")
    return type(model).__name__, history


@pytest.mark.slow
@pytest.mark.grid
@pytest.mark.parametrize("name", CASES)
def test_fine_tuning_has_parity(tmp_path, name):
    make_batch, args = CASES[name]
    batch = make_batch(name)
    rows = [{key: value[[index]] for key, value in batch.items()} for index in range(len(batch["labels"]))]
    with closing(Ranks(2)) as pool:
        (class_name, history), _ = pool.run(_fine_tune, {"model_name_or_path": name} | args, rows, tmp_path)

    cls = getattr(transformers, class_name)
    model, start, end = (cls.from_pretrained(tmp_path / folder) for folder in ("start", "start", "end"))
    pretrained = cls.from_pretrained(name, **args.get("config_overrides", {})).base_model
    torch.testing.assert_close(start.base_model.state_dict(), pretrained.state_dict(), rtol=0, atol=0)
    silence_noise(model.train())
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for actual in history:
        (loss := model(**joined(rows)).loss).backward()
        norm = torch.stack([p.grad.double().norm() for p in model.parameters()]).norm().float()
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, norm)
        torch.testing.assert_close(actual, (loss.detach(), norm), rtol=1e-4, atol=0)
        optimizer.step()
        optimizer.zero_grad()
    assert history[-1][0] < history[0][0]
    moves = [(a - b).abs().max() for a, b in zip(model.parameters(), start.parameters(), strict=True)]
    for (key, wanted), actual, move in zip(model.named_parameters(), end.parameters(), moves, strict=True):
        allowed = 1e-4 * max(move, 1e-2 * max(moves)) + STEPS * torch.finfo().eps * wanted.abs()
        assert ((actual - wanted).abs() <= allowed).all(), key
