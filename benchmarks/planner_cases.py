"""Models that are deep enough for the planner to leave blocks out, and layouts for them."""

from typing import NamedTuple

_COMMON = {"vocab_size": 8003, "hidden_size": 256, "num_hidden_layers": 6, "num_attention_heads": 8}
_DENSE = _COMMON | {"intermediate_size": 704, "num_key_value_heads": 2}
_ROUTED = {"moe_intermediate_size": 192, "num_experts_per_tok": 2}
_DELTA_NET = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
_DELTA_NET |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
_TOWER = {"depth": 6, "hidden_size": 128, "intermediate_size": 256, "num_heads": 4, "out_hidden_size": 256}
_TOWER |= {"fullatt_block_indexes": [2, 5]}
_IMAGE_TOKENS = {"image_token_id": 8000, "video_token_id": 8001, "vision_start_token_id": 8002}
MODELS = {
    "llama": _DENSE,
    "gpt2": {
        "vocab_size": 8003,
        "n_embd": 256,
        "n_layer": 6,
        "n_head": 8,
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
    "gemma2": _DENSE | {"head_dim": 32, "sliding_window": 128, "num_hidden_layers": 8},
    "qwen3_moe": _DENSE | _ROUTED | {"num_experts": 8},
    "deepseek_v3": _COMMON
    | _ROUTED
    | {"intermediate_size": 704, "num_key_value_heads": 8, "first_k_dense_replace": 1, "num_hidden_layers": 7}
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 2, "q_lora_rank": 96, "kv_lora_rank": 64}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32},
    "qwen3_5_text": _DENSE | _DELTA_NET | {"head_dim": 32, "num_hidden_layers": 4},
    "qwen2_5_vl": {"text_config": _DENSE | _THREE_AXES, "vision_config": _TOWER} | _IMAGE_TOKENS,
}


class Case(NamedTuple):
    model: str
    ranks: int
    parallel: dict
    rows: int = 2
    length: int = 256
    micro_batches: int = 1
    model_args: dict | None = None
    step: dict | None = None
    """Further settings of `auto`."""
    config: dict | None = None


BF16, RECOMPUTE = {"param_dtype": "bf16"}, {"recompute": True}
SELECTIVE = RECOMPUTE | {"recompute_policy": "selective"}
LORA = {"peft_config": {"r": 8, "target_modules": "all-linear"}}
_IMAGES = {"images": 2, "image_size": 224}
MEMORY = [
    Case("llama", 1, {}),
    Case("llama", 4, {}),
    Case("llama", 4, {}, rows=1, length=16),
    Case("llama", 4, {"fsdp_size": 2, "reduce_dtype": "bf16"} | BF16 | RECOMPUTE),
    Case("llama", 4, {"fsdp_size": 1}, rows=1, length=32),
    Case("llama", 4, {"reshard_after_forward": False} | BF16, micro_batches=2),
    Case("llama", 4, {"tp_size": 4}),
    Case("llama", 4, {"tp_size": 2, "sequence_parallel": True} | RECOMPUTE),
    Case("llama", 4, {"cp_size": 4}, length=1024),
    Case("llama", 4, {"cp_size": 2, "tp_size": 2, "cp_type": "ring"} | BF16, length=1024),
    Case("llama", 2, BF16, model_args=LORA),
    Case("gpt2", 2, {"param_dtype": "fp16"}, rows=1, length=64),
    Case("gpt2", 4, {"tp_size": 2} | RECOMPUTE),
    Case("gemma2", 2, {"cp_size": 2, "cp_type": "kvallgather"}, length=512),
    Case("qwen3_moe", 4, {}),
    Case("qwen3_moe", 4, {"ep_size": 4} | BF16),
    Case("qwen3_moe", 4, {"ep_size": 2, "tp_size": 2} | RECOMPUTE),
    Case("qwen3_moe", 4, {"ep_size": 2, "cp_size": 2, "ep_fsdp_size": 1}),
    Case("deepseek_v3", 4, {"ep_size": 2} | RECOMPUTE, rows=1, length=64),
    Case("deepseek_v3", 4, {"tp_size": 2} | BF16),
    Case("llama", 4, SELECTIVE),
    Case("qwen3_moe", 4, {"ep_size": 4} | SELECTIVE),
    Case("llama", 4, {"pp_size": 2}, micro_batches=4),
    Case("llama", 4, {"pp_size": 2, "pp_schedule": "interleaved"} | RECOMPUTE, micro_batches=4),
    Case("qwen3_moe", 4, {"pp_size": 2, "ep_size": 2}, micro_batches=4),
    Case("qwen3_5_text", 4, {"cp_size": 2}, length=512),
    Case("qwen2_5_vl", 2, {}, step=_IMAGES),
    Case("llama", 2, BF16, model_args={"quant_recipe_name": "float8"}),
    Case("llama", 2, BF16 | RECOMPUTE, rows=1, length=32, model_args={"quant_recipe_name": "mxfp8"}),
    Case("llama", 2, BF16, rows=1, length=32, model_args={"quantize_frozen": "nf4"} | LORA),
    *(
        Case("llama", 2, {}, rows=1, length=16, step={"optimizer": name})
        for name in ("adamw", "adamw_8bit", "adafactor", "muon")
    ),
    Case("llama", 2, BF16, step={"reference": True}),
    Case("llama", 2, RECOMPUTE, step={"full_logits": True}),
]
"""Sizes that a case leaves out have their defaults."""
ON_ONE_ACCELERATOR = [
    Case(model, 1, parallel, rows=8, length=1024, step=_IMAGES if "vision_config" in config else None)
    for model, config in MODELS.items()
    for parallel in ({}, RECOMPUTE, {"param_dtype": "fp32"})
]
_SMALL = {"vocab_size": 2003, "num_hidden_layers": 4}
AUTO = [
    Case("llama", 4, {}, length=512, step={"batch_size": 4, "memory": 45 * 2**20}, config=_SMALL),
    Case("qwen3_moe", 4, {}, length=256, step={"batch_size": 4, "memory": 38 * 2**20}, config=_SMALL),
    Case("qwen3_5_text", 4, {}, length=1024, step={"batch_size": 2, "memory": 70 * 2**20}, config=_SMALL),
]
"""Plain FSDP fits in none of these caps."""
