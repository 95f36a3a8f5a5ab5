"""Splitting adapters along with the layers that they add to.

Of LoRA's two factors, the one on the split side of a layer is split in the same way, and the other is whole.
Under any other adapter, the layer itself stays whole.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from fsdp_factory._base.chain import chain
from fsdp_factory._base.errors import Problems
from fsdp_factory.config.plans import ParallelEngineConfig
from fsdp_factory.models.adapters.wrappers import bare, find_wrappers, is_auxiliary, layer_in
from fsdp_factory.models.custom_experts import find_custom_experts
from fsdp_factory.models.structure import contains, find_blocks, is_experts, output_dim, projection_names
from .collectives import Group
from .expert.compute import LOW_RANK, apply_split_experts
from .expert.resolve import ExpertLayout
from .placement import Placement, Split
from .tensor.resolve import TensorLayout


def check_adapters(config: ParallelEngineConfig, model: nn.Module) -> None:
    wrappers, problems = find_wrappers(model), Problems()
    with bare(model):
        blocks = find_blocks(model)
        customs = find_custom_experts(model) if wrappers and config.expert_parallel_size > 1 else {}
    held = {p for wrapper in wrappers.values() for p in wrapper.parameters() if not p.is_meta}
    if len({parameter.data_ptr() for parameter in held}) < len(held):
        problems.append(
            "adapters that are views of one another cannot be sharded. Set ensure_weight_tying=False."
        )
    splits_blocks = config.tensor_parallel_size > 1 or config.expert_parallel_size > 1
    for name, wrapper in wrappers.items():
        layer = layer_in(wrapper)
        if any(contains(custom, name) for custom in customs):
            problems.append(
                f"{name} bypasses transformers' experts interface, so it cannot both have an adapter and be "
                "dealt out. Adapt other layers, or use ep_size=1."
            )
        elif is_auxiliary(wrapper):
            is_composite = is_experts(layer) or any(True for _ in layer.children())
            if any(contains(name, block) and name != block for block in blocks) or (
                splits_blocks and is_composite and any(contains(block, name) for block in blocks)
            ):
                problems.append(
                    f"modules_to_save copies {name} as a whole. Name the layers inside it instead."
                )
        elif is_experts(layer):
            problems.extend(
                f"target_parameters cannot adapt {name}.{link.parameter_name}. Name the experts' matrices."
                for _, link in _chain(name, wrapper)
                if link.parameter_name not in projection_names(layer)
            )
    problems.raise_if_any()


def unsplittable(model: nn.Module) -> set[str]:
    """Parameters of the bare model whose adapters need them whole."""
    return {
        name
        for path, wrapper in find_wrappers(model).items()
        if not (_is_low_rank_linear(wrapper) or _is_on_experts(wrapper))
        for name, _ in layer_in(wrapper).named_parameters(prefix=path)
    }


def linear_factors(model: nn.Module) -> dict[str, Any]:
    """By layer, the wrappers whose factors follow its split."""
    return {name: wrapper for name, wrapper in find_wrappers(model).items() if _is_low_rank_linear(wrapper)}


def factor_splits(model: nn.Module, tensor: TensorLayout) -> dict[str, Split]:
    splits: dict[str, Split] = {}

    def follow(path: str, factors: nn.Module, split: Split | None, dim: int) -> None:
        if split:
            splits.update({name: replace(split, dim=dim) for name, _ in factors.named_parameters(path)})

    linears = linear_factors(model)
    for region in tensor.regions:
        for name in linears.keys() & region.colwise:
            follow(f"{name}.lora_B", linears[name].lora_B, region.colwise[name], 0)
        if (rowwise := region.rowwise) in linears:
            follow(f"{rowwise}.lora_A", linears[rowwise].lora_A, tensor.splits[f"{rowwise}.weight"], 1)
    for name, path, link in _on_experts(model):
        split = tensor.splits.get(f"{name}.{link.parameter_name}")
        if link.parameter_name == projection_names(layer_in(link))[0]:
            follow(f"{path}.lora_B", link.lora_B, split, 0)
        else:
            follow(f"{path}.lora_A", link.lora_A, split, 1)
    return splits


def expert_factor_placements(model: nn.Module, experts: ExpertLayout) -> dict[str, Placement]:
    """PEFT stacks the experts' factors as [expert x rank, inputs] and [outputs, rank x expert]."""
    placements = {}
    for name, path, link in _on_experts(model):
        if grid := experts.grids.get(name):
            count, own = link.num_experts, link.num_experts // grid.degree
            for factor, first in link.lora_A.named_parameters(f"{path}.lora_A"):
                placements[factor] = Placement(
                    tuple(first.shape), grid, Split.even(0, len(first), grid.degree)
                )
            for factor, second in link.lora_B.named_parameters(f"{path}.lora_B"):
                runs = tuple(
                    tuple(range(start, start + own) for start in range(mp_rank * own, second.shape[1], count))
                    for mp_rank in range(grid.degree)
                )
                placements[factor] = Placement(tuple(second.shape), grid, Split(1, runs))
    return placements


def apply_expert_factors(model: nn.Module, *_: object) -> None:
    """Runs before the passes that split experts. PEFT would add B @ A to all their weights first."""
    by_experts: dict[nn.Module, dict[str, Any]] = {}
    for *_path, link in _on_experts(model):
        by_experts.setdefault(layer_in(link), {})[link.parameter_name] = link
        chain(link).replace("lora.bypass", link.base_layer.__call__)
    for experts, links in by_experts.items():
        vars(experts)[LOW_RANK] = links
        apply_split_experts("lora.experts", experts, Group(None))


def _is_low_rank_linear(wrapper: Any) -> bool:
    from peft.tuners.lora import Linear

    return type(wrapper) is Linear and not wrapper.lora_variant and output_dim(wrapper.base_layer) is not None


def _is_on_experts(wrapper: Any) -> bool:
    return not is_auxiliary(wrapper) and is_experts(layer_in(wrapper))


def _on_experts(model: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """The experts' name in the bare model, with each of their wrappers and its own name."""
    wrappers: Mapping[str, Any] = find_wrappers(model)
    for name, wrapper in wrappers.items():
        if _is_on_experts(wrapper):
            yield from ((name, *link) for link in _chain(name, wrapper))


def _chain(path: str, wrapper: Any) -> Iterator[tuple[str, Any]]:
    """PEFT wraps a module once for each parameter that it adapts."""
    while not is_experts(wrapper):
        yield path, wrapper
        path, wrapper = f"{path}.base_layer", wrapper.base_layer
