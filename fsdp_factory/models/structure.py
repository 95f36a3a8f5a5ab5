"""What can be read from a model's module tree: its blocks, its ties, and the layers that can be split."""

import copy
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from fsdp_factory._base.chain import has_foreign_implementation
from fsdp_factory._base.compat.hf_models import block_class_names
from fsdp_factory._base.compat.torch_internals import put
from .configuration import all_configs

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_OWN_BACKWARDS = ("backward_pass",)
"""A reversible layer is differentiated by such a method, where no hook of FSDP's would gather its weights."""


def find_blocks(model: nn.Module) -> list[str]:
    """The repeated layers: the outermost members of a list that are made of several modules.

    Where those only group blocks that transformers names (the stages of a Swin), the inner ones count.
    """
    declared = block_class_names(model)

    def is_declared(module: nn.Module) -> bool:
        return type(module).__name__ in declared

    def search(prefix: str, parent: nn.Module) -> Iterator[str]:
        for name, child in parent.named_children():
            is_candidate = isinstance(parent, _CONTAINERS) and is_callable(child) and _is_composite(child)
            if any(hasattr(child, method) for method in _OWN_BACKWARDS):
                continue
            if is_candidate and (is_declared(child) or not any(map(is_declared, _listed_in(child)))):
                yield prefix + name
            else:
                yield from search(f"{prefix}{name}.", child)

    return list(search("", model))


def is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def has_transformers_forward(model: nn.Module) -> bool:
    return type(model).forward.__module__.startswith("transformers.")


def contains(outer: str, inner: str) -> bool:
    return not outer or inner == outer or inner.startswith(outer + ".")


def ancestors(name: str) -> Iterator[str]:
    """From the parent up to the root, whose name is empty."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def enclosing(name: str, candidates: Container[str]) -> str:
    """The innermost candidate around a module or tensor, or the root."""
    return next((outer for outer in ancestors(name) if outer in candidates), "")


def aliases(named: Iterable[tuple[str, Tensor]]) -> dict[str, tuple[str, ...]]:
    """Each tensor's first name, with all of its names. Tied weights have several."""
    names: dict[int, list[str]] = {}
    for name, tensor in named:
        names.setdefault(id(tensor), []).append(name)
    return {group[0]: tuple(group) for group in names.values()}


