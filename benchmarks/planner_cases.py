"""Models that are deep enough for the planner to leave blocks out, and layouts for them."""

from typing import NamedTuple

_COMMON = {"vocab_size": 8003, "hidden_size": 256, "num_hidden_layers": 6, "num_attention_heads": 8}
_DENSE = _COMMON | {"intermediate_size": 704, "num_key_value_heads": 2}
_ROUTED = {"moe_intermediate_size": 192, "num_experts_per_tok": 2}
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
}


class Case(NamedTuple):
    model: str
    ranks: int
    parallel: dict
    rows: int = 2
    length: int = 256
    micro_batches: int = 1
    model_args: dict | None = None


BF16, RECOMPUTE = {"param_dtype": "bf16"}, {"recompute": True}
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
    Case("llama", 2, BF16, model_args={"peft_config": {"r": 8, "target_modules": "all-linear"}}),
    Case("gpt2", 2, {"param_dtype": "fp16"}, rows=1, length=64),
    Case("gpt2", 4, {"tp_size": 2} | RECOMPUTE),
    Case("gemma2", 2, {"cp_size": 2, "cp_type": "kvallgather"}, length=512),
    Case("qwen3_moe", 4, {}),
    Case("qwen3_moe", 4, {"ep_size": 4} | BF16),
    Case("qwen3_moe", 4, {"ep_size": 2, "tp_size": 2} | RECOMPUTE),
    Case("qwen3_moe", 4, {"ep_size": 2, "cp_size": 2, "ep_fsdp_size": 1}),
    Case("deepseek_v3", 4, {"ep_size": 2} | RECOMPUTE, rows=1, length=64),
    Case("deepseek_v3", 4, {"tp_size": 2} | BF16),
]
"""Sizes that a case leaves out have their defaults."""
ON_ONE_ACCELERATOR = [
    Case(model, 1, parallel, rows=8, length=1024)
    for model in MODELS
    for parallel in ({}, RECOMPUTE, {"param_dtype": "fp32"})
]
TIME = [Case("llama", 2, {}), Case("qwen3_moe", 2, {}), Case("llama", 4, {})]
"""Every layout of these is run."""
