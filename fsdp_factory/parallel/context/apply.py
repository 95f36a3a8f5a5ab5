"""Deciding, for each call of the model, whether its tokens are flattened into one varlen sequence."""

import functools
import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.chain import Forward, by_name, chain
from fsdp_factory._base.compat.hf_models import MODE_SLOTS
from fsdp_factory._base.compat.torch_autograd import users_hooks
from fsdp_factory._base.compat.torch_internals import map_tensors
from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.inputs import IGNORE_INDEX, ids_or_embeddings
from fsdp_factory.models.structure import contains, enclosing
from fsdp_factory.runtime.ranks import together
from fsdp_factory.runtime.transfer import to_device, to_host
from ..forward_context import current_context, updated_context
from ..layout import Layout
from ..mesh import Mesh
from ..recompute import recomputed, without_cache
from .backbone import attention_configs, prepare_backbone
from .check import check_varlen
from .deferred_cache import DeferredCache
from .documents import POSITIONS, Documents, openings, restarts
from .images import lacks_axes, positions_with_axes, rope_index_of
from .kv_cache import CACHE_NAMES, KVCacheSharding
from .prefixes import SharedPrefixes, warn_of_separate_rows
from .state import Backbone, CPState
from .strategies import strategy_for
from .unpadding import Unpadding, with_ordinary_padding

MASK = "attention_mask"
_STATES = ("cache", "cache_params", "state")
"""Recurrent models' caches, which are not all of transformers' class."""


