"""Planning sequence parallelism: between its sublayers, a block must treat each token by itself.

A sublayer is a child of the block that may look across tokens, such as attention. It gets the full sequence,
and each rank keeps its share of the result.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base.compat.torch_internals import tensors_in, writes_to
from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.reduced_depth import StandIn
from fsdp_factory.models.structure import ancestors, contains, is_callable, is_experts
from ..dry_run.proxy import BATCH, LENGTH, ProxyModel, alike
from ..rng import seeded
from .check import BlockCall, ProxyTrace
from .regions import Region

HIDDEN = "hidden_states"


@dataclass(frozen=True)
class SPSpan:
    """Blocks that hand their output straight to the next. The sequence stays split throughout."""

    blocks: tuple[str, ...]
    sublayers: dict[str, str | None]
    """Each with the row layer whose output it returns as it is: that layer can scatter its sum."""


def hidden_in(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs[HIDDEN]


def with_hidden_in(args: Sequence[Any], kwargs: dict[str, Any], hidden: Tensor) -> tuple[Any, dict[str, Any]]:
    return ((hidden, *args[1:]), kwargs) if args else ((), kwargs | {HIDDEN: hidden})


def hidden_out(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def with_hidden_out(output: Any, hidden: Tensor) -> Any:
    return hidden if isinstance(output, Tensor) else type(output)((hidden, *output[1:]))


def find_spans(
    proxy: ProxyModel, trace: ProxyTrace, regions: Sequence[Region], gathered: Collection[str]
) -> list[SPSpan]:
    sublayers: dict[str, dict[str, str | None]] = {}
    for block, first in trace.kinds.items():
        own = [region for region in regions if contains(block, region.rowwise)]
        names = _sublayers(proxy, block, own)
        try:
            if any(contains(block, n) and not any(contains(m, n) for m in names) for n in gathered):
                raise ValueError("a layer outside its attention and MLP is split")
            if block == first:
                sublayers[block] = _prove_tokenwise(proxy, trace.samples[block], names, own)
        except Exception as error:
            raise _refusal(
                f"{block} does not treat each token by itself between its layers ({error})"
            ) from error
        rows = {region.rowwise for region in own}
        direct = {
            block + n.removeprefix(first): r and block + r.removeprefix(first)
            for n, r in sublayers[first].items()
        }
        sublayers[block] = {name: direct.get(name) if direct.get(name) in rows else None for name in names}
    lists = [tuple(blocks) for _, blocks in groupby(trace.kinds, key=lambda name: next(ancestors(name)))]
    _prove_chained(proxy, lists)
    return [
        SPSpan(blocks, {name: rowwise for b in blocks for name, rowwise in sublayers[b].items()})
        for blocks in lists
    ]


def holds_for(proxy: ProxyModel, spans: Sequence[SPSpan], batch: Mapping[str, Tensor]) -> bool:
    """With an image, a model may add its features between two blocks, as Qwen3-VL does."""
    try:
        _prove_chained(proxy, [span.blocks for span in spans], batch)
    except PlanError:
        return False
    return True


def _sublayers(proxy: ProxyModel, block: str, regions: Sequence[Region]) -> list[str]:
    # A region that spans children, as OPT's MLP does, gathers and scatters at its own layers instead.
    spanning = [name for region in regions if region.module == block for name in region.layers]

    def search(path: str, module: nn.Module) -> list[str]:
        found = []
        for name, child in module.named_children():
            name = f"{path}.{name}"
            if not is_callable(child):
                found += search(name, child)
            elif not any(contains(name, layer) for layer in spanning) and any(
                inner in proxy.linears or is_experts(m)
                for inner, m in child.named_modules(prefix=name)
                if inner != name
            ):
                found.append(name)
        return found

    return search(block, proxy.model.get_submodule(block))


@torch.no_grad()
def _prove_tokenwise(
    proxy: ProxyModel, call: BlockCall, sublayers: list[str], regions: Sequence[Region]
) -> dict[str, str | None]:
    """Runs the block whole, then on part of the sequence with its sublayers replayed, and compares."""
    block, part = proxy.model.get_submodule(call.name), slice(LENGTH // 4, LENGTH // 2 + 1)
    seen: dict[str, tuple[Tensor, list[torch.Size], Any]] = {}
    layer_outputs: dict[str, Tensor] = {}

    def on_linear(name: str, inputs: Tensor) -> Tensor:
        layer_outputs[name] = proxy.linear(name, inputs)
        return layer_outputs[name].clone()

    def others(args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Size]:
        return [tensor.shape for tensor in tensors_in(with_hidden_in(args, kwargs, torch.empty(0)))]

    def record(name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given, output = hidden_in(args, kwargs).clone(), forward(*args, **kwargs)
        if name in seen or {given.shape[:-1], hidden_out(output).shape[:-1]} != {(BATCH, LENGTH)}:
            raise ValueError(f"{name} runs twice, or not on [batch, sequence, features]")
        seen[name] = given, others(args, kwargs), with_hidden_out(output, hidden_out(output).clone())
        return output

    def replay(name: str, _: object, *args: Any, **kwargs: Any) -> Any:
        given, shapes, output = seen[name]
        if not alike(hidden_in(args, kwargs), given[:, part]) or others(args, kwargs) != shapes:
            raise ValueError(f"{name} would get other inputs")
        return with_hidden_out(output, hidden_out(output)[:, part].clone())

    def run(stand_in: Callable[..., Any], hidden: Tensor) -> Tensor:
        with ExitStack() as stack:
            stack.enter_context(seeded(0, torch.device("cpu")))
            stack.enter_context(overridden(proxy, "on_linear", on_linear))
            for name in sublayers:
                sublayer = proxy.model.get_submodule(name)
                stack.enter_context(
                    overridden(sublayer, "forward", functools.partial(stand_in, name, sublayer.forward))
                )
            args, kwargs = with_hidden_in(call.args, call.kwargs, hidden.clone())
            return hidden_out(block(*args, **kwargs))

    hidden = hidden_in(call.args, call.kwargs)
    full = run(record, hidden)
    returned = {
        name: region.rowwise
        for name, (_, _, output) in seen.items()
        for region in regions
        if region.module == name and torch.equal(hidden_out(output), layer_outputs[region.rowwise])
    }
    if not alike(run(replay, hidden[:, part]), full[:, part]):
        raise ValueError("its output would differ")
    return {name: returned.get(name) for name in sublayers}


def _prove_chained(
    proxy: ProxyModel, lists: list[tuple[str, ...]], batch: Mapping[str, Tensor] | None = None
) -> None:
    """Anything that the model does between two blocks would see a share of the sequence."""
    order: list[str] = []
    is_chained: dict[str, bool] = {}
    last_output: list[Any] = [None, 0]

    def before(name: str, _: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        order.append(name)
        is_chained[name] = (
            hidden_in(args, kwargs) is last_output[0] and writes_to(last_output[0]) == last_output[1]
        )

    def after(_: object, args: object, output: Any) -> None:
        last_output[:] = hidden_out(output), writes_to(hidden_out(output))

    with ExitStack() as stack:
        for name in (name for blocks in lists for name in blocks):
            block = proxy.model.get_submodule(name)
            stack.enter_context(
                block.register_forward_pre_hook(functools.partial(before, name), with_kwargs=True)
            )
            stack.enter_context(block.register_forward_hook(after))
        proxy.run(proxy.linear, inputs=batch)
    for blocks in lists:
        members = proxy.model.get_submodule(next(ancestors(blocks[0])))
        all_members = sum(not isinstance(member, StandIn) for member in members)
        if len(blocks) != all_members or any(order.count(name) != 1 for name in blocks):
            raise _refusal(f"the blocks beside {blocks[0]} do not each run once")
        for previous, name in pairwise(blocks):
            if not is_chained[name]:
                raise _refusal(f"the model changes the output of {previous} before {name} gets it")


def _refusal(reason: str) -> PlanError:
    return PlanError(f"sequence_parallel=True cannot be used: {reason}. Set sequence_parallel=False.")
