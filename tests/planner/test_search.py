"""Which layouts are offered, and in what order."""

import functools
import itertools

import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies as st

import fsdp_factory
from fsdp_factory import ModelFactory, ParallelEngine, PlanError
from fsdp_factory._base.compat.torch_backports import ALL_GATHER, REDUCE_SCATTER
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.config.sizes import divisors
from fsdp_factory.models.hf_files.hub import ModelSource
from fsdp_factory.models.loader import build_skeleton
from fsdp_factory.models.reduced_depth import ReducedDepth
from fsdp_factory.parallel.defaults import plan_from_arguments
from fsdp_factory.parallel.dry_run.run import DryRun
from fsdp_factory.parallel.layout import resolve_layout
from fsdp_factory.planner import api, search
from fsdp_factory.planner.choice import Choice
from fsdp_factory.planner.scoring import Scorer

DEEP = {"num_hidden_layers": 5}
WIDE = {"hidden_size": 4096, "intermediate_size": 16384}
"""Or launches would take all the time."""
plan = functools.partial(fsdp_factory.plan, device="cpu", memory="1GiB", seq_len=24)


def accepted_by_create(path, world, given):
    """Every combination that the check in `create` lets through, on the whole model."""
    args = Arguments.parse({"model_name_or_path": str(path)})
    model, accepted = build_skeleton(args.model, ModelSource(args.model)), []
    dry_run = DryRun(model)
    sizes = divisors(world)
    fields = dict.fromkeys(("fsdp_size", "tp_size", "cp_size", "ep_size"), sizes)
    fields |= {"ep_fsdp_size": [None, *sizes], "recompute": [False, True]} | {
        f: [v] for f, v in given.items()
    }
    for values in itertools.product(*fields.values()):
        parallel = {field: value for field, value in zip(fields, values, strict=True) if value is not None}
        if ("ep_fsdp_size" in parallel) != (parallel["ep_size"] > 1):
            continue
        try:
            config = plan_from_arguments(model, Arguments.parse(args.model, parallel))
            resolve_layout(config, model, world, "cpu", dry_run)
        except PlanError:
            continue
        accepted.append(parallel)
    return accepted


def as_set(layouts):
    return {frozenset(layout.items()) for layout in layouts}


@pytest.mark.slow
@settings(
    max_examples=12, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    family=st.sampled_from(["llama", "mixtral", "qwen3_moe", "bloom", "deepseek_v3", "mamba"]),
    world=st.sampled_from([2, 3, 4, 6, 9]),
    fixed=st.fixed_dictionaries(
        {"recompute": st.booleans()},
        optional={
            "tp_size": st.integers(1, 3),
            "fsdp_size": st.integers(1, 2),
            "sequence_parallel": st.booleans(),
        },
    ),
)
def test_the_layouts_offered_are_those_that_create_accepts(checkpoint, family, world, fixed):
    path = checkpoint(family, **{"n_layer": 5} if family == "bloom" else DEEP)
    if accepted := accepted_by_create(path, world, fixed):
        plain = {"cp_type": "ulysses", "sequence_parallel": False} | fixed
        found = plan(path, plain, world_size=world, micro_batches=1, devices_per_node=9).layouts
        offered = [layout.choice.settings() | fixed for layout in found]
        accepted = [dict(own) | {"pp_size": 1} for own in accepted]  # a step has one micro-batch
        assert (len(offered), as_set(offered)) == (len(accepted), as_set(accepted))
    else:
        with pytest.raises(PlanError):
            plan(path, fixed, world_size=world)


def losses(path, layouts):
    tokens, found = torch.arange(3, 51).view(2, 24), []
    for parallel in layouts:
        engine = ParallelEngine.of(ModelFactory.create({"model_name_or_path": path}, parallel))
        own = tokens.chunk(engine.dp_size)[engine.dp_rank].split(engine.auto.micro_batch)
        found.append(engine.forward_backward({"input_ids": rows, "labels": rows} for rows in own).item())
    return found


