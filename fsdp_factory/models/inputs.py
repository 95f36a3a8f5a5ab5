"""Inputs that a model can run on, made from its config: images and sound, alone or among text."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fsdp_factory._base.compat.torch_internals import tensors_in

IGNORE_INDEX = -100
"""Marks a token that is no target."""


_USUAL_SIDE, _SAMPLES = 64, 4000


def signal_shape(model: PreTrainedModel) -> tuple[int, ...] | None:
    """Of one row of its main input, an image or a sound. None for text and for what is unknown."""
    config, name = model.config, model.main_input_name
    if name == "pixel_values":
        size = getattr(config, "image_size", _USUAL_SIDE)
        return getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
    if name == "input_features" and hasattr(config, "max_source_positions"):
        return config.num_mel_bins, 2 * config.max_source_positions
    return (_SAMPLES,) if name == "input_values" else None


_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class Images:
    shape: tuple[int, ...]
    """Of `pixel_values`, for one image."""
    companions: dict[str, Tensor]
    token: int
    tokens: int = 0
    """How many of them stand for the image."""

    def added_to(self, batch: dict[str, Tensor], draw: Callable[..., Tensor] | None) -> dict[str, Tensor]:
        """With no `draw`, the batch gets only what every batch of this model has."""
        text, image = batch["input_ids"].clone(), {}
        if draw:
            text[0, 2 : 2 + self.tokens] = self.token
            image = {"pixel_values": draw(*self.shape), **self.companions}
        return batch | image | {"input_ids": text} | dict.fromkeys(_TOKEN_TYPES, (text == self.token).long())


@torch.no_grad()
def images_for(model: PreTrainedModel, words: Tensor) -> Images:
    """Tries each convention on the model, and raises the last failure if none works."""
    takes, failures = inspect.signature(model.forward).parameters, []
    owner: Any = model if hasattr(model, "get_image_features") else model.base_model
    for images in _conventions(model.config, takes.keys()):
        try:
            features = owner.get_image_features(torch.ones(images.shape), **images.companions)
            features = getattr(features, "pooler_output", features)
            images = replace(images, tokens=next(tensors_in(features)).shape[:-1].numel())
            text = words[torch.arange(len(words) + images.tokens) % len(words)][None]
            batch = images.added_to({"input_ids": text, "attention_mask": torch.ones_like(text)}, torch.ones)
            model(**{name: value for name, value in batch.items() if name in takes})
            return images
        except Exception as error:
            failures.append(error)
    raise failures[-1]


def _conventions(config: Any, takes: Any) -> Iterator[Images]:
    vision, token = config.vision_config, config.image_token_id
    channels = getattr(vision, "num_channels", None) or getattr(vision, "in_channels", 3)
    if "image_grid_thw" in takes:
        side = 2 * vision.spatial_merge_size
        width = channels * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        yield Images((side * side, width), {"image_grid_thw": torch.tensor([[1, side, side]])}, token)
        return
    size = vision.image_size
    square = (channels, *((size, size) if isinstance(size, int) else size))
    yield Images((1, *square), {}, token)
    yield Images((1, *square), {"image_sizes": torch.tensor([square[1:]])}, token)
    yield Images((1, 1, *square), {}, token)
