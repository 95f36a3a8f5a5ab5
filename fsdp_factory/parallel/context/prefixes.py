"""Deciding which tokens of a batch are the same, and so are computed once.

Two are if all that the model is given about them, and about each token before them, is.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.chain import Forward, chain
from fsdp_factory._base.compat.torch_autograd import users_hooks
from fsdp_factory.models.inputs import MEDIA, ROUTED_EXPERTS, is_media
from fsdp_factory.models.structure import has_noise
from fsdp_factory.runtime.transfer import to_host
from ..forward_context import current_context
from ..layout import Layout
from ..mesh import Mesh
from .backbone import OTHER_MARKS, default_positions
from .documents import POSITIONS, Documents
from .prefix_check import PrefixRules
from .prefix_tree import PrefixTree

LEAST_SHARE = 0.05
"""Of a batch's tokens. A first token that all rows have does not pay for the further tiles."""
_NO_PART_OF_A_KEY = re.compile(
    "|".join(
        (".*label.*", "(start|end)_positions", "logits_to_keep", "attention_mask", POSITIONS, *OTHER_MARKS)
    )
)


class SharedPrefixes:
    def __init__(self, model: PreTrainedModel, rules: PrefixRules, layout: Layout, mesh: Mesh) -> None:
        self._model, self._rules, self._shares_batch = model, rules, mesh.batch.size > 1
        if layout.head.output_layer:
            chain(model.get_submodule(layout.head.output_layer)).wrap("cp.head", _once_for_each_original)

    def with_tree(
        self, inputs: Mapping[str, Any], documents: Documents, ignores_padding: bool
    ) -> Documents | None:
        """None if its rows are to run apart."""
        rules, routing = self._rules, current_context().routing
        given = {
            name: own
            for name, own in inputs.items()
            if isinstance(own, Tensor) and own.ndim and not _NO_PART_OF_A_KEY.fullmatch(name)
        }
        if routing and routing.forced is not None:
            given[ROUTED_EXPERTS] = routing.forced.unflatten(0, documents.shape)
        media = {name: given.pop(name) for name in list(given) if is_media(name)}
        if obstacle := next(self._unlike_text(inputs, given, media, documents), None):
            return warn_of_separate_rows(obstacle)

        positions = inputs.get(POSITIONS)
        if positions is None:
            positions = default_positions(documents, rules.backbone.positions_skip_padding)
        positions = (
            to_host(positions).expand(*positions.shape[:-2], *documents.shape).reshape(-1, len(documents))
        )
        paths, firsts = self._paths(documents, ignores_padding)
        offsets = positions.T[firsts] * rules.has_relative_positions
        columns = [documents.is_real, positions.T - offsets, *(to_host(own) for own in given.values())]
        columns += self._beside_tokens(given, media, documents)
        tree = PrefixTree.of(torch.cat([_as_integers(own, len(documents)) for own in columns], 1), paths)

        is_copy = tree.is_copy
        if int((is_copy & documents.is_real).sum()) < max(LEAST_SHARE * int(documents.is_real.sum()), 1):
            return None
        tree = replace(tree, is_shifted=not offsets[is_copy].equal(offsets[tree.originals[is_copy]]))
        if len((documents := replace(documents, tree=tree)).computed) < 2:  # which would look like decoding
            return None
        if self._is_watched(inputs):
            return warn_of_separate_rows("a module has a hook, or hidden states are returned with gradients")
        if self._model.training and has_noise(self._model):
            log.warning_once("With share_prefixes, rows that share tokens share their dropout masks too.")
        return documents

    def _unlike_text(
        self,
        inputs: Mapping[str, Any],
        given: Mapping[str, Tensor],
        media: Mapping[str, Tensor],
        rows: Documents,
    ) -> Iterator[str]:
        if "input_ids" not in given:
            yield "the batch has no input_ids"
        for name, own in given.items():
            if own.shape[:2] != rows.shape or own.requires_grad:
                yield f"the batch has {name}"
        if media and not _placeholders(self._model, to_host(given["input_ids"])).any():
            yield f"no token of the text stands for its {next(iter(media))}"
        if (positions := inputs.get(POSITIONS)) is not None and inputs.get("attention_mask") is None:
            steps = to_host(positions).diff()
            if not rows.is_packed and positions.ndim < 3 and (steps != 1).any():  # documents, to transformers
                yield "position_ids have gaps, and there is no attention_mask"

    def _paths(self, documents: Documents, ignores_padding: bool) -> tuple[list[range], Tensor]:
        """The documents, and apart from them any padding before them that they do not read.

        Also returns the first token of each one's path.
        """
        backbone, tokens, is_real = self._rules.backbone, documents.tokens, documents.is_real
        skips_padding = documents.is_packed or not self._rules.reads_padding
        is_left_out = torch.zeros_like(is_real)
        if ignores_padding and not (backbone.mixers or backbone.length_dependent):
            seen = is_real.cumsum(0)
            is_left_out = ~is_real & (seen == seen[documents.spans.stop - 1])
            is_left_out |= (tokens < documents.first_real) & skips_padding
        is_first = (tokens == documents.spans.start) | ((tokens == documents.first_real) & skips_padding)
        is_first[1:] |= is_left_out.diff()
        starts = is_first.nonzero().squeeze(1)
        bounds = pairwise(F.pad(starts, (0, 1), value=len(documents)).tolist())
        paths = [
            range(*own) for own, out in zip(bounds, is_left_out[starts].tolist(), strict=True) if not out
        ]
        return paths, starts[is_first.cumsum(0) - 1]

    def _beside_tokens(
        self, given: Mapping[str, Tensor], media: Mapping[str, Tensor], documents: Documents
    ) -> Iterator[Tensor]:
        """What else tells tokens apart. One whose entry is its own index is like no other."""
        text, unlike = to_host(given["input_ids"]).flatten(), -1 - documents.tokens
        kinds = _placeholders(self._model, text) * bool(media)
        if media:
            items = _items(media, kinds, documents.spans.start)
            yield (unlike if items is None else items) * (kinds > 0)
        if "token_type_ids" in given:  # a type may let tokens see later ones, as an image's do within it
            yield unlike * ((to_host(given["token_type_ids"]).flatten() != 0) & (kinds == 0))
        if self._rules.assumes_left_padding and not documents.is_packed:
            yield unlike * ~documents.is_real[documents.spans.stop - 1]
        if documents.is_packed and self._rules.backbone.length_dependent:
            seen = F.pad(documents.is_real.cumsum(0), (1, 0))
            yield seen[documents.spans.stop] - seen[documents.spans.start]

    def _is_watched(self, inputs: Mapping[str, Any]) -> bool:
        """A hook may change one row, or ask for one row's gradient."""
        model = self._model
        wants_states = inputs.get("output_hidden_states") or model.config.output_hidden_states
        # Ranks that share a batch must decide alike.
        hooked = current_context().hooked if self._shares_batch else filter(users_hooks, model.modules())
        return bool(wants_states and torch.is_grad_enabled()) or any(own is not model for own in hooked)


