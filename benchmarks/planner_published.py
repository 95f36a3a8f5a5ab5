"""Real models' configs, and published H100 runs of them. The figures are tokens a second for each GPU.

torchtitan's are from `benchmarks/llama3_h100_202412_torchtitan.md` and
`benchmarks/asyncTP_llama3_h100_2025-06_torchtitan.md` (those without asynchronous TP) in its repository, and
NeMo Automodel's from its `docs/performance-summary.mdx`, with the settings of the recipes that it links.
"""

from typing import NamedTuple


def _dense(kind, vocabulary, width, inner, layers, heads, kv_heads):
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": kind, "max_position_embeddings": 2**18, **sizes}


_KIMI_K2 = {"vocab_size": 163840, "num_attention_heads": 64, "num_key_value_heads": 64}
_KIMI_K2 |= {"n_routed_experts": 384, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_SCOUTS_TOWER = {"image_size": 336, "hidden_size": 1408, "vision_output_dim": 4096}
CONFIGS = {
    "Llama 3.1 8B": _dense("llama", 128256, 4096, 14336, 32, 32, 8),
    "Llama 3.1 70B": _dense("llama", 128256, 8192, 28672, 80, 64, 8),
    "Qwen2.5 7B": _dense("qwen2", 152064, 3584, 18944, 28, 28, 4),
    "Qwen2.5 32B": _dense("qwen2", 152064, 5120, 27648, 64, 40, 8),
    "Qwen3 30B-A3B": _dense("qwen3_moe", 151936, 2048, 6144, 48, 32, 4) | {"head_dim": 128},
    "gpt-oss 20B": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "gpt-oss 120B": {"model_type": "gpt_oss"},
    "DeepSeek-V3": {"model_type": "deepseek_v3"},
    "DeepSeek-V4 Flash": {"model_type": "deepseek_v4"},
    "Qwen3-Next 80B-A3B": {"model_type": "qwen3_next"},
    "Llama 4 Scout": {"model_type": "llama4", "vision_config": _SCOUTS_TOWER},
    "Kimi K2": {"model_type": "deepseek_v3", **_KIMI_K2},
    "Kimi K2.5": {"model_type": "kimi_k25", "text_config": {"model_type": "deepseek_v3", **_KIMI_K2}},
}
"""What differs from the defaults of transformers' config classes."""


class Run(NamedTuple):
    source: str
    model: str
    ranks: int
    length: int
    batch_size: int
    micro_batch: int
    parallel: dict
    published: float
    compile: bool = False
    """Or NeMo's kernels, which fuse the same operators."""
    model_args: dict | None = None


_FULL = {"recompute": True}
_SELECTIVE = _FULL | {"recompute_policy": "selective"}
_TP8 = {"tp_size": 8, "sequence_parallel": True}
_FLOAT8 = {"quant_recipe_name": "float8"}
_LORA = {"peft_config": {"r": 16, "target_modules": "all-linear"}}
_GATHERED = _FULL | {"cp_type": "kvallgather"}
_KEPT = {"reshard_after_forward": False}
_PP4 = {"ep_size": 64, "pp_size": 4, "pp_schedule": "interleaved"} | _KEPT
_PP8 = {"ep_size": 32, "pp_size": 8, "pp_schedule": "interleaved"}
TITAN, NEMO = "torchtitan", "NeMo"
CALIBRATED = [
    Run(TITAN, "Llama 3.1 8B", 8, 8192, 16, 2, _SELECTIVE, 5762),
    Run(TITAN, "Llama 3.1 8B", 8, 8192, 16, 2, _SELECTIVE, 6667, True),
    Run(TITAN, "Llama 3.1 8B", 8, 8192, 16, 2, _SELECTIVE, 8532, True, _FLOAT8),
    Run(NEMO, "Llama 3.1 8B", 1, 4096, 32, 2, {}, 12473, True, _LORA),
    Run(NEMO, "Qwen3 30B-A3B", 8, 4096, 512, 4, {"ep_size": 8} | _KEPT | _FULL, 12040, True),
    Run(NEMO, "gpt-oss 20B", 8, 4096, 256, 2, {"ep_size": 8}, 13058, True),
]
"""The H100's nominal figures were fitted to these."""
HELD_OUT = [
    Run(TITAN, "Llama 3.1 8B", 128, 8192, 256, 2, _SELECTIVE, 5605),
    Run(TITAN, "Llama 3.1 8B", 128, 8192, 256, 2, _SELECTIVE, 8380, True, _FLOAT8),
    Run(TITAN, "Llama 3.1 8B", 8, 32768, 8, 1, _FULL, 3890, True, _FLOAT8),
    Run(TITAN, "Llama 3.1 8B", 8, 131072, 2, 1, _GATHERED | {"cp_size": 4}, 1071, True, _FLOAT8),
    Run(TITAN, "Llama 3.1 8B", 64, 8192, 96, 12, _TP8 | _SELECTIVE, 4378, True),
    Run(TITAN, "Llama 3.1 70B", 256, 8192, 512, 16, _TP8 | _FULL, 597, True),
    Run(TITAN, "Llama 3.1 70B", 256, 8192, 512, 16, _TP8 | _FULL, 810, True, _FLOAT8),
    Run(NEMO, "Qwen2.5 7B", 1, 4096, 32, 2, {}, 14110, True, _LORA),
    Run(NEMO, "Qwen2.5 32B", 8, 4096, 32, 2, {"tp_size": 2} | _FULL, 2250, True, _LORA),
    Run(NEMO, "Llama 3.1 70B", 16, 4096, 32, 2, _TP8 | {"tp_size": 2} | _FULL, 985, True, _LORA),
    Run(NEMO, "Llama 3.1 70B", 64, 8192, 128, 1, {"cp_size": 2} | _FULL, 867, True),
    Run(NEMO, "gpt-oss 120B", 64, 4096, 512, 2, {"ep_size": 64} | _KEPT, 7626, True),
    Run(NEMO, "DeepSeek-V3", 256, 4096, 512, 1, _PP4 | _FULL, 1002, True),
    Run(NEMO, "DeepSeek-V3", 1024, 4096, 8192, 1, _PP4, 865, True),
    Run(NEMO, "Kimi K2", 256, 4096, 512, 1, _PP8 | _FULL, 924, True),
]
