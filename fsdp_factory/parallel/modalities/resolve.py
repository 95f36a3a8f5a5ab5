"""Which parts of a model only some batches reach."""

import inspect
from dataclasses import dataclass

from fsdp_factory.config.patterns import generalize
from fsdp_factory.models.structure import find_blocks

from ..dry_run.run import DryRun


@dataclass(frozen=True)
class Modalities:
    inputs: tuple[str, ...] = ()
    """What the model takes beside text."""
    optional: tuple[str, ...] = ()
    """The blocks that do not run on text alone."""
    idle: frozenset[str] | None = frozenset()
    """All such modules. None if the model could not be traced on text alone."""


def find_modalities(dry_run: DryRun) -> Modalities:
    model, inputs, blocks = dry_run.model, dry_run.modalities, find_blocks(dry_run.model)
    # A second list of blocks may be a tower, whatever its input is called.
    if "input_ids" not in inspect.signature(model.forward).parameters or not (
        inputs or len(generalize(blocks)) > 1
    ):
        return Modalities()
    try:
        idle = dry_run.idle
    except Exception:
        return Modalities(inputs, idle=None)
    optional = tuple(name for name in blocks if name in idle)
    return Modalities(inputs, optional, idle) if inputs or optional else Modalities()
