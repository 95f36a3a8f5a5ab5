"""The part of each case that no implementation can leave out."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from cases import Case
from safetensors import safe_open
from torch import Tensor

from fsdp_factory.runtime.device import prefer_huge_pages


def read_slices(path: str, device: torch.device) -> list[Tensor]:
    """This rank's rows of each stored tensor, in fp32, into the same kind of pages as ours."""
    held = []
    for file in Path(path).glob("model*.safetensors"):
        with safe_open(file, framework="pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                rows = opened.get_tensor(key).chunk(dist.get_world_size())[dist.get_rank()]
                held.append(torch.empty(rows.shape, device=device))
                prefer_huge_pages(held[-1])
                held[-1].copy_(rows)
    return held


def matmuls(case: Case, path: str, dtype: torch.dtype, device: torch.device) -> Callable[[], None]:
    """Each weight's three matmuls in a step. Experts get equal shares of tokens; attention is left out."""
    changes = {"num_hidden_layers": case.layers} if case.layers else {}
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(path, **changes)
        model = transformers.AutoModelForCausalLM.from_config(config)
    operands = []
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight.ndim < 2 or "embed" in name:
            continue
        count, rows = 1, case.tokens
        if weight.ndim == 3:
            count = len(weight) // case.ep_size
            rows = case.tokens * config.num_experts_per_tok // count
        shapes = (weight.shape[-2:], (rows, weight.shape[-1]), (rows, weight.shape[-2]))
        operands += [[torch.randn(shape, device=device).to(dtype) for shape in shapes] for _ in range(count)]

    def run() -> None:
        for weight, inputs, grad in operands:
            inputs @ weight.T, grad @ weight, grad.T @ inputs

    return run
