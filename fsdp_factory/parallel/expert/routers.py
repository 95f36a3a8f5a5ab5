"""Finding the `topk` call with which each router chooses, and answering it with other experts."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsdp_factory._base.errors import PlanError
from ..dry_run.proxy import BATCH, LENGTH, ProxyModel
from .compute import routing_arguments

Choose = Callable[[Tensor, Tensor], Tensor | None]
"""From the scores of a `topk` call and the indices that it found, those to take in their place."""


@dataclass(frozen=True)
class Router:
    module: str
    turn: int
    """Among the module's `topk` calls. One with groups of experts first chooses among those."""
    expert_count: int
    top_k: int


class Choosing(TorchFunctionMode):
    """The weights still come from the router's own scores, and so its gradient flows as ever."""

    def __init__(self, choose: Choose, turn: int | None = None) -> None:
        super().__init__()
        self._choose, self._wanted, self._turn = choose, turn, -1
        self._unmasked: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if func in (torch.masked_fill, Tensor.masked_fill) and args:
            self._unmasked[result] = args[0]  # or an expert outside the router's best groups would weigh 0
        if func not in (torch.topk, Tensor.topk):
            return result
        self._turn += 1
        scores = args[0] if args else kwargs["input"]
        if self._wanted not in (None, self._turn) or (chosen := self._choose(scores, result.indices)) is None:
            return result
        return type(result)((self._unmasked.get(scores, scores).gather(-1, chosen), chosen))


def find_routers(proxy: ProxyModel) -> list[Router]:
    """In the order in which they run. Each is the last call before some experts, and is then tried."""
    candidates, _ = _run(proxy, {})
    if not candidates:
        raise PlanError("it has no experts with stacked weights")
    generator, forced = torch.Generator().manual_seed(0), dict[Router, Tensor]()
    for name, router in candidates.items():
        if router:  # it may score further choices, such as to skip the experts
            scores = torch.rand(BATCH * LENGTH, proxy.expert_counts[name], generator=generator)
            forced[router] = scores.topk(router.top_k).indices
    _, received = _run(proxy, forced)
    deaf = [
        name
        for name, router in candidates.items()
        if not (_are_same(received[name], forced[router]) if router else _has_table(proxy.model, name))
    ]
    if deaf or not forced:
        raise PlanError(f"no topk call decides which tokens go to {(deaf or list(candidates))[0]}")
    return list(forced)


def _run(
    proxy: ProxyModel, forced: Mapping[Router, Tensor]
) -> tuple[dict[str, Router | None], dict[str, Tensor]]:
    """By module of experts: the last call before it that could be its router's, and what it was given."""
    model, customs, counts = proxy.model, proxy.customs, proxy.expert_counts
    candidates, received = dict[str, Router | None](), dict[str, Tensor]()
    calls, turns = list[Router](), list[tuple[str, int]]()

    def choose(scores: Tensor, own: Tensor) -> Tensor | None:
        name, turn = turns[-1]
        turns[:] = [(outer, count + 1) for outer, count in turns]
        if scores.shape[:-1] != own.shape[:-1] or own.shape[:-1].numel() != BATCH * LENGTH:
            return None
        calls.append(call := Router(name, turn, scores.shape[-1], own.shape[-1]))
        return forced[call].view(own.shape) if call in forced else None

    def note(name: str, hidden: Tensor, chosen: Tensor, _: Tensor) -> Tensor:
        if name in received:
            raise PlanError(f"{name} runs more than once for each token")
        fitting = (call for call in reversed(calls) if call.top_k <= counts[name] <= call.expert_count)
        candidates[name], received[name] = None if _has_table(model, name) else next(fitting, None), chosen
        return hidden

    def before_experts(name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if name in customs:
            customs[name].answering(module, functools.partial(note, name))(*args, **kwargs)
        else:
            note(name, *routing_arguments(args, kwargs))

    def leave(*_: Any) -> None:
        turns.pop()

    with ExitStack() as stack, Choosing(choose):
        for name, module in model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(lambda *_, n=name: turns.append((n, 0))))
            stack.enter_context(module.register_forward_hook(leave))
            if name in counts:
                hook = functools.partial(before_experts, name)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        proxy.run(proxy.linear)
    return candidates, received


def _are_same(received: Tensor, forced: Tensor) -> bool:
    """Custom experts get their tokens sorted."""
    return any(
        received.long().flatten().equal(own) for own in (forced.flatten(), forced.flatten().sort().values)
    )


def _has_table(model: nn.Module, experts: str) -> bool:
    """A hash layer looks its experts up by the token, and so needs no replay."""
    layer = model.get_submodule(experts.rpartition(".")[0])
    return any(
        not own.is_floating_point() and own.ndim == 2 for own in (*layer.buffers(), *layer.parameters())
    )
