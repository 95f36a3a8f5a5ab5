"""From a TP plan, or from none, to a layout that has passed the dry run."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from torch import nn
from transformers import PreTrainedModel

from fsdp_factory._base.chain import chain
from fsdp_factory._base.errors import PlanError, Problems, abridge
from fsdp_factory.config.plans import ParallelEngineConfig, TPPlanConfig
from fsdp_factory.config.sizes import divisors, listed
from fsdp_factory.models.structure import (
    ancestors,
    enclosing,
    first_names,
    input_embeddings,
    is_experts,
    output_dim,
    parameter_aliases,
    widths,
)
from ..dry_run.run import DryRun
from ..expert.compute import split_inside_experts
from ..placement import Split, chunk_ranges
from ..selection import as_patterns, select_callable
from .check import ProxyTrace, find_fault, trace_proxy
from .regions import Region, count_heads
from .spans import SPSpan, find_spans, holds_for


@dataclass(frozen=True)
class TensorLayout:
    plan: TPPlanConfig
    regions: tuple[Region, ...] = ()
    gathered: tuple[str, ...] = ()
    """Layers that are split by output and gather it at once. The output layer is one."""
    embeddings: tuple[str, ...] = ()
    """Split by vocabulary."""
    experts: tuple[str, ...] = ()
    """Modules in which every expert is split as an MLP is."""
    splits: dict[str, Split] = field(default_factory=dict)
    """By parameter. All others are whole on every rank."""
    spans: tuple[SPSpan, ...] = ()
    unsplit_inputs: tuple[str, ...] = ()
    """The modalities with which the dry run could not prove SP. A call that has one runs without it."""

    @property
    def warnings(self) -> list[str]:
        why = "the dry run could not show that the model leaves the sequence alone between its blocks"
        return [f"A batch with {name} runs without sequence_parallel: {why}." for name in self.unsplit_inputs]


def resolve_tensor_layout(
    config: ParallelEngineConfig, world: int, reserved: Collection[str], dry_run: DryRun
) -> TensorLayout:
    """`reserved` names the parameters that must not be split: the ignored ones, and experts under EP."""
    plan, degree = config.tp_plan, config.tensor_parallel_size
    if degree == 1:
        if plan.sequence_parallel:
            raise PlanError(
                "sequence_parallel=True splits the sequence among tp_size ranks. Set tp_size too."
            )
        return TensorLayout(plan)
    try:
        trace = dry_run.recall(("trace", degree), lambda: trace_proxy(dry_run, degree))
    except Exception as error:
        raise PlanError(
            f"tp_size={degree} cannot be used: {type(dry_run.model).__name__} could not be traced "
            f"without weights ({type(error).__name__}: {error}). Use tp_size=1."
        ) from error
    resolver = _Resolver(plan, dry_run, trace, reserved)
    return dry_run.recall(("tensor", degree, plan, frozenset(reserved)), lambda: resolver.resolve(world))


class _Resolver:
    def __init__(
        self, plan: TPPlanConfig, dry_run: DryRun, trace: ProxyTrace, reserved: Collection[str]
    ) -> None:
        self._plan, self._model, self._proxy, self._trace = plan, dry_run.model, dry_run.proxy, trace
        self._dry_run, self._degree, self._modalities = dry_run, trace.degree, dry_run.modalities
        self._aliases = parameter_aliases(self._model)
        self._reserved, self._unsplittable = set(reserved), {*reserved, *trace.read_directly}
        self._found = [
            region.moved(first, block)
            for block, first in trace.kinds.items()
            for region in trace.regions[first]
        ]
        self._is_users = plan.colwise_parallel is not None or plan.rowwise_parallel is not None

    def resolve(self, world: int) -> TensorLayout:
        wanted, gathered = self._users_regions() if self._is_users else self._models_regions()
        self._check_heads(wanted, world)
        regions, failed = self._checked(wanted)
        if failed and self._is_users:
            raise PlanError(
                f"tp_colwise and tp_rowwise would compute something else: {self._why(failed[0])}. "
                "Leave both out to have a plan found."
            )
        paired = {name for region in regions for name in region.layers}
        gathered += [name for region in failed for name in region.layers]
        unpaired = set(gathered) - paired
        gathered = [name for name in self._proxy.linears if name in unpaired and self._can_gather(name)]
        experts = self._split_experts()
        if not (regions or gathered or experts):
            cause = "tp_colwise and tp_rowwise name none" if self._is_users else "none can be"
            if self._reserved and not self._is_users:
                cause += (
                    ": ignored_modules, and adapters other than plain LoRA, keep theirs whole. Use tp_size=1"
                )
            raise PlanError(
                f"tp_size={self._degree} needs layers in the model's blocks to split, and {cause}."
            )
        spans = (
            find_spans(self._proxy, self._trace, regions, gathered) if self._plan.sequence_parallel else []
        )
        embeddings, head = vocabulary_layers(self._model, self._degree, self._unsplittable)
        plan = TPPlanConfig(
            colwise_parallel=as_patterns(
                self._model, [name for region in regions for name in region.colwise]
            ),
            rowwise_parallel=as_patterns(self._model, [region.rowwise for region in regions]),
            gathered_parallel=as_patterns(self._model, gathered),
            sequence_parallel=self._plan.sequence_parallel,
        )
        splits = parameter_splits(self._model, self._degree, regions, gathered + head, embeddings)
        splits |= {f"{name}.{leaf}": split for name, own in experts.items() for leaf, split in own.items()}
        media = self._trace.media if spans else {}
        proved = [name for name, batch in media.items() if holds_for(self._proxy, spans, batch)]
        unsplit = tuple(name for name in self._modalities if spans and name not in proved)
        layers = (*gathered, *head), tuple(embeddings), tuple(experts)
        return TensorLayout(plan, tuple(regions), *layers, splits, tuple(spans), unsplit)

    def _models_regions(self) -> tuple[list[Region], list[str]]:
        """The plan that transformers ships, and the model's structure wherever that plan is silent."""
        styles = {
            name: style
            for pattern, style in (self._model.tp_plan or {}).items()
            if isinstance(style, str) and re.search("colwise|rowwise", style)
            for name in filter(re.compile(pattern.replace("*", "[0-9]+")).fullmatch, self._proxy.linears)
            if enclosing(name, self._trace.kinds)
        }
        regions = [
            _with_colwise(region, styles)
            if region.rowwise in styles and styles.keys() & region.colwise
            else region
            for region in self._found
        ]
        usable = [region for region in regions if all(map(self._can_split, region.layers))]
        if not (regions or styles or self._plan.gathered_parallel):  # no pairs, so each layer by itself
            return [], [name for name in self._proxy.linears if enclosing(name, self._trace.kinds)]
        return usable, [
            *styles,
            *self._selected("gathered_parallel", self._plan.gathered_parallel, Problems()),
        ]

    def _users_regions(self) -> tuple[list[Region], list[str]]:
        plan, problems = self._plan, Problems()
        colwise = self._selected("tp_colwise", plan.colwise_parallel, problems)
        rows = self._selected("tp_rowwise", plan.rowwise_parallel, problems)
        gathered = self._selected("gathered_parallel", plan.gathered_parallel, problems)
        regions = [
            region if plan.colwise_parallel is None else _with_colwise(region, colwise)
            for region in self._found
            if (plan.rowwise_parallel is None or region.rowwise in rows)
            and (plan.colwise_parallel is None or not region.colwise.keys().isdisjoint(colwise))
        ]
        if stray := [name for name in colwise if not any(name in region.colwise for region in regions)]:
            problems.append(
                f"tp_colwise would compute something else: the output of {abridge(stray)} does not go to a "
                "layer in tp_rowwise alone. Add that layer there, or leave both out to have a plan found."
            )
        if stray := [name for name in rows if not any(name == region.rowwise for region in regions)]:
            problems.append(
                f"tp_rowwise would compute something else: the input of {abridge(stray)} does not come from "
                "layers in tp_colwise. Add those layers there, or leave both out to have a plan found."
            )
        if fixed := [name for region in regions for name in region.layers if not self._can_split(name)]:
            problems.append(
                f"{abridge(fixed)} cannot be split: it is in ignored_modules, is tied, or is read from "
                "outside. Take it and its partners out of tp_colwise and tp_rowwise."
            )
        problems.raise_if_any()
        return regions, gathered

    def _selected(self, field: str, patterns: Iterable[str] | None, problems: Problems) -> list[str]:
        """Linear layers in blocks that run on text. The vocabulary is split whether it is named or not."""
        names = [name for p in patterns or () for name in select_callable(self._model, field, p, problems)]
        modules = {name: self._model.get_submodule(name) for name in names}
        if others := [
            n for n, m in modules.items() if n not in self._proxy.linears and not isinstance(m, nn.Embedding)
        ]:
            problems.append(
                f"{field}: {abridge(others)} is no linear layer. Name the linear layers themselves."
            )
        return [
            name for name in modules if name in self._proxy.linears and enclosing(name, self._trace.kinds)
        ]

    def _check_heads(self, regions: list[Region], world: int) -> None:
        counts = {heads for region in regions if (heads := count_heads(self._model, region))}
        if odd := next((heads for heads in counts if not heads.allow(self._degree)), None):
            fitting = [size for size in divisors(odd.query) if all(heads.allow(size) for heads in counts)]
            here = [size for size in fitting if world % size == 0]
            raise PlanError(
                f"tp_size={self._degree} does not fit {odd.query} attention heads with {odd.key_value} "
                f"key-value heads. Sizes that do: {listed(fitting)}; "
                f"on these {world} ranks: {listed(here)}."
            )

    def _checked(self, wanted: list[Region]) -> tuple[list[Region], list[Region]]:
        """Returns the regions that pass, and those that do not."""
        # A layer whose outputs all ranks need, as a lone KV head's are, stays whole.
        regions = [replace(r, colwise={n: split for n, split in r.colwise.items() if split}) for r in wanted]
        regions = [region for region in regions if region.colwise and not self._wrapped(region)]
        while fault := find_fault(self._dry_run, self._trace, regions):
            regions = [region for region in regions if self._kind(region) != self._kind(fault)]
        passed = {region.rowwise for region in regions}
        return regions, [region for region in wanted if region.rowwise not in passed]

    def _wrapped(self, region: Region) -> list[str]:
        """A feature's forward is written for the full layer, and may depend on values that no dry run has."""
        return [name for name in region.layers if chain(self._model.get_submodule(name)).foreign]

    def _why(self, failed: Region) -> str:
        if wrapped := self._wrapped(failed):
            return f"a feature has wrapped {abridge(wrapped)}, and would see only one rank's features"
        (full,) = (region for region in self._found if region.rowwise == failed.rowwise)
        if left_out := [name for name in full.colwise if name not in failed.colwise]:
            return f"{failed.rowwise} is also fed by {abridge(left_out)}, which tp_colwise leaves out"
        return (
            f"what happens between {abridge(failed.colwise)} and {failed.rowwise} needs their outputs whole"
        )

    def _kind(self, region: Region) -> tuple[str, str]:
        block = enclosing(region.rowwise, self._trace.kinds)
        return self._trace.kinds[block], region.rowwise.removeprefix(block)

    def _can_split(self, layer: str) -> bool:
        own = [f"{layer}.{leaf}" for leaf, _ in self._model.get_submodule(layer).named_parameters()]
        return all(self._aliases.get(name) == (name,) and name not in self._unsplittable for name in own)

    def _can_gather(self, layer: str) -> bool:
        return self._can_split(layer) and can_share(widths(self._model.get_submodule(layer))[1], self._degree)

    def _split_experts(self) -> dict[str, dict[str, Split]]:
        found = {
            name: split_inside_experts(module, self._degree)
            for name, module in self._model.named_modules()
            if is_experts(module) and enclosing(name, self._trace.kinds)
        }
        return {
            n: own for n, own in found.items() if own and self._reserved.isdisjoint(f"{n}.{k}" for k in own)
        }


