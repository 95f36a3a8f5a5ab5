"""Every axis on two ranks, against plain transformers in fp32 on the host."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM

from fsdp_factory import ParallelEngine
from fsdp_factory._base.compat.torch_backports import ALL_GATHER, REDUCE_SCATTER
from .bench import SWITCHES, Bench, Cases, verdict
from .results import Row

VOCAB = 512
_SIZES = {"vocab_size": VOCAB, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "initializer_range": 0.05}
MODELS = {
    "dense": _SIZES | {"model_type": "llama"},
    "window": _SIZES | {"model_type": "mistral", "sliding_window": 24},
    "experts": _SIZES | {"model_type": "mixtral", "num_local_experts": 4},
}
_RING = {"cp_size": 2, "cp_type": "ring"}
LAYOUTS = {
    "fsdp": ("dense", {}, {}),
    "replicas": ("dense", {"fsdp_size": 1}, {}),
    "offload": ("dense", {"cpu_offload": True}, {}),
    "selective, offloaded, switches": (
        "dense",
        {"recompute": True, "recompute_policy": "selective", "activation_offload": True},
        SWITCHES,
    ),
    "no switches, sliced": (
        "dense",
        {"recompute": True, "enable_chunk_batch": True},
        {"optimization_level": 0},
    ),
    "tp": ("dense", {"tp_size": 2}, {}),
    "tp, sequence parallel": ("experts", {"tp_size": 2, "sequence_parallel": True}, {}),
    "ep": ("experts", {"ep_size": 2, "recompute": True}, {}),
    "ep, eager": ("experts", {"ep_size": 2, "ep_dispatcher": "eager"}, {}),
    "ulysses": ("dense", {"cp_size": 2, "cp_type": "ulysses"}, {}),
    "ring": ("dense", _RING, {}),
    "kvallgather": ("dense", {"cp_size": 2, "cp_type": "kvallgather"}, {}),
    "packed, window, switches": ("window", {}, SWITCHES),
    "packed, ring, ep, switches": ("experts", _RING | {"ep_size": 2}, SWITCHES),
}
TOLERANCES = {"fp32": 1e-4, "bf16": 0.05}
"""Of the norm of each parameter's gradient. One that lacks a rank's share is off by 0.5 or more."""
_MICRO_BATCHES, _DELAY_CYCLES = 2, 20_000_000


def tiny(bench: Bench, name: str) -> Path:
    return bench.model(name, MODELS[name], _route_by_token if name == "experts" else None)


def _route_by_token(model: Any) -> None:
    """With margins so wide that no rounding sends a token to another expert."""
    embedding, experts = model.get_input_embeddings().weight, model.config.num_local_experts
    embedding[:, :experts] = 4 * torch.rand(VOCAB, experts).argsort(1) - 6
    for layer in model.model.layers:
        router = layer.mlp.gate.weight
        router.copy_(0.2 * torch.eye(*router.shape))


def cases(bench: Bench, dtype: str) -> Cases:
    return {name: functools.partial(_compare, bench, name, dtype) for name in LAYOUTS}


def delayed(bench: Bench) -> Cases:
    """With a stream held up before each collective, what fails to wait for it reads stale memory."""

    def late(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        torch.cuda._sleep(_DELAY_CYCLES)  # noqa: SLF001
        return collective(*args, **kwargs)

    for name in (ALL_GATHER, REDUCE_SCATTER, "all_reduce"):
        setattr(dist, name, functools.partial(late, getattr(dist, name)))
    return cases(bench, "fp32")


def batches(bench: Bench, data_ranks: int, is_packed: bool = False) -> list[list[dict[str, Tensor]]]:
    """By data rank and micro-batch. Each has a padded row, or documents of three lengths."""
    generator, length = torch.Generator().manual_seed(0), 48 if bench.is_small else 320

    def batch() -> dict[str, Tensor]:
        ids = torch.randint(VOCAB, (2, length), generator=generator)
        if is_packed:
            positions = torch.cat([torch.arange(n) for n in (length - 18, 1, 17)]).expand(2, -1)
            return {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, -100)}
        mask = torch.arange(length) < torch.tensor([[length], [length - 13]])
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}

    return [[batch() for _ in range(_MICRO_BATCHES)] for _ in range(data_ranks)]


def step(engine: ParallelEngine, own: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The loss and every gradient, on the host."""
    loss = engine.forward_backward(own)
    gradients = {name: engine.full_tensor(name, grad=True) for name, _ in engine.model.named_parameters()}
    return {name: tensor.float().cpu() for name, tensor in (gradients | {"loss": loss}).items()}


def closeness(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float) -> Row:
    errors = {name: (actual[name] - wanted).norm() / wanted.norm() for name, wanted in expected.items()}
    worst = max(errors, key=lambda name: errors[name].nan_to_num(torch.inf))
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, (float(errors[worst].nan_to_num(1e30)), worst))
    error, worst = max(everyones)
    return verdict(error <= tolerance, worst_error=error, worst=worst)


def _compare(bench: Bench, name: str, dtype: str) -> Row:
    (model, parallel, switches), is_packed = LAYOUTS[name], "packed" in name
    path = tiny(bench, model)
    engine = bench.engine(path, parallel | {"param_dtype": dtype}, switches, pack=is_packed)
    everyones = batches(bench, engine.dp_size, is_packed)
    return closeness(step(engine, everyones[engine.dp_rank]), _reference(path, everyones), TOLERANCES[dtype])


def _reference(path: Path, everyones: list[list[dict[str, Tensor]]]) -> dict[str, Tensor]:
    """Each document by itself."""
    model, logits, targets = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32), [], []
    for batch in (batch for own in everyones for batch in own):
        for row, (ids, labels) in enumerate(zip(batch["input_ids"], batch["labels"], strict=True)):
            starts = batch["position_ids"][row].eq(0).nonzero()[1:, 0] if "position_ids" in batch else []
            for tokens, own in zip(ids.tensor_split(starts), labels.tensor_split(starts), strict=True):
                logits.append(model(tokens[None]).logits[0, :-1])
                targets.append(own[1:])
    (loss := F.cross_entropy(torch.cat(logits), torch.cat(targets))).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()} | {"loss": loss.detach()}
