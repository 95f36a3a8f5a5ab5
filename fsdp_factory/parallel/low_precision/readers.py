"""Weights that are read outside their own layer's product, and so must be gathered in high precision."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

from torch import nn
from transformers import PreTrainedModel

from ...models.adapters.wrappers import find_wrappers, is_auxiliary
from ...models.structure import ancestors

_METADATA = ("dtype", "device", "shape", "size", "requires_grad")
_ADAPTERS_THAT_ONLY_CALL = ("peft.tuners.lora.", "peft.tuners.ia3.")


def is_read_by_the_model(model: nn.Module, name: str) -> bool:
    """As Mamba's `self.dt_proj.weight` is. This goes by the code, since a run takes only some branches."""
    *_, layer, leaf = name.split(".")
    around: list[type] = [type(model.get_submodule(outer)) for outer in ancestors(name)]
    return any((layer, leaf) in _reads(cls) for cls in around if not issubclass(cls, PreTrainedModel))


def read_by_adapters(model: nn.Module) -> set[str]:
    """The layers, such as DoRA's, whose weight an adapter computes with."""
    return {
        name
        for name, wrapper in find_wrappers(model).items()
        if not is_auxiliary(wrapper)
        and (
            getattr(wrapper, "lora_variant", None)
            or not wrapper.__module__.startswith(_ADAPTERS_THAT_ONLY_CALL)
        )
    }


@functools.cache
def _reads(cls: type) -> set[tuple[str, str]]:
    """Each `.first.second` in the methods that may run in a pass."""
    methods = (
        inspect.unwrap(own) for name, own in inspect.getmembers(cls, inspect.isfunction) if "init" not in name
    )
    return {pair for method in methods if inspect.isfunction(method) for pair in _pairs(method.__code__)}


def _pairs(code: CodeType) -> Iterator[tuple[str, str]]:
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    names = [step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for step in steps]
    for first, second, third in zip(names, names[1:], names[2:], strict=False):
        if first and second and third not in _METADATA:
            yield first, second
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _pairs(inner)
