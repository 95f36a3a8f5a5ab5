"""The plan for some arguments on one kind of device. On an accelerator, what is not given is fast."""

from collections.abc import Callable

from transformers import PreTrainedModel

from fsdp_factory.config.arguments import DEFAULT_CHUNK_LOSS_SIZE, Arguments
from fsdp_factory.config.plans import ParallelEngineConfig
from fsdp_factory.features.models import switched_on, with_features
from fsdp_factory.features.plugins import KERNELS
from fsdp_factory.parallel.defaults import plan_from_arguments

_CHUNK_LOSS_SIZES = {"cuda": 4096}
"""Each chunk reads and writes the head's gradient in fp32, which for 1,024 tokens outlasts their matmul."""
_BESIDE_THE_COMPILER = {"cuda": ("moe_grouped_gemm",), "npu": ("moe_grouped_gemm", "use_flash_attn")}
"""Other kernels would cut a block's graph in pieces, and the compiler fuses what they fuse."""


def plan_for(
    model: PreTrainedModel, args: Arguments, device_type: str, is_right: Callable[[str], bool] | None = None
) -> ParallelEngineConfig:
    """`is_right` tries a switch's kernels on the device."""
    options = args.optimization
    fast = [
        kernel.name
        for kernel in (KERNELS if device_type != "cpu" else ())
        if getattr(options, kernel.name) is None and kernel.optimization_level <= options.optimization_level
    ]
    given, fast = list(switched_on(options)), list(filter(is_right, fast))
    unasked = [name for name in fast if not options.compile or name in _BESIDE_THE_COMPILER[device_type]]
    plan = plan_from_arguments(model, args)
    chunk = options.chunk_loss_size or _CHUNK_LOSS_SIZES.get(device_type, DEFAULT_CHUNK_LOSS_SIZE)
    changes = {
        "features": (*given, *unasked),
        "default_features": tuple(unasked),
        "chunk_loss_size": chunk,
        "cp_plan": plan.cp_plan.model_copy(update={"is_varlen": "use_flash_attn" in (*given, *fast)}),
    }
    return with_features(plan.model_copy(update=changes))
