"""The models that a trainer would load or adapt by itself, each whole on every rank, made sharded instead."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from transformers import AutoModelForSequenceClassification

from fsdp_factory._base.compat.trainers import replacing_in_trl, trl_trainer_of
from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.arguments import Arguments, AutoArguments
from fsdp_factory.config.auto import AutoLayout
from fsdp_factory.engine.build import parts_of
from fsdp_factory.engine.engine import ParallelEngine
from fsdp_factory.engine.root_module import OUR_OPTIMIZERS
from fsdp_factory.factory import ModelFactory
from fsdp_factory.planner.auto import choose_layout
from fsdp_factory.runtime.ranks import join_ranks
from .vllm import sharded_generation

_RENAMED = {"revision": "model_revision", "token": "hf_hub_token"} | {
    name: name for name in ("attn_implementation", "cache_dir", "trust_remote_code")
}
"""From the options of `from_pretrained` to our model arguments."""
_UNUSED = ("device_map", "low_cpu_mem_usage", "use_safetensors")


@dataclass
class TrainerModels:
    """Serves one trainer's constructor."""

    trainer: Any
    model: Any
    """A name, until it is loaded."""
    parallel_args: object
    optimization_args: object
    peft_config: Any
    training_args: Any

    def __post_init__(self) -> None:
        if not (isinstance(self.model, str) or self.parallel_args is self.optimization_args is None):
            raise PlanError(
                "parallel_args and optimization_args are for a model that is given by its name. Pass the "
                "name, or give them to ModelFactory.create."
            )

    def created(self, **model_args: Any) -> Any:
        arguments = {"model_name_or_path": self.model} | model_args
        auto = self._chosen(arguments)
        frozen = (
            {"freeze_modules": ["*"]} if self.peft_config else {}
        )  # or it would be held in fp32 until then
        parallel = auto.parallel if auto else self.parallel_args
        self.model = ModelFactory.create(arguments | frozen, parallel, self.optimization_args)
        ParallelEngine.of(self.model).auto = auto
        return self.model

    def _chosen(self, arguments: dict[str, Any]) -> AutoLayout | None:
        """For the model with its adapter, and with what this trainer holds beside it."""
        args = Arguments.parse(
            arguments | {"peft_config": self.peft_config}, self.parallel_args, self.optimization_args
        )
        if (step := args.parallel.auto) is None:
            return None
        name, own = trl_trainer_of(self.trainer), self.training_args
        has_reference = name in ("DPOTrainer", "KTOTrainer") or bool(getattr(own, "beta", 0))
        optim = getattr(own, "optim", "")
        known = {
            "seq_len": getattr(own, "max_length", None),
            "batch_size": own
            and own.per_device_train_batch_size * own.gradient_accumulation_steps * own.world_size,
            "optimizer": "adamw" if optim == "adamw_torch_fused" else OUR_OPTIMIZERS.get(optim),
            "reference": has_reference and not self.peft_config,
            "pairs": name in ("DPOTrainer", "RewardTrainer"),
            "full_logits": name not in (None, "SFTTrainer"),
        }
        step = AutoArguments(**known | step.model_dump(exclude_unset=True))
        parallel = args.parallel.model_copy(update={"auto": step})
        return choose_layout(args._replace(parallel=parallel), join_ranks(parallel.timeout))

    @contextmanager
    def in_trl(self) -> Iterator[None]:
        replacements: dict[str, Any] = {
            "create_model_from_path": self._load,
            "get_peft_model": self._adapt,
            "VLLMGeneration": sharded_generation,
        }
        with ExitStack() as stack:
            for name, replacement in replacements.items():
                stack.enter_context(replacing_in_trl(name, replacement))
            yield

    def _load(self, load: Any, name: str, architecture: Any = None, **options: Any) -> Any:
        if isinstance(self.model, str):
            return self._policy(architecture, options)
        if trl_trainer_of(self.trainer) == "DistillationTrainer":  # its teachers are other models
            return load(name, architecture, **options)
        is_averaged = getattr(self.trainer.args, "sync_ref_model", False)
        dtype = None if is_averaged else parts_of(self.model).layout.compute_dtype
        return ParallelEngine.of(self.model).frozen_copy(dtype)

    def _policy(self, architecture: Any, options: dict[str, Any]) -> Any:
        quantized = _frozen_format(options.pop("quantization_config", None))
        parallel = Arguments.parse(self.model, self.parallel_args).parallel
        if (dtype := options.pop("dtype", None)) not in (None, "auto") and parallel.param_dtype is None:
            self.parallel_args = parallel.model_dump(exclude_unset=True) | {"param_dtype": dtype}
        own = {_RENAMED[name]: options.pop(name) for name in _RENAMED.keys() & options}
        return self.created(
            **own,
            quantize_frozen=quantized,
            config_overrides={name: value for name, value in options.items() if name not in _UNUSED},
            task="sequence-classification" if architecture is AutoModelForSequenceClassification else None,
        )

    def _adapt(self, _: Any, model: Any, peft_config: Any, **__: Any) -> Any:
        self.model = ParallelEngine.of(model).add_adapter("default", peft_config)
        return self.model


def _frozen_format(config: Any) -> str | None:
    """From bitsandbytes' config, of which only the format counts."""
    if getattr(config, "load_in_8bit", False):
        return "int8"
    if getattr(config, "load_in_4bit", False) and config.bnb_4bit_quant_type == "nf4":
        return "nf4"
    if config is not None:
        raise PlanError("quantization_config must be a BitsAndBytesConfig for 8 bits, or for 4 with 'nf4'.")
    return None
