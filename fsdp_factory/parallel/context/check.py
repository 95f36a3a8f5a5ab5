"""CP's dry run: whether a model's tokens meet in its attention and nowhere else.

The proxy runs once as it is, and once on a flattened sequence whose tokens are shuffled and partly repeated.
Every linear layer must then get, for each token, what it got before. Convolutions, recurrences, pooling and
positions that come from the order all fail that, whatever they are called.
"""

import functools
import inspect
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fsdp_factory._base.chain import Forward, by_name, chain
from fsdp_factory._base.compat.hf_models import attention_of
from fsdp_factory._base.compat.torch_internals import tensors_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.copies import restored
from fsdp_factory.models.inputs import signal_shape
from fsdp_factory.models.structure import contains, find_blocks
from ..collectives import Group
from ..dry_run.proxy import BATCH, LENGTH, ProxyModel, alike
from ..dry_run.run import DryRun
from ..forward_context import ForwardContext, entered
from .attention import SpanMask
from .backbone import attention_configs, depends_on_length, find_backbone, is_rotary, prepare_backbone
from .blockwise import Operands, RingStep
from .documents import POSITIONS, Documents, Spans
from .state import Backbone, CallSite, CPState, calling_frame
from .strategies import CPStrategy, Ring

_TOKENS = BATCH * LENGTH
_ORDER = torch.randperm(_TOKENS + 5, generator=torch.Generator().manual_seed(0), device="cpu") % _TOKENS
"""Of a prime length, which no other size in a model is likely to have."""
_TOLERANCE = 1e-4

Batch = dict[str, Tensor]
Fingerprints = dict[str, list[Tensor]]
"""By place in the model and call, numbers for each token."""


def check_varlen(dry_run: DryRun) -> Backbone:
    """Raises a `PlanError` that says, as a clause, why the model's tokens cannot be taken apart."""
    model = dry_run.model
    if model.config.is_encoder_decoder:
        raise PlanError("it is an encoder-decoder model")
    if signal_shape(model) and "input_ids" not in inspect.signature(model.forward).parameters:
        raise PlanError("it reads no text")
    try:
        with restored(dry_run.proxy.model):
            return _check_varlen(_VarlenCheck(dry_run.proxy))
    except PlanError:
        raise
    except Exception as error:
        raise PlanError(f"it could not be traced on input_ids alone ({_described(error)})") from error


def _check_varlen(check: "_VarlenCheck") -> Backbone:
    tokens, ones = check.proxy.tokens(), torch.ones(BATCH, LENGTH, dtype=torch.long)
    mask = ones.clone()
    mask[0, :3] = mask[-1, -2:] = 0
    rows, padded = ({"input_ids": tokens, "attention_mask": m} for m in (ones, mask))
    packed = {name: tensor.view(1, -1) for name, tensor in rows.items()}
    packed[POSITIONS] = torch.arange(LENGTH).repeat(1, BATCH)
    of_rows, of_padded = check.record(rows), check.record(padded)

    backbone = check.find_backbone()
    attentions = map(attention_of, attention_configs(check.proxy.model, backbone))
    backbone = replace(backbone, caps_scores="sdpa" not in attentions)
    prepare_backbone(check.proxy.model, backbone)
    with _Counting(check) as counting, suppress(PlanError):  # a fault will show again, with its first cause
        check.compare(backbone, packed, {})
    sites = frozenset(site for site, layer in counting.sites.items() if layer in check.heads)
    backbone = replace(backbone, counting_sites=sites, heads=frozenset(check.heads.values()))
    check.compare(backbone, packed, of_rows)
    try:
        check.compare(backbone, padded, of_padded)
    except PlanError:
        backbone = replace(backbone, positions_skip_padding=True)
        check.compare(backbone, padded, of_padded)
    return backbone


@dataclass
class _Recording:
    shape: tuple[int, ...]
    is_real: Tensor
    expected: Fingerprints
    seen: Fingerprints = field(default_factory=lambda: defaultdict(list))
    suspect: str | None = None
    """The module in which things first went wrong since the last linear layer."""


