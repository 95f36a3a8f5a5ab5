"""A full-size config for each type: its default, with what that leaves unset or switched off."""

import copy

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fsdp_factory.models.classes import auto_class_name, class_for

_OTHER_TASKS = {
    "seq2seq-lm": "bart longt5 m2m_100 marian mbart mt5 pegasus switch_transformers t5 t5gemma umt5",
    "speech-seq2-seq": "whisper",
    "masked-lm": "albert bert deberta-v2 distilbert electra modernbert roberta",
    "sequence-classification": "bart bert gpt2 llama qwen3_moe t5",
    "token-classification": "bert deberta-v2 qwen3",
    "question-answering": "bert llama",
    "image-classification": "convnext dinov2 resnet swin vit",
    "image-text-to-text": (
        "idefics3 internvl llama4 llava mistral3 mllama paligemma qwen2_5_vl qwen2_vl qwen3_5 "
        "qwen3_vl qwen3_vl_moe"
    ),
}
CAUSAL = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
NAMES = [*CAUSAL, *(f"{name}+{task}" for task, names in _OTHER_TASKS.items() for name in names.split())]

_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_SECTIONS = {"rope_parameters": _ROPE | {"mrope_section": [16, 24, 24]}}
_GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_DELTA_NET = {"rms_norm_eps": 1e-3}
"""Shrunk heads are 4 wide, so that their norm divides by nearly zero, and amplifies rounding above 1e-4."""

SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 9, 18]},
    "blt": {"use_cache": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [24, 20, 20]}}},
    "convnext": {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 2, 1], "image_size": 32},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0, "kv_n_heads": 8}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dory": {"num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 2, "n_routed_experts": 128, "num_experts_per_tok": 6},
    "gemma4_text": _GEMMA4_MOE,
    "glm4_moe": {"head_dim": 128},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "hrm_text": {"num_hidden_layers": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": 8},
    "lfm2": {"full_attn_idxs": [2, 5, 8]},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "llama4": {"vision_config": {"hidden_size": 1408, "vision_output_dim": 4096}},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen2_5_vl": {"text_config": _SECTIONS, "vision_config": {"hidden_size": 1280, "out_hidden_size": 8192}},
    "qwen2_vl": {"text_config": _SECTIONS, "vision_config": {"hidden_size": 8192}},
    "qwen3_5": {"vision_config": {"out_hidden_size": 4096}},
    "qwen3_5_moe": {"text_config": _DELTA_NET},
    "qwen3_5_moe_text": _DELTA_NET,
    "qwen3_next": _DELTA_NET,
    "qwen3_vl": {"vision_config": {"out_hidden_size": 4096, "deepstack_visual_indexes": [0]}},
    "qwen3_vl_moe": {"vision_config": {"out_hidden_size": 2048}},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_shape": (4, 4), "hash_seed": 0, "num_buckets": 4},
    "resnet": {"hidden_sizes": [16, 32], "depths": [1, 2]},
    "swin": {"embed_dim": 24, "depths": [2, 2], "num_heads": [2, 4], "image_size": 56},
    "xlm": {"causal": True},
    "xlstm": {"use_cache": False},
    "xmod": {"default_language": "en_XX"},
}


DRAFTERS = ("gemma4_assistant", "gemma4_unified_assistant")
"""They run only on another model's keys and values, and have no loss."""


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


def starter(name):
    """The class, and its config."""
    model_type, _, task = name.partition("+")
    config = transformers.CONFIG_MAPPING[model_type](**copy.deepcopy(SETTINGS.get(model_type, {})))
    cls = class_for(auto_class_name(task or "causal-lm"), type(config))
    parts = (getattr(config, part, None) for part in config.sub_configs)
    config = next((part for part in parts if type(part) is cls.config_class), config)
    for part in (config, getattr(config, "text_config", None)):
        for switch in () if task else ("is_decoder", "output_router_logits"):
            if getattr(part, switch, None) is False:
                setattr(part, switch, True)
    if "classification" in task and getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = 0
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    return cls, config
