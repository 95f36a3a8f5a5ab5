"""Turning off what a model draws at random in training, where two runs have to agree."""

import re

from torch import nn
from transformers import PreTrainedModel

from .structure import configs_in

_RATES = re.compile(r"drop|jitter|noise|^mask_.*_prob$")


def silence_noise(model: PreTrainedModel) -> None:
    for owner in (*configs_in(model), *model.modules()):
        settings = vars(owner)
        for name, value in settings.items():
            if isinstance(value, float) and (isinstance(owner, nn.Dropout) or _RATES.search(name)):
                settings[name] = 0.0
