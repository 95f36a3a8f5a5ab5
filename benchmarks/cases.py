"""What is timed, and against whom."""

from dataclasses import dataclass

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

OURS, FLOOR, TRANSFORMERS, BY_HAND = "ours", "floor", "transformers", "fully_shard"
COMPILED = ", compiled"
"""Ends the name of a peer whose blocks are given to torch.compile."""
_PEERS = (TRANSFORMERS, BY_HAND, TRANSFORMERS + COMPILED, BY_HAND + COMPILED)


@dataclass(frozen=True)
class Case:
    kind: str
    model: str
    others: tuple[str, ...]
    ranks: int = 2
    tokens: int = 16
    """For each data rank. After loading they only check that all sides have the same model."""
    tp_size: int = 1
    ep_size: int = 1
    layers: int | None = None
    recompute: bool = False
    steps: int = 3
    """That are timed, after one that compiles and one that warms up."""


CASES = {
    "load": Case("load", GRANITE, (TRANSFORMERS, FLOOR)),
    "dense": Case("step", SMOLLM, (*_PEERS, FLOOR), tokens=512),
    "moe": Case("step", GRANITE, (*_PEERS[:3], FLOOR), tokens=512, ep_size=2, layers=4),
    "memory": Case("step", SMOLLM, _PEERS[::2], tokens=4096, recompute=True, steps=0),
    "load-tp3": Case("load", SMOLLM, (TRANSFORMERS,), ranks=3, tp_size=3),
}
