"""The dry run for shared prefixes: on what a token's result depends, beside the tokens up to it."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsdp_factory._base.chain import Forward, by_name, chain
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.copies import restored
from ..dry_run.proxy import BATCH, LENGTH, ProxyModel, alike
from ..dry_run.run import DryRun
from .backbone import is_rotary
from .check import check_varlen
from .documents import POSITIONS
from .state import Backbone

_PADDING, _FAR = 3, 2**20


@dataclass(frozen=True)
class PrefixRules:
    backbone: Backbone
    reads_padding: bool
    """Whether the padding before a row's text changes its result, whatever its positions are."""
    has_relative_positions: bool
    """Whether adding a number to all of a row's positions changes nothing, as with RoPE."""
    assumes_left_padding: bool = False
    """Whether padding after a row's text changes its result. Such a row may not even be causal."""


def check_prefixes(dry_run: DryRun) -> PrefixRules:
    """Raises a `PlanError` that says, as a clause, why the model's rows cannot share tokens."""
    backbone, proxy = dry_run.recall("varlen", lambda: check_varlen(dry_run)), dry_run.proxy
    tokens, places = proxy.tokens(), torch.arange(LENGTH).expand(BATCH, -1)
    rows = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    for shared in (LENGTH // 2 - 1, LENGTH - 2):
        other_ends = rows | {"input_ids": tokens.where(places < shared, tokens.flip(0))}
        if name := _first_difference(proxy, rows, other_ends, places < shared):
            raise PlanError(f"it is not causal: what {name} gets for a token depends on later ones")

    right = {"input_ids": tokens, "attention_mask": (places < LENGTH - _PADDING).long(), POSITIONS: places}
    # A few tokens cannot show what a layer of unknown kind, or one that counts them, does with many.
    if backbone.mixers or backbone.counting_sites:
        padded = rows | {"attention_mask": right["attention_mask"]}
        reads_end = _first_difference(proxy, rows, padded, places < LENGTH - _PADDING)
        return PrefixRules(backbone, True, False, bool(reads_end))
    left = {name: own.roll(_PADDING, 1) for name, own in right.items()}
    reads_padding = backbone.scans and _first_difference(proxy, right, left, places >= _PADDING, _PADDING)
    is_relative = not backbone.length_dependent and _has_relative_positions(proxy, rows | {POSITIONS: places})
    return PrefixRules(backbone, bool(reads_padding), is_relative)


def _has_relative_positions(proxy: ProxyModel, rows: Mapping[str, Tensor]) -> bool:
    """Rotary embeddings, which would round far positions, get a small shift. All else gets a large one."""

    def near(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        inputs = by_name(forward, args, kwargs)
        return forward(**inputs | {POSITIONS: inputs[POSITIONS] % _FAR})

    with restored(proxy.model), suppress(Exception):  # as from a table of positions
        for rotary in filter(is_rotary, proxy.model.modules()):
            chain(rotary).wrap("dry_run.watch", near)
        far = {**rows, POSITIONS: rows[POSITIONS] + _FAR + _PADDING}
        return not _first_difference(proxy, rows, far, rows["attention_mask"].bool())
    return False


def _first_difference(
    proxy: ProxyModel,
    first: Mapping[str, Tensor],
    second: Mapping[str, Tensor],
    counts: Tensor,
    shift: int = 0,
) -> str | None:
    """The layer that gets something else for a token that `counts` than it got `shift` tokens earlier."""
    seen, differing = defaultdict[str, list[Tensor]](list), list[str]()

    def linear(is_first: bool, name: str, inputs: Tensor) -> Tensor:
        fingerprint = proxy.terms(name, inputs).sum(-1)
        has_all_tokens = fingerprint.shape[:2] == counts.shape or fingerprint.shape[:1] == (counts.numel(),)
        if has_all_tokens and "expert" not in name and (is_first or seen[name]):
            by_token = fingerprint.reshape(BATCH, LENGTH, -1)
            if is_first:
                seen[name].append(by_token)
            else:
                expected = seen[name].pop(0).roll(shift, 1)
                differing.extend([name or "its head"] * (not alike(by_token[counts], expected[counts], 1e-4)))
                # So that rounding does not grow from layer to layer.
                fingerprint = expected.where(counts[..., None], by_token).view_as(fingerprint)
        output = proxy.expand(name, fingerprint)
        # Padding that a mixer has set to zero stays so in a layer without a bias.
        has_bias = name not in proxy.linears or proxy.linears[name].bias is not None
        return output if has_bias else output * inputs.ne(0).any(-1, keepdim=True)

    proxy.run(lambda *call: linear(True, *call), inputs=first)
    proxy.run(lambda *call: linear(False, *call), inputs=second)
    return next(iter(differing), None)
