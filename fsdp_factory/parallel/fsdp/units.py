"""Dividing a model's parameters among FSDP units, the modules that are gathered as one."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from torch import nn
from torch.distributed.tensor import DTensor

from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.patterns import generalize
from fsdp_factory.config.plans import FSDPPlanConfig, ShardOptions
from fsdp_factory.config.sizes import Grid
from fsdp_factory.models.structure import contains, enclosing, parameter_aliases

ROOT = ""


@dataclass(frozen=True)
class Unit:
    reshard_after_forward: bool
    parameters: tuple[str, ...]
    grid: Grid


def form_units(
    model: nn.Module,
    chosen: Mapping[str, ShardOptions],
    replicated: Collection[str],
    dense: Grid,
    experts: Mapping[str, Grid],
) -> dict[str, Unit]:
    """The units in the model's order, the root first. Modules that are left with no parameter form none."""
    names = {ROOT, *chosen}
    sharded = {name: tied for name, tied in parameter_aliases(model).items() if name not in replicated}
    for tied in sharded.values():
        # A tied weight must be gathered whenever any of its users runs, so one user has to be directly in
        # a unit around them all. Until that holds, the first user's unit merges into its parent.
        while _home(tied, names) is None:
            names.remove(enclosing(tied[0], names))
    members: dict[str, list[str]] = {ROOT: []}
    for name, tied in sharded.items():
        members.setdefault(_home(tied, names) or ROOT, []).append(name)
    root_reshards = not chosen or any(options.reshard_after_forward for options in chosen.values())
    return {
        name: Unit(
            chosen[name].reshard_after_forward if name else root_reshards,
            tuple(members[name]),
            experts.get(name, dense),
        )
        for name, _ in model.named_modules()
        if name in members
    }


def plan_prefetch(
    units: Collection[str], experts: Collection[str], plan: FSDPPlanConfig, has_default: bool = True
) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """What each unit gathers ahead in forward, and in backward. Where it has no entry, FSDP's default holds.

    Only the units of one list of blocks run in a known order. Any other order shows only in a run. FSDP
    forgets it at the end of each backward, so a pipeline's later ones have no default.
    """
    lists: dict[str, list[str]] = {}
    for name in units:
        lists.setdefault(generalize([name])[0], []).append(name)
    ahead, back = plan.num_to_forward_prefetch, plan.num_to_backward_prefetch
    forward = {name: own[at + 1 :][:ahead] for own in lists.values() for at, name in enumerate(own)}
    before = {name: own[:at][::-1][:back] for own in lists.values() for at, name in enumerate(own)}
    # That default is one ahead, in the order observed. A unit that names itself gathers nothing more.
    backward = {
        name: own or [name]
        for name, own in before.items()
        if not (back and has_default) or (back > 1 and own)
    }
    # Experts come first in their block's backward, so by default it would wait for their gather.
    for name in experts:
        block = enclosing(name.rpartition(".")[0], units)
        if before[name]:
            backward[name] = before[block] + before[name]
        if ahead and not any(name in own for own in forward.values()):
            forward[block].insert(0, name)
    return forward, backward


def first_in_backward(units: Iterable[str], output_layer: str | None) -> list[str]:
    """Those around the output layer and around the last block. `units` are in the order of forward."""
    units = list(units)
    head = [name for name in units if contains(name, output_layer or ROOT)]
    last = next((name for name in reversed(units) if name not in head), ROOT)
    return [name for name in units if name in head or contains(name, last)]


def _home(tied: tuple[str, ...], units: set[str]) -> str | None:
    holders = (enclosing(name, units) for name in tied)
    return next((unit for unit in holders if all(contains(unit, name) for name in tied)), None)


def require_gathered(module: nn.Module) -> None:
    """For a module that computes with its TP or EP shard. Outside its unit's call it has the full weight."""
    if any(isinstance(parameter, DTensor) for parameter in module.parameters(recurse=False)):
        raise PlanError(
            f"a {type(module).__name__} that tp_size or ep_size splits was called outside its block. Call "
            "the block or the model, and take what you need with a forward hook."
        )
