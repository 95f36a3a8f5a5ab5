"""Router replay: recording the experts that each token was sent to, and forcing them in a later call."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp
from transformers import PreTrainedModel

from fsdp_factory._base.chain import Forward, by_name, chain
from fsdp_factory._base.compat.torch_internals import is_in_backward
from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.inputs import ROUTED_EXPERTS, ids_or_embeddings
from fsdp_factory.models.structure import contains, enclosing
from fsdp_factory.runtime.transfer import to_device, to_host
from ..forward_context import RoutingState, current_context, updated_context
from ..layout import Layout
from ..mesh import Mesh
from .routers import Choosing, Router, find_routers

FREE = -1
"""In place of a token's experts, leaves the choice to the router."""


class RouterReplay:
    """The routers are found and wrapped when they are first needed."""

    def __init__(self, model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
        self._model, self._layout, self._device = model, layout, mesh.device
        self._pp = mesh.pp
        self._recorded: dict[int, Tensor] | None = None
        self._has_forced = False
        chain(model).wrap("routing", self._run)

    def admit(self, batch: Mapping[str, Any], records: bool = False) -> None:
        """Refuses routes that do not fit the batch, or the model."""
        if (given := batch.get(ROUTED_EXPERTS)) is None and not records:
            return
        routers = self._routers
        if given is None:
            return
        shape = [*_tokens_of(batch), len(routers), max(router.top_k for router in routers)]
        if not isinstance(given, Tensor) or list(given.shape) != shape or given.is_floating_point():
            found = (
                f"{given.dtype} {list(given.shape)}" if isinstance(given, Tensor) else type(given).__name__
            )
            raise PlanError(
                f"{ROUTED_EXPERTS} must be a tensor of integers with the shape {shape}, which is [rows, "
                f"length, layers with a router, top_k], and not {found}."
            )
        routes = to_host(given)
        for layer, router in enumerate(routers):
            own = routes[:, :, layer, : router.top_k].long().sort(-1).values
            is_choice = (own[..., 0] >= 0) & (own[..., -1] < router.expert_count) & own.diff().all(-1)
            if len(odd := own[~(is_choice | (own == FREE).all(-1))]):
                raise PlanError(
                    f"{ROUTED_EXPERTS} gives a token of {router.module} the experts {odd[0].tolist()}. Name "
                    f"{router.top_k} different ones below {router.expert_count}, or all as {FREE} to leave "
                    "the choice to the router."
                )

    @contextmanager
    def recording(self, is_wanted: bool) -> Iterator[dict[int, Tensor]]:
        """Around one call. By layer, the result then has [rows x length, top_k]."""
        recorded: dict[int, Tensor] = {}
        with overridden(self, "_recorded", recorded if is_wanted else None):
            yield recorded

    def stacked(self, recorded: Mapping[int, Tensor], batch: Mapping[str, Any]) -> Tensor:
        """[rows, length, layers, top_k]. What padding gets would depend on the layout."""
        shape = (*_tokens_of(batch), len(self._routers), max(router.top_k for router in self._routers))
        routes = torch.full(shape, FREE, dtype=torch.int32, device=self._device)
        for layer, own in recorded.items():
            routes[:, :, layer, : own.shape[1]] = own.unflatten(0, shape[:2])
        self._pp.all_reduce_(routes, ReduceOp.MAX)
        if (mask := batch.get("attention_mask")) is None or mask.shape != routes.shape[:2]:
            return routes
        return routes.masked_fill(to_device(mask, routes.device)[..., None, None] == 0, FREE)

    @functools.cached_property
    def _routers(self) -> list[Router]:
        dry_run = self._layout.dry_run
        try:
            routers = dry_run.recall("routers", lambda: find_routers(dry_run.proxy))
        except Exception as error:
            cause = error if isinstance(error, PlanError) else f"a dry run gave {error!r}"
            raise PlanError(
                f"the routing of {type(self._model).__name__} cannot be recorded or replayed: {cause}. "
                f"Leave {ROUTED_EXPERTS} out."
            ) from error
        for layer, router in enumerate(routers):
            module = self._model.get_submodule(router.module)
            chain(module).wrap("router", torch.compiler.disable(self._route), layer, router)
        return routers

    def _run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        forced = kwargs.pop(ROUTED_EXPERTS, None)
        if torch.is_grad_enabled():
            self._has_forced = forced is not None
        if forced is None and self._recorded is None:
            return forward(*args, **kwargs)
        routers, shape = self._routers, _tokens_of(by_name(forward, args, kwargs))
        state = RoutingState(
            tokens=shape[0] * shape[1],
            forced=None if forced is None else to_device(forced, self._device).flatten(0, 1),
            recorded=self._recorded,
            needs_whole_sequence=any(map(self._is_split_by_sp, routers)),
            reached={},
        )
        with updated_context(routing=state):
            output = forward(*args, **kwargs)
        if missed := [router.module for layer, router in enumerate(routers) if layer not in state.reached]:
            raise PlanError(f"{missed[0]} did not make the topk call by which its routing is replayed.")
        return output

    def _is_split_by_sp(self, router: Router) -> bool:
        return any(
            enclosing(f"{router.module}.", span.blocks)
            and not any(contains(sublayer, router.module) for sublayer in span.sublayers)
            for span in self._layout.tensor.spans
        )

    def _route(self, layer: int, router: Router, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        context = current_context()
        if (state := context.routing) is None:
            if self._has_forced and is_in_backward() and not context.is_of_a_call:
                raise PlanError(
                    f"this model's own checkpointing would recompute a layer without its {ROUTED_EXPERTS}. "
                    "Use recompute=True in its place."
                )
            return forward(*args, **kwargs)
        sharding = context.cp and context.cp.sharding

        def choose(_: Tensor, own: Tensor) -> Tensor:
            chosen = own.reshape(-1, router.top_k)
            if len(chosen) != (len(sharding.own) if sharding else state.tokens):
                raise PlanError(
                    f"{router.module} routes {len(chosen)} tokens, which are not those of the batch, so its "
                    f"routing cannot be recorded or replayed. Leave {ROUTED_EXPERTS} out."
                )
            state.reached[layer] = True
            if state.forced is not None:
                forced = state.forced[:, layer, : router.top_k].long()
                forced = sharding.shard(forced) if sharding else forced
                chosen = forced.where(forced != FREE, chosen)
            if state.recorded is not None:
                state.recorded[layer] = sharding.join(chosen.int()) if sharding else chosen.int()
            return chosen.view(own.shape)

        with Choosing(choose, router.turn):
            return forward(*args, **kwargs)


def _tokens_of(batch: Mapping[str, Any]) -> tuple[int, int]:
    tokens = ids_or_embeddings(batch)
    return len(tokens), tokens.shape[1]