@pytest.mark.slow
def test_every_kind_of_layout_offered_trains_on_real_ranks(ranks, checkpoint):
    path = str(checkpoint("mixtral", output_router_logits=False, num_hidden_layers=4))
    layouts = plan(path, world_size=2, batch_size=2).layouts
    kinds = {own: layout for layout in layouts for own in layout.choice._asdict().items()}
    assert kinds.keys() >= {
        ("sequence_parallel", True),
        ("cp_type", "ring"),
        ("cp_type", "kvallgather"),
        ("pp_schedule", "interleaved"),
        ("recompute_policy", "selective"),
        ("ep_size", 2),
        ("micro_batch", 2),
    }
    found = ranks(2, "cpu").run(losses, path, [own.parallel for own in kinds.values()])[0]
    assert found == pytest.approx([found[0]] * len(kinds), rel=1e-5)


@pytest.mark.grid
@pytest.mark.parametrize(
    ("family", "changes", "parallel"),
    [
        ("gemma2", {"num_hidden_layers": 9}, {}),
        ("deepseek_v3", {"num_hidden_layers": 7}, {"cp_size": 1, "recompute": True}),
        (
            "bloom",
            {"n_layer": 7},
            {"recompute_modules": ["transformer.h.{2-4}"], "recompute": True, "pp_size": 1},
        ),
        ("llama4", {"num_hidden_layers": 9}, {"cp_size": 1, "recompute": False}),
        ("qwen3", {"num_hidden_layers": 9}, {"pp_size": 2, "pp_schedule": "interleaved"}),
        ("llama", {"num_hidden_layers": 7}, {"fsdp_modules": ["model.layers.{0-3}"], "cp_size": 1}),
    ],
)
def test_leaving_out_blocks_changes_nothing(checkpoint, monkeypatch, family, changes, parallel):
    path, reductions, reduce_depth = checkpoint(family, **changes), [], api.reduce_depth
    monkeypatch.setattr(
        api, "reduce_depth", lambda *args: reductions.append(reduce_depth(*args)) or reductions[0]
    )
    cut = plan(path, parallel, world_size=2)
    monkeypatch.setattr(api, "reduce_depth", lambda model, *_: ReducedDepth(model))
    whole = plan(path, parallel, world_size=2)
    assert reductions[0].prototypes
    expected = {layout.choice: layout for layout in whole.layouts}
    assert {layout.choice for layout in cut.layouts} == expected.keys()
    both = [own for own in cut.layouts if own.is_traced and expected[own.choice].is_traced]
    assert both
    for layout in both:
        assert layout.memory[:3] == expected[layout.choice].memory[:3]
        assert layout.peak_bytes == pytest.approx(expected[layout.choice].peak_bytes, rel=0.005), (
            layout.choice
        )
        assert layout.sent_bytes == pytest.approx(expected[layout.choice].sent_bytes, rel=0.005)
        assert cut.details(layout) == whole.details(layout)


def test_estimated_layouts_are_near_traced_ones_and_never_first(checkpoint, monkeypatch):
    path = checkpoint(
        "llama", hidden_size=64, num_attention_heads=16, num_key_value_heads=16, intermediate_size=64
    )
    given = {"fsdp_size": 1, "recompute": False, "cp_type": "ulysses", "sequence_parallel": False}
    ask = functools.partial(plan, path, given, world_size=4, seq_len=256)
    traced = {layout.choice: layout.peak_bytes for layout in ask().layouts if layout.is_traced}
    monkeypatch.setattr(search, "LEADERS", 1)
    layouts = ask().layouts
    assert layouts[0].is_traced
    assert sum(not layout.is_traced for layout in layouts) >= 2
    assert {layout.choice: layout.peak_bytes for layout in layouts} == pytest.approx(traced, rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.5, 0.25])