class _VarlenCheck:
    """Runs the proxy and watches all its modules."""

    def __init__(self, proxy: ProxyModel) -> None:
        self.proxy = proxy
        self.running: list[str] = []
        self.heads: dict[str, int] = {}
        """By the modules that have called attention."""
        self._has_run: set[str] = set()
        self._rotary_calls: list[tuple[str, dict[str, Any]]] = []
        self._run = _Recording((), torch.empty(0), {})
        for name, module in proxy.model.named_modules():
            if name not in proxy.linears:
                chain(module).wrap("dry_run.watch", self._watch, name, is_rotary(module))

    def record(self, batch: Batch, expected: Fingerprints | None = None) -> Fingerprints:
        self._run = _Recording(
            batch["input_ids"].shape, batch["attention_mask"].flatten().bool(), expected or {}
        )
        self.running.clear()
        self.proxy.run(self._linear, inputs=batch)
        return self._run.seen

    def compare(self, backbone: Backbone, batch: Batch, expected: Fingerprints) -> None:
        rows, length = batch["input_ids"].shape
        documents = Documents.of((rows, length), batch["attention_mask"], batch.get(POSITIONS))
        state = CPState(backbone, _Shuffled(documents, self), attention_configs(self.proxy.model, backbone))
        try:
            with entered(ForwardContext(cp=state)):
                self.record(batch, expected)
        except _TokenMismatch:
            fault = "mixes tokens outside transformers' attention interface, or ignores position_ids"
            raise PlanError(f"{self._named(self._run.suspect or '')} {fault}") from None
        except Exception as error:
            cause = error if isinstance(error, PlanError) else _described(error)
            if SpanMask.__name__ in str(cause):
                cause = "it computes with the attention mask itself"
            place = self._named(self.running[-1] if self.running else "")
            raise PlanError(
                f"{place} does not leave its tokens to transformers' attention interface ({cause})"
            ) from error

    def find_backbone(self) -> Backbone:
        model = self.proxy.model
        blocks = tuple(name for name in find_blocks(model) if name in self._has_run)
        name = find_backbone(model, blocks)
        rotaries = {
            rotary
            for rotary, inputs in list(self._rotary_calls)
            if contains(name, rotary) and depends_on_length(model.get_submodule(rotary), inputs)
        }
        return Backbone(name, blocks, length_dependent=tuple(sorted(rotaries)))

    def _watch(self, name: str, rotates: bool, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self._has_run.add(name)
        if rotates and POSITIONS in (inputs := by_name(forward, args, kwargs)):
            self._rotary_calls.append((name, inputs))
        self._note(f"{name} in", (args, kwargs))
        self.running.append(name)
        output = forward(*args, **kwargs)
        self._note(f"{name} out", output)
        self.running.pop()  # not after an error, whose place this tells
        return output

    def _note(self, place: str, value: object) -> None:
        """Only for naming the culprit: the linear layers decide."""
        hidden = next((tensor for tensor in tensors_in(value) if tensor.is_floating_point()), None)
        if hidden is not None and hidden.ndim == 3 and self.running:
            self._compare(place, self.proxy.terms(place, hidden).sum(-1))

    def _linear(self, name: str, inputs: Tensor) -> Tensor:
        fingerprint = self.proxy.terms(name, inputs).sum(-1)
        if (expected := self._compare(name, fingerprint)) is None:
            raise _TokenMismatch
        if expected is not fingerprint:
            self._run.suspect = None
        # The earlier run's number, so that rounding does not grow from layer to layer.
        return self.proxy.expand(name, expected)

    def _compare(self, place: str, actual: Tensor) -> Tensor | None:
        """Returns what was expected, or None if this is not like it."""
        run = self._run
        if actual.shape[:2] == run.shape or actual.shape[:1] == (_TOKENS,):
            tokens = torch.arange(_TOKENS)
        elif actual.shape[:2] == (1, len(_ORDER)) or actual.shape[:1] == _ORDER.shape:
            tokens = _ORDER
        else:  # not all the tokens, as an expert's are not
            return actual
        run.seen[place].append(by_token := actual.reshape(len(tokens), -1))
        if len(run.seen[place]) > len(run.expected.get(place, ())):
            return actual
        expected, is_real = run.expected[place][len(run.seen[place]) - 1][tokens], run.is_real[tokens]
        if alike(by_token[is_real], expected[is_real], _TOLERANCE):
            return expected.view(actual.shape)
        if run.suspect is None:
            run.suspect = self.running[-1] if self.running else ""
        return None

    def _named(self, name: str) -> str:
        return f"{name or 'its head'} ({type(self.proxy.model.get_submodule(name)).__name__})"


class _TokenMismatch(Exception):
    pass


class _Shuffled(CPStrategy):
    def __init__(self, documents: Documents, check: _VarlenCheck) -> None:
        super().__init__(documents, Group(None), _ORDER.device)
        self._in_order, self._check = Ring(documents, self.group, _ORDER.device), check

    def shard(self, flat: Tensor) -> Tensor:
        return flat[_ORDER]

    def join(self, shard: Tensor) -> Tensor:
        return shard[self._slots]

    def schedule(self, spans: Spans) -> list[RingStep]:
        return self._in_order.schedule(spans)

    def attend(self, operands: Operands, steps: list[RingStep]) -> Tensor:
        self._check.heads[self._check.running[-1]] = operands.query.shape[1]
        ordered = replace(operands, query=self.join(operands.query), key_value=self.join(operands.key_value))
        return self.shard(self._in_order.attend(ordered, steps))

    def _assign(self) -> list[Tensor]:
        return [_ORDER]

    @functools.cached_property
    def _slots(self) -> Tensor:
        return (torch.arange(_TOKENS)[:, None] == _ORDER).byte().argmax(1)


class _Counting(TorchFunctionMode):
    """Finds the layers that count the tokens themselves, the effect of which may show only in long rows."""

    def __init__(self, check: _VarlenCheck) -> None:
        super().__init__()
        self._check = check
        self.sites: dict[CallSite, str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.arange and result.tolist() == list(range(len(_ORDER))) and self._check.running:
            frame = calling_frame()
            if frame.f_globals.get("__package__") != __package__:
                self.sites[frame.f_code, frame.f_lasti] = self._check.running[-1]
        return result


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
