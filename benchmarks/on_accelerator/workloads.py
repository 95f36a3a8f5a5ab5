"""The shapes of public models, and batches for them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

Batch = dict[str, Tensor]
Rows = Callable[[Tensor, torch.Generator], Batch]


def _shape(
    kind: str, vocab: int, width: int, inner: int, layers: int, kv_heads: int, head: int
) -> dict[str, Any]:
    return {
        "model_type": kind,
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
        "max_position_embeddings": 8192,
    }


LLAMA_1B = _shape("llama", 128256, 2048, 8192, 16, 8, 64) | {"tie_word_embeddings": True}
LLAMA_8B = _shape("llama", 128256, 4096, 14336, 32, 8, 128)
QWEN3_30B = _shape("qwen3_moe", 151936, 2048, 6144, 4, 4, 128)
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_SMALL = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "head_dim": 16,
}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 16, "moe_intermediate_size": 32}


def plain(ids: Tensor, generator: torch.Generator) -> Batch:
    return {"input_ids": ids, "labels": ids}


def padded(ids: Tensor, generator: torch.Generator) -> Batch:
    """Eight rows, as long as their longest. So nearly every batch has a new shape."""
    ids = ids.view(8, -1)
    lengths = torch.randint(ids.shape[1] // 4, ids.shape[1], (8, 1), generator=generator)
    ids, mask = ids[:, : lengths.max()], torch.arange(int(lengths.max())) < lengths
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def packed(ids: Tensor, generator: torch.Generator, padding: int = 0) -> Batch:
    """Four rows of four documents."""
    ids = ids.view(4, -1)
    places, real = torch.arange(ids.shape[1]), ids.shape[1] - padding
    starts = torch.randint(real, (4, 3, 1), generator=generator)
    positions = places - starts.where(starts <= places, 0).amax(1)
    batch = {
        "input_ids": ids,
        "position_ids": positions,
        "labels": ids.where((positions > 0) & (places < real), -100),
    }
    return batch | {"attention_mask": (places < real).long().repeat(4, 1)} if padding else batch


class Target(NamedTuple):
    side: str
    peer: str | int
    """Another side, or published tokens per second."""
    speedup: float


@dataclass(frozen=True)
class Workload:
    name: str
    config: dict[str, Any]
    rows: Rows
    sides: tuple[str, ...]
    targets: tuple[Target, ...] = ()
    has_adapter: bool = False
    length: int = 4096
    """A step has twice as many tokens."""
    steps: int = 8

    def small(self) -> "Workload":
        config = {name: _SMALL.get(name, value) for name, value in self.config.items()}
        return replace(self, config=config, length=96, steps=3)

    @property
    def folder(self) -> str:
        return f"{self.config['model_type']}-{self.config['hidden_size']}"

    @property
    def is_packed(self) -> bool:
        return self.name.startswith("packed")

    def batches(self) -> list[Batch]:
        generator, count = torch.Generator().manual_seed(0), self.steps * (3 if self.rows is padded else 1)
        steps = torch.randint(self.config["vocab_size"], (count, 2, self.length), generator=generator)
        return [self.rows(ids, generator) for ids in steps]

    def tokens_in(self, batch: Batch) -> int:
        return int(_is_real(batch).sum())

    def flops_of(self, batch: Batch) -> float:
        """The model's own, with no recomputation or padding. A frozen weight takes two passes of three."""
        config, is_real = self.config, _is_real(batch)
        width, layers = config["hidden_size"], config["num_hidden_layers"]
        queries, keys = (
            config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value")
        )
        inner = config.get("num_experts_per_tok", 1) * config.get(
            "moe_intermediate_size", config["intermediate_size"]
        )
        weights = width * (layers * (2 * queries + 2 * keys + 3 * inner) + config["vocab_size"])
        seen = batch["position_ids"] + 1 if "position_ids" in batch else is_real.cumsum(1)
        pairs = int((seen * is_real).sum())
        return (4 if self.has_adapter else 6) * weights * self.tokens_in(
            batch
        ) + 12 * layers * queries * pairs


def _is_real(batch: Batch) -> Tensor:
    return batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