class ContextParallel:
    """With neither CP nor `pack`, the model is checked and prepared when its first packed batch comes."""

    def __init__(self, model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
        self._model, self._plan, self._mesh = model, layout.context.plan, mesh
        self._layout, self._backbone = layout, layout.context.backbone
        rules = layout.context.prefixes
        self._prefixes = SharedPrefixes(model, rules, layout, mesh) if rules else None
        self._packed = rules.backbone if rules else layout.context.packed or self._backbone
        self.last_copies: Tensor | None = None
        """Which tokens of the last call were not computed, since an earlier row or document had them."""
        self._fills_cache, self.unpadding = False, Unpadding(model, layout, mesh)
        # A ring, or an all-gather of keys, would have to send the padding too.
        self._keeps_keys = mesh.sizes.cp == 1 or self._plan.context_parallel_type == "ulysses"
        self._has_stock_head = layout.head.is_transformers_own
        self._prepared: list[Backbone] = []
        for backbone in (self._backbone, self._packed if self._plan.is_pack or rules else None):
            if isinstance(backbone, Backbone):
                self._prepare(backbone)
        chain(model).wrap("cp.inputs", self._run)

    def admit(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """Refuses what a call would refuse, and returns the batch with the labels that count."""
        documents = self._documents(batch)
        return batch if documents is None else self._with_true_labels(batch, documents)

    def _run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        inputs = by_name(forward, args, kwargs)
        apart = self._documents(inputs)
        shared = self._shared(inputs, apart)
        self.last_copies = shared.tree.is_copy.view(shared.shape) if shared and shared.tree else None
        if (documents := shared or apart or self._unpadded(inputs)) is None:
            if self.unpadding.has_full_rows(inputs):
                return self.unpadding.run_full_rows(forward, inputs)
            return forward(*args, **kwargs)
        given, inputs = inputs, self._with_true_labels(inputs, documents)
        inputs.pop("use_cache", None)
        if inputs.get(MASK) is None:  # without one, transformers would look for documents in a rank's share
            inputs[MASK] = torch.ones(documents.shape, dtype=torch.long, device=self._mesh.device)
        if apart and apart.is_packed and lacks_axes(inputs):
            inputs[POSITIONS] = positions_with_axes(self._model, inputs, apart)
        backbone = self._backbone_for(documents.is_packed or bool(shared))
        # A recurrence may well read the padding before a row's text, and RoBERTa counts it by its token.
        is_masked = documents.is_packed or (backbone.has_only_attention and not backbone.kv_cache)
        if is_masked and self._ignores_padding(inputs, documents):
            documents = documents.with_padding_apart() if self._keeps_keys and not shared else documents
            if (tokens := inputs.get("input_ids")) is not None:
                inputs["input_ids"] = with_ordinary_padding(self._model, tokens, documents.is_real)
        with updated_context(cp=self._state(backbone, documents)):
            output = forward(**without_cache(self._model, inputs))
        name = next(filter(getattr(output, "__dataclass_fields__", ()).__contains__, CACHE_NAMES), None)
        if not (name and self._returns_cache(given)):
            return output
        given = map_tensors(lambda own: own if own.is_floating_point() else own.clone(), given)
        cache = DeferredCache(
            functools.partial(self._cache_of, given, torch.is_grad_enabled(), self._switches())
        )
        return type(output)(**{**output, name: cache})

    def _shared(self, inputs: Mapping[str, Any], documents: Documents | None) -> Documents | None:
        """With their tree of prefixes, if they have enough in common."""
        if self._prefixes is None:
            return None
        with suppress(PlanError):  # what only varlen attention refuses can run with the model's own
            documents = documents or self._documents(inputs, is_wanted=True)
        if documents is None:
            if getattr(inputs.get(MASK), "ndim", 2) != 2 and torch.is_grad_enabled():
                warn_of_separate_rows("the attention_mask is not [rows, tokens]")
            return None
        ignores_padding = self._ignores_padding(self._with_true_labels(inputs, documents), documents)
        return self._prefixes.with_tree(inputs, documents, ignores_padding)

    def _unpadded(self, inputs: Mapping[str, Any]) -> Documents | None:
        """Of a batch that needs no varlen attention, if it gains from that and the model allows it."""
        if inputs.get("use_cache") or not self.unpadding.suits(inputs):
            return None
        tokens, positions = inputs["input_ids"], inputs.get(POSITIONS)
        shape = (len(tokens), tokens.shape[1])
        # Positions that do not count up could mean documents to transformers.
        if positions is not None and not (_fits(shape, positions) and (to_host(positions).diff() == 1).all()):
            return None
        documents = Documents.of(shape, inputs.get(MASK), None)
        is_apart = self._ignores_padding(inputs, documents) and documents.with_padding_apart().apart
        return documents if is_apart or documents.is_real.all() else None

    def _ignores_padding(self, inputs: Mapping[str, Any], documents: Documents) -> bool:
        """Whether the caller takes only the loss, and no label is predicted from a token of padding."""
        if not (self._has_stock_head and current_context().loss) or documents.is_real.all():
            return False
        labels, is_real = inputs.get("labels"), documents.is_real.view(documents.shape)
        if inputs.get("shift_labels") is not None or getattr(labels, "shape", None) != is_real.shape:
            return False
        return not ((to_host(inputs["labels"])[:, 1:] != IGNORE_INDEX) & ~is_real[:, :-1]).any()

    def _returns_cache(self, inputs: Mapping[str, Any]) -> bool:
        model, is_wanted = self._model, inputs.get("use_cache")
        if model.training and any(getattr(own, "gradient_checkpointing", False) for own in model.modules()):
            return False
        return bool(
            getattr(model.config.get_text_config(), "use_cache", False) if is_wanted is None else is_wanted
        )

    def _switches(self) -> object:
        slots = [name for name in MODE_SLOTS if name != "training"]
        return [(users_hooks(own), [vars(own).get(name) for name in slots]) for own in self._model.modules()]

    def _cache_of(self, inputs: Mapping[str, Any], needs_gradients: bool, switches: object) -> Cache:
        """From a second call, in which the model's own attention runs."""
        with together(self._mesh.device):
            if switches != self._switches():
                raise PlanError(
                    "this cache is computed when it is first used, and hooks or adapters have been switched "
                    "since its call. Make that call under no_grad, with use_cache=True."
                )
        inputs = {name: value for name, value in inputs.items() if "labels" not in name} | {"use_cache": True}
        if "logits_to_keep" in inspect.signature(type(self._model).forward).parameters:
            inputs["logits_to_keep"] = 1
        with overridden(self, "_fills_cache", True), torch.set_grad_enabled(needs_gradients):
            return next(own for own in self._model(**inputs).values() if isinstance(own, Cache))

    def _state(self, backbone: Backbone, documents: Documents) -> CPState:
        group, device = self._mesh.cp, self._mesh.device
        if backbone.kv_cache:
            return CPState(backbone, KVCacheSharding(documents, group, device), ())
        strategy = strategy_for(str(self._plan.context_parallel_type), documents, group, device)
        return CPState(
            backbone, strategy, attention_configs(self._model, backbone), self._layout.compute_dtype
        )

    def _documents(self, inputs: Mapping[str, Any], is_wanted: bool = False) -> Documents | None:
        """None if the model's own attention is to run, on the whole batch, on every rank."""
        is_wanted = is_wanted or bool(self._backbone)
        mask, positions = inputs.get(MASK), inputs.get(POSITIONS)
        tokens = ids_or_embeddings(inputs)
        if not isinstance(tokens, Tensor) or tokens.ndim < 2 or not tokens.numel():
            return None
        shape, is_split = (len(tokens), tokens.shape[1]), self._mesh.sizes.cp > 1
        has_own_mask = not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2))
        is_packed = not has_own_mask and _is_packed(shape, mask, positions)
        if not is_packed:
            _refuse_other_marks(inputs, shape, mask if is_wanted and not has_own_mask else None)
        has_cache = self._fills_cache or any(
            isinstance(value, Cache) or (name in _STATES and value is not None)
            for name, value in inputs.items()
        )
        is_generating = has_cache or (inputs.get("use_cache") and not torch.is_grad_enabled())
        if not is_packed and (is_generating or not is_wanted):
            return None

        wants_weights = inputs.get("output_attentions") or self._model.config.output_attentions
        obstacles = {
            "a key-value cache": has_cache,
            "an attention_mask that is not [rows, tokens]": has_own_mask,
            "output_attentions": wants_weights,
        }
        if obstacle := next((name for name, is_there in obstacles.items() if is_there), None):
            if not (is_packed or is_split):
                return None
            subject = "packed documents" if is_packed else f"cp_size={self._mesh.sizes.cp}"
            raise PlanError(f"{obstacle} cannot be used with {subject}. Leave it out.")
        for name, tensor in ((MASK, mask), (POSITIONS, positions)):
            if tensor is not None and not (tensor.shape == shape if name == MASK else _fits(shape, tensor)):
                raise PlanError(f"{name} has the shape {list(tensor.shape)}, and the tokens {list(shape)}.")
        if is_packed and lacks_axes(inputs):
            rope_index_of(self._model, inputs)
        if self._backbone_for(is_packed).kv_cache:
            if current_context().hooked:
                log.warning_once("While a module has a hook, this model's rows are not split by cp_size.")
                return None
            if shape[1] < self._mesh.sizes.cp:
                return None
        return Documents.of(shape, mask, positions)

    def _backbone_for(self, is_packed: bool) -> Backbone:
        if self._backbone and not is_packed:
            return self._backbone
        try:
            if isinstance(self._packed, PlanError):
                raise self._packed
            if self._packed is None:
                dry_run = self._layout.context.dry_run
                assert dry_run is not None
                self._packed = dry_run.recall("varlen", lambda: check_varlen(dry_run))
        except PlanError as error:
            raise PlanError(
                "position_ids restart at 0 within a row, which marks packed documents, and "
                f"{type(self._model).__name__} cannot keep them apart: {error}. Give each document its own "
                "padded row."
            ) from error
        return self._prepare(self._packed)

    def _prepare(self, backbone: Backbone) -> Backbone:
        if not any(backbone is own for own in self._prepared):
            _refuse_inner_units(backbone, self._layout)
            prepare_backbone(self._model, backbone, self._recomputing)
            self._prepared.append(backbone)
        return backbone

    def _recomputing(self, mixer: str) -> Forward | None:
        if any(contains(outer, mixer) for outer in self._layout.recomputed):
            return None
        return functools.partial(recomputed, self._model.get_submodule(mixer), self._mesh.device)

    def _with_true_labels(self, inputs: Mapping[str, Any], documents: Documents) -> dict[str, Any]:
        """No document's first token is predicted from what happens to lie before it."""
        inputs, positions = dict(inputs), inputs.get(POSITIONS)
        if (
            positions is None
            or not (documents.is_packed or self._plan.is_pack)
            or not self._model.can_generate()
        ):
            return inputs
        is_first = openings(to_host(positions), documents.is_real.view(documents.shape))
        for name, is_blank in (("labels", is_first), ("shift_labels", F.pad(is_first[:, 1:], (0, 1)))):
            if isinstance(labels := inputs.get(name), Tensor) and labels.shape == is_blank.shape:
                inputs[name] = to_device(to_host(labels).masked_fill(is_blank, IGNORE_INDEX), labels.device)
        return inputs


