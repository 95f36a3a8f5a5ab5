"""One model's proxy and inputs, and what runs of it have shown, for resolving many plans against it."""

import inspect
import re
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fsdp_factory._base.chain import Forward, chain
from fsdp_factory._base.compat.torch_internals import map_tensors, tensors_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.kept import first_call_only
from fsdp_factory.config.patterns import generalize
from fsdp_factory.models.adapters.wrappers import bare
from fsdp_factory.models.copies import weightless_copy
from fsdp_factory.models.inputs import MEDIA, Media, media_for
from fsdp_factory.models.structure import find_blocks
from ..rng import seeded
from .proxy import ProxyModel

T = TypeVar("T")

_MODALITY = re.compile(
    r"(.*_)?(pixel_values.*|input_(features|values)|images|image_patches|cross_attention_states)"
)


class Memo:
    def __init__(self) -> None:
        self._answers: dict[Hashable, Any] = {}

    def recall(self, question: Hashable, find: Callable[[], T]) -> T:
        """A refusal is an answer too."""
        if question not in self._answers:
            try:
                self._answers[question] = find()
            except PlanError as refusal:
                self._answers[question] = refusal
        if isinstance(answer := self._answers[question], PlanError):
            raise answer
        return answer


class DryRun(Memo):
    """Of a model as it is now, without its adapters. A check leaves the proxy as it found it."""

    def __init__(self, model: PreTrainedModel, is_sampled: bool = False) -> None:
        """`is_sampled` lets one rank's check stand for all, which is enough to plan."""
        super().__init__()
        self.is_sampled = is_sampled
        self._failure: Exception | None = None
        with bare(model):
            try:
                self.model = weightless_copy(model)
            except Exception as error:  # no reason to refuse a plan that needs no check
                self.model, self._failure = model, error
        takes = inspect.signature(model.forward).parameters
        self.modalities = tuple(filter(_MODALITY.fullmatch, takes)) if "input_ids" in takes else ()
        """The arguments that the model takes beside text."""

    def recall(self, question: Hashable, find: Callable[[], T]) -> T:
        return super().recall(question, first_call_only()(find))

    @cached_property
    def proxy(self) -> ProxyModel:
        if self._failure:
            raise self._failure
        try:
            return ProxyModel(self.model)
        except Exception as error:
            self._failure = error
            raise

    @cached_property
    def idle(self) -> frozenset[str]:
        """The modules that text alone does not reach."""
        modules = dict(self.proxy.model.named_modules())
        idle = set(modules)
        with ExitStack() as stack:
            for name, module in modules.items():
                stack.enter_context(module.register_forward_pre_hook(lambda *_, n=name: idle.discard(n)))
            self.proxy.run(self.proxy.linear)
        return frozenset(idle)

    @property
    def media(self) -> dict[str, dict[str, Tensor]]:
        """A batch for each of the `modalities` for which one can be made."""
        return {name: batch for name, (_, batch) in self.conventions.items()}

    @cached_property
    def conventions(self) -> dict[str, tuple[Media, dict[str, Tensor]]]:
        proxy, batches, outputs = self.proxy, {}, dict[Hashable, Any]()

        def once(kind: type, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            if (key := (kind, *(tensor.shape for tensor in tensors_in((args, kwargs))))) not in outputs:
                outputs[key] = forward(*args, **kwargs)
            return map_tensors(Tensor.clone, outputs[key])

        # No pass splits a tower, and all its blocks on a full-size image would take minutes.
        for name in self.idle.intersection(find_blocks(proxy.model)) if self.modalities else ():
            chain(block := proxy.model.get_submodule(name)).wrap("dry_run.once", once, type(block))
        proxy.on_linear = proxy.linear
        for name in filter(MEDIA.__contains__, self.modalities):
            with suppress(Exception), seeded(0, torch.device("cpu")):
                batches[name] = media_for(proxy.model, name, proxy.tokens()[0])
        return batches


@dataclass(frozen=True)
class Modalities:
    inputs: tuple[str, ...] = ()
    """What the model takes beside text."""
    optional: tuple[str, ...] = ()
    """The blocks that do not run on text alone."""
    idle: frozenset[str] | None = frozenset()
    """All such modules. None if the model could not be traced on text alone."""


def may_have_towers(model: PreTrainedModel) -> bool:
    """A second list of blocks may be one, whatever its input is called."""
    takes = inspect.signature(model.forward).parameters
    return "input_ids" in takes and (
        any(map(_MODALITY.fullmatch, takes)) or len(generalize(find_blocks(model))) > 1
    )


def find_modalities(dry_run: DryRun) -> Modalities:
    if not may_have_towers(dry_run.model):
        return Modalities()
    inputs, blocks = dry_run.modalities, find_blocks(dry_run.model)
    try:
        idle = dry_run.idle
    except Exception:
        return Modalities(inputs, idle=None)
    optional = tuple(name for name in blocks if name in idle)
    return Modalities(inputs, optional, idle) if inputs or optional else Modalities()