def warn_of_separate_rows(obstacle: str) -> Any:
    log.warning_once(f"share_prefixes computes each row by itself if {obstacle}.")


def _as_integers(tensor: Tensor, count: int) -> Tensor:
    return (tensor.double().view(torch.long) if tensor.is_floating_point() else tensor.long()).reshape(
        count, -1
    )


def _placeholders(model: PreTrainedModel, text: Tensor) -> Tensor:
    """For each token the kind of media that it stands for, counted from 1, or 0."""
    kinds = torch.zeros_like(text)
    for number, kind in enumerate(MEDIA.values(), 1):
        if isinstance(token := getattr(model.config, f"{kind}_token_id", None), int):
            kinds[text == token] = number
    return kinds


def _items(media: Mapping[str, Tensor], kinds: Tensor, document_of: Tensor) -> Tensor | None:
    """For each placeholder a number for its image, video or sound. None if that is not certain."""
    places = kinds.nonzero().squeeze(1)
    if len(kinds[places].unique()) > 1 or any(own.requires_grad for own in media.values()):
        return None
    grid = next((to_host(own) for name, own in media.items() if name.endswith("grid_thw")), None)
    sizes = torch.ones(min(map(len, media.values())), dtype=torch.long) if grid is None else grid.prod(1)
    if any(len(own) not in (len(sizes), sizes.sum()) for own in media.values()):
        return None
    counts = document_of[places].unique_consecutive(return_counts=True)[1]
    if len(counts) != len(sizes):  # some document has several, whose tokens go by their sizes
        are_squares = [own.ndim for own in media.values()] == [4]
        counts = sizes * len(places) // sizes.sum()
        if (grid is None and not are_squares) or counts.sum() != len(places):
            return None
    columns = [to_host(own).split(1 if len(own) == len(sizes) else sizes.tolist()) for own in media.values()]
    numbers: dict[tuple[bytes, ...], int] = {}
    found = [
        numbers.setdefault(tuple(map(_digest, item)), len(numbers)) for item in zip(*columns, strict=True)
    ]
    return torch.zeros_like(kinds).index_put_((places,), torch.tensor(found).repeat_interleave(counts))


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.contiguous().view(-1).view(torch.uint8).numpy().data).digest()


def _once_for_each_original(forward: Forward, hidden: Tensor) -> Tensor:
    """For a caller that takes the logits of whole rows."""
    state = current_context().cp
    if not state or not (documents := state.sharding.documents).tree or current_context().loss:
        return forward(hidden)
    if hidden.shape[:2] != documents.shape:  # only some logits are kept
        return forward(hidden)
    computed, slots = state.sharding.originals
    return (
        forward(hidden.flatten(0, 1).index_select(0, computed))
        .index_select(0, slots)
        .unflatten(0, documents.shape)
    )
