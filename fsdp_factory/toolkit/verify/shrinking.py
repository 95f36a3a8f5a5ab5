"""Making a config small while it keeps its structure.

All head counts are divided by one number and all head widths by another, and every width by their product.
So whatever sums and ratios held between them still hold. A setting's role goes by its name. A wrong guess is
harmless: a shrunk config counts only once plain transformers has run it.
"""

import enum
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fsdp_factory.config.sizes import divisors


class Role(enum.Enum):
    """The first pattern that fits decides."""

    KEPT = r"patch_size|head.*mult|seed|_iters|mel_bins|type_vocab_size|num_labels|.*_window_layers"
    INDEXER_HEADS = r"index.*heads"
    """Kept: with few, scores tie at zero, and which tokens win then depends on the padding."""
    TOKEN = r"(.*_)?token_(ids?|index)|.*_token|(pad|bos|eos|unk|mask)_index"
    VOCABULARY = r".*vocab(_size.*)?"
    LAYERS = r"(.*_)?num_hidden_layers|(n|num|(num_)?(en|de)coder)_layers?|depth|num_blocks"
    STAGE_DEPTHS = r"depths"
    SHARED_LAYERS = r"num_kv_shared_layers"
    HIDDEN = r"hidden_size|d_model|n_embd|emb_dim|dim"
    CHOSEN_EXPERTS = r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k(_experts)?|num_selected_experts"
    EXPERTS = r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num"
    EXPERT_GROUPS = r"n_group|num_expert_groups?"
    CHOSEN_GROUPS = r"topk_group"
    HEADS = r"(?!.*ngram).*(heads(_per_layer)?|n_head|num_query_groups|n_?groups)"
    HEAD_WIDTH = r".*(head_?dim|head_size|d_head|dim_head)|d_kv|kv_channels|rotary_dim"
    WINDOW = (
        r".*window(_size|_len)?|(?!audio|conf).*chunk_(size|length)|local_attention|rel_extent"
        r"|index(er)?_(topk|budget|num_local_tokens)"
    )
    STATE = r".*(d_state|state_size)|codebook_size"
    POSITIONS = r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx"
    FRAMES = r"max_source_positions"
    IMAGE = r"image_size"
    IMAGE_TOKENS = r"mm_tokens_per_image|image_seq_length"
    WIDTH = (
        r".*(hidden|intermediate|embedding|forward)_size.*|.*(_dim|rank|_width|_ssm)|d_?ff|dim_ff|[dn]_inner"
    )


def role_of(name: str) -> Role:
    return next((role for role in Role if re.fullmatch(role.value, name)), Role.KEPT)


Settings = dict[str, Any]

VOCABULARY = 131
"""A prime, so that no layout splits it evenly."""
WINDOW = 8
"""Well inside the rows that `verify` runs."""
_LEAST_HIDDEN = 32
_ALIGNMENT = 4
"""Grouped GEMMs need rows of a multiple of 16 bytes."""
_LIMITS = {
    Role.VOCABULARY: VOCABULARY,
    Role.WINDOW: WINDOW,
    Role.STATE: 8,
    Role.FRAMES: 12,
    Role.IMAGE_TOKENS: 4,
    Role.CHOSEN_EXPERTS: 2,
    Role.STAGE_DEPTHS: 2,
}
_PATCHES_A_SIDE = 4


@dataclass(frozen=True)
class ShrinkTarget:
    """How far to shrink."""

    layers: int
    """Of the main stack. Towers keep two."""
    tp: int = 1
    ep: int = 1
    least_head_width: int | None = 8
    """None keeps all heads and widths."""


@dataclass(frozen=True)
class _Scale:
    heads: int = 1
    head_width: int = 1


