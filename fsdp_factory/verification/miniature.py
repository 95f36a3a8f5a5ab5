"""A small model of the same make as a large one, with random weights."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from .._compat import hf_models
from .._compat.hf_models import ORIGIN_KEY
from ..errors import PlanError
from ..models.construct import construct_on_meta
from ..models.structure import find_blocks
from .batches import Inputs, MakeBatch
from .shrinking import Cut, Settings, layer_kinds, shrink

_DEEPEST_TRIED = 24
_MOST_PARAMETERS = 300_000_000
_WITH_A_CHECKPOINT = (ORIGIN_KEY, "dtype", "quantization_config", "transformers_weights")


def build_miniature(
    original: PreTrainedModel, tp: int, ep: int, make_batch: MakeBatch | None = None
) -> PreTrainedModel:
    """The smallest that plain transformers trains."""
    settings = {n: value for n, value in original.config.to_dict().items() if n not in _WITH_A_CHECKPOINT}
    failures: list[Exception] = []
    for width in (8, 32, 128, None):
        for config in _by_depth(original, settings, Cut(0, tp, ep, width), failures):
            try:
                model = _randomized(hf_models.construct(type(original), config))
                Inputs(model, make_batch).check()
                return model
            except PlanError:
                raise
            except Exception as error:
                failures.append(error)
    cause = f"{type(failures[-1]).__name__}: {failures[-1]}" if failures else "it stays too large"
    raise PlanError(
        f"no small {type(original).__name__} could be made that plain transformers trains ({cause}). "
        "If a setting is the cause, give it in config_overrides; if the inputs are, give make_batch; if the "
        "small sizes are, use --full."
    ) from (failures[-1] if failures else None)


def _by_depth(
    original: PreTrainedModel, settings: Settings, cut: Cut, failures: list[Exception]
) -> Iterator[PreTrainedConfig]:
    """The shallowest config that has every kind of layer, and then the one with all layers."""
    listed, wanted, has_shallow = layer_kinds(settings), _kinds_of_block(original), False
    least = max([2, *(listed.index(kind) + 1 for kind in listed)])
    most = max(len(listed), least)
    for depth in (*range(least, min(most, _DEEPEST_TRIED)), most):
        if has_shallow and depth < most:
            continue
        try:
            small = copy.deepcopy(shrink(settings, replace(cut, layers=depth)))
            skeleton = construct_on_meta(type(original), type(original.config).from_dict(small))
        except Exception as error:
            failures.append(error)
            continue
        if sum(parameter.numel() for parameter in skeleton.parameters()) > _MOST_PARAMETERS:
            return
        if depth == most or wanted <= _kinds_of_block(skeleton):
            has_shallow = True
            yield skeleton.config


def _kinds_of_block(model: nn.Module) -> set[Any]:
    return {
        tuple(
            (name, type(module), *((k, v) for k, v in vars(module).items() if isinstance(v, bool | None)))
            for name, module in model.get_submodule(block).named_modules()
            if not name.rpartition(".")[2].isdigit() and "experts." not in name
        )
        for block in find_blocks(model)
    }


@torch.no_grad()
def _randomized(model: PreTrainedModel) -> PreTrainedModel:
    """No tensor keeps a constant default, behind which one that was not loaded could hide."""
    stored = model.state_dict().keys()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            if sum(size > 1 for size in parameter.shape) > 1:
                spread = 0.5 / max(parameter.shape[1:]) ** 0.5
            else:  # full gains, or much noise on a small one, make a deep random model amplify rounding
                parameter.mul_(0.5)
                spread = 0.1 * min(float(parameter.abs().mean()) or 1, 1)
            parameter.add_(torch.randn_like(parameter), alpha=spread)
    for name, buffer in model.named_buffers():
        if name in stored and buffer.is_floating_point() and buffer.unique().numel() == 1:
            buffer.add_(torch.rand_like(buffer), alpha=0.05)
    return model
