"""Changes to a sharded model that would let its ranks drift apart."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._compat.torch_internals import gathered_parameters
from ..errors import PlanError, abridge


class ParameterGuard:
    """A forward pre-hook. `stand_ins` take the place of stored parameters during a pass."""

    def __init__(self, model: nn.Module, stand_ins: Iterable[nn.Parameter]) -> None:
        self._stored = dict(model.named_parameters())
        self._known = {*self._stored.values(), *stand_ins}

    def __call__(self, model: nn.Module, _: Any) -> None:
        if not self._known.issuperset(model.parameters()):
            self._known.update(gathered_parameters(model))
            if late := [name for name, parameter in model.named_parameters() if parameter not in self._known]:
                raise PlanError(
                    f"{abridge(late, 2)} came into the model after it was sharded, and would differ among "
                    "ranks. Give adapters as peft_config in the model arguments, and not to a trainer. For "
                    "other layers, register a model class that has them."
                )
        if coarse := [n for n, p in self._stored.items() if p.requires_grad and p.dtype != torch.float32]:
            raise PlanError(
                f"{abridge(coarse, 2)} is trainable but not stored in fp32: it was thawed or cast after "
                "sharding. Choose with freeze_modules and param_dtype, when you create the model."
            )
