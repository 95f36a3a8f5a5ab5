"""Tiny models of unlike families, with sizes that few world sizes divide."""

import copy

import pytest
import torch
import transformers

VOCAB = 67
_TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_PLAIN = _TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_DENSE = _PLAIN | {"intermediate_size": 40, "num_key_value_heads": 2}
_ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
_ENCODER = _PLAIN | {"intermediate_size": 40}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
_DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0, 1.5, 2.0, 2.5],
    "long_factor": [3.0, 5.0, 7.0, 9.0],
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 4}
_LATENT = _DENSE | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 12, "v_head_dim": 6}
_LATENT |= {
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "moe_intermediate_size": 16,
    "num_experts_per_tok": 2,
}
_INDEXER = {"index_n_heads": 32, "index_head_dim": 8}
"""So many heads that no scores tie at zero."""
_SPARSE = _LATENT | _INDEXER | {"index_topk": 5, "first_k_dense_replace": 1}
_SPARSE |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_BART = _TOKENS | {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 40}

CAUSAL = {
    "llama": ("LlamaForCausalLM", _DENSE | {"tie_word_embeddings": True, "rope_parameters": _LLAMA3_ROPE}),
    "qwen3": ("Qwen3ForCausalLM", _DENSE | {"head_dim": 8, "tie_word_embeddings": False}),
    "gpt2": ("GPT2LMHeadModel", _TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}),
    "opt": (
        "OPTForCausalLM",
        _PLAIN | {"ffn_dim": 40, "word_embed_proj_dim": 24, "max_position_embeddings": 32},
    ),
    "gemma2": (
        "Gemma2ForCausalLM",
        _DENSE | {"head_dim": 8, "final_logit_softcapping": 0.5, "sliding_window": 4},
    ),
    "phi": ("PhiForCausalLM", _DENSE),
    "bloom": ("BloomForCausalLM", _TOKENS | {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "mamba": ("MambaForCausalLM", _TOKENS | {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}),
    "mixtral": ("MixtralForCausalLM", _DENSE | _ROUTED | {"num_local_experts": 4}),
    "granitemoe": (
        "GraniteMoeForCausalLM",
        _DENSE | _ROUTED | {"num_local_experts": 4, "logits_scaling": 3.0, "tie_word_embeddings": True},
    ),
}
OTHERS = {
    "qwen3_moe": ("Qwen3MoeForCausalLM", _DENSE | _ROUTED | {"num_experts": 12, "moe_intermediate_size": 12}),
    "gpt_oss": (
        "GptOssForCausalLM",
        _DENSE
        | _ROUTED
        | {"num_local_experts": 4, "head_dim": 8, "intermediate_size": 64, "sliding_window": 4},
    ),
    "gemma3": ("Gemma3ForCausalLM", _DENSE | {"head_dim": 8, "sliding_window": 4}),
    "gpt_neox": ("GPTNeoXForCausalLM", _ENCODER),
    "phi3": ("Phi3ForCausalLM", _DENSE | {"intermediate_size": 42}),
    "apertus": ("ApertusForCausalLM", _DENSE),
    "olmo2": ("Olmo2ForCausalLM", _DENSE),
    "falcon": ("FalconForCausalLM", _PLAIN),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        _DENSE
        | _ROUTED
        | {"num_experts": 4, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 20},
    ),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        _DENSE
        | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 12, "v_head_dim": 6}
        | {
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 8,
            "first_k_dense_replace": 1,
            "moe_intermediate_size": 16,
        }
        | {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
    ),
    "ergo": (
        "ErgoForCausalLM",
        _DENSE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "diffllama": ("DiffLlamaForCausalLM", _DENSE),
    "cohere": ("CohereForCausalLM", _DENSE | {"logit_scale": 0.25, "use_qk_norm": True}),
    "gpt_neo": (
        "GPTNeoForCausalLM",
        _PLAIN
        | {"attention_types": [[["global", "local"], 1]], "window_size": 4, "max_position_embeddings": 32},
    ),
    "bamba": (
        "BambaForCausalLM",
        _DENSE
        | {"attn_layer_indices": [1], "z_loss_coefficient": 0.1}
        | {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 4},
    ),
    "llama4": (
        "Llama4ForCausalLM",
        _DENSE
        | {"head_dim": 8, "intermediate_size_mlp": 40, "num_local_experts": 2, "attention_chunk_size": 3}
        | {"no_rope_layer_interval": 2, "floor_scale": 17, "attn_scale": 2.0},
    ),
    "dynamic_rope": (
        "LlamaForCausalLM",
        _DENSE | {"max_position_embeddings": 6, "rope_parameters": _DYNAMIC_ROPE},
    ),
    "long_rope": (
        "Phi3ForCausalLM",
        _DENSE
        | {"max_position_embeddings": 64, "original_max_position_embeddings": 8}
        | {"rope_parameters": _LONG_ROPE},
    ),
    "lfm2": ("Lfm2ForCausalLM", _DENSE | {"layer_types": ["full_attention", "conv"]}),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        _DENSE
        | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8, "mlp_only_layers": [0, 1]}
        | {"linear_key_head_dim": 4, "linear_value_head_dim": 4},
    ),
    "kimi_linear": (
        "KimiLinearForCausalLM",
        _LATENT
        | {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense", "sparse"]}
        | {"linear_num_heads": 4, "linear_head_dim": 8, "num_local_experts": 4},
    ),
    "mamba2": (
        "Mamba2ForCausalLM",
        _TOKENS
        | {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4, "chunk_size": 4}
        | {"num_heads": 8, "head_dim": 4, "n_groups": 2},
    ),
    "nemotron_h": (
        "NemotronHForCausalLM",
        _DENSE
        | {"layers_block_type": ["mamba", "attention"], "head_dim": 8, "ssm_state_size": 4, "chunk_size": 4}
        | {"mamba_num_heads": 8, "mamba_head_dim": 4, "n_groups": 2},
    ),
    "rwkv": ("RwkvForCausalLM", _TOKENS | {"hidden_size": 16, "num_hidden_layers": 2, "context_length": 32}),
    "deepseek_v32": ("DeepseekV32ForCausalLM", _SPARSE),
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", _SPARSE | {"indexer_types": ["full", "shared"]}),
    "deepseek_v4": (
        "DeepseekV4ForCausalLM",
        _PLAIN
        | _INDEXER
        | {
            "head_dim": 16,
            "q_lora_rank": 12,
            "o_groups": 2,
            "o_lora_rank": 8,
            "sliding_window": 4,
            "hc_mult": 2,
        }
        | {"moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2, "index_topk": 3}
        | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]}
        | {"compress_rates": {"heavily_compressed_attention": 5, "compressed_sparse_attention": 2}}
        | {"mlp_layer_types": ["moe", "moe"], "partial_rotary_factor": 0.25},
    ),
    "gemma4": (
        "Gemma4ForCausalLM",
        _DENSE
        | {
            "num_kv_shared_layers": 1,
            "head_dim": 8,
            "global_head_dim": 8,
            "layer_types": ["full_attention"] * 2,
        }
        | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 4},
    ),
    "gemma3_vision": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _DENSE
            | {"head_dim": 8, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
            "vision_config": _TOWER,
            "mm_tokens_per_image": 4,
            "image_token_index": 2,
        },
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {"text_config": _DENSE | {"model_type": "llama"}, "vision_config": _TOWER, "image_token_index": 2}
        | {"vision_feature_layer": -1},
    ),
    "mllama": (
        "MllamaForConditionalGeneration",
        {
            "text_config": _DENSE | {"num_hidden_layers": 3, "cross_attention_layers": [1]},
            "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
            | {"num_global_layers": 1, "attention_heads": 2, "image_size": 8, "patch_size": 4}
            | {"intermediate_layers_indices": [0], "vision_output_dim": 32, "max_num_tiles": 1}
            | {"supported_aspect_ratios": [[1, 1]]},
            "image_token_index": 2,
        },
    ),
    "dbrx": (
        "DbrxForCausalLM",
        _TOKENS
        | {"d_model": 32, "n_heads": 4, "n_layers": 2}
        | {"attn_config": {"kv_n_heads": 2, "rope_theta": 100.0, "clip_qkv": 8.0}}
        | {"ffn_config": {"ffn_hidden_size": 24, "moe_num_experts": 4, "moe_top_k": 2}},
    ),
    "jetmoe": (
        "JetMoeForCausalLM",
        _TOKENS
        | {"hidden_size": 32, "num_hidden_layers": 2, "num_key_value_heads": 2, "kv_channels": 8}
        | {"intermediate_size": 40, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "gpt_neox_japanese": ("GPTNeoXJapaneseForCausalLM", _PLAIN),
    "roberta": ("RobertaForCausalLM", _ENCODER | {"is_decoder": True}),
    "modernbert": (
        "ModernBertForMaskedLM",
        _ENCODER
        | {"local_attention": 4, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
    ),
    "llama_classifier": ("LlamaForSequenceClassification", _DENSE | {"num_labels": 3}),
    "bart_decoder": ("BartForCausalLM", _BART | {"max_position_embeddings": 32}),
    "pegasus_decoder": ("PegasusForCausalLM", _BART | {"max_position_embeddings": 32}),
    "t5": (
        "T5ForConditionalGeneration",
        _TOKENS
        | {
            "d_model": 32,
            "d_kv": 8,
            "d_ff": 40,
            "num_layers": 2,
            "num_heads": 4,
            "decoder_start_token_id": 0,
        },
    ),
    "bert": ("BertForMaskedLM", _ENCODER),
    "bert_classifier": ("BertForSequenceClassification", _ENCODER | {"num_labels": 3}),
    "bert_regressor": ("BertForSequenceClassification", _ENCODER | {"num_labels": 1}),
    "bert_pretraining": ("BertForPreTraining", _ENCODER),
    "nomic_bert": ("NomicBertForMaskedLM", _ENCODER),
}
if "router_logits" not in transformers.GraniteMoePreTrainedModel._can_record_outputs:
    CAUSAL["granitemoe"][1]["output_router_logits"] = False  # the plain model of that release fails with it
_NEWER = ("ErgoForCausalLM", "KimiLinearForCausalLM")
"""Than the oldest transformers that the package serves."""


def config_of(cls, **settings):
    config = cls.config_class(**copy.deepcopy(settings))
    for name, value in vars(config).items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    return config


def randomized(model):
    """No weight keeps a constant default, behind which a tensor that was not loaded could hide."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.1)
    return model


def build(family, **changes):
    class_name, settings = (CAUSAL | OTHERS)[family]
    if class_name in _NEWER and not hasattr(transformers, class_name):
        pytest.skip(f"transformers {transformers.__version__} has no {class_name}")
    cls = getattr(transformers, class_name)
    torch.manual_seed(0)
    return randomized(cls(config_of(cls, **settings | changes)))


def gemma3n():
    """Its rows come second in its hidden states. As it is initialized, its pad token's embedding is zero."""
    cls, sizes = (
        transformers.Gemma3nForCausalLM,
        {"head_dim": 8, "laurel_rank": 4, "hidden_size_per_layer_input": 8},
    )
    layers = {
        "num_kv_shared_layers": 0,
        "activation_sparsity_pattern": [0.0] * 2,
        "layer_types": ["full_attention"] * 2,
    }
    torch.manual_seed(0)
    return cls(
        config_of(cls, **_DENSE | sizes | layers | {"vocab_size_per_layer_input": VOCAB, "pad_token_id": 0})
    )


def plain(path, cls=None):
    """The yardstick: the checkpoint as plain transformers loads it."""
    cls = cls or getattr(transformers, transformers.AutoConfig.from_pretrained(path).architectures[0])
    return cls.from_pretrained(path, dtype=torch.float32).train()
