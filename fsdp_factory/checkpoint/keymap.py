"""How a model's tensors correspond to a checkpoint's. Loading follows it one way and export the other."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .._compat.hf_conversion import Conversion, Routes, route_keys, usual_form
from ..errors import PlanError, Problems, abridge
from .files import Stored
from .parts import Assembly, assemble


@dataclass(frozen=True)
class Computed:
    """Model tensors that come from a conversion which has to see whole tensors."""

    conversion: Conversion
    shapes: dict[str, tuple[int, ...]]


@dataclass
class KeyMap:
    routes: Routes
    dtypes: dict[str, torch.dtype]
    """By checkpoint key."""
    main_dtype: torch.dtype
    """The floating-point dtype of most of the checkpoint."""
    assembled: dict[str, Assembly] = field(default_factory=dict)
    computed: list[Computed] = field(default_factory=list)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape in which the checkpoint provides each model tensor that it has."""
        shapes = {name: assembly.shape for name, assembly in self.assembled.items()}
        return shapes | {name: shape for group in self.computed for name, shape in group.shapes.items()}

    def keys_of(self, name: str) -> list[str]:
        if name in self.assembled:
            return [part.key for part in self.assembled[name].parts]
        return next(group.conversion.keys for group in self.computed if name in group.shapes)


def map_keys(model: PreTrainedModel, stored: Mapping[str, Stored]) -> KeyMap:
    """Reads no data."""
    routes = route_keys(model, stored)
    keymap = KeyMap(routes, {key: tensor.dtype for key, tensor in stored.items()}, _main_dtype(stored))
    shapes = {key: tensor.shape for key, tensor in stored.items()}
    for name, key in routes.renamed.items():
        keymap.assembled[name] = Assembly.single(key, shapes[key])
    state, problems = routes.model.tensors, Problems()
    for name, conversion in routes.conversions.items():
        with problems.collect():
            if joins := conversion.joins():
                keymap.assembled[name] = assemble(conversion.key_lists, joins, shapes, state[name].shape)
            else:
                keymap.computed.append(Computed(conversion, _dry_run(conversion, stored)))
    problems.raise_if_any()
    return keymap


def default_keymap(model: PreTrainedModel, names: Collection[str]) -> KeyMap:
    """For weights that came from no checkpoint: the keys that transformers itself would write."""
    state = {name: tensor.to("meta") for name, tensor in model.state_dict().items() if name in names}
    return map_keys(model, usual_form(model, state))


def on_meta(stored: Stored) -> Tensor:
    return torch.empty(stored.shape, dtype=stored.dtype, device="meta")


def _dry_run(conversion: Conversion, stored: Mapping[str, Stored]) -> dict[str, tuple[int, ...]]:
    try:
        results = conversion.run({key: on_meta(stored[key]) for key in conversion.keys})
    except (RuntimeError, ValueError) as error:
        raise PlanError(
            f"{abridge(conversion.keys)} cannot be converted to {conversion.first_target}; "
            f"a tensor is missing or misshapen ({error})."
        ) from error
    return {name: tuple(tensor.shape) for name, tensor in results.items()}


def _main_dtype(stored: Mapping[str, Stored]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in stored.values():
        if tensor.dtype.is_floating_point:
            sizes[tensor.dtype] += tensor.shape.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.float32)
