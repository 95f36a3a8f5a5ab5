"""TP's dry run: the proxy runs unsplit, then as each TP rank would. Every layer must get the same input."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base.chain import existing_chain, name_of
from fsdp_factory._base.compat.torch_compiler import hooks_of
from fsdp_factory._base.compat.torch_internals import put
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.structure import find_blocks, widths
from ..dry_run.proxy import DirectReads, ProxyModel, alike
from ..dry_run.run import DryRun
from ..placement import chunk_ranges
from ..rng import seeded
from .regions import Region, find_regions, local_attributes


@dataclass(frozen=True)
class LayerCall:
    name: str
    shares: Tensor
    """The input's fingerprint, as the last dimension: what each rank's share of the features adds to it."""


@dataclass
class BlockCall:
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class ProxyTrace:
    """Of runs on text, in train and in eval mode, and then on each of `media`."""

    degree: int
    media: Mapping[str, Mapping[str, Tensor]]
    calls: list[LayerCall] = field(default_factory=list)
    samples: dict[str, BlockCall] = field(default_factory=dict)
    """A call of the first block of each kind."""
    kinds: dict[str, str] = field(default_factory=dict)
    """For each block that ran, the first block of its kind."""
    regions: dict[str, list[Region]] = field(default_factory=dict)
    """Those of the first block of each kind."""
    read_directly: set[str] = field(default_factory=set)
    """Parameters that are used other than by calling their layer."""


def trace_proxy(dry_run: DryRun, degree: int) -> ProxyTrace:
    proxy, trace, first_of_kind = dry_run.proxy, ProxyTrace(degree, dry_run.media), dict[object, str]()

    def on_linear(name: str, inputs: Tensor) -> Tensor:
        terms = proxy.terms(name, inputs)
        shares = [terms[..., run.start : run.stop].sum(-1) for run in chunk_ranges(terms.shape[-1], degree)]
        trace.calls.append(call := LayerCall(name, torch.stack(shares, -1)))
        return proxy.expand(name, call.shares.sum(-1))

    def on_block(name: str, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        trace.kinds[name] = first = first_of_kind.setdefault(_kind(block), name)
        trace.samples.setdefault(first, BlockCall(name, args, kwargs))

    modules = list(proxy.model.modules())
    with DirectReads(proxy.model) as reads:
        with ExitStack() as stack:
            for name in find_blocks(proxy.model):
                hook, block = functools.partial(on_block, name), proxy.model.get_submodule(name)
                stack.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
            proxy.run(on_linear, also_in_eval=True)
        for batch in trace.media.values():
            proxy.run(on_linear, inputs=batch)
    trace.read_directly = reads.names
    if modules != list(proxy.model.modules()):
        raise ValueError("it replaces some of its modules as it runs")
    for name, call in trace.samples.items():
        with seeded(0, torch.device("cpu")):
            trace.regions[name] = find_regions(proxy, name, call.args, call.kwargs, degree)
    return trace


def _kind(block: nn.Module) -> object:
    """Blocks that differ in their numbers alone are taken to be alike. The dry run runs them all."""
    modules = tuple(
        (name, type(module), *((k, v) for k, v in vars(module).items() if isinstance(v, bool | str | None)))
        for name, module in block.named_modules()
    )
    added = tuple(
        (str(existing_chain(m)), *map(name_of, operator.add(*hooks_of(m)))) for m in block.modules()
    )
    return modules, added, tuple(parameter.shape for parameter in block.parameters())


class _LayerMismatch(Exception):
    pass


def find_fault(dry_run: DryRun, trace: ProxyTrace, regions: Sequence[Region]) -> Region | None:
    """The first region that a rank would compute wrongly. The gradients follow, by the rule in `mesh.py`."""
    ranks = range(trace.degree - 1 if dry_run.is_sampled else 0, trace.degree)
    faults = (_check_rank(dry_run.proxy, trace, regions, tp_rank) for tp_rank in ranks)
    question = ("regions", trace.degree, *(tuple(region.layers) for region in regions))
    return dry_run.recall(question, lambda: next(filter(None, faults), None)) if regions else None


def _check_rank(
    proxy: ProxyModel, trace: ProxyTrace, regions: Sequence[Region], tp_rank: int
) -> Region | None:
    region_of = {name: region for region in regions for name in region.layers}
    expected, suspect, degree = iter(trace.calls), regions[0], trace.degree

    def on_linear(name: str, inputs: Tensor) -> Tensor:
        nonlocal suspect
        call, region = next(expected), region_of.get(name)
        suspect = region or suspect
        fingerprint = call.shares.sum(-1)
        if region and name == region.rowwise:
            width, _ = widths(proxy.linears[name])
            run = chunk_ranges(width, degree)[tp_rank]
            is_right = inputs.shape[-1] == len(run)
            is_right = is_right and alike(
                proxy.terms(name, inputs, run.start, width).sum(-1), call.shares[..., tp_rank]
            )
        else:
            is_right = not inputs.numel() or alike(proxy.terms(name, inputs).sum(-1), fingerprint)
        if name != call.name or not is_right:
            raise _LayerMismatch
        output = proxy.expand(name, fingerprint)
        split = region.colwise.get(name) if region else None
        return split.take(output, tp_rank, -1) if split else output

    with ExitStack() as stack:
        for region in regions:
            stack.enter_context(_as_on_rank(proxy.model, region, tp_rank, degree))
        try:
            proxy.run(on_linear, also_in_eval=(is_last := tp_rank == degree - 1))
            for batch in trace.media.values() if is_last else ():
                proxy.run(on_linear, inputs=batch)
        except Exception:  # mostly the model's own complaint about a shape
            return suspect
    return None


@contextmanager
def _as_on_rank(model: nn.Module, region: Region, tp_rank: int, degree: int) -> Iterator[None]:
    with ExitStack() as stack:
        for module, name, value in list(local_attributes(model, region, tp_rank, degree)):
            stack.enter_context(overridden(module, name, value))
        for name, split in region.per_head.items():
            full = model.get_parameter(name)
            put(model, name, nn.Parameter(split.take(full.detach(), tp_rank, split.dim)))
            stack.callback(put, model, name, full)
        yield
