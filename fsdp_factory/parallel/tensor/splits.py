"""From the layers that tensor parallelism has chosen, to how each of their parameters is cut."""

from collections.abc import Collection
from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel

from ...models.layers import output_dim, widths
from ...models.structure import ancestors, first_names, input_embeddings, parameter_aliases
from ..placement import Split, chunks
from .regions import Region


def can_share(size: int, ways: int) -> bool:
    """Whether each peer gets something."""
    return all(chunks(size, ways))


def vocabulary_layers(
    model: PreTrainedModel, ways: int, unsplittable: Collection[str]
) -> tuple[list[str], list[str]]:
    """The embeddings and output layers to split. A tied weight is split for all its users or for none."""
    ends = (input_embeddings(model), model.get_output_embeddings())
    weights = {id(getattr(module, "weight", None)) for module in ends}
    embeddings: list[str] = []
    heads: list[str] = []
    for name, tied in parameter_aliases(model).items():
        if id(weight := model.get_parameter(name)) not in weights or not can_share(len(weight), ways):
            continue
        users = {path: model.get_submodule(path) for path in (next(ancestors(n)) for n in tied)}
        own = {id(parameter) for module in users.values() for parameter in module.parameters()}
        is_free = all(id(model.get_parameter(n)) not in own for n in unsplittable)
        if is_free and all(isinstance(m, nn.Embedding) or output_dim(m) == 0 for m in users.values()):
            for path, module in users.items():
                (embeddings if isinstance(module, nn.Embedding) else heads).append(path)
    return embeddings, heads


def parameter_splits(
    model: PreTrainedModel, ways: int, regions: list[Region], gathered: list[str], embeddings: list[str]
) -> dict[str, Split]:
    splits: dict[str, Split] = {}
    by_output = {name: split for region in regions for name, split in region.columns.items() if split}
    for name in gathered:
        layer = model.get_submodule(name)
        by_output[name] = Split.even(output_dim(layer) or 0, widths(layer)[1], ways)
    for name, split in by_output.items():
        splits[f"{name}.weight"] = split
        if model.get_submodule(name).bias is not None:
            splits[f"{name}.bias"] = replace(split, dim=0)
    for region in regions:
        layer = model.get_submodule(region.row)
        splits[f"{region.row}.weight"] = Split.even(1 - (output_dim(layer) or 0), widths(layer)[0], ways)
        splits |= region.per_head
    for name in embeddings:
        splits[f"{name}.weight"] = Split.even(0, len(model.get_submodule(name).weight), ways)
    first_name = first_names(parameter_aliases(model))
    return {first_name[name]: split for name, split in splits.items()}
