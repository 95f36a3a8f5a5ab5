"""EP's dispatch and combine: an all-to-all takes each token to the ranks that hold its experts, and back."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base.chain import Forward, chain
from fsdp_factory._base.compat.hf_models import activate_experts
from fsdp_factory._base.compat.torch_internals import is_in_backward
from fsdp_factory._base.phases import phase
from fsdp_factory.models.custom_experts import CustomExperts, Route
from fsdp_factory.models.structure import FP8_MATMULS, contains, is_experts, projection_names
from fsdp_factory.ops import ascend, mc2
from fsdp_factory.ops.grouped import GroupSizes
from fsdp_factory.ops.permutation import Order
from ..collectives import Group
from ..forward_context import current_context
from ..layout import Layout
from ..mesh import Mesh
from ..placement import chunk_ranges
from .compute import (
    GROUPED_FORWARDS,
    LOW_RANK,
    Routing,
    count_tokens,
    for_each_row,
    matrices,
    normalized,
    routing_arguments,
    run_experts,
)
from .shared import SharedExperts


def apply_expert_parallel(model: nn.Module, layout: Layout, mesh: Mesh) -> None:
    for name, grid in layout.experts.grids.items():
        experts, group = model.get_submodule(name), mesh.model_parallel_group(grid)
        custom, kind = layout.experts.customs.get(name), layout.experts.plan.dispatcher
        meanwhile: Callable[[], object] = tuple
        shared = layout.experts.shared.get(name)
        # A rank with a hook runs them at their usual place, so they must hold no collective.
        if shared and mesh.tp.size == 1 and not any(contains(shared, unit) for unit in layout.units):
            meanwhile = SharedExperts(*map(model.get_submodule, (name.rpartition(".")[0], shared))).run_early
        # Ascend's permutation ops take equally many choices for each token.
        cls = Dispatcher if kind == "eager" or mesh.device.type == "npu" else DeduplicatingDispatcher
        dispatcher: Route = cls(experts, custom, group, kind != "eager", meanwhile)
        if kind == "mc2" and not custom and can_overlap(experts, group, layout.compute_dtype):
            dispatcher = OverlappedDispatcher(experts, group, fallback=dispatcher)
        forward: Forward = functools.partial(_forward, dispatcher, mesh.tp)
        forward = custom.answering(experts, forward) if custom else forward
        chain(experts).replace("ep.dispatch", forward, supersedes=GROUPED_FORWARDS)


@phase("experts")
def _forward(dispatcher: Route, tp_group: Group, *args: Any, **kwargs: Any) -> Tensor:
    hidden, chosen, weights = routing_arguments(args, kwargs)
    if tp_group.size == 1:
        return dispatcher(hidden, chosen, weights)
    # TP ranks have the same tokens, so each sends a share of them.
    run = chunk_ranges(len(hidden), tp_group.size)[tp_group.rank]
    own = slice(run.start, run.stop)
    return tp_group.all_gather(dispatcher(hidden[own], chosen[own], weights[own]), 0, len(hidden))


class Dispatcher:
    """From [tokens, hidden], with [tokens, top_k] experts and weights, to [tokens, hidden].

    All-to-alls over the EP group carry the counts, the tokens and the results. Backward has the last two.
    `meanwhile` runs while the tokens travel.
    """

    def __init__(
        self,
        experts: Any,
        custom: CustomExperts | None,
        group: Group,
        is_fused: bool,
        meanwhile: Callable[[], object] = tuple,
    ) -> None:
        self._experts, self._group, self._is_fused, self._meanwhile = experts, group, is_fused, meanwhile
        self._expert_count = custom.count if custom else len(experts.down_proj)
        self._run_custom = custom and functools.partial(custom.run, experts, chain(experts).implementation)

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        group, routing = self._group, Routing(chosen, self._expert_count, self._is_fused)
        outgoing = routing.counts.view(group.size, -1)
        incoming = group.all_to_all(outgoing, [1] * group.size, [1] * group.size)  # [source rank, own expert]
        counts = incoming.sum(0)
        sent, received, sizes = self._on_host(outgoing.sum(1), incoming.sum(1), counts)

        rows = self._dispatch(routing.spread(hidden), sent, received)
        # Rows arrive by source rank, and each expert needs its own side by side.
        expert_of_run = torch.arange(len(counts), device=rows.device).repeat(group.size)
        rows, by_expert = routing.permute(
            rows, for_each_row(expert_of_run, incoming.flatten(), rows)[:, None]
        )
        rows = group.all_to_all(by_expert.restore(self._run(rows, counts, sizes)), received, sent)
        return routing.combine(self._experts, rows, weights).to(hidden.dtype)

    def _on_host(self, *counts: Tensor) -> tuple[list[int], list[int], list[int]]:
        """The only time that the host waits for the device."""
        numbers, size = torch.cat(counts).tolist(), self._group.size
        return numbers[:size], numbers[size : 2 * size], numbers[2 * size :]

    def _dispatch(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrival = self._group.start_all_to_all(rows, sent, received)
        self._meanwhile()
        return arrival()

    def _run(self, rows: Tensor, counts: Tensor, sizes: list[int]) -> Tensor:
        if self._run_custom:
            return self._run_custom(rows, sizes)
        return run_experts(self._experts, rows, GroupSizes(counts, sizes), self._is_fused)


class DeduplicatingDispatcher(Dispatcher):
    """A token goes once to a rank, with its choices and weights, and its experts' sum there returns."""

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        group, held, chosen = self._group, self._expert_count // self._group.size, chosen.long()
        ranks = chosen.new_full((len(chosen), group.size), group.size).scatter_(
            1, chosen // held, chosen // held
        )
        tokens = (ranks != group.size).sum(0)
        outgoing = torch.cat([count_tokens(chosen, self._expert_count).view(-1, held), tokens[:, None]], 1)
        incoming = group.all_to_all(outgoing, [1] * group.size, [1] * group.size)
        counts = incoming[:, :-1].sum(0)
        sent, received, sizes = self._on_host(tokens, incoming[:, -1], counts)

        by_rank = Order(ranks, sum(sent), absent=group.size)
        routing = by_rank.spread(torch.cat([chosen.float(), weights.float()], 1))
        chosen, weights = group.all_to_all(routing, sent, received).chunk(2, 1)
        own = chosen.long() - group.rank * held
        by_expert = Order(own.where((own >= 0) & (own < held), held), sum(sizes), absent=held)
        rows = self._run(
            by_expert.spread(self._dispatch(by_rank.spread(hidden), sent, received)), counts, sizes
        )
        rows = by_expert.restore(normalized(self._experts, rows, counts, group.rank * held), weights)
        return by_rank.restore(group.all_to_all(rows, received, sent)).to(hidden.dtype)


