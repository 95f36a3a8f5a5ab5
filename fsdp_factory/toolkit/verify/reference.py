"""Plain transformers in one process, on the global batch, and how far tensors are from its own."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.adapters.wrappers import inner_model
from fsdp_factory.models.inputs import IGNORE_INDEX
from fsdp_factory.models.structure import is_batch_norm
from .batches import Batch, Round

Errors = dict[str, float]
Expected = Mapping[str, Tensor | None]

_FLOOR = 1e-2
"""Of the largest gradient. One that is zero in theory, as a key bias's is, holds only others' rounding."""
_ULPS = 4 * torch.finfo(torch.float32).eps


def value_errors(actual: Callable[[str], Tensor | None], expected: Expected) -> Errors:
    return {name: relative_error(actual(name), wanted) for name, wanted in expected.items()}


def gradient_errors(actual: Callable[[str], Tensor | None], expected: Expected) -> Errors:
    floor = _FLOOR * max(map(largest, expected.values()))
    return {name: relative_error(actual(name), wanted, floor) for name, wanted in expected.items()}


def step_errors(actual: Callable[[str], Tensor | None], expected: Expected, moves: Errors) -> Errors:
    """Relative to how far the step moved each weight, beyond what storing the result rounds away."""
    floor, errors = _FLOOR * max(moves.values()), {}
    for name, wanted in expected.items():
        distance = _distance(actual(name), wanted) - _ULPS * largest(wanted)
        errors[name] = max(distance, 0) / max(moves.get(name, largest(wanted)), floor)
    return errors


def relative_error(actual: Tensor | None, expected: Tensor | None, floor: float = 0.0) -> float:
    distance = _distance(actual, expected)
    return distance and distance / (max(largest(expected), floor) or 1.0)


def largest(tensor: Tensor | None) -> float:
    if tensor is None or not tensor.numel():
        return 0.0
    return float(tensor.detach().float().nan_to_num(math.inf, 0, 0).abs().max())


def _distance(actual: Tensor | None, expected: Tensor | None) -> float:
    """No gradient is a gradient of zero."""
    if actual is None or expected is None:
        return largest(expected if actual is None else actual)
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.detach().cpu(), expected.detach()
    if torch.equal(actual, expected):
        return 0.0
    difference = (actual.float() - expected.float()).where(actual != expected, 0)
    return float(difference.nan_to_num(math.inf, math.inf, math.inf).abs().max())


_LARGEST_MOVE = 0.1
_TRIED, _OTHER_OUTPUTS = 8, 1e-2


class Reference:
    def __init__(self, outer: Any) -> None:
        self.outer, self.model = outer.train(), inner_model(outer)
        self.couples_rows = any(map(is_batch_norm, self.model.modules()))

    def state(self) -> dict[str, Tensor]:
        return {n: t.detach() for n, t in (*self.model.named_parameters(), *self.model.named_buffers())}

    def gradients(self) -> dict[str, Tensor | None]:
        return {name: parameter.grad for name, parameter in self.model.named_parameters()}

    @torch.no_grad()
    def is_repeatable(self, batch: Batch) -> bool:
        before = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        losses = [self.loss_of(batch).loss for _ in range(2)]
        for name, buffer in self.model.named_buffers():
            if buffer.shape == before[name].shape:
                buffer.copy_(before[name])
        return torch.equal(*losses)

    def loss_of(self, batch: Batch) -> Any:
        try:
            output = self.outer(**batch)
        except Exception as error:
            raise PlanError(
                f"plain transformers cannot run {type(self.model).__name__} on a batch with "
                f"{', '.join(batch)} ({type(error).__name__}: {error}). Give a make_batch that suits it."
            ) from error
        if not isinstance(getattr(output, "loss", None), Tensor):
            raise PlanError(f"the model gave no loss for a batch with {', '.join(batch)}.")
        return output

    def backward(self, step: Round) -> Tensor:
        """Returns the loss."""
        self.model.zero_grad()
        turns = [_joined(same_turn) for same_turn in zip(*step.batches, strict=True)]
        prepare = functools.partial(one_document_a_row, self.model) if step.is_packed else dict
        if self.couples_rows:
            # Batch statistics are those of one micro-batch of all ranks.
            loss = torch.stack([self.loss_of(prepare(turn)).loss for turn in turns]).mean()
        else:
            output = self.loss_of(prepare(_joined(turns)))
            loss, balance = output.loss, getattr(output, "aux_loss", None)
            if len(turns) > 1 and isinstance(balance, Tensor) and balance.requires_grad:
                # So are a router's, and its balance loss is averaged over the micro-batches.
                (weight,) = torch.autograd.grad(loss, balance, retain_graph=True, materialize_grads=True)
                by_turn = torch.stack([self.loss_of(prepare(turn)).aux_loss for turn in turns])
                loss = loss + weight * (by_turn.mean() - balance)
        if loss.requires_grad:  # not on text, if only a tower trains
            loss.backward()
        return loss.detach()

    def sensitivities(self, step: Round) -> Iterator[float]:
        """How far the gradients just found move when each weight is rounded another way, for a few ways.

        They come in opposite pairs, so that one of each pushes an input that lies at a ReLU's kink over it.
        """
        for seed, sign in itertools.product(range(2), (torch.inf, -torch.inf)):
            twin, generator = Reference(copy.deepcopy(self.outer)), torch.Generator().manual_seed(seed)
            twin.outer.train(self.outer.training)
            for weight in (p.detach() for p in twin.model.parameters() if p.is_floating_point()):
                up = torch.rand(weight.shape, generator=generator) < 0.5
                weight.copy_(weight.nextafter(torch.where(up, sign, -sign)))
            twin.backward(step)
            yield max(gradient_errors(twin.gradients().get, self.gradients()).values())

    def norm(self) -> Tensor:
        """In float64: over a large embedding, a sum in fp32 is off by more than the ranks may be."""
        norms = [grad.double().norm() for grad in self.gradients().values() if grad is not None]
        return torch.stack(norms or [torch.zeros(())]).norm().float()

    @torch.no_grad()
    def clip_and_step(self) -> tuple[float, Errors]:
        """Halves the gradient and takes a step of SGD. Returns its rate, and how far each weight moved."""
        sizes = {name: largest(grad) / 2 for name, grad in self.gradients().items()}
        if not any(sizes.values()):
            raise PlanError(
                "these batches give no trainable weight a gradient. Give make_batch, or freeze less."
            )
        rate, norm = _LARGEST_MOVE / max(sizes.values()), float(self.norm())
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=rate * norm / 2 / (norm + 1e-6))
        self.model.zero_grad()
        return rate, {name: size * rate for name, size in sizes.items()}


def one_document_a_row(model: nn.Module, packed: Batch) -> Batch:
    """Padded on the right, unless that changes the model's outputs, as it does where it assumes the left."""
    is_real = packed["attention_mask"].bool()
    starts = (packed["position_ids"][is_real] == 0).nonzero().squeeze(1)[1:]
    pad_token = next(iter(packed["input_ids"][~is_real].tolist()), 0)
    padding = {"input_ids": pad_token, "attention_mask": 0, "labels": IGNORE_INDEX}
    flat = {name: packed[name][is_real] for name in padding}
    flat["labels"][packed["position_ids"][is_real] == 0] = IGNORE_INDEX
    side = "right" if _ignores_right_padding(model, flat["input_ids"][:_TRIED]) else "left"
    return {
        name: pad_sequence(list(flat[name].tensor_split(starts)), True, value, side)
        for name, value in padding.items()
    }


@torch.no_grad()
def _ignores_right_padding(model: nn.Module, tokens: Tensor) -> bool:
    if any(map(is_batch_norm, model.modules())):
        return True
    count = len(tokens) // 2
    is_real = (torch.arange(len(tokens)) < count).long()
    padded = model(input_ids=tokens[None], attention_mask=is_real[None]).logits[:, :count]
    alone = model(input_ids=tokens[None, :count], attention_mask=is_real[None, :count]).logits
    return relative_error(padded, alone) < _OTHER_OUTPUTS


def _joined(batches: Sequence[Batch]) -> Batch:
    """Some batches may lack what others have, such as images."""
    names = dict.fromkeys(name for batch in batches for name in batch)
    try:
        return {name: torch.cat([batch[name] for batch in batches if name in batch]) for name in names}
    except (RuntimeError, TypeError) as error:
        raise PlanError(
            f"make_batch must give tensors that differ only in their first size: {error}"
        ) from None
