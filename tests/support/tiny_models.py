"""Tiny stand-ins for the Hub models that the manual and the examples name, with their real tokenizers."""

import torch
import transformers

_NARROW = {"num_hidden_layers": 2, "intermediate_size": 48}
SIZES = {
    "distilbert/distilgpt2": {"n_embd": 96, "n_layer": 2},
    "HuggingFaceTB/SmolLM2-135M-Instruct": _NARROW | {"hidden_size": 72, "head_dim": 8},
    "ibm-granite/granite-3.1-1b-a400m-instruct": _NARROW | {"hidden_size": 64},
}


def save_all(folder):
    """Each in a folder of its Hub name, which a program that runs in `folder` then finds before the Hub's."""
    for name, sizes in SIZES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(name, **sizes)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder / name)
