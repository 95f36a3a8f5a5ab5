"""CP's dry run: where a model's tokens meet, and whether each such place is served.

The proxy runs once as it is, and once on a flattened sequence whose tokens are shuffled and partly repeated.
Every linear layer must then get, for each token, what it got before. Convolutions, recurrences, pooling and
positions that come from the order all fail that, whatever they are called, unless they go through our
attention or scans. A kind of layer that fails is then given whole documents, and the run is repeated.
"""

import functools
import inspect
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsdp_factory._base.chain import Forward, by_name, chain
from fsdp_factory._base.compat.hf_models import attention_of
from fsdp_factory._base.compat.torch_internals import tensors_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.copies import restored
from fsdp_factory.models.inputs import signal_shape
from fsdp_factory.models.structure import ancestors, contains, enclosing, find_blocks, input_embeddings
from ..collectives import Group
from ..dry_run.proxy import BATCH, LENGTH, ProxyModel, alike
from ..dry_run.run import DryRun
from ..forward_context import ForwardContext, current_context, entered
from .attention import SpanMask
from .backbone import attention_configs, depends_on_length, find_backbone, is_rotary, prepare_backbone
from .blockwise import Operands, RingStep
from .documents import POSITIONS, Documents, Spans
from .mixers import Arguments, Mixer, Mixers, arguments_of
from .scans import files_with_scans
from .state import Backbone, CallSite, CPState, Scans, calling_frame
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
    counts_outside = False
    while True:
        prepare_backbone(check.proxy.model, backbone)
        try:
            counted = check.with_counting_sites(backbone, packed, counts_outside)
            check.compare(counted, packed, of_rows)
            try:
                return check.compare(counted, padded, of_padded)
            except _Fault as fault:
                with suppress(_Fault):
                    return check.compare(replace(counted, positions_skip_padding=True), padded, of_padded)
                raise fault from None
        except _Fault as fault:
            check.note_arguments(backbone, padded | {POSITIONS: torch.arange(LENGTH).repeat(BATCH, 1)})
            if with_more := check.with_mixer(backbone, fault.module):
                backbone = with_more
            elif not (counts_outside or enclosing(fault.module, backbone.blocks)):
                counts_outside = True
            else:
                raise PlanError(fault.cause) from fault.__cause__