def test_the_first_is_the_best_of_all_when_each_is_traced(checkpoint, monkeypatch, share):
    path = {"model_name_or_path": checkpoint("qwen3", **DEEP), "config_overrides": WIDE}
    given = {"cp_type": "ulysses", "pp_schedule": "1f1b", "activation_offload": False, "cpu_offload": False}
    ask = functools.partial(plan, path, given, world_size=2, device="h100", seq_len=16384, batch_size=4)
    memory = int(share * ask(memory="1TiB").layouts[0].peak_bytes)
    monkeypatch.setattr(search, "LEADERS", 1)
    first, costed = ask(memory=memory).layouts[0], Scorer.costed

    def traced(self, candidate, shardings):
        self._study.trace(candidate.choice, 2)
        return costed(self, candidate, shardings)

    monkeypatch.setattr(Scorer, "costed", traced)
    every = ask(memory=memory).layouts
    assert all(own.is_traced for own in every)
    assert (first.choice, first.fits) == (every[0].choice, every[0].fits)


def test_layouts_share_one_batch_and_those_that_fit_come_first(checkpoint):
    ask = functools.partial(plan, checkpoint("llama"), {"cp_size": 1}, world_size=2, batch_size=4)
    peaks = sorted(layout.peak_bytes for layout in ask().layouts)
    found = ask(memory=peaks[len(peaks) // 2])
    fits = [layout.fits for layout in found.layouts]
    assert fits == sorted(fits, reverse=True)
    assert set(fits) == {True, False}
    others = [layout.peak_bytes for layout in found.layouts if not layout.fits]
    assert others == sorted(others)
    for own in found.layouts:
        assert own.micro_batch * own.micro_batches * own.parallel.dp_size(2) == 4
        assert own.tokens_per_second * own.step_seconds == pytest.approx(4 * 24)
    rows = [line.split("  ")[0] for line in str(found).split("\n\n")[1].splitlines()[1:-1]]
    assert len({row.partition(" ")[2] for row in rows}) == len(rows) > 3  # none differs by fsdp_size alone


def test_a_small_gain_does_not_buy_ep_across_hosts():
    plain, wide = Choice(128, ep_size=8, ep_fsdp_size=16), Choice(128, ep_size=128, ep_fsdp_size=1)
    assert 1.05 < wide.handicap(128, 8, 1) / plain.handicap(128, 8, 1) < 1.2


def test_offloading_is_chosen_only_as_memory_runs_out(checkpoint):
    wide = {"hidden_size": 4096, "intermediate_size": 4096}
    path = {"model_name_or_path": checkpoint("qwen3", num_hidden_layers=32), "config_overrides": wide}
    ask = functools.partial(
        plan, path, world_size=1, device="h100", seq_len=2**17, batch_size=1, optimizer="adamw"
    )
    firsts = [ask(memory=memory).layouts[0] for memory in ("1TiB", "90GiB", "50GiB", "30GiB")]
    assert all(own.fits for own in firsts)
    assert [str(own.choice) for own in firsts] == [
        "fsdp=1",
        "fsdp=1 recompute",
        "fsdp=1 recompute activation_offload",
        "fsdp=1 recompute activation_offload cpu_offload",
    ]
    assert firsts[2].host_bytes == 32 * 2**17 * 4096 * 2
    assert firsts[3].memory.weights == 0


def test_stages_are_searched_and_win_where_links_are_slow(checkpoint):
    path = {"model_name_or_path": checkpoint("qwen3", num_hidden_layers=8), "config_overrides": WIDE}
    given = {"cp_size": 1, "recompute": False, "pp_schedule": "1f1b"}
    found = plan(path, given, world_size=4, device="h100", devices_per_node=1, micro_batches=32)
    assert {layout.parallel.pp_size for layout in found.layouts} == {1, 2, 4}
    (deepest,) = (layout for layout in found.layouts if layout.parallel.pp_size == 4)
    assert 3 / 35 <= deepest.idle_share < 0.25
    sharded = next(own for own in found.layouts if own.parallel.fsdp_size == 4)
    assert deepest.tokens_per_second > sharded.tokens_per_second
    alone = plan(path, given | {"pp_size": 4}, world_size=4, micro_batches=1)
    assert "pp index, 75% idle" in str(alone)
    assert "pp index" in alone.to_html()


def test_tensor_parallelism_is_slower_across_nodes(checkpoint):
    def seconds(per_node):
        given = {"tp_size": 4, "recompute": False}
        found = plan(checkpoint("llama"), given, world_size=4, device="h100", devices_per_node=per_node)
        return found.layouts[0].waiting_seconds

    assert seconds(4) < seconds(2) < seconds(1)


def test_the_smallest_cluster_fits_and_no_smaller_one_does(checkpoint):
    path, given = (
        checkpoint("qwen3", hidden_size=256, **DEEP),
        {"tp_size": 1, "cp_size": 1, "pp_size": 1, "recompute": True},
    )
    ask = functools.partial(plan, path, given, devices_per_node=2)
    memory = min(layout.peak_bytes for layout in ask(world_size=5).layouts)
    found = ask(world_size=1, memory=memory)
    assert found.smallest_cluster == 6
    assert ask(world_size=6, memory=memory).best.recompute
    assert not ask(world_size=4, memory=memory).layouts[0].fits
    with pytest.raises(PlanError, match="smallest cluster that would do has 6 ranks"):
        _ = found.best
    hopeless = ask(world_size=1, memory="2KiB")
    assert hopeless.smallest_cluster is None
    assert "No cluster" in hopeless.reason


def sent_in_a_step(path, parallel):
    """What this rank hands to collectives, by the size of their group and as a ring would send it."""
    model, tokens, sent = (
        ModelFactory.create({"model_name_or_path": path}, parallel),
        torch.full((8, 24), 3),
        [],
    )
    volumes = {
        ALL_GATHER: lambda output, *_, **__: output.nbytes,
        REDUCE_SCATTER: lambda output, input, *_, **__: input.nbytes,
        "all_reduce": lambda tensor, *_, **__: 2 * tensor.nbytes,
        "all_to_all_single": lambda output, input, *_, **__: input.nbytes,
    }

    def counted(volume, collective, *args, **kwargs):
        sent.append(volume(*args, **kwargs) / 2)
        return collective(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name, volume in volumes.items():
            collective = getattr(torch.distributed, name)
            patch.setattr(torch.distributed, name, functools.partial(counted, volume, collective))
        ParallelEngine.of(model).forward_backward([{"input_ids": tokens, "labels": tokens}])
    return sum(sent)


@pytest.mark.parametrize(
    ("axis", "parallel"),
    [
        ("fsdp", {"fsdp_size": 2}),
        ("replica", {"fsdp_size": 1}),
        ("tp", {"tp_size": 2, "fsdp_size": 1}),
        ("cp", {"cp_size": 2, "fsdp_size": 1}),
        ("ep", {"ep_size": 2, "fsdp_size": 2}),
    ],
)
def test_bytes_sent_are_those_of_a_real_step(ranks, checkpoint, axis, parallel):
    # With all four experts, what a token sends does not depend on the router.
    path = str(checkpoint("mixtral", output_router_logits=False, num_experts_per_tok=4, **DEEP))
    given = {"tp_size": 1, "cp_size": 1, "ep_size": 1, "ep_fsdp_size": 1, "recompute": True} | parallel
    (layout,) = plan(path, given, world_size=2, micro_batch=8).layouts
    measured = ranks(2, "cpu").run(sent_in_a_step, path, given)
    assert layout.sent_bytes[axis] > 0.2 * sum(layout.sent_bytes.values())
    assert sum(layout.sent_bytes.values()) == pytest.approx(sum(measured) / 2, rel=0.02)
