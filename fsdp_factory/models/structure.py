"""What can be read from a model's module tree, and changes to all of it."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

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
    for owner in (*configs_in(model), *model.modules()):
        settings = vars(owner)
        for name, value in settings.items():
            if isinstance(value, float) and (isinstance(owner, nn.Dropout) or _RATES.search(name)):
                settings[name] = 0.0
