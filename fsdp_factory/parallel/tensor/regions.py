"""Finding a block's TP regions: colwise layers that feed one rowwise layer, and their local head counts.

Nothing here knows about heads or gates. A rank takes an even shard of the rowwise layer's input, and autograd
says which colwise outputs that shard depends on. That splits a fused QKV by part in any order, replicates KV
heads where GQA's ranks share them, and finds per-head weights such as attention sinks.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from fsdp_factory._base.compat.torch_internals import tensors_in
from fsdp_factory.models.structure import ancestors, contains, output_dim, widths
from ..dry_run.proxy import BATCH, LENGTH, ProxyModel, gradients_by_rank, needed_along, split_by_need
from ..placement import Split, chunk_ranges


@dataclass(frozen=True)
class Region:
    rowwise: str
    """The layer that is split by input. Its outputs are summed over the ranks."""
    colwise: dict[str, Split | None]
    """The layers that feed the row alone, with the outputs that each rank needs, or None for all."""
    per_head: dict[str, Split]
    """Other parameters of which each rank needs a part."""

    @property
    def layers(self) -> list[str]:
        return [*self.colwise, self.rowwise]

    @property
    def module(self) -> str:
        """The innermost module around the layers."""
        return next(
            outer for outer in ancestors(self.rowwise) if all(contains(outer, n) for n in self.colwise)
        )

    def moved(self, source: str, target: str) -> "Region":
        """The same region in another block."""

        def rename(name: str) -> str:
            return target + name.removeprefix(source)

        return Region(
            rename(self.rowwise),
            {rename(name): split for name, split in self.colwise.items()},
            {rename(name): split for name, split in self.per_head.items()},
        )


def find_regions(proxy: ProxyModel, block: str, args: Any, kwargs: Any, degree: int) -> list[Region]:
    """`args` and `kwargs` are those of a call of the block."""
    run_block = functools.partial(proxy.model.get_submodule(block), *args, **kwargs)
    sequences = (t for t in tensors_in((args, kwargs)) if t.is_floating_point() and t.ndim == 3)
    token_counts = {BATCH * LENGTH, *(t.shape[:-1].numel() for t in sequences)}
    inputs, outputs, other_uses = _trace(proxy, run_block, token_counts)
    feeds = {name: _reached([tensor], outputs) for name, tensor in inputs.items()}
    consumers = Counter(source for sources in feeds.values() for source in sources)
    consumers.update(_reached(other_uses, outputs))
    small = {
        f"{block}.{n}": p for n, p in proxy.model.get_submodule(block).named_parameters() if p.requires_grad
    }
    regions: list[Region] = []
    # Last layer first: in a chain of three, as in MLA, the middle one belongs with the last.
    for rowwise in reversed(inputs):
        colwise = {name: outputs[name] for name in feeds[rowwise] if consumers[name] == 1}
        if colwise and not any(rowwise in region.colwise for region in regions):
            regions.append(_region(proxy, rowwise, inputs[rowwise], colwise, small, degree))
    return regions[::-1]


def _trace(
    proxy: ProxyModel, run_block: Callable[[], object], token_counts: set[int]
) -> tuple[dict[str, Tensor], dict[str, Tensor], list[Tensor]]:
    """Each layer's output is a new leaf, so a graph leads from an input back to the nearest layers only."""
    calls: list[tuple[str, Tensor, Tensor]] = []

    def record(name: str, inputs: Tensor) -> Tensor:
        output = proxy.linear(name, inputs.detach()).requires_grad_()
        calls.append((name, inputs.clone(), output))
        return output.clone()

    proxy.on_linear = record  # it stays, for a block that has someone's own checkpointing
    with torch.enable_grad():
        hidden = next(tensors_in(run_block()))  # the rest, such as attention weights, is not passed on
    # A layer that runs twice, or on the tokens that a router picks, is no part of a region.
    counts = Counter(name for name, _, _ in calls)
    regular = [c for c in calls if counts[c[0]] == 1 and c[1].shape[:-1].numel() in token_counts]
    others = [inputs for name, inputs, _ in calls if all(name != call[0] for call in regular)]
    return {name: x for name, x, _ in regular}, {name: y for name, _, y in regular}, [hidden, *others]


