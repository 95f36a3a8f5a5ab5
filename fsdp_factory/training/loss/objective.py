"""Making the model's `.loss` the loss of the global batch."""

import functools
import importlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from fsdp_factory._base.chain import Forward, by_name, chain
from fsdp_factory._base.compat.hf_models import LOSS_FUNCTION_SLOT, has_stock_causal_loss
from fsdp_factory._base.compat.torch_autograd import without_users_hooks
from fsdp_factory._base.compat.trainers import FUSED_HEAD, TRL_BALANCE_MODULE
from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.head import DeferredLogits, defer_logits
from fsdp_factory.models.inputs import IGNORE_INDEX
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.context.strategies import TokenSharding
from fsdp_factory.parallel.forward_context import (
    ForwardContext,
    LossState,
    TokenNormalizer,
    current_context,
    entered,
)
from fsdp_factory.parallel.layout import Layout
from fsdp_factory.parallel.mesh import Mesh
from fsdp_factory.runtime.transfer import to_device, to_host
from . import balance
from .additivity import ITEMS, Additivity
from .chunked import chunked_cross_entropy
from .scores import TokenLogits
from .targets import GlobalMeans, Targets, check_labels, loss_of, refuse_unread_weights


@dataclass
class ScoredOutput(ModelOutput):
    """What a call with a `LossState.score` returns. FSDP's backward starts from it."""

    loss: Tensor
    """The model's auxiliary terms."""
    scored: Any = None


