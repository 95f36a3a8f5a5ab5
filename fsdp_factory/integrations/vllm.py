"""TRL's generation with vLLM, which takes every rank for a data rank, and a parameter for a plain tensor."""

import copy
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor

from fsdp_factory._base.chain import Forward, wrap_method
from fsdp_factory._base.compat.trainers import convert_vllm_weights
from fsdp_factory.engine.build import parts_of
from fsdp_factory.models.adapters.wrappers import is_peft_model
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.placement import chunk_ranges


def sharded_generation(cls: type, model: Any, accelerator: Any, **options: Any) -> Any:
    """Each rank has a vLLM of its own, or a place in its group, so TRL's object sees all of them."""
    of_all_ranks, mesh = copy.copy(accelerator), parts_of(model).run.mesh
    of_all_ranks.__class__ = Accelerator
    generation = cls(model=model, accelerator=of_all_ranks, **options)

    def in_full(named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Tensor]]:
        (parts := parts_of(model)).run.sharded.require_idle("vLLM's weight sync")
        if parts.layout.quantized:  # TRL would send the bytes
            return parts.saver.named_tensors(parts.layout.compute_dtype, merge=is_peft_model(model))
        return ((name, own.detach().full_tensor().to(mesh.device)) for name, own in named)

    convert_vllm_weights(generation, in_full)
    if mesh.peers.size > 1:
        wrap_method(generation, "generate", _generate, mesh.peers)
    return generation


def _generate(group: Group, generate: Forward, prompts: list[Any], images: Any, **options: Any) -> Any:
    """Ranks that share a batch each complete some of its prompts, and all get all completions."""
    run = chunk_ranges(len(prompts), group.size)[group.rank]
    own, results = slice(run.start, run.stop), list[Any]([None] * group.size)
    result = generate(prompts=prompts[own], images=images and images[own], **options)
    dist.all_gather_object(results, result, group.process_group)
    return tuple(
        None if column[0] is None else [item for part in column for item in part or ()]
        for column in zip(*results, strict=True)
    )
