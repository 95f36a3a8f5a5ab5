"""What is measured."""

from dataclasses import dataclass

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Case:
    kind: str
    model: str
    ranks: int
    tokens: int = 16
    """For each data rank. After loading they only check that both sides have the same model."""
    tp_size: int = 1
    ep_size: int = 1
    layers: int | None = None


CASES = {
    "load-fsdp2": Case("load", GRANITE, ranks=2),
    "load-fsdp4": Case("load", GRANITE, ranks=4),
    "load-ep2": Case("load", GRANITE, ranks=2, ep_size=2),
    "load-tp3": Case("load", SMOLLM, ranks=3, tp_size=3),
    "step-fsdp2": Case("step", SMOLLM, ranks=2, tokens=512),
    "step-tp3": Case("step", SMOLLM, ranks=3, tokens=512, tp_size=3),
    "step-ep2": Case("step", GRANITE, ranks=2, tokens=512, ep_size=2, layers=4),
}
