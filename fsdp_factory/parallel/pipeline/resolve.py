"""From a plan to the stages: where the cuts lie, what crosses them, and which ranks hold each weight."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import nn

from fsdp_factory._base.compat.names import require_names
from fsdp_factory._base.compat.torch_internals import tensors_in
from fsdp_factory._base.errors import PlanError, abridge, did_you_mean
from fsdp_factory.config.plans import ParallelEngineConfig, PPPlanConfig
from fsdp_factory.models.structure import ancestors, enclosing, parameter_aliases
from ..dry_run.proxy import alike
from ..dry_run.run import DryRun
from .nodes import Node
from .stage import Message, PipelineLayout, Stage, StageEnds
from .trace import END, INNER, NodeGraph, output_of, trace_nodes

STAGES_A_RANK = 2
"""Of the interleaved schedule, unless the cuts are given."""


def resolve_pipeline_layout(config: ParallelEngineConfig, dry_run: DryRun) -> PipelineLayout | None:
    if (ranks := config.pipeline_parallel_size) == 1:
        return None
    require_names("pipeline")
    question = ("stages", ranks, config.pp_plan, config.recompute)
    with naming_the_plan(config, dry_run.model):
        graph = dry_run.recall("nodes", lambda: trace_nodes(dry_run))
        return dry_run.recall(question, lambda: _checked(cut(config, graph, dry_run), dry_run))


@contextmanager
def naming_the_plan(config: ParallelEngineConfig, model: nn.Module) -> Iterator[None]:
    """Makes a sentence of a refusal that is a clause."""
    try:
        yield
    except PlanError as error:
        subject = f"pp_size={config.pipeline_parallel_size}" + " with these pp_cuts" * bool(
            config.pp_plan.cuts
        )
        cause = str(error) + "." * (not str(error).endswith("?"))
        raise PlanError(f"{subject} cannot be used with {type(model).__name__}: {cause}") from error


def holders_of(
    model: nn.Module, pipeline: PipelineLayout, renamed: Mapping[str, str]
) -> dict[str, tuple[int, ...]]:
    """By parameter, the PP ranks that compute with it. `renamed` has the bare model's names in this one."""
    readers = {renamed[name]: stages for name, stages in pipeline.weight_readers.items() if name in renamed}
    holders = {}
    for name, aliases in parameter_aliases(model).items():
        stages = {stage for own in aliases for stage in (*pipeline.stages_of(own), *readers.get(own, ()))}
        holders[name] = tuple(sorted({stage % pipeline.ranks for stage in stages or range(pipeline.ranks)}))
    return holders


