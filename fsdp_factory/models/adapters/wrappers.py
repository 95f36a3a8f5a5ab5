"""Seeing a model without the wrappers that PEFT put around its layers.

Plans are resolved and applied on that bare model. A wrapper has the name that its layer has there, so only
the names of tensors need translating.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def is_peft_model(model: object) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def inner_model(model: Any) -> Any:
    """The transformers model, with its adapters if it has any."""
    return model.get_base_model() if is_peft_model(model) else model


def find_wrappers(model: nn.Module) -> dict[str, Any]:
    """The outermost ones, by name."""
    if "peft" not in sys.modules:
        return {}
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    def search(prefix: str, parent: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for name, child in parent.named_children():
            if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
                yield prefix + name, child
            else:
                yield from search(f"{prefix}{name}.", child)

    return dict(search("", model))


def is_auxiliary(wrapper: nn.Module) -> bool:
    """Whether it trains a copy of its layer, or of some rows, instead of adding to it."""
    return hasattr(type(wrapper), "adapter_state_dict")


def layer_in(wrapper: Any) -> nn.Module:
    return wrapper.original_module if is_auxiliary(wrapper) else wrapper.get_base_layer()


@contextmanager
def bare(model: nn.Module) -> Iterator[None]:
    removed: list[tuple[str, nn.Module]] = []
    try:
        while wrappers := find_wrappers(model):
            for name, wrapper in wrappers.items():
                model.set_submodule(name, layer_in(wrapper))
                removed.append((name, wrapper))
        yield
    finally:
        for name, wrapper in reversed(removed):
            model.set_submodule(name, wrapper)


def adapted_names(model: nn.Module) -> dict[str, str]:
    """For each parameter and buffer of the bare model, its name in the model as it is."""
    paths = {id(module): path for path, module in model.named_modules()}
    present = {name for name, _ in _named_tensors(model)}
    names = {}
    with bare(model):
        for name, _ in _named_tensors(model):
            path, _, leaf = name.rpartition(".")
            names[name] = name if name in present else f"{paths[id(model.get_submodule(path))]}.{leaf}"
    return names


def bare_names(model: nn.Module) -> dict[str, str]:
    """The inverse of `adapted_names`."""
    return {own: name for name, own in adapted_names(model).items()}


def copied_from(model: nn.Module) -> dict[str, str]:
    """For each tensor of the `modules_to_save`, the name in the bare model of the one that it starts as."""
    return {
        f"{path}.modules_to_save.{adapter}.{name}": f"{path}.{name}"
        for path, wrapper in find_wrappers(model).items()
        for adapter, copy in getattr(wrapper, "modules_to_save", {}).items()
        for name in copy.state_dict()
    }


def _named_tensors(model: nn.Module) -> list[tuple[str, Any]]:
    return [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
