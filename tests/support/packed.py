"""Packed batches, and their yardstick: plain transformers on each document by itself."""

import sys

import torch
import torch.nn.functional as F

from . import zoo
from .parity import finish_reference

ROWS = [
    [(0, [5, 11, 1, 6]), (0, [23])],
    [(2, [3, 14]), (0, [1, 1, 19])],
    [(0, [20, 3]), (5, [9, 9])],
]
"""Each row's left padding and documents. The rest of its 23 tokens is padding too."""
LENGTH = 23


def packed_batches(ranks, micro_batches=2):
    """`[rank][micro-batch]`. The labels of first tokens are left for the engine to pass over."""
    generator = torch.Generator().manual_seed(ranks)

    def batch(rows):
        ids = torch.randint(3, zoo.VOCAB, (len(rows), LENGTH), generator=generator)
        positions, mask = torch.zeros_like(ids), torch.zeros_like(ids)
        for row, (left, lengths) in enumerate(rows):
            positions[row, left : left + sum(lengths)] = torch.cat([torch.arange(n) for n in lengths])
            mask[row, left : left + sum(lengths)] = 1
        labelled = (mask == 1) & ((torch.rand(ids.shape, generator=generator) < 0.8) | (positions == 0))
        labels = ids.where(labelled, -100)
        return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "labels": labels}

    return [
        [batch(ROWS[(rank + turn) % len(ROWS)]) for turn in range(micro_batches)] for rank in range(ranks)
    ]


def documents_of(batch):
    """Each document's tokens and labels."""
    real = batch["attention_mask"].bool()
    starts = (batch["position_ids"][real] == 0).nonzero().squeeze(1)[1:]
    return zip(*(batch[name][real].tensor_split(starts) for name in ("input_ids", "labels")), strict=True)


def alone(model, tokens):
    if "dynamic" in str(getattr(model.config, "rope_parameters", "")):
        model(input_ids=tokens[None, :1])  # makes it forget the lengths that it has seen
    return model(input_ids=tokens[None])


def reference_by_document(model, batches):
    model.zero_grad()
    logits, targets, balance = [], [], []
    for same_turn in zip(*batches, strict=True):
        documents = [document for batch in same_turn for document in documents_of(batch)]
        outputs = [alone(model, tokens) for tokens, _ in documents]
        logits += [output.logits[0, :-1] for output in outputs]
        targets += [labels[1:] for _, labels in documents]
        if getattr(outputs[0], "aux_loss", None) is not None:
            by_layer = tuple(map(torch.cat, zip(*(output.router_logits for output in outputs), strict=True)))
            balance_loss = sys.modules[type(model).__module__].load_balancing_loss_func
            balance.append(balance_loss(by_layer, model.num_experts, model.num_experts_per_tok))
    loss = F.cross_entropy(torch.cat(logits), torch.cat(targets))
    if balance:
        loss = loss + model.config.router_aux_loss_coef * torch.stack(balance).mean()
    return finish_reference(model, loss)