def refuse_wider_modules(pipeline: PipelineLayout, chosen: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """A stage ends in the middle of the modules around the blocks."""
    around = {outer for block in pipeline.blocks for outer in ancestors(block) if outer}
    for field, names in chosen.items():
        if wider := [name for name in names if name in around]:
            yield f"{field} names {abridge(wider)}, which pp_size cuts. Name its blocks instead."


def name_of_cut(node: Node) -> str:
    """A module that runs several times has the number of its call, from 0."""
    return f"{node[0]}@{node[1]}" if node[1] else node[0]


def cut(config: ParallelEngineConfig, graph: NodeGraph, dry_run: DryRun) -> PipelineLayout:
    """Not yet checked. Raises a `PlanError` that is a clause."""
    plan, ranks, order, blocks = config.pp_plan, config.pipeline_parallel_size, graph.order, set(graph.blocks)
    if read := [name for name, own in graph.weight_readers.items() if END in own and enclosing(name, blocks)]:
        raise PlanError(f"it reads {abridge(read, 2)} outside its block. Use pp_size=1")
    # Recomputation adds a forward to a block's forward and backward.
    costs = [graph.costs[node] * (4 / 3 if config.recompute and node[0] in blocks else 1) for node in order]
    possible = _possible_cuts(graph)
    count = ranks * (STAGES_A_RANK if plan.schedule == "interleaved" else 1)
    if plan.cuts is not None:
        cuts = _named_cuts(plan, ranks, {name_of_cut(order[own]): own for own in possible})
    elif not possible:
        raise PlanError("it has no two blocks between which a stage could end. Use pp_size=1")
    elif len(possible) + 1 < count:
        fix = "a smaller pp_size" + ", or pp_schedule='1f1b'" * (count > ranks)
        raise PlanError(f"it can be cut into {len(possible) + 1} stages, and this takes {count}. Use {fix}")
    else:
        cuts = balanced_cuts(costs, possible, count)
    bounds = [0, *cuts, len(order)]
    stage_of = {
        node: stage for stage, own in enumerate(itertools.pairwise(bounds)) for node in order[slice(*own)]
    }
    stage_of[END] = len(cuts)
    traced: dict[str, tuple[int, ...]] = {}
    for node in sorted(order):
        traced[node[0]] = (*traced.get(node[0], ()), stage_of[node])
    return PipelineLayout(
        plan=plan.model_copy(update={"cuts": tuple(name_of_cut(order[own]) for own in cuts)}),
        ranks=ranks,
        blocks=frozenset(blocks),
        nodes=tuple(tuple(order[slice(*own)]) for own in itertools.pairwise(bounds)),
        costs=tuple(sum(costs[slice(*own)]) for own in itertools.pairwise(bounds)),
        stages=_with_untraced(traced, graph, len(cuts), bool(dry_run.modalities)),
        last_readers={
            source: max(map(stage_of.__getitem__, own), default=0) for source, own in graph.readers.items()
        },
        weight_readers={
            name: frozenset(range(ranks) if END in own else map(stage_of.__getitem__, own))
            for name, own in graph.weight_readers.items()
        },
        inputs=frozenset(graph.inputs),
    )


def _possible_cuts(graph: NodeGraph) -> list[int]:
    """Before each block and after the last, unless a node leaves a later one something beside its result."""
    place = {node: index for index, node in enumerate([*graph.order, END])}
    blocks = [index for node, index in place.items() if node[0] in graph.blocks]
    joined = {
        index
        for (node, at), readers in graph.readers.items()
        if at == INNER
        for index in range(place[node] + 1, max(map(place.__getitem__, readers)) + 1)
    }
    candidates = [*blocks, *(index + 1 for index in blocks[-1:])]
    return [index for index in candidates if 0 < index < len(graph.order) and index not in joined]


def _named_cuts(plan: PPPlanConfig, ranks: int, possible: Mapping[str, int]) -> list[int]:
    names = plan.cuts or ()
    if odd := next((name for name in names if name not in possible), None):
        once = odd.partition("@")[0]
        hint = f"{once} has no such call" if once in possible else did_you_mean(odd, possible)
        raise PlanError(f"no stage can begin at {odd!r}. {hint}".rstrip(". "))
    count, is_interleaved = len(names) + 1, plan.schedule == "interleaved"
    if count % ranks or (count > ranks) != is_interleaved:
        wanted = (
            f"{2 * ranks - 1}, {3 * ranks - 1}, {4 * ranks - 1} and so on" if is_interleaved else ranks - 1
        )
        raise PlanError(
            f"pp_cuts names {len(names)} module(s), and pp_schedule={plan.schedule!r} takes {wanted}"
        )
    if len(cuts := sorted({possible[name] for name in names})) < len(names):
        raise PlanError("pp_cuts names a module twice")
    return cuts


def balanced_cuts(costs: Sequence[float], possible: Sequence[int], stages: int) -> list[int]:
    """Those whose costliest stage is cheapest. Among them, it prefers stages that are alike."""
    sums = [0.0, *itertools.accumulate(costs)]
    # By where the last stage ends: the highest cost, the sum of the costs' squares, and the stages' starts.
    best = {0: (0.0, 0.0, tuple[int, ...]())}
    for ends in [*[possible] * (stages - 1), [len(costs)]]:
        best = {
            end: min(
                (max(most, cost := sums[end] - sums[start]), squares + cost * cost, (*starts, start))
                for start, (most, squares, starts) in best.items()
                if start < end
            )
            for end in ends
            if min(best) < end
        }
    return list(best[len(costs)][2][1:])


def _with_untraced(
    traced: Mapping[str, tuple[int, ...]], graph: NodeGraph, last: int, has_towers: bool
) -> dict[str, tuple[int, ...]]:
    """A block goes with the one before it. Another module is taken to read inputs, or else to be a head."""
    stages, before = dict[str, tuple[int, ...]](), 0
    after_blocks = set(graph.modules[graph.modules.index(graph.blocks[-1]) + 1 :])
    around_traced = {outer for name in traced for outer in ancestors(name)}
    for name in graph.modules:
        if own := traced.get(name) or traced.get(enclosing(name, traced)):
            stages[name], before = own, own[-1] if name in graph.blocks else before
        elif name not in around_traced:
            stages[name] = (
                before if name in graph.blocks else last * (name in after_blocks and not has_towers),
            )
    return stages


def _checked(layout: PipelineLayout, dry_run: DryRun) -> PipelineLayout:
    """The proxy must give in stages what it gives whole."""
    proxy, inputs, message = dry_run.proxy, dry_run.proxy.usual_inputs(), Message()
    modules = {name: proxy.model.get_submodule(name) for name in layout.stages}
    whole = output = output_of(proxy, inputs)
    try:
        for index in range(layout.count):
            stage, output = Stage(layout, index, message, torch.device("cpu")), None
            with suppress(StageEnds), stage.answering(modules, proxy.model.config, inputs):
                output = output_of(proxy, inputs)
            message = stage.message()
    except Exception as error:
        raise PlanError(
            f"its stages failed in a dry run ({type(error).__name__}: {error}). Use pp_size=1"
        ) from error
    if output is None or not all(map(alike, *(_floats(own) for own in (output, whole)))):
        raise PlanError(
            "its stages gave another result in a dry run, so its layers share state. Use pp_size=1"
        )
    return layout


def _floats(output: object) -> Iterator[object]:
    return (own.nan_to_num(1e9) for own in tensors_in(output) if own.is_floating_point() and own.numel())