def first_names(groups: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """The reverse of `aliases`: for each name, its tensor's first."""
    return {alias: name for name, tied in groups.items() for alias in tied}


def parameter_aliases(model: nn.Module) -> dict[str, tuple[str, ...]]:
    return aliases(model.named_parameters(remove_duplicate=False))


def state_aliases(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """Parameters and persistent buffers."""
    return aliases(item for item in model.state_dict(keep_vars=True).items() if isinstance(item[1], Tensor))


def tensor_at(model: nn.Module, name: str) -> Tensor:
    path, _, leaf = name.rpartition(".")
    return getattr(model.get_submodule(path), leaf)


def map_parameters(model: nn.Module, convert: Callable[[nn.Parameter], Tensor]) -> None:
    """Replaces every parameter and keeps the ties, which `Module.to` and `to_empty` undo."""
    for name, tied in parameter_aliases(model).items():
        old = model.get_parameter(name)
        new = nn.Parameter(convert(old), old.requires_grad)
        for alias in tied:
            put(model, alias, new)


def input_embeddings(model: PreTrainedModel) -> nn.Module | None:
    try:
        return model.get_input_embeddings()
    except NotImplementedError:
        return None


def inner_models(model: nn.Module) -> list[PreTrainedModel]:
    return [
        module for module in model.modules() if isinstance(module, PreTrainedModel) and module is not model
    ]


def configs_in(model: PreTrainedModel) -> Iterator[PreTrainedConfig]:
    """Those of its inner models too, which may hold copies."""
    return (config for owner in (model, *inner_models(model)) for config in all_configs(owner.config))


def _is_composite(module: nn.Module) -> bool:
    return any(next(child.parameters(), None) is not None for child in module.children())


def _listed_in(module: nn.Module) -> Iterator[nn.Module]:
    return (item for inner in module.modules() if isinstance(inner, _CONTAINERS) for item in inner.children())


_RATES = re.compile(r"drop|jitter|noise|^mask_.*_prob$")


def silence_noise(model: PreTrainedModel) -> None:
    for owner, name in _rates_of_noise((*configs_in(model), *model.modules())):
        vars(owner)[name] = 0.0


def has_noise(model: nn.Module) -> bool:
    return any(vars(owner)[name] for owner, name in _rates_of_noise(model.modules()))


def _rates_of_noise(owners: Iterable[object]) -> Iterator[tuple[object, str]]:
    for owner in owners:
        for name, value in vars(owner).items():
            if isinstance(value, float) and (isinstance(owner, nn.Dropout) or _RATES.search(name)):
                yield owner, name


FP8_MATMULS = "_fsdp_factory_low_precision"
"""The attribute under which a converted module finds, by weight, the function that multiplies by it."""
_EXPERT_FLAGS = ("has_gate", "has_bias", "is_transposed")


def output_dim(module: nn.Module) -> int | None:
    """The dimension of `weight` that counts outputs, or None if the module is more than a linear map."""
    if has_foreign_implementation(module):
        return None
    if type(module).forward is Conv1D.forward:
        return 1
    if isinstance(module, nn.Linear) and (
        type(module).forward is nn.Linear.forward or _acts_as_linear(module)
    ):
        return 0
    return None


def linear_weights(model: nn.Module) -> Iterator[tuple[str, int]]:
    """Those of linear layers and stacked experts, but not routers', each with its dimension of inputs."""
    for path, module in model.named_modules():
        if any(own.endswith(("gate", "router")) for own in path.split(".")):
            continue
        if isinstance(module, nn.Linear | Conv1D):
            yield f"{path}.weight", -2 if isinstance(module, Conv1D) else -1
        elif is_experts(module) or "Experts" in type(module).__name__:
            stacks = (name for name, own in module.named_parameters(path, recurse=False) if own.ndim == 3)
            yield from ((name, -2 if getattr(module, "is_transposed", False) else -1) for name in stacks)


VALUES_SHAPE = "_fsdp_factory_values_shape"
"""The attribute of a parameter that is stored quantized, as bytes of another shape."""


def unrounded_meta(tensor: Tensor) -> Tensor:
    """On meta, what it stands for."""
    is_float = tensor.is_floating_point() or hasattr(tensor, VALUES_SHAPE)
    shape = getattr(tensor, VALUES_SHAPE, tensor.shape)
    return torch.empty(shape, dtype=torch.float32 if is_float else tensor.dtype, device="meta")


def widths(linear: Any) -> tuple[int, int]:
    """Inputs and outputs."""
    rows, columns = linear.weight.shape
    return (rows, columns) if isinstance(linear, Conv1D) else (columns, rows)


def matmul(linear: Any, inputs: Tensor) -> Tensor:
    """The layer without its bias."""
    if multiply := vars(linear).get(FP8_MATMULS, {}).get("weight"):
        return multiply(inputs)
    return inputs @ linear.weight if isinstance(linear, Conv1D) else F.linear(inputs, linear.weight)


def is_batch_norm(module: nn.Module) -> bool:
    return type(module).forward is nn.BatchNorm2d.forward  # shared by all dimensions


def is_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' experts interface: stacked weights, described by these flags."""
    return all(hasattr(module, flag) for flag in _EXPERT_FLAGS) and hasattr(module, "down_proj")


def projection_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def stacked_names(experts: Any) -> list[str]:
    """The parameters whose first dimension counts experts."""
    suffixes = ("", "_bias") if experts.has_bias else ("",)
    return [name + suffix for name in projection_names(experts) for suffix in suffixes]


def _acts_as_linear(module: nn.Linear) -> bool:
    generator = torch.Generator().manual_seed(0)
    inputs, weight, bias = (torch.randn(shape, generator=generator) for shape in ((2, 2, 3), (4, 3), (4,)))
    small = {id(module.weight): nn.Parameter(weight)}
    if module.bias is not None:
        small[id(module.bias)] = nn.Parameter(bias)
    try:
        twin = copy.deepcopy(module, small)
        return torch.allclose(twin.forward(inputs), F.linear(inputs, twin.weight, twin.bias), atol=1e-5)
    except Exception:
        return False
