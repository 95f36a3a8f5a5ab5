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

DEEP = {"num_hidden_layers": 5}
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
        offered = [layout.settings() for layout in plan(path, fixed, world_size=world).layouts]
        accepted = [dict(own) | {"pp_size": 1} for own in accepted]  # a step has one micro-batch
        assert (len(offered), as_set(offered)) == (len(accepted), as_set(accepted))
    else:
        with pytest.raises(PlanError):
            plan(path, fixed, world_size=world)


def losses(path, layouts):
    tokens, found = torch.arange(3, 27)[None], []
    for parallel in layouts:
        engine = ParallelEngine.of(ModelFactory.create({"model_name_or_path": path}, parallel))
        found.append(engine.forward_backward([{"input_ids": tokens, "labels": tokens}]).item())
    return found


@pytest.mark.slow
def test_every_layout_offered_trains_on_real_ranks(ranks, checkpoint):
    path = str(checkpoint("mixtral"))
    layouts = [layout.parallel for layout in plan(path, world_size=2).layouts]
    found = ranks(2, "cpu").run(losses, path, layouts)[0]
    assert found == pytest.approx([found[0]] * 20, rel=1e-5)


@pytest.mark.grid
@pytest.mark.parametrize(
    ("family", "changes", "parallel"),
    [
        ("gemma2", {"num_hidden_layers": 9}, {}),
        ("deepseek_v3", {"num_hidden_layers": 7}, {"cp_size": 1, "recompute": True}),
        ("bloom", {"n_layer": 7}, {"recompute_modules": ["transformer.h.{2-4}"], "recompute": True}),
        ("llama", {"num_hidden_layers": 7}, {"fsdp_modules": ["model.layers.{0-3}"], "cp_size": 1}),
    ],
)
def test_leaving_out_blocks_changes_nothing(checkpoint, monkeypatch, family, changes, parallel):
    path, reductions, reduce_depth = checkpoint(family, **changes), [], api.reduce_depth
    monkeypatch.setattr(
        api, "reduce_depth", lambda *args: reductions.append(reduce_depth(*args)) or reductions[0]
    )
    cut = plan(path, parallel, world_size=2)
    monkeypatch.setattr(api, "reduce_depth", lambda model, _: ReducedDepth(model))
    whole = plan(path, parallel, world_size=2)
    assert reductions[0].prototypes
    expected = {layout.choice: layout for layout in whole.layouts}
    assert {layout.choice for layout in cut.layouts} == expected.keys()
    for layout in cut.layouts:
        assert layout.memory[:3] == expected[layout.choice].memory[:3]
        assert layout.peak_bytes == pytest.approx(expected[layout.choice].peak_bytes, rel=0.005)
        assert layout.sent_bytes == pytest.approx(expected[layout.choice].sent_bytes, rel=0.005)
        assert cut.details(layout) == whole.details(layout)


def test_interpolated_layouts_are_near_traced_ones_and_never_first(checkpoint, monkeypatch):
    path = checkpoint(
        "llama", hidden_size=64, num_attention_heads=16, num_key_value_heads=16, intermediate_size=64
    )
    ask = functools.partial(plan, path, {"fsdp_size": 1, "recompute": False}, world_size=16, seq_len=256)
    traced = {layout.choice: layout.peak_bytes for layout in ask().layouts}
    monkeypatch.setattr(search, "_MOST_TRACES", 0)
    monkeypatch.setattr(search, "_TRACED_LEADERS", 1)
    layouts = ask().layouts
    assert layouts[0].is_traced
    assert sum(not layout.is_traced for layout in layouts) >= 2
    assert {layout.choice: layout.peak_bytes for layout in layouts} == pytest.approx(traced, rel=0.05)


def test_those_that_fit_come_first_and_fastest_first(checkpoint):
    peaks = sorted(layout.peak_bytes for layout in plan(checkpoint("llama"), world_size=2).layouts)
    found = plan(checkpoint("llama"), world_size=2, memory=peaks[3])
    fitting, others = found.layouts[:4], found.layouts[4:]
    assert [layout.fits for layout in found.layouts] == [True] * 4 + [False] * 6
    speeds = [layout.tokens_per_second for layout in fitting]
    assert speeds == sorted(speeds, reverse=True)
    assert [layout.peak_bytes for layout in others] == peaks[4:]
    assert found.best == fitting[0].parallel
    assert "Of 10 layouts, 4 fit" in found.reason


def test_stages_are_searched_and_win_where_links_are_slow(checkpoint):
    wide = {"hidden_size": 4096, "intermediate_size": 16384}  # or launches would take all the time
    path = {"model_name_or_path": checkpoint("qwen3", num_hidden_layers=8), "config_overrides": wide}
    given = {"cp_size": 1, "recompute": False}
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
        {"tp_size": 1, "cp_size": 1, "recompute": True},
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
    given = {"tp_size": 1, "cp_size": 1, "ep_size": 1, "recompute": True} | parallel
    (layout,) = plan(path, given, world_size=2, micro_batch=8).layouts
    measured = ranks(2, "cpu").run(sent_in_a_step, path, given)
    assert layout.sent_bytes[axis] > 0.2 * sum(layout.sent_bytes.values())
    assert sum(layout.sent_bytes.values()) == pytest.approx(sum(measured) / 2, rel=0.02)
