"""One run of the shadow, unsplit: what it computes, and which regions its blocks have."""

import functools
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...models.structure import find_blocks
from ..placement import chunks
from ..randomness import seeded
from ..shadow import DirectReads, Shadow
from .regions import Region, find_regions


@dataclass(frozen=True)
class LayerCall:
    name: str
    shares: Tensor
    """The input's fingerprint, as the last dimension: what each way's share of the features adds to it."""


@dataclass
class BlockCall:
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class Survey:
    calls: list[LayerCall] = field(default_factory=list)
    samples: dict[str, BlockCall] = field(default_factory=dict)
    """A call of the first block of each kind."""
    kinds: dict[str, str] = field(default_factory=dict)
    """For each block that ran, the first block of its kind."""
    regions: dict[str, list[Region]] = field(default_factory=dict)
    """Those of the first block of each kind."""
    read_directly: set[str] = field(default_factory=set)
    """Parameters that are used other than by calling their layer."""


def take_survey(shadow: Shadow, ways: int) -> Survey:
    survey, first_of_kind = Survey(), dict[object, str]()

    def on_linear(name: str, inputs: Tensor) -> Tensor:
        terms = shadow.terms(name, inputs)
        shares = [terms[..., run.start : run.stop].sum(-1) for run in chunks(terms.shape[-1], ways)]
        survey.calls.append(call := LayerCall(name, torch.stack(shares, -1)))
        return shadow.expand(name, call.shares.sum(-1))

    def on_block(name: str, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        survey.kinds[name] = first = first_of_kind.setdefault(_kind(block), name)
        survey.samples.setdefault(first, BlockCall(name, args, kwargs))

    with ExitStack() as stack:
        for name in find_blocks(shadow.model):
            block = shadow.model.get_submodule(name)
            stack.enter_context(
                block.register_forward_pre_hook(functools.partial(on_block, name), with_kwargs=True)
            )
        survey.read_directly = stack.enter_context(DirectReads(shadow.model)).names
        modules = list(shadow.model.modules())
        shadow.run(on_linear, also_in_eval=True)
    if modules != list(shadow.model.modules()):
        raise ValueError("it replaces some of its modules as it runs")
    for name, call in survey.samples.items():
        with seeded(0, torch.device("cpu")):
            survey.regions[name] = find_regions(shadow, name, call.args, call.kwargs, ways)
    return survey


def _kind(block: nn.Module) -> object:
    """Blocks that differ in their numbers alone are taken to be alike. The rehearsal runs them all."""
    modules = tuple(
        (name, type(module), *((k, v) for k, v in vars(module).items() if isinstance(v, bool | str | None)))
        for name, module in block.named_modules()
    )
    return modules, tuple(parameter.shape for parameter in block.parameters())
