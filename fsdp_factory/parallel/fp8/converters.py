"""Converters by name. Each knows one kind of module, and makes it multiply in low precision."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from torch import Tensor, nn

from fsdp_factory._base.chain import chain
from fsdp_factory._base.errors import PlanError, did_you_mean
from fsdp_factory.models.structure import is_experts, matmul, output_dim, projection_names
from ..collectives import Group
from ..expert.compute import apply_split_experts


class QuantConverter(ABC):
    @abstractmethod
    def weights(self, module: Any) -> Mapping[str, int]:
        """Its matrices by name, each with its dimension of inputs, -1 or -2. Empty for other modules."""

    @abstractmethod
    def convert(self, module: Any, multiply: Callable[..., Tensor]) -> None:
        """Has the module call `multiply(name, inputs)`, with each matrix's number of rows too for a stack."""

    @staticmethod
    def register(name: str, converter: "QuantConverter") -> None:
        if not isinstance(converter, QuantConverter):
            raise PlanError(
                f"the converter {name!r} must be an instance of QuantConverter, not {converter!r}."
            )
        if name in (*usual_converters(True), *usual_converters(False)):
            raise PlanError(f"{name} is a converter of this package. Choose another name.")
        _converters[name] = converter


class _LinearConverter(QuantConverter):
    def weights(self, module: Any) -> Mapping[str, int]:
        return {} if (dim := output_dim(module)) is None else {"weight": -1 - dim}

    def convert(self, module: Any, multiply: Callable[..., Tensor]) -> None:
        chain(module).replace("fp8", MethodType(_with_bias, module))


class _ExpertsConverter(QuantConverter):
    def weights(self, module: Any) -> Mapping[str, int]:
        return (
            dict.fromkeys(projection_names(module), -1 - module.is_transposed) if is_experts(module) else {}
        )

    def convert(self, module: Any, multiply: Callable[..., Tensor]) -> None:
        apply_split_experts("fp8", module, Group(None))


def _with_bias(layer: nn.Linear, input: Tensor) -> Tensor:
    outputs = matmul(layer, input)
    return outputs if layer.bias is None else outputs + layer.bias


def usual_converters(is_mx: bool) -> tuple[str, ...]:
    return tuple(f"quantize.{kind}.{'mx' if is_mx else 'float8'}" for kind in ("linear", "moe"))


_converters: dict[str, QuantConverter] = {
    name: converter
    for is_mx in (True, False)
    for name, converter in zip(
        usual_converters(is_mx), (_LinearConverter(), _ExpertsConverter()), strict=True
    )
}


def converter_named(name: str, is_mx: bool) -> QuantConverter:
    if name not in _converters:
        raise PlanError(f"quant_converters: {name!r} is no converter. {did_you_mean(name, _converters)}")
    if name in usual_converters(not is_mx):
        raise PlanError(
            f"quant_converters: {name} is for other recipes. "
            f"Leave it out, or use {' or '.join(usual_converters(is_mx))}."
        )
    return _converters[name]