@dataclass
class _Shrinker:
    target: ShrinkTarget
    main: Settings
    tokens: dict[int, int] = field(default_factory=dict)

    def shrink(self, settings: Settings, outer: _Scale) -> Settings:
        scale = _scale_of(settings, self.target) if _first(settings, Role.HIDDEN) else outer
        depth = self.target.layers if settings is self.main else 2
        small = {name: self._entry(name, value, settings, scale, depth) for name, value in settings.items()}
        if (before := _first(settings, Role.LAYERS)) and before > depth:
            small |= _first_layers(small, before, depth)
        return small

    def _entry(self, name: str, value: Any, settings: Settings, scale: _Scale, depth: int) -> Any:
        if isinstance(value, dict):
            return value if name in ("id2label", "label2id") else self.shrink(value, scale)
        if str(name).endswith("rope_section") and value:
            return _sections(value, scale.head_width)
        if name == "hidden_sizes" and self.target.least_head_width and not any(_all(settings, Role.HEADS)):
            return [
                size // max(math.gcd(*value) // _LEAST_HIDDEN, 1) for size in value
            ]  # of a convolutional net
        if isinstance(value, list | tuple):
            return [self._entry(name, item, settings, scale, depth) for item in value]
        if type(value) is not int or value <= 1:
            return value
        return self._number(role_of(str(name)), value, settings, scale, depth)

    def _number(self, role: Role, value: int, settings: Settings, scale: _Scale, depth: int) -> int:
        match role:
            case Role.TOKEN if value < (_first(self.main, Role.VOCABULARY) or 0) <= VOCABULARY:
                return value  # of a vocabulary that stays as it is
            case Role.TOKEN if value >= VOCABULARY // 2:
                return self.tokens.setdefault(value, VOCABULARY - 1 - len(self.tokens))
            case Role.LAYERS:
                return min(value, depth)
            case Role.SHARED_LAYERS if depth < (_first(settings, Role.LAYERS) or 0):
                return min(value, depth // 2)
            case Role.HEADS:
                return value // scale.heads or 1
            case Role.HEAD_WIDTH:
                return value // scale.head_width
            case Role.HIDDEN | Role.WIDTH:
                is_own = role is Role.HIDDEN and value == _width_of(settings)
                if not is_own and value == _width_of(self.main):  # a tower's way out
                    scale = _scale_of(self.main, self.target)
                return min(value, _rounded_up(value / (scale.heads * scale.head_width), _ALIGNMENT))
            case Role.EXPERTS | Role.EXPERT_GROUPS | Role.CHOSEN_GROUPS:
                return _routing(role, value, settings, self.target.ep)
            case Role.POSITIONS if "factor" not in (settings.get("rope_parameters") or {}):
                return min(value, 256)
            case Role.WINDOW if "patch_size" in settings:  # it may count pixels
                return value
            case Role.IMAGE if type(settings.get("patch_size")) is int and "depths" not in settings:
                return min(value, settings["patch_size"] * _PATCHES_A_SIDE)
        return min(value, _LIMITS.get(role, value))


def shrink(settings: Settings, target: ShrinkTarget) -> Settings:
    main = main_of(settings)
    return _Shrinker(target, main).shrink(settings, _scale_of(main, target))


def main_of(settings: Settings) -> Settings:
    """The settings of the language model, if it is only a part."""
    parts = (settings.get(name) for name in ("text_config", "decoder", "llm_config", "language_config"))
    return next((part for part in parts if isinstance(part, dict)), settings)


def layer_kinds(settings: Settings) -> list[str]:
    """For each layer of the main stack, what the config's lists say about it."""
    main = main_of(settings)
    count = _first(main, Role.LAYERS) or len(main.get("layer_types") or ())
    lists = [v for v in main.values() if isinstance(v, list) and len(v) == count and not _are_indices(v)]
    return [repr([values[index] for values in lists]) for index in range(count)]


def _scale_of(settings: Settings, target: ShrinkTarget) -> _Scale:
    hidden, counts = _width_of(settings), [n for n in _all(settings, Role.HEADS) if n > 1]
    if not hidden or target.least_head_width is None:
        return _Scale()
    widths = [*_all(settings, Role.HEAD_WIDTH)]
    heads = settings.get("num_attention_heads") or max(counts, default=1)
    if not widths or (hidden % heads == 0 and hidden // heads > max(widths) and "head_dim" not in settings):
        widths.append(hidden // heads)
    share = (settings.get("rope_parameters") or {}).get("partial_rotary_factor") or 1
    by_count = [
        by
        for by in divisors(math.gcd(*counts) or 1)
        if all(n // by > 1 and math.gcd(n // by, target.tp) == math.gcd(n, target.tp) for n in counts)
    ]
    by_width = [
        by
        for by in divisors(math.gcd(*widths))
        if max(widths) // by >= target.least_head_width
        and all(n % (by * (_ALIGNMENT if n > 8 else 2)) == 0 for n in widths)
        and max(widths) // by * share % 2 == 0
    ]
    fitting = (
        _Scale(heads, width)
        for heads in by_count
        for width in (1, *by_width)
        if hidden % (heads * width * _ALIGNMENT) == 0 and hidden // (heads * width) >= _LEAST_HIDDEN
    )
    return max(fitting, key=lambda scale: (scale.heads * scale.head_width, scale.heads), default=_Scale())


def _width_of(settings: Settings) -> int | None:
    return settings.get("embed_dim") or _first(settings, Role.HIDDEN)


def _routing(role: Role, value: int, settings: Settings, ep: int) -> int:
    groups = _first(settings, Role.EXPERT_GROUPS) or 1
    if role is Role.EXPERT_GROUPS:
        return 2
    if role is Role.CHOSEN_GROUPS:
        return 1 if value < groups else min(groups, 2)
    chosen = _first(settings, Role.CHOSEN_EXPERTS) or 1
    in_proportion = min(max(value * min(chosen, 2) / chosen, 4), 16)
    return min(value, _rounded_up(in_proportion, math.lcm(math.gcd(value, ep), 2)))


def _first_layers(settings: Settings, before: int, after: int) -> Settings:
    """What is said of single layers, for those that remain."""
    changes: Settings = {}
    for name, value in settings.items():
        if name == "per_layer_config" and isinstance(value, dict):
            changes[name] = {index: own for index, own in value.items() if int(index) < after}
        elif isinstance(value, list) and len(value) == before:
            changes[name] = value[:after]
        elif isinstance(value, list) and ("layer" in name or "idx" in name) and _are_indices(value):
            changes[name] = [index for index in value if index < after]
    return changes


def _are_indices(values: list[Any]) -> bool:
    return all(type(value) is int for value in values) and values == sorted(set(values))


def _sections(sizes: list[int], by: int) -> list[int]:
    rest = [max(size // by, 1) for size in sizes[1:]]
    return [sum(sizes) // by - sum(rest), *rest]


def _all(settings: Settings, role: Role) -> Iterator[int]:
    """With those of parts that have no width of their own."""
    for name, value in settings.items():
        if isinstance(value, dict) and not _first(value, Role.HIDDEN):
            yield from _all(value, role)
        elif role_of(str(name)) is role:
            yield from (
                n for n in (value if isinstance(value, list) else [value]) if type(n) is int and n > 0
            )


def _first(settings: Settings, role: Role) -> int | None:
    found = (value for name, value in settings.items() if type(value) is int and role_of(str(name)) is role)
    return max(found, default=None)


def _rounded_up(value: float, step: int) -> int:
    return math.ceil(value / step) * step
