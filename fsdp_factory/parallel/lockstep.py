"""Keeping ranks in step: those that share a batch must get the same one, and `generate` takes them all."""

import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from fsdp_factory._base.chain import Forward, chain, wrap_method
from fsdp_factory._base.compat.torch_autograd import among_users
from fsdp_factory._base.compat.torch_internals import map_tensors, tensors_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.adapters.wrappers import find_wrappers
from fsdp_factory.runtime.ranks import require_agreement, together
from fsdp_factory.runtime.transfer import to_host
from .collectives import Group
from .hooks import HookedModules, with_averaged_gradient
from .layout import Layout
from .mesh import Mesh
from .rng import broadcast_rng_state
from .rotary import RotaryLength

CHECKED_CALLS = 8
"""A wrong sampler shows at once, and a check may make the host wait for the device."""
_FOR_A_LOSS = re.compile("label|_positions$|return_loss|num_items_in_batch|output_router_logits")


def loss_arguments(inputs: Mapping[str, Any]) -> tuple[str, ...]:
    given = (name for name, own in inputs.items() if own is not None and own is not False)
    return tuple(sorted(filter(_FOR_A_LOSS.search, given)))


class Calls:
    """What the ranks must know of each other's calls. The hosts compare, so none waits for its device."""

    def __init__(self, model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
        self._hooks, self._rotary = HookedModules(model, layout, mesh), RotaryLength(model, layout, mesh)
        self._hosts = mesh.hosts
        self._model, self._shares_batches = model, mesh.peers.size > 1
        self._adapted = next(iter(find_wrappers(model).values()), None)
        if model.can_generate():
            wrap_method(model, "generate", self._generate)

    def before_call(self, inputs: Mapping[str, Any], options: Mapping[str, object] = {}) -> None:
        self._agree(self._settings(inputs) | dict(options), self._rotary.last_position(inputs))

    def require_same(self, arguments: Mapping[str, object]) -> None:
        most, least = self._most([digest := _digest(arguments), -digest])
        if most != -least:
            require_agreement(arguments)

    def of_step(self, options: Mapping[str, object]) -> tuple[int, bool]:
        """What `forward_backward` compares along with its batches: a digest, and whether there are hooks."""
        return _digest(self._settings({}) | dict(options)) % 2**16, any(self._hooks.flags())

    def before_step(
        self, batches: Sequence[Mapping[str, Any]], options: Mapping[str, object], is_plain: bool
    ) -> None:
        """For all its calls. It is plain if the digests are equal, and no rank has a hook."""
        if is_plain and not self._rotary.matters:
            self._hooks.follow([])
        else:
            self._agree(self._settings({}) | dict(options), max(map(self._rotary.last_position, batches)))

    def _settings(self, inputs: Mapping[str, Any]) -> dict[str, object]:
        """All that decides which collectives a call runs, and on how much."""
        parameters = self._model.named_parameters() if self._hosts.size > 1 else ()
        settings: dict[str, object] = dict.fromkeys(loss_arguments(inputs), "given")
        settings["gradients"] = "on" if torch.is_grad_enabled() else "off"
        if self._adapted is not None:
            settings["adapters"] = "off" if self._adapted.disable_adapters else self._adapted.active_adapters
        if self._shares_batches:
            settings |= {name: bool(inputs.get(name)) for name in ("output_hidden_states", "use_cache")}
            settings["training"] = self._model.training
        return settings | {name: "frozen" for name, own in parameters if not own.requires_grad}

    def _agree(self, settings: Mapping[str, object], last_position: int) -> None:
        digest, flags = _digest(settings), self._hooks.flags()
        most, least, has_hooks, last_position = self._most([digest, -digest, any(flags), last_position])
        if most != -least:
            fix = "Freeze and switch alike on all ranks. For a batch with no target, set its labels to -100."
            require_agreement(settings, "kind of call", fix)
        self._hooks.follow(self._most(flags) if has_hooks else [])
        self._rotary.follow(last_position)

    def _generate(self, generate: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self.before_call({})  # once for all its calls, in which each rank's RoPE goes by its own rows
        return generate(*args, **kwargs)

    def _most(self, own: Sequence[int]) -> list[int]:
        return self._hosts.all_reduce_(
            torch.tensor(own, dtype=torch.long, device="cpu"), ReduceOp.MAX
        ).tolist()


def _digest(settings: Mapping[str, object]) -> int:
    return zlib.crc32(repr(settings).encode())


def share_batches(model: nn.Module, _: object, mesh: Mesh) -> None:
    if mesh.batch.size > 1:
        chain(model).wrap("batch.input_grads", _with_full_input_gradients, mesh.batch)
        _check_first_batches(model, mesh)


def _with_full_input_gradients(group: Group, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    def averaged(tensor: Tensor) -> Tensor:
        """Each rank finds its own part of an input's gradient, and the caller expects all of it."""
        if tensor.requires_grad and torch.is_grad_enabled():
            return with_averaged_gradient(group, tensor.view_as(tensor))
        return tensor

    args, kwargs = map_tensors(averaged, (args, kwargs))
    return forward(*args, **kwargs)


def _check_first_batches(model: nn.Module, mesh: Mesh) -> None:
    group, calls = mesh.batch, Counter[tuple[bool, bool]]()

    def checked(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        mode = (model.training, torch.is_grad_enabled())  # evaluation has a sampler of its own
        # Under context parallelism, other lengths would hang the ranks.
        if calls[mode] < CHECKED_CALLS or (mesh.sizes.cp > 1 and torch.is_grad_enabled()):
            check(args, kwargs)
            calls[mode] += 1
        return forward(*args, **kwargs)

    def check(args: Any, kwargs: dict[str, Any]) -> None:
        for dp_rank, digests in enumerate(mesh.of_each_batch(digest_of((args, kwargs)))):
            if len(set(digests)) > 1:
                first = mesh.pp_rank * mesh.stage.size + dp_rank * group.size
                raise PlanError(
                    f"ranks {first} to {first + group.size - 1} work as one (tp_size={mesh.sizes.tp}, "
                    f"cp_size={mesh.sizes.cp}) but got different batches. Choose rows by engine.dp_rank and "
                    "engine.dp_size, as engine.dataloader does, and seed any randomness in making them by "
                    "engine.dp_rank."
                )

    chain(model).wrap("batch.check", checked)


def digest_of(inputs: Sequence[Any], with_floats: bool = True) -> int:
    """Of the tensors in some mappings and tuples. Without `with_floats`, only the shapes of those count."""
    digest = 0
    for tensor in tensors_in(
        [dict(sorted(own.items())) if isinstance(own, Mapping) else own for own in inputs]
    ):
        values = _bytes(tensor) if with_floats or not tensor.is_floating_point() else b""
        digest = zlib.crc32(values, zlib.crc32(str(tensor.shape).encode(), digest))
    return digest


def _bytes(tensor: Tensor) -> bytes:
    return to_host(tensor).detach().reshape(-1).clone().view(torch.uint8).numpy().tobytes()


_SKIPS_BLOCKS_WITHOUT_IMAGES = ("cross_attention_layers",)
"""Settings of models in which a lone token would not pass all blocks. They are left to `synced_gpus`."""


def generate_in_step(model: PreTrainedModel, _: object, mesh: Mesh) -> None:
    """Ranks need unequally many calls. They meet before each, and those that are done run an idle token.

    transformers' `synced_gpus` covers only its main loop, and runs finished rows past their masks and caches.
    """
    if mesh.world.size > 1 and model.can_generate():
        wrap_method(model, "generate", _generate, model, mesh)


class _AnotherRankFailed(Exception):
    pass


def _generate(model: PreTrainedModel, mesh: Mesh, generate: Forward, /, *args: Any, **kwargs: Any) -> Any:
    broadcast_rng_state(mesh.peers, mesh.device)  # ranks must sample the same tokens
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
                # Under PP a call of the encoder is one of the model. The ranks meet outside the stages.
                has_encoder = model.config.is_encoder_decoder and mesh.sizes.pp == 1
                hook = among_users(before_call) if mesh.sizes.pp > 1 else before_call
                for module in (model, model.get_encoder()) if has_encoder else (model,):
                    hooks.enter_context(
                        module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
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
    counts = torch.tensor([is_calling, has_failed], dtype=torch.int32, device="cpu")
    calling, failed = mesh.hosts.all_reduce_(counts).tolist()
    return calling > 0 and failed == 0


def _idle_inputs(last_call: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    if (encoded := last_call.get("encoder_outputs")) is not None:
        return {"encoder_outputs": encoded, "decoder_input_ids": last_call["decoder_input_ids"][..., -1:]}
    return {"input_ids": torch.zeros(1, 1, dtype=torch.long, device=device)}
