"""The training arguments' `optim`, for those optimizers that are ours."""

import ast
from contextlib import suppress
from typing import Any

from transformers.training_args import OptimizerNames

from fsdp_factory._base.compat.trainers import add_optimizer_name
from fsdp_factory._base.errors import PlanError
from fsdp_factory.engine.root_module import OUR_OPTIMIZERS
from .base import TrainerPart

_WORDS = {"true": True, "false": False, "none": None, "null": None}

add_optimizer_name(OptimizerNames, "muon")


class TrainerOptimizers(TrainerPart):
    optimizer: Any

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        name, own = OUR_OPTIMIZERS.get(self.args.optim), self.args
        if name is None or self.optimizer is not None or self.optimizer_cls_and_kwargs is not None:
            return super().create_optimizer(*args, **kwargs)
        betas = own.adam_beta1, own.adam_beta2
        options = optimizer_options(name, own.learning_rate, own.weight_decay, betas, own.adam_epsilon)
        decay = set(self.get_decay_parameter_names(self.model)).__contains__
        self.optimizer = self._engine.optimizer(name, decay=decay, **options | _parsed(own.optim_args or ""))
        return self.optimizer


def optimizer_options(
    name: str, lr: float, weight_decay: float, betas: tuple[float, float], eps: float
) -> dict[str, Any]:
    """A trainer's settings, for `engine.optimizer`. Its Adafactor takes the rate as the step itself."""
    own: dict[str, Any] = {"relative_step": False} if name == "adafactor" else {"betas": betas, "eps": eps}
    return own | {"lr": lr, "weight_decay": weight_decay}


def _parsed(text: str) -> dict[str, Any]:
    """As the keywords of a call, in which a bare word is text."""

    def value(node: ast.expr) -> Any:
        return _WORDS.get(node.id.lower(), node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)

    with suppress(SyntaxError, ValueError):
        call = ast.parse(f"f({text})", mode="eval").body
        if isinstance(call, ast.Call) and not call.args and all(own.arg for own in call.keywords):
            return {str(own.arg): value(own.value) for own in call.keywords}
    raise PlanError(
        f"optim_args={text!r} cannot be read. Write it as in \"momentum=0.9, adamw_modules='*.q_proj'\", "
        "with quotes around a pattern."
    )
