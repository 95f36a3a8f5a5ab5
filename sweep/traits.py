"""What kind of model a type is. The sweep's own view, so that the engine does not grade itself."""

import re

from torch import nn

_RECURRENT = re.compile(r"Mamba|DeltaNet|DeltaAttention|LinearAttention|LightningAttention|Rglru|Rwkv|LSTM")


def has_experts(model):
    return any(re.search(r"Experts", type(module).__name__) for module in model.modules())


def mixes_by_attention_alone(model):
    """No recurrence, linear attention or convolution along the text."""
    return not any(
        isinstance(module, nn.Conv1d) or _RECURRENT.search(type(module).__name__)
        for name, module in model.get_decoder().named_modules()
        if "audio" not in name
    )