def can_overlap(experts: Any, group: Group, dtype: torch.dtype) -> bool:
    limits = mc2.limits(group.size, len(experts.down_proj), max(_widths(experts)), dtype)
    limits["experts without adapters"] = LOW_RANK not in vars(experts)
    limits["experts in high precision"] = FP8_MATMULS not in vars(experts)
    return ascend.within_limits("ep_dispatcher='mc2'", limits)


def _widths(experts: Any) -> list[int]:
    return [size for name in projection_names(experts) for size in getattr(experts, name).shape[1:]]


class OverlappedDispatcher:
    """Must be built while the experts' weights still tell how many there are."""

    def __init__(self, experts: Any, group: Group, fallback: Route) -> None:
        self._experts, self._group, self._expert_count = experts, group, len(experts.down_proj)
        self._fallback = fallback

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts, group, routing = self._experts, self._group, Routing(chosen, self._expert_count)
        first, last = projection_names(experts)
        row_bytes = [width * experts.down_proj.itemsize for width in _widths(experts)]
        # Rows of zeros fill up what the ops ask for, so that no routing can leave a rank below their limits.
        fewest = mc2.fewest_rows(self._expert_count // group.size, min(row_bytes))
        outgoing = routing.counts.clamp(min=fewest).view(group.size, -1)
        # Every rank learns the most that any sends to another, so that all take the same path.
        told = torch.cat([outgoing, outgoing.sum(1).max().expand(group.size, 1)], 1)
        heard = group.all_to_all(told, [1] * group.size, [1] * group.size)
        numbers = torch.stack([told, heard]).cpu()
        is_small = int(numbers[1, :, -1].max()) * max(row_bytes) <= mc2.MOST_TRAFFIC
        if not ascend.within_limits("ep_dispatcher='mc2'", {"at most 100 MB for each rank": is_small}):
            return self._fallback(hidden, chosen, weights)

        (sent, received), counts = numbers[..., :-1].flatten(1).tolist(), heard[:, :-1].sum(0)
        assert group.process_group is not None
        traffic = mc2.Traffic(group.process_group, sent, received, GroupSizes(counts).ends.long())
        places = None
        rows = routing.spread(hidden).to(experts.down_proj.dtype)
        if sum(sent) > len(rows):
            padding = GroupSizes(outgoing.flatten() - routing.counts)
            places = for_each_row(padding.ends - padding.counts, routing.counts, rows)
            places += torch.arange(len(rows), device=rows.device)
            rows = rows.new_zeros(sum(sent), rows.shape[1]).index_copy(0, places, rows)

        rows = mc2.send_and_multiply(rows, matrices(experts, first), traffic)
        if experts.has_bias:
            rows = rows + for_each_row(getattr(experts, f"{first}_bias"), counts, rows)
        rows = mc2.multiply_and_return(activate_experts(experts, rows), matrices(experts, last), traffic)
        if places is not None:
            rows = rows.index_select(0, places)
        if experts.has_bias:  # the rows have left their experts by now, so the biases follow them
            rows = rows + for_each_row(
                group.all_gather(getattr(experts, f"{last}_bias"), 0), routing.counts, rows
            )
        return routing.combine(experts, rows, weights).to(hidden.dtype)


class ExpertUsage:
    """Counts each expert's tokens. Built before FSDP, while the weights tell how many experts there are."""

    def __init__(self, model: nn.Module, _: object, mesh: Mesh) -> None:
        self._mesh, self._counts = mesh, dict[str, Tensor]()
        for name, module in model.named_modules():
            if is_experts(module):
                self._counts[name] = torch.zeros(len(module.down_proj), dtype=torch.long, device=mesh.device)
                module.register_forward_pre_hook(functools.partial(self._count, name), with_kwargs=True)

    def take(self) -> dict[str, Tensor]:
        if not self._counts:
            return {}
        totals = self._mesh.cp.all_reduce(torch.cat(list(self._counts.values())))
        totals = self._mesh.pp.all_reduce(self._mesh.sum_over_data_ranks(totals)).cpu()
        sizes = [len(counts.zero_()) for counts in self._counts.values()]
        return dict(zip(self._counts, totals.split(sizes), strict=True))

    def _count(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        state = current_context().cp
        is_copy = self._mesh.cp.rank > 0 and not (state and state.sharding.group.size > 1)
        if module.training and not (is_in_backward() or is_copy):
            _, chosen, _ = routing_arguments(args, kwargs)
            copies = state.sharding.copies if state and state.sharding.documents.tree else None
            self._counts[name] += count_tokens(chosen, len(self._counts[name]), copies)
