"""`generate` on ranks that need unequal numbers of calls, each of which takes all ranks.

Before each call the ranks meet, and those that are done answer it with a token of their own. transformers'
`synced_gpus` covers only its main loop, and runs finished sequences past the end of their masks and caches.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from fsdp_factory._base.chain import Forward, wrap_method
from fsdp_factory._base.errors import PlanError
from fsdp_factory.runtime.ranks import together
from .mesh import Mesh
from .rng import broadcast_rng_state

_SKIPS_BLOCKS_WITHOUT_IMAGES = ("cross_attention_layers",)
"""Settings of models in which a lone token would not pass all blocks. They are left to `synced_gpus`."""


def generate_in_step(model: PreTrainedModel, _: object, mesh: Mesh) -> None:
    if mesh.stage.size > 1 and model.can_generate():
        wrap_method(model, "generate", _generate, model, mesh)


class _AnotherRankFailed(Exception):
    pass


def _generate(model: PreTrainedModel, mesh: Mesh, generate: Forward, /, *args: Any, **kwargs: Any) -> Any:
    broadcast_rng_state(mesh.batch, mesh.device)  # ranks must sample the same tokens
    text_config = model.config.get_text_config()
    if mesh.dp_size == 1 or any(getattr(text_config, name, None) for name in _SKIPS_BLOCKS_WITHOUT_IMAGES):
        return generate(*args, **kwargs)
    if isinstance(kwargs.get("assistant_model"), FSDPModule):
        raise PlanError("a sharded assistant_model would run unequally often on the ranks. Load it whole.")
    last_call: dict[str, Any] = {}

    def before_call(module: nn.Module, _: Any, inputs: Mapping[str, Any]) -> None:
        if not _meet(mesh, is_calling=True):
            raise _AnotherRankFailed
        last_call.update(inputs)

    with together(mesh.device):
        try:
            with ExitStack() as hooks:
                for module in (model, model.get_encoder()) if model.config.is_encoder_decoder else (model,):
                    hooks.enter_context(
                        module.register_forward_pre_hook(before_call, prepend=True, with_kwargs=True)
                    )
                output = generate(*args, **kwargs | {"synced_gpus": False})
        except _AnotherRankFailed:
            return None  # `together` raises its error
        except Exception:
            _meet(mesh, has_failed=True)
            raise
        while _meet(mesh):
            model(**_idle_inputs(last_call, mesh.device))
    return output


def _meet(mesh: Mesh, is_calling: bool = False, has_failed: bool = False) -> bool:
    """Whether a call follows."""
    counts = torch.tensor([is_calling, has_failed], dtype=torch.int32, device=mesh.device)
    calling, failed = mesh.stage.all_reduce_(counts).tolist()
    return calling > 0 and failed == 0


def _idle_inputs(last_call: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    if (encoded := last_call.get("encoder_outputs")) is not None:
        return {"encoder_outputs": encoded, "decoder_input_ids": last_call["decoder_input_ids"][..., -1:]}
    return {"input_ids": torch.zeros(1, 1, dtype=torch.long, device=device)}
