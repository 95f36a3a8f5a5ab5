"""Batches whose documents begin alike."""

import torch

from . import zoo

STRETCHES = dict(zip("abcdefgh", (6, 3, 4, 4, 7, 1, 2, 3), strict=True))
TREES = [
    ["abc", "abd", "e", "af", "ab", "abcg"],
    ["eb", "ac", "ec", "ad", "ac", "h"],
    ["a", "ab", "abc", "abcg"] + ["e"] * 2,
]
"""Each document as its stretches: branches at three depths, pairs that lie apart, and an agent's turns."""
SIDES = ("right", "left", "left with positions", "packed")


def branching_batches(ranks, side, micro_batches=2):
    """`[rank][micro-batch]`. Rows differ in some of the labels of the tokens that they share."""
    generator = torch.Generator().manual_seed(ranks)

    def batch(tree):
        words = (3 + torch.randperm(zoo.VOCAB - 3, generator=generator))[: sum(STRETCHES.values())]
        stretches = dict(zip(STRETCHES, words.split(list(STRETCHES.values())), strict=True))
        documents = [torch.cat([stretches[name] for name in own]) for own in tree]
        rows = (
            [documents[:2], documents[2:4], documents[4:]]
            if side == "packed"
            else [[own] for own in documents]
        )
        ids, mask, positions = torch.zeros(3, len(rows), 31 if side == "packed" else 17, dtype=torch.long)
        for row, own in enumerate(rows):
            count = sum(map(len, own))
            left = {"right": 0, "packed": row % 2}.get(side, ids.shape[1] - count if row % 2 else 2)
            ids[row, left : left + count], mask[row, left : left + count] = torch.cat(own), 1
            positions[row, left : left + count] = torch.cat([torch.arange(len(each)) for each in own])
        draws = torch.rand(ids.shape, generator=generator)
        labels = ids.where(draws > 0.2, 5).where((positions > 0) & (draws < 0.8), -100)
        given = {"position_ids": positions} if side in SIDES[2:] else {}
        return {"input_ids": ids, "attention_mask": mask, "labels": labels, **given}

    return [[batch(TREES[(rank + turn) % 3]) for turn in range(micro_batches)] for rank in range(ranks)]


def distinct_tokens(batch):
    """By a plain trie of the real tokens."""
    seen = set()
    for row, mask in enumerate(batch["attention_mask"].bool()):
        positions = batch["position_ids"][row, mask] if "position_ids" in batch else torch.arange(mask.sum())
        path = ()
        for token, position in zip(batch["input_ids"][row, mask].tolist(), positions, strict=True):
            seen.add(path := (*path, token) if position else (token,))
    return len(seen)
