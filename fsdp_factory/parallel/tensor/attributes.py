"""The counts that a module keeps of its heads and widths, as they are on one rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from fsdp_factory.models.layers import widths
from fsdp_factory.models.structure import ancestors

from ..placement import chunk_ranges
from .regions import Region

# The names that modules give them. A model that uses another fails its rehearsal, and is split the plain way.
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