class _Fault(Exception):
    def __init__(self, module: str, cause: str) -> None:
        self.module, self.cause = module, cause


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
        self._has_run: dict[str, None] = {}
        self._outputs: dict[str, int | None] = {}
        self._arguments: dict[str, Arguments] | None = None
        self._candidates: dict[str, Mixer] = {}
        """The blocks' children, any of which could be given whole documents."""
        self._state: CPState | None = None
        self._scanning: dict[str, None] = {}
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

    def note_arguments(self, backbone: Backbone, batch: Batch) -> None:
        if self._candidates:
            return
        self._arguments = noted = dict[str, Arguments]()
        with suppress(Exception):  # of a model that takes no position_ids, which the comparison will report
            self.record(batch)
        self._arguments = None
        for name, arguments in noted.items():
            block = enclosing(name, backbone.blocks)
            if block and enclosing(name, noted) == block:
                self._candidates[name] = Mixer.of(block, arguments, noted[block], (BATCH, LENGTH))

    def with_counting_sites(self, backbone: Backbone, batch: Batch, also_outside: bool) -> Backbone:
        """Those in attention and in embeddings of positions, and if asked, all outside the blocks."""
        self.heads.clear()
        with _Counting(self) as counting, suppress(_Fault):  # it will show again, with its first cause
            self.compare(backbone, batch, {})
        sites = (
            site
            for site, name in counting.sites.items()
            if name in self.heads
            or isinstance(self.proxy.model.get_submodule(name), nn.Embedding)
            or (also_outside and contains(backbone.name, name) and not enclosing(f"{name}.", backbone.blocks))
        )
        return replace(backbone, counting_sites=frozenset(sites))

    def with_mixer(self, backbone: Backbone, culprit: str) -> Backbone | None:
        """Goes by class, since one layer of a kind may mix too little to show."""
        model, known = self.proxy.model, backbone.mixers.modules if backbone.mixers else {}
        if not (name := enclosing(f"{culprit}.", self._candidates)) or name in known:
            return None
        kind = type(model.get_submodule(name))
        alike = {n: own for n, own in self._candidates.items() if type(model.get_submodule(n)) is kind}
        embedding = next((n for n, own in model.named_modules() if own is input_embeddings(model)), None)
        before = takewhile(backbone.blocks[-1].__ne__, self._has_run)
        outside = (n for n in before if not enclosing(f"{n}.", backbone.blocks))
        prologue = {n for n in outside if contains(backbone.name, n)} - {backbone.name, embedding}
        # The planner's model has stand-ins of its own among its blocks.
        lists = {next(ancestors(block)) for block in backbone.blocks}
        outputs = {n: count for n, count in self._outputs.items() if n and next(ancestors(n)) in lists}
        return replace(backbone, mixers=Mixers({**known, **alike}, outputs, embedding, frozenset(prologue)))

    def compare(self, backbone: Backbone, batch: Batch, expected: Fingerprints) -> Backbone:
        """Returns it with what this run has shown."""
        rows, length = batch["input_ids"].shape
        documents = Documents.of((rows, length), batch["attention_mask"], batch.get(POSITIONS))
        state = CPState(backbone, _Shuffled(documents, self), attention_configs(self.proxy.model, backbone))
        self._scanning.clear()
        try:
            with entered(ForwardContext(cp=state)), overridden(self, "_state", state):
                self.record(batch, expected)
        except _TokenMismatch:
            fault = "mixes tokens outside transformers' attention interface, or ignores position_ids"
            raise _Fault(name := self._run.suspect or "", f"{self._named(name)} {fault}") from None
        except Exception as error:
            cause = error if isinstance(error, PlanError) else _described(error)
            if SpanMask.__name__ in str(cause):
                cause = "it computes with the attention mask itself"
            name = self.running[-1] if self.running else ""
            fault = "does not leave its tokens to transformers' attention interface"
            raise _Fault(
                name,
                f"{self._named(name)} {fault} ({cause})",
            ) from error
        scans = backbone.scans and replace(
            backbone.scans, modules=(*self._scanning,), calls=state.scanner.calls.total()
        )
        return replace(
            backbone, heads=frozenset(self.heads.values()), scans=scans if self._scanning else None
        )

    def find_backbone(self) -> Backbone:
        model = self.proxy.model
        blocks = tuple(name for name in find_blocks(model) if name in self._has_run)
        name = find_backbone(model, blocks)
        rotaries = {
            rotary
            for rotary, inputs in list(self._rotary_calls)
            if contains(name, rotary) and depends_on_length(model.get_submodule(rotary), inputs)
        }
        scans = Scans(files) if (files := files_with_scans(model.get_submodule(name))) else None
        return Backbone(name, blocks, length_dependent=tuple(sorted(rotaries)), scans=scans)

    def _watch(self, name: str, rotates: bool, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self._has_run.setdefault(name)
        if rotates and POSITIONS in (inputs := by_name(forward, args, kwargs)):
            self._rotary_calls.append((name, inputs))
        if self._arguments is not None:
            self._arguments.setdefault(name, arguments_of(args, kwargs))
        self._note(f"{name} in", (args, kwargs))
        self.running.append(name)
        scans = self._state and self._state.scanner.calls.total()
        output = forward(*args, **kwargs)
        if (
            self._state
            and self._state.scanner.calls.total() != scans
            and not any(contains(name, n) for n in self._scanning)
        ):
            self._scanning[name] = None
        self._outputs.setdefault(name, len(output) if isinstance(output, tuple | list) else None)
        self._note(f"{name} out", output)
        self.running.pop()  # not after an error, whose place this tells
        return output

    def _note(self, place: str, value: object) -> None:
        """Only for naming the culprit: the linear layers decide."""
        hidden = next((tensor for tensor in tensors_in(value) if tensor.is_floating_point()), None)
        if hidden is not None and hidden.ndim == 3 and self.running:
            self._compare(place, self.proxy.terms(place, hidden).sum(-1))

    def _linear(self, name: str, inputs: Tensor) -> Tensor:
        self._has_run.setdefault(name)
        fingerprint = self.proxy.terms(name, inputs).sum(-1)
        if (expected := self._compare(name, fingerprint)) is None:
            raise _TokenMismatch
        if expected is not fingerprint:
            self._run.suspect = None
        # The earlier run's number, so that rounding does not grow from layer to layer.
        return self.proxy.expand(name, expected)

    def _compare(self, place: str, actual: Tensor) -> Tensor | None:
        """Returns what was expected, or None if this is not like it."""
        run, mixers = self._run, self._state and self._state.backbone.mixers
        if mixers and not current_context().cp and mixers.modules.keys().isdisjoint(self.running):
            return actual  # with stand-ins for the blocks
        if actual.shape[:2] in (run.shape, (BATCH, LENGTH)) or actual.shape[:1] == (_TOKENS,):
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