class Objective:
    """Wraps the model's forward. The model's own code still puts its loss together from the terms."""

    def __init__(self, model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
        self._model, self._mesh = model, mesh
        self.chunk_size, self._output_layer = layout.config.chunk_loss_size, layout.head.output_layer
        self._vocabulary_group = mesh.tp if self._output_layer in layout.tensor.gathered else Group(None)
        self._balance_module = balance.find_balance_loss(model)
        self._full_head = FullHead(model, layout, mesh)
        self.usual_count = 0 if model.can_generate() and not model.config.is_encoder_decoder else 1
        """Which of `count_candidates` this kind of model most likely divides by."""
        self.row_weight = 1.0
        """By which a trainer is about to multiply this rank's loss. With 0 its rows do not count."""
        self.additivity = Additivity(model, layout, mesh, self.usual_count, bool(self._balance_module))
        chain(model).wrap("loss", self._run)
        if self._output_layer:
            defer_logits(model.get_submodule(self._output_layer), lambda: current_context().loss)

    def admit(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        refuse_unread_weights(batch, self._model)
        if self._output_layer:
            check_labels(batch, self._model.get_submodule(self._output_layer).out_features)
        return batch

    def lean(
        self,
        normalizer: TokenNormalizer | None,
        backward_scale: float,
        score: Callable[..., Any] | None = None,
    ) -> AbstractContextManager[None]:
        """Around one micro-batch's call, whose logits then stay uncomputed."""
        return entered(ForwardContext(LossState(self._model, normalizer, backward_scale, score)))

    def _run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if lean := current_context().loss:
            if (state := current_context().cp) and self._output_layer and has_stock_causal_loss(self._model):
                state.gathers_output = bool(current_context().hooked)
            if lean.normalizer:
                return self._local(lean.normalizer, forward, args, kwargs)
        ranks, weight, is_padding = self._mesh.dp_size, self.row_weight or 1.0, not self.row_weight
        if (items := kwargs.get(ITEMS)) is not None:
            # A trainer multiplies by the number of ranks itself. A head that divides by the count on its
            # own arrives at the same convention as the normalized terms when it is given an even share.
            total = to_device(torch.as_tensor(items), self._mesh.device).float().reshape(()) / weight
            normalizer = TokenNormalizer(self._mesh, lambda _: total)
            output = self._local(normalizer, forward, args, kwargs | {ITEMS: total / ranks})
            loss = loss_of(output)
            return output if loss is None else _with_loss(output, loss / (ranks * weight))
        output = self._local(TokenNormalizer(self._mesh, is_padding=is_padding), forward, args, kwargs)
        if (loss := loss_of(output)) is None:
            return output
        # The value of the global loss, with the gradient of the local one.
        value = self._mesh.sum_over_data_ranks(loss.float() * (not is_padding)) / ranks
        return _with_loss(output, value + (loss - loss.detach()) / weight)

    def _local(self, normalizer: TokenNormalizer, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        model = self._model
        is_stock, inputs = has_stock_causal_loss(model), by_name(forward, args, kwargs)
        terms = self.additivity.for_terms(normalizer, inputs)
        score, left_out = getattr(current_context().loss, "score", None), list[bool]()

        def causal_loss(*args: Any, **kwargs: Any) -> Tensor:
            left_out.append(is_scored := bool(score) and not left_out)
            return self._causal_loss(terms, is_scored, *args, **kwargs)

        with ExitStack() as stack:
            if is_stock:
                stack.enter_context(overridden(model, LOSS_FUNCTION_SLOT, causal_loss))
            if not (is_stock and self._output_layer):
                stack.enter_context(GlobalMeans(terms))
            balance_module = self._balance_module
            if kwargs.get(FUSED_HEAD):
                stack.enter_context(overridden(model, "get_output_embeddings", self._full_head))
                balance_module = importlib.import_module(TRL_BALANCE_MODULE)
            if balance_module:
                over_ranks: Forward = functools.partial(
                    balance.global_balance_loss, mesh=self._mesh, counts=self.row_weight > 0
                )
                over_ranks = _no_loss if normalizer.is_trial else over_ranks
                stack.enter_context(overridden(balance_module, balance.FUNCTION_NAME, over_ranks))
            output = forward(*args, **kwargs)
        if score and not left_out:
            return self._scored(score, output, self._without_own_loss(output))
        if (loss := loss_of(output)) is not None and normalizer.parts > 1:
            if not balance_module:
                self._refuse_unpooled_balance(output)
            output = _with_loss(
                output, self.additivity.as_part(loss, normalizer, inputs, not self.row_weight)
            )
        return self._scored(score, output, loss_of(output)) if score else output

    def _scored(self, score: Callable[..., Any], output: Any, loss: Any) -> ScoredOutput:
        logits = output["logits"] if isinstance(output, Mapping) else output[1]
        return ScoredOutput(
            loss, score(TokenLogits.of(logits, self._vocabulary_group), _sharding_of_logits())
        )

    def _without_own_loss(self, output: Any) -> Tensor:
        if torch.is_grad_enabled() and isinstance(getattr(output, "aux_loss", None), Tensor):
            raise PlanError(
                f"{type(self._model).__name__} computes its cross-entropy itself, so its router loss cannot "
                "be added to a loss_fn's. Set config_overrides={'output_router_logits': False}."
            )
        return torch.zeros((), device=self._mesh.device)

    def _causal_loss(
        self,
        normalizer: TokenNormalizer,
        is_left_out: bool,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: object = None,
        ignore_index: int = IGNORE_INDEX,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """Stands in for transformers' `ForCausalLMLoss`."""
        targets = to_host(labels if shift_labels is None else shift_labels)
        if shift_labels is None:
            targets = F.pad(targets[..., 1:], (0, 1), value=ignore_index)
        targets = targets.reshape(-1)
        weight = normalizer.weight((targets != ignore_index).sum())
        if is_left_out:
            return torch.zeros((), device=logits.device)
        sharding = _sharding_of_logits()
        group, count = (
            (sharding.group, len(sharding.documents))
            if sharding
            else (Group(None), logits.shape[:-1].numel())
        )
        if len(targets) != count or (sharding and len(sharding.own) != logits.shape[:-1].numel()):
            raise PlanError(
                f"{len(targets)} labels do not fit the logits of {count} tokens. Give one for each."
            )
        lean = current_context().loss
        if lean and isinstance(logits, DeferredLogits) and logits.computed is None:
            own = Targets.of(targets, sharding, logits.device, ignore_index)
            expected = weight * lean.backward_scale * group.size
            total = chunked_cross_entropy(logits, own, self.chunk_size, expected, self._vocabulary_group)
        else:
            flat, targets = logits.float().reshape(-1, vocab_size), to_device(targets, logits.device)
            if sharding:
                own = Targets.of(to_host(targets), sharding, logits.device, ignore_index, merges=False)
                flat, targets = flat[own.rows], own.labels
            total = F.cross_entropy(flat, targets, ignore_index=ignore_index, reduction="sum")
        return weight * group.all_reduce(total)

    def _refuse_unpooled_balance(self, output: Any) -> None:
        has_balance_loss = isinstance(getattr(output, "aux_loss", None), Tensor)
        if has_balance_loss and self._mesh.dp_size > 1:
            raise PlanError(
                f"{type(self._model).__name__} has a router loss of its own kind, which cannot be reduced "
                "over ranks. Set config_overrides={'output_router_logits': False}."
            )


def _sharding_of_logits() -> TokenSharding | None:
    state = current_context().cp
    return state.sharding if state and not state.gathers_output else None


def _no_loss(*_: Any, **__: Any) -> Tensor:
    return torch.zeros(())


def _with_loss(output: Any, loss: Tensor) -> Any:
    if isinstance(output, tuple):
        return (loss, *output[1:])
    output["loss"] = loss
    return output


class FullHead:
    """Stands in for `get_output_embeddings` during a pass. Gradients find their way back to the shards."""

    def __init__(self, model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
        self._layer: Any = model.get_output_embeddings()
        self._layout, self._group = layout, mesh.tp
        self._name = next((name for name, module in model.named_modules() if module is self._layer), None)

    def __call__(self) -> nn.Module:
        return self.of(self.tensors(outlast=False))

    def tensors(self, outlast: bool = True) -> dict[str, Tensor]:
        """Those that are to `outlast` the pass, or the layer's own call, are copies."""
        layer, outlast = self._layer, outlast or self._name in self._layout.units

        def read() -> dict[str, Tensor]:
            found = {name: own for name in ("weight", "bias") if (own := getattr(layer, name)) is not None}
            return {name: own.clone() if outlast else own for name, own in found.items()}

        # Only a call of the layer gathers it, and has its gradients reduced.
        with overridden(layer, "forward", read), without_users_hooks(layer):
            tensors = layer()
        if isinstance(tensors["weight"], DTensor):
            raise PlanError(f"TRL reads {self._name} directly. In fsdp_modules, name nothing around it.")
        return {name: self._full(tensor) for name, tensor in tensors.items()}

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> nn.Module:
        vars(head := nn.Module()).update({"bias": None, **tensors})
        return head

    def _full(self, tensor: Tensor) -> Tensor:
        is_split = self._name in self._layout.tensor.gathered
        return self._group.all_gather(tensor, 0, self._layer.out_features) if is_split else tensor
