"""Recipes by name, and their emulation in plain torch, which real kernels override."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_factory._base.errors import PlanError, did_you_mean
from fsdp_factory.config.arguments import DEFAULT_BLOCK_SIZE
from fsdp_factory.config.fields import QuantFormat
from fsdp_factory.config.plans import QuantizeConfig
from fsdp_factory.config.strict import StrictModel
from ..grouped import GroupSizes
from .formats import FORMATS, GRADIENT_FORMATS, Format
from .scaling import Quantized, Scaling

_KERNEL_ALIGNMENT = 16


class QuantRecipe(StrictModel, frozen=True):
    """What shares a scale: a `tensor`, a `row`, a `block` of a row, or a `square` of such blocks.

    Rows run along the dimension that a matmul sums over.
    """

    weights: Literal["tensor", "row", "block", "square"]
    activations: Literal["tensor", "row", "block"]
    """Also their gradients."""
    format: QuantFormat | None = None
    """None follows `quant_format`."""
    gradient_format: QuantFormat | None = None
    """None follows the other operands."""
    power_of_2_scales: bool = False
    """Those of blocks and squares always are."""

    @property
    def is_mx(self) -> bool:
        return self.activations == "block"

    @staticmethod
    def register(name: str, recipe: "QuantRecipe") -> None:
        if not isinstance(recipe, QuantRecipe):
            raise PlanError(f"the recipe {name!r} must be a QuantRecipe, not {recipe!r}.")
        if recipe.is_mx != (recipe.weights in ("block", "square")):
            raise PlanError(
                f"the recipe {name!r} must scale both weights and activations by block, or neither."
            )
        if _recipes.setdefault(name.lower(), recipe) != recipe:
            raise PlanError(f"there already is another recipe named {name!r}. Choose another name.")


_recipes = {
    "mxfp8": QuantRecipe(weights="block", activations="block"),
    "mxfp8-32x32": QuantRecipe(weights="square", activations="block"),
    "float8": QuantRecipe(weights="tensor", activations="tensor", gradient_format="E5M2"),
    "float8-rowwise": QuantRecipe(weights="row", activations="row", power_of_2_scales=True),
    "hif8_pertensor": QuantRecipe(weights="tensor", activations="tensor", format="HIF8"),
}
BUILT_IN = tuple(_recipes)


@dataclass(frozen=True)
class Scheme:
    """The scaling of each kind of operand, for a matmul that sums over its last dimension."""

    inputs: Scaling
    weights: Scaling
    gradients: Scaling

    @property
    def is_mx(self) -> bool:
        return self.inputs.kind == "mx"

    @property
    def alignment(self) -> int:
        """What a summed dimension must be a multiple of."""
        return self.inputs.tile[1] or _KERNEL_ALIGNMENT

    @classmethod
    def of(cls, plan: QuantizeConfig) -> "Scheme":
        name, size = str(plan.recipe_name), plan.block_size
        if (recipe := _recipes.get(name)) is None:
            raise PlanError(f"quant_recipe_name={name!r} is no recipe. {did_you_mean(name, _recipes)}")
        format = recipe.format or plan.format
        gradient_format = recipe.gradient_format or format
        if plan.format not in (format, QuantizeConfig().format):
            raise PlanError(f"the recipe {name} is always in {format}. Leave quant_format out.")
        if "HIF8" in (format, gradient_format) and (recipe.is_mx or format != gradient_format):
            raise PlanError(f"HIF8 does not go with the recipe {name}. Use hif8_pertensor.")
        if size != DEFAULT_BLOCK_SIZE and not recipe.is_mx:
            raise PlanError(f"the recipe {name} has no blocks. Leave quant_block_size out, or use mxfp8.")
        tiles = {"tensor": (None, None), "row": (1, None), "block": (1, size), "square": (size, size)}

        def scaling(format: Format, shared: str) -> Scaling:
            if recipe.is_mx:
                return Scaling(format, tiles[shared], "mx")
            return Scaling(format, tiles[shared], "power of 2" if recipe.power_of_2_scales else "float")

        return cls(
            scaling(FORMATS[format], recipe.activations),
            scaling(FORMATS[format], recipe.weights),
            scaling(GRADIENT_FORMATS[gradient_format], recipe.activations),
        )


class Arithmetic:
    """No scale is shared between groups, so an expert's result does not depend on which rank has it."""

    name = "emulated"

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        self.in_forward: Arithmetic = self

    def quantize(self, matrices: Tensor, scaling: Scaling) -> Quantized:
        return scaling.quantize(matrices)

    def multiply(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        """left @ right.T"""
        # A power of two changes no mantissa, so bf16 holds such values exactly.
        exact = dtype if dtype == torch.bfloat16 and left.scaling.kind != "float" else torch.float32
        with torch.autocast(left.data.device.type, enabled=False):
            return (left.restored().to(exact) @ right.restored().to(exact).T).to(dtype)

    def by_weight(
        self, rows: Tensor, scaling: Scaling, weight: Quantized, groups: GroupSizes | None
    ) -> Tensor:
        """rows @ weight.T"""
        if not len(rows):
            return rows.new_empty(0, weight.data.shape[-2])
        if groups is None:
            return self.multiply(self.quantize(rows, scaling), weight, rows.dtype)
        parts = enumerate(rows.split(groups.sizes))
        return torch.cat([self.by_weight(own, scaling, weight[index], None) for index, own in parts])

    def over_rows(
        self, left: Tensor, right: Tensor, scalings: Sequence[Scaling], groups: GroupSizes | None
    ) -> Tensor:
        """left.T @ right"""
        if groups is not None:
            parts = zip(left.split(groups.sizes), right.split(groups.sizes), strict=True)
            return torch.stack([self.over_rows(*own, scalings, None) for own in parts])
        if not len(left):
            return left.new_zeros(left.shape[1], right.shape[1])
        count, step = left.shape[0], self.scheme.alignment
        missing = (count + step - 1) // step * step - count
        if torch.compiler.is_compiling() or missing:  # one graph serves all lengths
            left, right = (F.pad(rows, (0, 0, 0, missing)) for rows in (left, right))
        first, second = (
            self.quantize(rows, own.mT).mT for rows, own in zip((left, right), scalings, strict=True)
        )
        return self.multiply(first, second, left.dtype)
