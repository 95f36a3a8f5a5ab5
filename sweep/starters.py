"""A full-size config for each type: its default, with what that leaves unset or switched off."""

import copy

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASS_NAMES

_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}

SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 9, 18]},
    "blt": {"use_cache": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [24, 20, 20]}}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0, "kv_n_heads": 8}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dory": {"num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 2, "n_routed_experts": 128, "num_experts_per_tok": 6},
    "gemma4_assistant": {"text_config": _ASSISTANT},
    "gemma4_text": _GEMMA4_MOE,
    "glm4_moe": {"head_dim": 128},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "hrm_text": {"num_hidden_layers": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": 8},
    "lfm2": {"full_attn_idxs": [2, 5, 8]},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_shape": (4, 4), "hash_seed": 0, "num_buckets": 4},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
}


def _text(index, rows=2):
    tokens = torch.randint(3, 60, (rows, 16), generator=torch.Generator().manual_seed(index))
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens < 8 * (1 + index % 3), -100)}


def _captions(index):
    pixels = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(index))
    return _text(index) | {"pixel_values": pixels}


def _codes(index):
    batch = _text(index, rows=8)
    return batch | {"labels": batch["labels"].view(2, 4, 16).mT.contiguous()}


BATCHES = {"git": _captions, "musicgen": _codes, "musicgen_melody": _codes, "reformer": _text}
"""For the types that cannot take plain rows of text."""


def starter(model_type):
    """The class, and its config."""
    cls = getattr(transformers, CLASS_NAMES[model_type])
    config = transformers.CONFIG_MAPPING[model_type](**copy.deepcopy(SETTINGS.get(model_type, {})))
    parts = (getattr(config, name, None) for name in config.sub_configs)
    config = next((part for part in parts if type(part) is cls.config_class), config)
    for part in (config, getattr(config, "text_config", None)):
        for switch in ("is_decoder", "output_router_logits"):
            if getattr(part, switch, None) is False:
                setattr(part, switch, True)
    return cls, config
