"""Counting a loss's targets: in the batch, and at torch's loss functions for a head that we do not know."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fsdp_factory._base.chain import existing_chain, without_partials
from fsdp_factory._base.compat.hf_models import LOSS_FUNCTION_SLOT
from fsdp_factory._base.compat.torch_compiler import hooks_of
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.inputs import IGNORE_INDEX
from fsdp_factory.parallel.context.exchange import NO_TOKEN
from fsdp_factory.parallel.context.strategies import TokenSharding
from fsdp_factory.parallel.forward_context import TokenNormalizer
from fsdp_factory.runtime.transfer import to_device, to_host

_OVER_CLASSES = (F.cross_entropy, F.nll_loss)
_OVER_ELEMENTS = (
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.ctc_loss,
)
_SIGNATURES: dict[Any, inspect.Signature] = {
    f: inspect.signature(f) for f in (*_OVER_CLASSES, *_OVER_ELEMENTS)
}


class Targets(NamedTuple):
    """What this rank's head is to predict. Tokens that share a prefix and their label make one target."""

    rows: Tensor
    """For each target, which of this rank's tokens predicts it."""
    labels: Tensor
    counts: Tensor | None
    """How many tokens of the batch have it. None if each has its own."""
    places: Tensor
    """Those tokens, in the flattened batch."""
    target_of_place: Tensor

    @classmethod
    def of(
        cls,
        labels: Tensor,
        sharding: TokenSharding | None,
        device: torch.device,
        ignore_index: int = IGNORE_INDEX,
        merges: bool = True,
    ) -> Self:
        """From the host's labels of the flattened batch, after their shift."""
        rows = sharding.rows() if sharding else torch.arange(len(labels))
        places = ((labels != ignore_index) & (rows != NO_TOKEN)).nonzero().squeeze(1)
        rows, labels, turns, counts = rows[places], labels[places], torch.arange(len(places)), None
        if merges and sharding and sharding.documents.tree and len(places):
            pairs, turns, counts = (rows << 32 | labels).unique(return_inverse=True, return_counts=True)
            rows, labels = pairs >> 32, pairs % 2**32
        moved = to_device(torch.cat([rows, labels, places, turns]), device)
        rows, labels, places, turns = moved.split([len(rows)] * 2 + [len(places)] * 2)
        counts = None if counts is None or len(rows) == len(places) else to_device(counts, device)
        return cls(rows, labels, counts, places, turns)


class GlobalMeans(TorchFunctionMode):
    """While active, a loss function with `reduction="mean"` gives its share of the global mean."""

    def __init__(self, normalizer: TokenNormalizer) -> None:
        super().__init__()
        self._normalizer = normalizer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _SIGNATURES:
            return func(*args, **kwargs)
        call = _SIGNATURES[func].bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        if "target" in given and given["target"].dtype == torch.float32:  # labels are not cast
            given["input"] = given["input"].float()
        if given["reduction"] != "mean":
            return func(**given)
        losses = func(**given | {"reduction": "none"})
        if func is F.ctc_loss:  # its mean is over rows, of each row's mean
            losses = losses / torch.as_tensor(given["target_lengths"], device=losses.device).clamp(min=1)
        has_class_targets = func in _OVER_CLASSES and not given["target"].is_floating_point()
        count = _class_count(given) if has_class_targets else losses.numel()
        return losses.float().sum() * self._normalizer.weight(count)


def _class_count(given: Mapping[str, Any]) -> Tensor:
    target, class_weights = given["target"], given["weight"]
    counted = target != given["ignore_index"]
    return counted.sum() if class_weights is None else (class_weights[target * counted] * counted).sum()


def loss_of(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        loss = output.get("loss")
    else:
        loss = output[0] if isinstance(output, tuple) and output else None
    return loss if isinstance(loss, Tensor) and loss.ndim == 0 else None


def count_candidates(batch: Mapping[str, Any]) -> list[int]:
    """The usual numbers of targets: the labels after a causal shift, all the labels, and the rows."""
    tensors = [value for value in batch.values() if isinstance(value, Tensor) and value.ndim]
    rows = len(tensors[0]) if tensors else 1
    given = batch.get("shift_labels")
    labels = given if given is not None else batch.get("labels")
    if not isinstance(labels, Tensor):
        return [rows] * 3
    counted = to_host(labels) != IGNORE_INDEX
    shifted = counted[..., 1:] if given is None and labels.ndim > 1 else counted
    return [int(shifted.sum()), int(counted.sum()), rows]


def check_labels(batch: Mapping[str, Any], vocabulary_size: int) -> None:
    if isinstance(labels := batch.get("labels"), Tensor):
        labels = to_host(labels)
        stray = labels[(labels != IGNORE_INDEX) & ((labels < 0) | (labels >= vocabulary_size))]
        if len(stray):
            raise PlanError(
                f"labels holds {int(stray[0])}, which is outside the vocabulary of {vocabulary_size}. "
                f"Mark tokens that are no target with {IGNORE_INDEX}."
            )


_MEANT_FOR_THE_LOSS = re.compile(
    "(?!special_tokens_mask).*(weight|mask|advantage|reward|label|target|loss).*"
)


def refuse_unread_weights(batch: Mapping[str, Any], model: Any) -> None:
    """A forward with `**kwargs` takes any key, and would pass over a loss's weights or mask."""
    names = [name for name, value in batch.items() if isinstance(value, Tensor)]
    # Beside positions, the mask says where packed documents end, which the engine reads.
    known = {"labels", "shift_labels", *["attention_mask"] * ("position_ids" in names)}
    for name in filter(_MEANT_FOR_THE_LOSS.fullmatch, names):
        if name not in known and not any(_mentions(code, name) for code in readers(model)):
            raise PlanError(
                f"the batch has {name}, which {type(model).__name__} does not read. Leave it out. To drop "
                f"tokens from the loss, set their labels to {IGNORE_INDEX}; to weigh them, give a loss_fn."
            )


def readers(model: Any) -> Iterator[Any]:
    """The Python functions to which a call's keywords may come."""
    found = [*(vars(cls).get("forward") for cls in type(model).__mro__), vars(model).get(LOSS_FUNCTION_SLOT)]
    for module in model.modules():
        own = existing_chain(module)
        found += (
            type(module).forward,
            vars(module).get("forward"),
            own and own.foreign,
            *hooks_of(module)[0],
        )
    functions = (inspect.unwrap(without_partials(function)) for function in found)
    return (function for function in functions if hasattr(function, "__code__"))


def _mentions(function: Any, name: str) -> bool:
    return name in (*function.__code__.co_varnames, *function.__code__.co_consts)