def _reached(tensors: list[Tensor], leaves: dict[str, Tensor]) -> list[str]:
    seen: set[Any] = set()
    pending = [tensor.grad_fn for tensor in tensors]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return [name for name, leaf in leaves.items() if get_gradient_edge(leaf).node in seen]


def _region(
    proxy: ProxyModel,
    rowwise: str,
    rowwise_input: Tensor,
    colwise: dict[str, Tensor],
    small: dict[str, Tensor],
    degree: int,
) -> Region:
    sources = colwise | small
    by_rank = gradients_by_rank(rowwise_input, list(sources.values()), degree)
    splits, per_head = {}, {}
    for name, gradients in zip(sources, zip(*by_rank, strict=True), strict=True):
        if name in colwise:
            dim = output_dim(proxy.linears[name]) or 0
            splits[name] = split_by_need([needed_along(gradient, -1) for gradient in gradients], dim)
        elif gradients[0] is not None:
            candidates = (
                split_by_need([needed_along(g, dim) for g in gradients], dim)
                for dim in range(small[name].ndim)
            )
            if split := next(filter(None, candidates), None):
                per_head[name] = split
    return Region(rowwise, splits, per_head)


# The names that modules give them. With another, the dry run fails and TP falls back to all-gathers.
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads")
_GROUPS = ("num_key_value_groups",)
_HEAD_WIDTHS = ("v_head_dim", "head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
_WIDTHS = ("split_size", "embed_dim", "hidden_size", "all_head_size", "inner_dim", "intermediate_size")


@dataclass(frozen=True)
class Heads:
    query: int
    key_value: int

    def allow(self, degree: int) -> bool:
        return self.query % degree == 0 and (self.key_value % degree == 0 or degree % self.key_value == 0)


class LocalConfig:
    """A module's view of the model's config, with this rank's head counts."""

    def __init__(self, config: Any, **local: int) -> None:
        vars(self).update(local, _sharded=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sharded"), name)


def count_heads(model: nn.Module, region: Region) -> Heads | None:
    """None unless the region is attention."""
    owners = _owners(model, region)
    width, _ = widths(model.get_submodule(region.rowwise))
    head_width = _first(owners, _HEAD_WIDTHS)
    query = _first(owners, _HEADS) or (head_width and width // head_width)
    groups = _first(owners, _GROUPS)
    if not query or width % query or query % (groups or 1):
        return None
    return Heads(query, query // groups if groups else _first(owners, _KV_HEADS) or query)


def local_attributes(
    model: nn.Module, region: Region, tp_rank: int, degree: int
) -> Iterator[tuple[Any, str, Any]]:
    """Yields (module, attribute, value). The model must not be sliced yet."""
    width, _ = widths(model.get_submodule(region.rowwise))
    changes = dict.fromkeys(_WIDTHS, (width, len(chunk_ranges(width, degree)[tp_rank])))
    if heads := count_heads(model, region):
        query, key_value = heads.query // degree, max(heads.key_value // degree, 1)
        changes |= dict.fromkeys(_HEADS, (heads.query, query))
        changes |= dict.fromkeys(_KV_HEADS, (heads.key_value, key_value))
        changes |= dict.fromkeys(_GROUPS, (heads.query // heads.key_value, query // key_value))
    for owner in _owners(model, region):
        for name, (full, local) in changes.items():
            if isinstance(vars(owner).get(name), int) and vars(owner)[name] == full:
                yield owner, name, local
        if heads and "config" in vars(owner):
            yield (
                owner,
                "config",
                LocalConfig(owner.config, num_attention_heads=query, num_key_value_heads=key_value),
            )


def _owners(model: nn.Module, region: Region) -> list[nn.Module]:
    return [model.get_submodule(name) for name in dict.fromkeys(next(ancestors(n)) for n in region.layers)]


def _first(owners: list[nn.Module], names: tuple[str, ...]) -> int | None:
    values = (vars(owner).get(name) for name in names for owner in owners)
    return next((value for value in values if isinstance(value, int)), None)