def _with_colwise(region: Region, chosen: Collection[str]) -> Region:
    return replace(region, colwise={name: split for name, split in region.colwise.items() if name in chosen})


def can_share(size: int, degree: int) -> bool:
    """Whether each rank gets something."""
    return all(chunk_ranges(size, degree))


def vocabulary_layers(
    model: PreTrainedModel, degree: int, unsplittable: Collection[str]
) -> tuple[list[str], list[str]]:
    """The embeddings and output layers to split. A tied weight is split for all its users or for none."""
    ends = (input_embeddings(model), model.get_output_embeddings())
    weights = {id(getattr(module, "weight", None)) for module in ends}
    embeddings: list[str] = []
    heads: list[str] = []
    for name, tied in parameter_aliases(model).items():
        if id(weight := model.get_parameter(name)) not in weights or not can_share(len(weight), degree):
            continue
        users = {path: model.get_submodule(path) for path in (next(ancestors(n)) for n in tied)}
        own = {id(parameter) for module in users.values() for parameter in module.parameters()}
        is_free = all(id(model.get_parameter(n)) not in own for n in unsplittable)
        if is_free and all(isinstance(m, nn.Embedding) or output_dim(m) == 0 for m in users.values()):
            for path, module in users.items():
                (embeddings if isinstance(module, nn.Embedding) else heads).append(path)
    return embeddings, heads


def parameter_splits(
    model: PreTrainedModel, degree: int, regions: list[Region], gathered: list[str], embeddings: list[str]
) -> dict[str, Split]:
    splits: dict[str, Split] = {}
    by_output = {name: split for region in regions for name, split in region.colwise.items() if split}
    for name in gathered:
        layer = model.get_submodule(name)
        by_output[name] = Split.even(output_dim(layer) or 0, widths(layer)[1], degree)
    for name, split in by_output.items():
        splits[f"{name}.weight"] = split
        if model.get_submodule(name).bias is not None:
            splits[f"{name}.bias"] = replace(split, dim=0)
    for region in regions:
        layer = model.get_submodule(region.rowwise)
        splits[f"{region.rowwise}.weight"] = Split.even(
            1 - (output_dim(layer) or 0), widths(layer)[0], degree
        )
        splits |= region.per_head
    for name in embeddings:
        splits[f"{name}.weight"] = Split.even(0, len(model.get_submodule(name).weight), degree)
    first_name = first_names(parameter_aliases(model))
    return {first_name[name]: split for name, split in splits.items()}