def _refuse_other_marks(inputs: Mapping[str, Any], shape: tuple[int, int], mask: Tensor | None) -> None:
    """Other collators' ways to mark documents, which attention would pass over."""
    others = inputs if inputs.get(POSITIONS) is None else {}  # beside positions, they also count padding
    ends, numbers = others.get("cu_seq_lens_q"), others.get("seq_idx")
    marks = {
        "cu_seq_lens_q": isinstance(ends, Tensor) and len(ends) - 1 > shape[0],
        "seq_idx": isinstance(numbers, Tensor) and to_host(numbers).diff().any(),
        MASK: mask is not None and to_host(mask).max() > 1,
    }
    if name := next((name for name, is_there in marks.items() if is_there), None):
        raise PlanError(
            f"{name} marks packed documents, but only position_ids that restart at 0 keep them apart."
        )


def _refuse_inner_units(backbone: Backbone, layout: Layout) -> None:
    """Ranks have unlike numbers of documents, and so would gather such a unit unlike numbers of times."""
    for unit in layout.units if (mixers := backbone.mixers) else ():
        if mixers and (unit in mixers.prologue or enclosing(unit, mixers.modules)):
            raise PlanError(
                f"{unit} runs once for each length of document under cp_size or packing, so it cannot be "
                "sharded by itself. Leave it out of fsdp_modules and ep_modules."
            )


def _fits(shape: tuple[int, int], positions: Tensor) -> bool:
    return positions.shape[-2:] in (shape, (1, shape[1]))


def _is_packed(shape: tuple[int, int], mask: Tensor | None, positions: Any) -> bool:
    if not isinstance(positions, Tensor) or shape[1] < 2:
        return False
    positions = torch.atleast_2d(to_host(positions))
    if not _fits(shape, positions):
        return False
    is_real = torch.ones(shape, dtype=torch.bool) if mask is None else to_host(mask)[:, -shape[1] :].bool()
    return is_real.shape == shape and bool(restarts(positions, is_real).any())
