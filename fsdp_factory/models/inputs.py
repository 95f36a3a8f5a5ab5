"""Inputs that a model can run on, made from its config: images and sound, alone or among text."""

import inspect
import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fsdp_factory._base.compat.torch_internals import tensors_in

IGNORE_INDEX = -100
"""Marks a token that is no target."""
ROUTED_EXPERTS = "routed_experts"
"""The key of a batch that forces the routers' choices."""

MEDIA = {"pixel_values": "image", "pixel_values_videos": "video", "input_features": "audio"}
"""By argument, in the order of their token types."""

_OF_MEDIA = re.compile(
    r"(\w+_)?(pixel_values|input_features|input_values|grid_thw|second_per_grid)\w*|spatial_shapes"
    r"|(image|video|audio|pixel|feature)_(sizes?|attention_mask|position_ids|patches|num_\w+|\w*input_features)"
    r"|audio_embed_sizes|num_(crops|patches)|batch_num_images"
)
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_LAST_LOGITS: dict[str, Any] = {"logits_to_keep": 1}
_USUAL_SIDE, _SAMPLES = 64, 4000


def is_media(name: str) -> bool:
    """Whether a key of a batch holds images, video or sound, or describes them."""
    return bool(_OF_MEDIA.fullmatch(name))


def ids_or_embeddings(batch: Mapping[str, Any]) -> Any:
    return batch.get("inputs_embeds") if batch.get("input_ids") is None else batch["input_ids"]


def signal_shape(model: PreTrainedModel) -> tuple[int, ...] | None:
    """Of one row of its main input, an image or a sound. None for text and for what is unknown."""
    config, name = model.config, model.main_input_name
    if name == "pixel_values":
        size = getattr(config, "image_size", _USUAL_SIDE)
        return getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
    if name == "input_features" and hasattr(config, "max_source_positions"):
        return config.num_mel_bins, 2 * config.max_source_positions
    return (_SAMPLES,) if name == "input_values" else None


@dataclass(frozen=True)
class Media:
    """One image, video or sound among text, in whichever of transformers' conventions the model takes it."""

    name: str
    """Of the model's argument, such as `pixel_values`."""
    shape: tuple[int, ...]
    companions: dict[str, Tensor]
    token: int = 0
    tokens: int = 0
    """How many of them stand for it."""

    def added_to(self, batch: dict[str, Tensor], draw: Callable[..., Tensor] | None) -> dict[str, Tensor]:
        """With no `draw`, the batch gets only what every batch of this model has."""
        text, own = batch["input_ids"].clone(), {}
        if draw:
            text[0, 2 : 2 + self.tokens] = self.token
            own = {self.name: draw(*self.shape), **self.companions}
        return batch | own | self._with_types(text)

    def at_size(self, pixels: int, vision: Any) -> "Media":
        """A square of about that many pixels on a side. Only a grid of patches comes in any size."""
        name = f"{MEDIA[self.name]}_grid_thw"
        if name not in self.companions:
            return self
        side = int(self.companions[name][0, -1])
        merged = side // 2
        wanted = max(round(pixels / vision.patch_size / merged), 1) * merged
        grid, tokens = torch.tensor([[1, wanted, wanted]]), self.tokens * wanted**2 // side**2
        return replace(self, shape=(wanted**2, *self.shape[1:]), companions={name: grid}, tokens=tokens)

    def in_each_row(self, batch: dict[str, Tensor], count: int) -> dict[str, Tensor]:
        """With a token of text between them, and with values that take no memory."""
        text, total = batch["input_ids"].clone(), count * len(batch["input_ids"])
        for index in range(count):
            start = 1 + index * (self.tokens + 1)
            text[:, start : start + self.tokens] = self.token
        own = {name: torch.cat([value] * total) for name, value in self.companions.items()}
        own[self.name] = torch.zeros(()).expand(total * self.shape[0], *self.shape[1:])
        return batch | own | self._with_types(text)

    def _with_types(self, text: Tensor) -> dict[str, Tensor]:
        types = (text == self.token) * (1 + list(MEDIA).index(self.name))
        return {"input_ids": text} | dict.fromkeys(_TOKEN_TYPES, types)


@torch.no_grad()
def media_for(model: PreTrainedModel, name: str, words: Tensor) -> tuple[Media, dict[str, Tensor]]:
    """Also returns a batch on which the model ran. Tries each convention, and raises the last failure."""
    takes, kind, failures = inspect.signature(model.forward).parameters, MEDIA[name], []
    owner: Any = model if hasattr(model, f"get_{kind}_features") else model.base_model
    for media in _conventions(model.config, name, takes):
        try:
            features = getattr(owner, f"get_{kind}_features")(torch.ones(media.shape), **media.companions)
            count = next(tensors_in(getattr(features, "pooler_output", features))).shape[:-1].numel()
            media = replace(media, token=getattr(model.config, f"{kind}_token_id"), tokens=count)
            text = words[torch.arange(len(words) + count) % len(words)][None]
            batch = media.added_to({"input_ids": text, "attention_mask": torch.ones_like(text)}, torch.ones)
            batch = {key: value for key, value in (batch | _LAST_LOGITS).items() if key in takes}
            if next(tensors_in(model(**batch))).isfinite().all():
                return media, batch
            raise ArithmeticError("the output is not finite")
        except Exception as error:
            failures.append(error)
    raise failures[-1]


def _conventions(config: Any, name: str, takes: Container[str]) -> Iterator[Media]:
    if MEDIA[name] == "audio":
        bins, frames = config.audio_config.num_mel_bins, 2 * config.audio_config.max_source_positions
        masks = {f"{name}_mask": torch.ones(1, frames, dtype=torch.long)} if f"{name}_mask" in takes else {}
        yield Media(name, (1, bins, frames), masks)
        return
    vision = config.vision_config
    channels = getattr(vision, "num_channels", None) or getattr(vision, "in_channels", 3)
    if (grid := f"{MEDIA[name]}_grid_thw") in takes:
        side = 2 * (getattr(vision, "spatial_merge_size", None) or vision.merge_kernel_size[0])
        patch, sides = (vision.patch_size,) * 2, {grid: torch.tensor([[1, side, side]])}
        width = channels * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        yield Media(name, (side * side, width), sides)
        yield Media(name, (side * side, channels, *patch), sides)
        return
    size = vision.image_size
    square = (channels, *((size, size) if isinstance(size, int) else size))
    yield Media(name, (1, *square), {})
    yield Media(name, (1, *square), {"image_sizes": torch.tensor([square[1:]])})
    yield Media(name, (1, 1, *square), {})
