"""The model and the step of each side. All store fp32, and sum gradients in it."""

from itertools import pairwise
from typing import Any

import torch
import transformers
from cases import BY_HAND, COMPILED, OURS, Case
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

from fsdp_factory import ModelFactory, ParallelEngine
from fsdp_factory.parallel.fsdp.shards import local
from fsdp_factory.runtime.device import DTYPES


def load(case: Case, side: str, path: str, dtype: str, device: torch.device) -> Any:
    changes = {"num_hidden_layers": case.layers} if case.layers else {}
    sizes = {"fsdp_size": case.ranks // case.tp_size, "tp_size": case.tp_size, "ep_size": case.ep_size}
    if side == OURS:
        parallel = sizes | {"param_dtype": dtype, "recompute": case.recompute}
        model_args = {"model_name_or_path": path, "config_overrides": changes}
        model = ModelFactory.create(model_args, parallel, {"compile": case.kind == "step"})
    else:
        if not side.startswith(BY_HAND):
            changes["distributed_config"] = DistributedConfig(**sizes, fsdp_mixed_precision=dtype == "bf16")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            path, dtype=torch.float32, **changes
        ).train()
        if side.startswith(BY_HAND):
            _shard_by_hand(model, dtype, init_device_mesh(device.type, (case.ranks,)))
        if case.recompute:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        for block in model.model.layers if side.endswith(COMPILED) else ():
            block.forward = torch.compile(block.forward)
    parameters = list(model.parameters())
    held, total = sum(local(p).numel() for p in parameters), sum(p.numel() for p in parameters)
    assert held < 1.01 * total / case.ranks, f"{side} does not really shard"
    return model


def _shard_by_hand(model: Any, dtype: str, mesh: Any) -> None:
    """It shards no experts. The last block stays gathered, and the next one is fetched ahead."""
    policy, blocks = MixedPrecisionPolicy(DTYPES[dtype], torch.float32), list(model.model.layers)
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=block is not blocks[-1])
    fully_shard(model, mesh=mesh, mp_policy=policy)
    for block, following in pairwise(blocks):
        block.set_modules_to_forward_prefetch([following])


def passes(side: str, model: Any, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Forward, backward and clipping. Returns the loss and the gradient's norm."""
    if side == OURS:
        engine = ParallelEngine.of(model)
        return engine.forward_backward([batch]), engine.clip_grad_norm_(1.0)
    loss = model(**batch, use_cache=False).loss
    loss.backward()
    return loss.detach(), _clip_by_mesh(list(model.parameters()), 1.0)


def _clip_by_mesh(parameters: list[Tensor], max_norm: float) -> Tensor:
    """torch's `clip_grad_norm_` fails on parameters that lie on several meshes."""
    by_mesh: dict[Any, list[Tensor]] = {}
    for parameter in parameters:
        by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter.grad)
    norms = [torch.nn.utils.get_total_norm(grads) for grads in by_mesh.values()]
    norm = torch.stack([n.full_tensor() if isinstance(n, DTensor) else n for n in norms]).norm()
    torch._foreach_mul_([local(p.grad) for p in parameters], (max_norm / (norm + 1e-6)).clamp(max=1))
    return norm
