"""TP's dry run: the proxy runs unsplit, then as each TP rank would. Every layer must get the same input."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base.compat.torch_internals import put
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.layers import widths
from fsdp_factory.models.structure import find_blocks

from ..dry_run.proxy import DirectReads, Shadow, alike
from ..placement import chunks
from ..rng import seeded
from .attributes import local_attributes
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


class _Departure(Exception):
    pass


def find_fault(shadow: Shadow, survey: Survey, regions: Sequence[Region], ways: int) -> Region | None:
    """The first region that a rank would compute wrongly. Gradients then follow, as `mesh.py` explains."""
    return next(filter(None, (_rehearse(shadow, survey, regions, way, ways) for way in range(ways))), None)


def _rehearse(
    shadow: Shadow, survey: Survey, regions: Sequence[Region], way: int, ways: int
) -> Region | None:
    if not regions:
        return None
    region_of = {name: region for region in regions for name in region.layers}
    expected, suspect = iter(survey.calls), regions[0]

    def on_linear(name: str, inputs: Tensor) -> Tensor:
        nonlocal suspect
        call, region = next(expected), region_of.get(name)
        suspect = region or suspect
        fingerprint = call.shares.sum(-1)
        if region and name == region.row:
            width, _ = widths(shadow.linears[name])
            run = chunks(width, ways)[way]
            is_right = inputs.shape[-1] == len(run)
            is_right = is_right and alike(
                shadow.terms(name, inputs, run.start, width).sum(-1), call.shares[..., way]
            )
        else:
            is_right = not inputs.numel() or alike(shadow.terms(name, inputs).sum(-1), fingerprint)
        if name != call.name or not is_right:
            raise _Departure
        output = shadow.expand(name, fingerprint)
        split = region.columns.get(name) if region else None
        return split.take(output, way, -1) if split else output

    with ExitStack() as stack:
        for region in regions:
            stack.enter_context(_as_on_rank(shadow.model, region, way, ways))
        try:
            shadow.run(on_linear, also_in_eval=way == ways - 1)
        except Exception:  # mostly the model's own complaint about a shape
            return suspect
    return None


@contextmanager
def _as_on_rank(model: nn.Module, region: Region, way: int, ways: int) -> Iterator[None]:
    with ExitStack() as stack:
        for module, name, value in list(local_attributes(model, region, way, ways)):
            stack.enter_context(overridden(module, name, value))
        for name, split in region.per_head.items():
            whole = model.get_parameter(name)
            put(model, name, nn.Parameter(split.take(whole.detach(), way, split.dim)))
            stack.callback(put, model, name, whole)
        yield
