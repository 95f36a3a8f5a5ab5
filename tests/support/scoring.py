"""Losses on scores, and their yardstick: plain transformers on each document by itself, with full logits."""

import sys

import torch
import torch.nn.functional as F

from fsdp_factory import Scores
from .parity import finish_reference

TEMPERATURE = 0.7


def clipped(scores, batch):
    ratio, advantages = (scores.logprobs - batch["old_logprobs"]).exp(), batch["advantages"][:, None]
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) + 0.3 * scores.entropy
    return -(gain * scores.mask).sum() / scores.num_tokens


def by_sequence(scores, batch):
    """Not linear in a row's tokens, so that it needs all of them in one place."""
    means = scores.logprobs.sum(1) / scores.mask.sum(1).clamp(min=1)
    return -F.logsigmoid(batch["advantages"] * (means + 4)).sum() / scores.num_rows


def distilled(scores, batch):
    return (scores.kl + 0.4 * scores.reverse_kl).sum() / scores.num_tokens


def all_three(scores, batch):
    return clipped(scores, batch) + by_sequence(scores, batch) + distilled(scores, batch)


def with_rollouts(batches):
    """Gives the micro-batches unlike numbers of rows, and what an RL loss reads."""
    generator = torch.Generator().manual_seed(0)

    def changed(batch, rows):
        batch = {name: own[torch.arange(rows) % len(own)] for name, own in batch.items()}
        old = torch.randn(batch["labels"].shape, generator=generator) * 0.5 - 4.5
        return batch | {"advantages": torch.randn(rows, generator=generator), "old_logprobs": old}

    return [
        [changed(batch, 1 + (rank + 2 * turn) % 3) for turn, batch in enumerate(own)]
        for rank, own in enumerate(batches)
    ]


def documents(batch):
    """Each one's row and positions."""
    for row, mask in enumerate(batch["attention_mask"]):
        real = mask.nonzero().squeeze(1)
        starts = (
            (batch["position_ids"][row, real] == 0).nonzero().squeeze(1)[1:] if "position_ids" in batch else 1
        )
        yield from ((row, own) for own in real.tensor_split(starts))


def plain_scores(model, batch, teacher=None, temperature=TEMPERATURE, counts=(0, 0), outputs=None):
    found = {name: torch.zeros(batch["labels"].shape) for name in ("logprobs", "entropy", "kl", "reverse_kl")}
    mask = torch.zeros(batch["labels"].shape, dtype=torch.bool)

    def distribution(model, row, places, outputs=None):
        if "position_ids" in batch:
            output = model(input_ids=batch["input_ids"][row, places][None])
            logits = output.logits[0]
        else:  # some models count the padding among their positions
            output = model(**{name: batch[name][row, None] for name in ("input_ids", "attention_mask")})
            logits = output.logits[0, places]
        if outputs is not None and getattr(output, "aux_loss", None) is not None:
            outputs.append([own if "position_ids" in batch else own[places] for own in output.router_logits])
        return (logits[:-1].float() / temperature).log_softmax(-1)

    for row, places in documents(batch):
        ours, labels = distribution(model, row, places, outputs), batch["labels"][row, places[1:]]
        with torch.no_grad():
            theirs = distribution(teacher or model, row, places)
        values = {
            "logprobs": ours.gather(1, labels.clamp(min=0)[:, None])[:, 0],
            "entropy": -(ours.exp() * ours).sum(1),
            "kl": (theirs.exp() * (theirs - ours)).sum(1),
            "reverse_kl": (ours.exp() * (ours - theirs)).sum(1),
        }
        mask[row, places[1:]] = labels != -100
        for name, own in values.items():
            found[name][row, places[1:]] = own * (labels != -100)
    return Scores(mask=mask, num_tokens=counts[0], num_rows=counts[1], **found)


def reference_step(model, batches, loss_fn, teacher=None):
    model.zero_grad()
    every = [batch for own in batches for batch in own]
    with torch.no_grad():
        masks = [plain_scores(model, batch).mask for batch in every]
    counts, loss = (sum(int(mask.sum()) for mask in masks), sum(map(len, masks))), 0
    for same_turn in zip(*batches, strict=True):
        routed = []
        for batch in same_turn:
            loss += loss_fn(plain_scores(model, batch, teacher, counts=counts, outputs=routed), batch)
        if routed:
            balance = sys.modules[type(model).__module__].load_balancing_loss_func
            by_layer = tuple(map(torch.cat, zip(*routed, strict=True)))
            own = balance(by_layer, model.num_experts, model.num_experts_per_tok)
            loss += model.config.router_aux_loss_coef * own / len(batches[0])
    return finish_reference(model, loss, 0.01)
