"""Which parts of a model only some batches reach."""

import functools
import inspect
import re
from contextlib import ExitStack
from dataclasses import dataclass

from transformers import PreTrainedModel

from fsdp_factory.config.patterns import generalize
from fsdp_factory.models.structure import find_blocks

from ..dry_run.proxy import ProxyModel

_MODALITY = re.compile(
    r"(.*_)?(pixel_values.*|input_(features|values)|images|image_patches|cross_attention_states)"
)


@dataclass(frozen=True)
class Modalities:
    inputs: tuple[str, ...] = ()
    """What the model takes beside text."""
    optional: tuple[str, ...] = ()
    """The blocks that do not run on text alone."""
    idle: frozenset[str] | None = frozenset()
    """All such modules. None if the model could not be traced on text alone."""


def find_modalities(model: PreTrainedModel) -> Modalities:
    takes = inspect.signature(model.forward).parameters
    inputs, blocks = tuple(filter(_MODALITY.fullmatch, takes)), find_blocks(model)
    # A second list of blocks may be a tower, whatever its input is called.
    if "input_ids" not in takes or not (inputs or len(generalize(blocks)) > 1):
        return Modalities()
    try:
        idle = _idle_on_text(ProxyModel(model))
    except Exception:
        return Modalities(inputs, idle=None)
    optional = tuple(name for name in blocks if name in idle)
    return Modalities(inputs, optional, idle) if inputs or optional else Modalities()


def _idle_on_text(proxy: ProxyModel) -> frozenset[str]:
    idle = {name for name, _ in proxy.model.named_modules()}

    def note(name: str, *_: object) -> None:
        idle.discard(name)

    with ExitStack() as stack:
        for name, module in proxy.model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(functools.partial(note, name)))
        proxy.run(proxy.linear)
    return frozenset(idle)
