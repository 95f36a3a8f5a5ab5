"""What MindSpeed-LLM's arguments hold beyond ours, so that its files and objects can be used as they are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from fsdp_factory._base import log
from fsdp_factory._base.errors import Problems, show
from .places import Problem

TRAINER_SECTIONS = ("data", "training", "inference")

_FALSE = ("false", "0", "no", "off")
_OTHER_SOURCES = ("script_url", "cloud_file_name", "ms_hub_url", "om_hub_url")
_REMEDIES = {
    **dict.fromkeys(("use_triton_gdn", "use_flash_gdn"), "install flash-linear-attention, and it is used"),
    "use_fused_lightning_indexer_loss": "transformers has no loss for the indexer, which stays as it is",
    **dict.fromkeys(_OTHER_SOURCES, "Download the data and give its file_name, or give hf_hub_url"),
    "new_special_tokens_config": "List the tokens in add_special_tokens",
}
MODEL_TYPES = {"glm52": "glm_moe_dsa", "step35": "step3p5", "minimax_m27": "minimax_m2"}
"""By MindSpeed-LLM's model id, where that differs."""


@dataclass(frozen=True)
class ForeignFields:
    passed_over: list[str]
    """A trainer's business, or settings of a switch that we lack."""
    switches: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Switches that we lack, each with the spellings of "off"."""
    kernels: Mapping[str, str | None] = field(default_factory=dict)
    """Switches that only choose a faster kernel, each with the package that transformers takes it from."""

    def __contains__(self, name: str) -> bool:
        return any(name in own for own in (self.passed_over, self.switches, self.kernels, TRAINER_SECTIONS))

    def check_switches(self, values: Mapping[str, Any], problems: Problems) -> None:
        for name, package in self.kernels.items():
            if str(values.get(name, False)).lower() not in _FALSE and not (package and find_spec(package)):
                remedy = _REMEDIES.get(name, "transformers' own code computes the same, more slowly")
                log.warning_once(f"{name} has no kernel here: {remedy}.")
        for name, off in self.switches.items():
            if name in values and str(values[name]).lower() not in off:
                remedy = _REMEDIES.get(name) or f"Leave it out, or use {off[0]}"
                refusal = f"{name}={show(values[name])} is not supported. {remedy}."
                problems.append(Problem(refusal, name))


MODEL = ForeignFields(
    """tokenizer_name_or_path use_fast_tokenizer split_special_tokens add_tokens add_special_tokens
    new_special_tokens_config init_special_tokens ms_hub_token om_hub_token infer_dtype""".split(),  # noqa: SIM905
    {"resize_vocab": _FALSE},
)
PARALLEL = ForeignFields(
    """fsdp_implementation hook_modules chunk_mbs_batch_dim chunk_mbs_modules chunk_mbs_arg_indexs
    chunk_mbs_kwarg_names""".split(),  # noqa: SIM905
    {"data_parallel_mode": ("fsdp2",)},
)
OPTIMIZATION = ForeignFields(
    ["pre_tokens", "next_tokens", "gdn_chunk_size", "indexer_loss_coeff"],
    {"fix_router": _FALSE},
    dict.fromkeys(("use_triton_gdn", "use_flash_gdn"), "fla")
    | dict.fromkeys(
        """use_sparse_flash_attn use_fused_lightning_indexer use_fused_lightning_indexer_loss use_ascend_mhc
        use_triton_swiglu_limit use_triton_rmsnormgated""".split()  # noqa: SIM905
    ),
)
TOKENIZER = ForeignFields(
    [], {"new_special_tokens_config": ("none",), "init_special_tokens": ("noise_init",)}
)
DATASET = ForeignFields(["file_sha1"], dict.fromkeys(_OTHER_SOURCES, ("none",)))
DATA = ForeignFields(
    """overwrite_cache eval_num_beams data_shared_file_system no_shared_storage
    create_attention_mask_in_dataloader""".split(),  # noqa: SIM905
    {"ignore_pad_token_for_loss": ("true", "1", "yes", "on"), "dataloader_type": ("single",)},
)
TRAINING = ForeignFields(
    """calculate_per_token_loss log_throughput log_cpu_memory profile_level profile_export_type
    profile_data_simplification profile_with_cpu profile_with_stack profile_with_memory
    profile_record_shapes""".split()  # noqa: SIM905
)
