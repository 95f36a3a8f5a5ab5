"""From a user's batch to a call of the model that gives `Scores`, and from those to the user's loss."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import TransformersKwargs

from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.inputs import IGNORE_INDEX, ROUTED_EXPERTS, ids_or_embeddings
from fsdp_factory.parallel.context.strategies import TokenSharding
from fsdp_factory.runtime.transfer import to_device, to_host
from .loss.scores import ChunkedSoftmax, Scores, Statistics, TokenLogits
from .loss.targets import Targets, readers

if TYPE_CHECKING:
    from .step import Stepper

Batch = Mapping[str, Any]
LossFunction = Callable[[Scores, Batch], Tensor]

_LIBRARIES = ("fsdp_factory", "peft", "torch", "transformers")
_PASSED_ON = {*TransformersKwargs.__annotations__, "position_ids", "seq_idx", "use_cache", ROUTED_EXPERTS}


@dataclass(frozen=True)
class ScoreRequest:
    """What a caller has asked for."""

    temperature: float = 1.0
    entropy: bool = False
    teacher: "Stepper | None" = None
    records_routes: bool = False
    loss_fn: LossFunction | None = None

    def settings(self) -> dict[str, object]:
        """That all ranks must have alike."""
        given = {"teacher": self.teacher, "loss_fn": self.loss_fn, ROUTED_EXPERTS: self.records_routes}
        return {"temperature": float(self.temperature)} | {name: bool(own) for name, own in given.items()}

    def check(self, model: PreTrainedModel) -> None:
        if not (isinstance(self.temperature, Real) and 0 < self.temperature < math.inf):
            raise PlanError(f"temperature={self.temperature!r} must be a positive number.")
        if not (self.loss_fn is None or callable(self.loss_fn)):
            raise PlanError(f"loss_fn={self.loss_fn!r:.40} must be a function of (scores, batch).")
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise PlanError(
                f"log-probabilities of next tokens need a causal language model, and {type(model).__name__} "
                "is none. Compute your loss from model(**batch).logits."
            )

    def statistics(
        self,
        labels: Tensor,
        teacher: TokenLogits | None,
        chunk_size: int,
        logits: TokenLogits,
        sharding: TokenSharding | None,
    ) -> Tensor:
        """[rows x length, 4], each token's about the next one's label."""
        shifted = F.pad(to_host(labels)[:, 1:], (0, 1), value=IGNORE_INDEX).flatten()
        _require_tokens(logits, len(sharding.own if sharding else shifted))
        # A teacher may tell apart what the model does not, as by its positions.
        targets = Targets.of(shifted, sharding, logits.hidden.device, merges=not teacher)
        if teacher and teacher.vocabulary_size != logits.vocabulary_size:
            raise PlanError(
                f"the teacher has a vocabulary of {teacher.vocabulary_size}, and the model one of "
                f"{logits.vocabulary_size}. If their tokenizer is the same, give both one vocab_size."
            )
        teacher = teacher and teacher.of_tokens(targets.places).split_over(logits.group)
        found = (
            ChunkedSoftmax(self.temperature, self.entropy, teacher, chunk_size)
            .statistics(logits.of_tokens(targets.rows), targets.labels)
            .index_select(0, targets.target_of_place)
        )
        found = found.new_zeros(len(shifted), found.shape[1]).index_copy(0, targets.places, found)
        return sharding.group.all_reduce(found) if sharding else found

    def scores(self, statistics: Tensor, labels: Tensor, num_tokens: int, num_rows: int) -> Scores:
        shifted = F.pad(statistics.unflatten(0, labels.shape)[:, :-1], (0, 0, 1, 0))
        found = Statistics(*(shifted[..., index].clone() for index in range(shifted.shape[-1])))
        mask = to_device(F.pad(to_host(labels)[:, 1:] != IGNORE_INDEX, (1, 0)), statistics.device)
        scores = Scores(found.logprobs, mask, num_tokens, num_rows, found.entropy if self.entropy else None)
        return replace(scores, kl=found.kl, reverse_kl=found.reverse_kl) if self.teacher else scores

    def share(self, scores: Scores, batch: Batch) -> Tensor:
        """The user's loss of one micro-batch."""
        assert self.loss_fn is not None
        device = scores.logprobs.device
        share = self.loss_fn(
            scores, {name: to_device(v, device) if isinstance(v, Tensor) else v for name, v in batch.items()}
        )
        if not isinstance(share, Tensor) or share.ndim:
            found = f"the shape {list(share.shape)}" if isinstance(share, Tensor) else f"{share!r:.40}"
            raise PlanError(
                f"loss_fn must return a scalar tensor, and returned {found}. Sum over this micro-batch's "
                "tokens, and divide by scores.num_tokens."
            )
        if not share.requires_grad and share != 0:
            raise PlanError(
                "loss_fn returned a loss that has no gradient. Compute it from the scores, undetached."
            )
        return share.to(device, torch.float32)


def whole_head(labels: Tensor, logits: TokenLogits, sharding: TokenSharding | None) -> TokenLogits:
    """A teacher's, with all tokens, and with weights that outlast its call."""
    hidden = sharding.join(logits.hidden) if sharding else logits.hidden
    weight, bias = (None if own is None else own.clone() for own in (logits.weight, logits.bias))
    _require_tokens(logits := replace(logits, hidden=hidden, weight=weight, bias=bias), labels.numel())
    return logits


def _require_tokens(logits: TokenLogits, count: int) -> None:
    if len(logits.hidden) != count:
        raise PlanError(
            f"the model gave logits for {len(logits.hidden)} tokens, and there are {count} labels. Leave "
            "logits_to_keep out, and give a label for each token."
        )


def inputs_of(batch: Batch, model: PreTrainedModel) -> dict[str, Any]:
    """What the model takes of a batch. Without labels, each token that follows a real one is scored."""
    if batch.get("shift_labels") is not None:
        raise PlanError("scores go by the positions of labels. Give those in place of shift_labels.")
    tokens = ids_or_embeddings(batch)
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or not tokens.numel():
        raise PlanError("the batch needs input_ids, as a tensor of the shape [rows, length].")
    labels, mask = batch.get("labels"), batch.get("attention_mask")
    if labels is None and tokens.ndim == 2:
        is_real = (
            torch.ones_like(tokens)
            if getattr(mask, "shape", None) != tokens.shape
            else batch["attention_mask"]
        )
        is_real = is_real.to(tokens.device) != 0
        labels = tokens.where(is_real & is_real.roll(1, 1), IGNORE_INDEX)
    if not isinstance(labels, Tensor) or labels.shape != tokens.shape[:2] or labels.is_floating_point():
        raise PlanError(
            f"labels must be a tensor of integers with the tokens' shape, {list(tokens.shape[:2])}."
        )
    taken = _PASSED_ON.union(*map(_names_read, _forwards(model)))
    return {"labels": labels.long()} | {n: own for n, own in batch.items() if n in taken and n != "labels"}


def _forwards(model: PreTrainedModel) -> set[CodeType]:
    """Those of its models, and users' own code. transformers' layers get nothing that these do not name."""
    models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    functions = [vars(cls).get("forward") for own in models for cls in type(own).__mro__]
    functions += [own for own in readers(model) if not str(own.__module__).startswith(_LIBRARIES)]
    return {inspect.unwrap(function).__code__ for function in filter(None, functions)}


@functools.cache
def _names_read(code: CodeType) -> set[str]:
    """Its parameters, and the keys that it may look up in its `kwargs`."""
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {*parameters, *(own for own in code.co_consts if isinstance(own, str))}
