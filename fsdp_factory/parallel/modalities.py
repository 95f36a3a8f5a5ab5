"""Keeping ranks in step whose batches may or may not have images or sound, and so run different modules.

A block that text does not reach is no unit of its own: every rank all-gathers and reduces it with the root,
whether it runs there never, once or twice.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fsdp_factory._base.chain import Forward, by_name, chain
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.structure import ancestors, input_embeddings, is_batch_norm
from .batch_norm import uses_batch_statistics
from .fsdp.units import ROOT
from .layout import Layout
from .mesh import Mesh


def apply_modalities(model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
    """Runs once the model is sharded."""
    layout = layout.on_rank(mesh.rank)
    inputs, idle = layout.modalities.inputs, layout.modalities.idle
    waiting = [
        name for name, module in model.named_modules() if name in layout.units or is_batch_norm(module)
    ]
    culprits = {name: model.get_submodule(name) for name in waiting[1:] if idle is None or name in idle}
    if inputs and culprits and mesh.dp_size > 1:
        chain(model).wrap("modalities", _with_like_batches, inputs, culprits, mesh)
    optional = [
        model.get_parameter(name)
        for name in (*layout.units[ROOT].parameters, *layout.replicated)
        if not (idle or frozenset()).isdisjoint(ancestors(name))
    ]
    if optional and (embedding := input_embeddings(model)):
        embedding.register_forward_hook(functools.partial(_with_backward, optional))
    if mesh.dp_size > 1 and (embedding := input_embeddings(model)):
        model.register_forward_pre_hook(functools.partial(_embedded_elsewhere, embedding), with_kwargs=True)


def _with_like_batches(
    inputs: Sequence[str],
    culprits: Mapping[str, Any],
    mesh: Mesh,
    forward: Forward,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    waiting = (name for name, own in culprits.items() if not is_batch_norm(own) or uses_batch_statistics(own))
    if (culprit := next(waiting, None)) is None:
        return forward(*args, **kwargs)
    given = by_name(forward, args, kwargs)
    counts = torch.tensor([given.get(name) is not None for name in inputs], device=mesh.device).int()
    for name, count in zip(inputs, mesh.stage.all_reduce_(counts).tolist(), strict=True):
        if 0 < count < mesh.stage.size:
            raise PlanError(
                f"only {count} of {mesh.stage.size} ranks have {name}, and {culprit} would wait for the "
                f"rest. Give every rank {name}, or leave that tower out of fsdp_modules. If it has batch "
                "normalisation, put that in eval mode."
            )
    return forward(*args, **kwargs)


def _with_backward(optional: Sequence[Tensor], module: nn.Module, args: Any, embedded: Tensor) -> Tensor:
    """With a frozen embedding, backward would go further on the ranks that have an image than on others."""
    if torch.is_grad_enabled() and not embedded.requires_grad and any(p.requires_grad for p in optional):
        return embedded + embedded.new_zeros((), requires_grad=True)
    return embedded


def _embedded_elsewhere(embedding: nn.Module, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """So too on the ranks that pass `input_ids`, beside those that pass `inputs_embeds`."""
    if (given := kwargs.get("inputs_embeds")) is None:
        return None
    return args, kwargs | {"inputs_embeds": _with_backward(list(embedding.parameters()), model, args, given)}
