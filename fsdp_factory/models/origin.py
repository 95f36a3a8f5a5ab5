"""What `ModelLoader` knows about a model and the engine needs later. It travels on the model."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fsdp_factory.config.arguments import DEFAULT_SEED
from .hf_files.keymap import KeyMap
from .hf_files.source import SourceFiles

_ATTRIBUTE = "_fsdp_factory_origin"


@dataclass
class Origin:
    seed: int = DEFAULT_SEED
    vocabulary_change: tuple[int, int] | None = None
    """The checkpoint's size and the model's."""
    has_new_labels: bool = False
    files: SourceFiles = field(default_factory=SourceFiles)
    config: Any = None
    """As the files have it."""
    keymap: KeyMap | None = None
    """Set once weights are read, for export."""
    beyond_source: set[str] = field(default_factory=set)
    """Parameters that were drawn, or came with an adapter, so that an adapter's file has to hold them."""
    adapter_values: dict[str, Tensor] = field(default_factory=dict)
    """From a saved adapter, until the engine has read them."""
    notes: list[str] = field(default_factory=list)
    """What loading has to tell the user."""


def origin_of(model: nn.Module) -> Origin:
    return vars(model).setdefault(_ATTRIBUTE, Origin())
