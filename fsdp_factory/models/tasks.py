"""Tasks, which are transformers' `AutoModelFor...` classes under friendlier names."""

import re
from typing import Any

import transformers

from .._compat.hf_models import auto_class_for
from ..errors import PlanError, did_you_mean

_PREFIX = "AutoModelFor"
_OTHER_NAMES = {
    "base": "AutoModel",
    "feature-extraction": "AutoModel",
    "text-generation": "AutoModelForCausalLM",
    "text2text-generation": "AutoModelForSeq2SeqLM",
    "seq2seq-lm": "AutoModelForSeq2SeqLM",
    "text-classification": "AutoModelForSequenceClassification",
    "fill-mask": "AutoModelForMaskedLM",
}
DEFAULT_AUTO_CLASSES = (
    "AutoModelForSeq2SeqLM",
    "AutoModelForImageTextToText",
    "AutoModelForMaskedLM",
    "AutoModelForCausalLM",
    "AutoModel",
)
"""For a model that names no class. Encoders and encoder-decoders have a causal class too, so it is late."""


def auto_class_name(task: str) -> str:
    """Case, dashes and underscores do not matter: `causal-lm`, `causal_lm` and `CausalLM` are one task."""
    autos = (name for name in dir(transformers) if name.startswith(_PREFIX))
    tasks = _OTHER_NAMES | {_dashed(name.removeprefix(_PREFIX)): name for name in autos}
    for known, name in tasks.items():
        if _letters(task) in (_letters(known), _letters(name)):
            return name
    raise PlanError(f"task={task!r} is unknown. {did_you_mean(task, tasks)}")


def class_for(auto_name: str, config_class: type) -> Any:
    return auto_class_for(getattr(transformers, auto_name), config_class)


def default_class(config_class: type) -> Any:
    return next(filter(None, (class_for(name, config_class) for name in DEFAULT_AUTO_CLASSES)), None)


def named_class(config: transformers.PreTrainedConfig) -> Any:
    """The class of transformers that wrote the checkpoint, or None."""
    for name in config.architectures or ():
        found = getattr(transformers, name.removeprefix("FSDP"), None)
        if isinstance(config, getattr(found, "config_class", None) or ()):
            return found
    return None


def _dashed(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name).lower()


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()
