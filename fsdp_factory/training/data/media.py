"""Joining samples' images, video and audio, as a processor would for a batch of them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.inputs import is_media

_EXTENTS = re.compile(r"\w*(mask|sizes|position_ids|spatial_shapes)")
"""What tells a model how much of a padded image or sound is real."""
_LEAST_DIMS = {"grid_thw": 2, "image_sizes": 2, "input_features": 3, "_mask": 2, "input_values": 2}
"""By the end of the name. With fewer, a sample has lost the dimension that counts its images or sounds."""


def as_tensor(value: object) -> Tensor | None:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        return None


def media_of(sample: Mapping[str, Any]) -> dict[str, Tensor]:
    if sample.get("cross_attention_mask") is not None:
        raise PlanError(
            "images that a model reads by cross-attention cannot be packed. Pad its rows instead."
        )
    media = {}
    for name in (name for name, value in sample.items() if is_media(name) and value is not None):
        if (tensor := as_tensor(sample[name])) is None:
            raise PlanError(f"a sample's {name} is not an array of numbers. Give what the processor returns.")
        if tensor.numel():
            least = next((dims for end, dims in _LEAST_DIMS.items() if name.endswith(end)), 1)
            media[name] = tensor[None] if tensor.ndim < least else tensor
    # Three dimensions are one image's, unless they are patches, which come with their places.
    if "pixel_values" in media and media["pixel_values"].ndim == 3 and not media.keys() & _PLACES:
        media["pixel_values"] = media["pixel_values"][None]
    return media


_PLACES = {"image_position_ids", "pixel_attention_mask", "spatial_shapes"}


def joined_media(samples: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    names, joined = dict.fromkeys(name for sample in samples for name in sample), {}
    for name in names:
        tensors = [sample[name] for sample in samples if name in sample]
        shapes = sorted({tuple(tensor.shape[1:]) for tensor in tensors})
        if len(set(map(len, shapes))) > 1 or (len(shapes) > 1 and not any(map(_EXTENTS.fullmatch, names))):
            raise PlanError(
                f"the samples' {name} have the shapes {list(shapes[0])} and {list(shapes[-1])} after their "
                "first dimension, and nothing says how to pad them. Have the processor give them one size."
            )
        largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        filler = -1 if name.endswith("position_ids") else 0
        joined[name] = torch.cat([_padded(tensor, largest, filler) for tensor in tensors])
    return joined


def _padded(tensor: Tensor, shape: Sequence[int], filler: int) -> Tensor:
    missing = [size - own for size, own in zip(shape, tensor.shape[1:], strict=True)]
    return F.pad(tensor, [amount for own in reversed(missing) for amount in (0, own)], value=filler)
