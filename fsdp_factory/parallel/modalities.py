"""Keeping ranks in step whose batches may or may not have images or sound, and so run different modules.

A block that text does not reach is no unit of its own: every rank all-gathers and reduces it with the root,
whether it runs there never, once or twice.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from transformers import PreTrainedModel

from fsdp_factory._base.chain import Forward, by_name, chain
from fsdp_factory._base.compat.torch_internals import after_backward, tensors_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.structure import ancestors, input_embeddings, tensor_at
from .batch_norm import synchronized_norms
from .fsdp.units import ROOT
from .layout import Layout
from .mesh import Mesh


def apply_modalities(model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
    """Runs once the model is sharded."""
    inputs, idle = layout.modalities.inputs, layout.modalities.idle
    waiting = (name for name in (*layout.units, *synchronized_norms(model, layout)) if name != ROOT)
    culprit = next((name for name in waiting if idle is None or name in idle), None)
    if inputs and culprit and mesh.dp_size > 1:
        chain(model).wrap("modalities", _with_like_batches, inputs, culprit, mesh)
    optional = {
        name: model.get_parameter(name)
        for name in (*layout.units[ROOT].parameters, *layout.replicated)
        if not (idle or frozenset()).isdisjoint(ancestors(name))
    }
    if optional:
        _UnusedGradients(model, optional, mesh)
        if embedding := input_embeddings(model):
            embedding.register_forward_hook(functools.partial(_with_backward, list(optional.values())))


def _with_like_batches(
    inputs: Sequence[str], culprit: str, mesh: Mesh, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    given = by_name(forward, args, kwargs)
    counts = torch.tensor([given.get(name) is not None for name in inputs], device=mesh.device).int()
    for name, count in zip(inputs, mesh.stage.all_reduce_(counts).tolist(), strict=True):
        if 0 < count < mesh.stage.size:
            raise PlanError(
                f"only {count} of {mesh.stage.size} ranks have {name}, and {culprit} would wait for the "
                f"rest. Give every rank {name}, or leave that tower out of fsdp_modules. If it has batch "
                "normalisation, name it in ignored_modules."
            )
    return forward(*args, **kwargs)


def _with_backward(optional: Sequence[Tensor], module: nn.Module, args: Any, embedded: Tensor) -> Tensor:
    """With a frozen embedding, backward would go further on the ranks that have an image than on others."""
    if torch.is_grad_enabled() and not embedded.requires_grad and any(p.requires_grad for p in optional):
        return embedded + embedded.new_zeros((), requires_grad=True)
    return embedded


class _UnusedGradients:
    """A weight that no rank used has no gradient, as in one process. With zeros, AdamW would move it."""

    def __init__(self, model: nn.Module, stored: dict[str, nn.Parameter], mesh: Mesh) -> None:
        self._stored, self._mesh = stored, mesh
        self._unhooked, self._used, self._had_none = set(stored), set[str](), set[str]()
        model.register_forward_pre_hook(self._hook_gathered)
        model.register_forward_hook(self._after_forward)

    def _hook_gathered(self, model: nn.Module, _: Any) -> None:
        for name in [name for name in self._unhooked if tensor_at(model, name).requires_grad]:
            self._unhooked.remove(name)
            tensor_at(model, name).register_hook(functools.partial(self._note, name))

    def _note(self, name: str, _: Tensor) -> None:
        self._used.add(name)

    def _after_forward(self, model: nn.Module, args: Any, output: Any) -> None:
        outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if outputs and any(parameter.requires_grad for parameter in self._stored.values()):
            register_multi_grad_hook(outputs, self._before_backward, mode="any")

    def _before_backward(self, _: Any) -> None:
        self._had_none = {name for name, parameter in self._stored.items() if parameter.grad is None}
        after_backward(self._drop)  # after the reductions, which were queued first

    def _drop(self) -> None:
        uses = torch.tensor([name in self._used for name in self._stored], device=self._mesh.device).int()
        self._mesh.stage.all_reduce_(uses)
        for (name, parameter), count in zip(self._stored.items(), uses.tolist(), strict=True):
            if not count and name in self._had_none:
                parameter.grad = None
        # A backward that did not reduce has left its gradients for the next.
        self._used, self._had_none = {n for n in self._used if self._stored[n].grad is None}, set()
