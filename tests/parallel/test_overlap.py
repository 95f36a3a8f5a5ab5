"""What runs while tokens and weights travel, by the order in which a rank starts and awaits them."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from fsdp_factory import ParallelEngine
from fsdp_factory.config.plans import FSDPPlanConfig
from fsdp_factory.parallel.fsdp.units import plan_prefetch
from ..support import zoo
from ..support.parity import assert_parity, create, finish_step, reference_step, text_batches, watch


def _events(path, parallel, batches, is_hooked):
    engine, events, all_to_all = ParallelEngine.of(create(path, parallel)), [], dist.all_to_all_single
    shared = engine.model.model.layers[-1].mlp.shared_experts

    def started(*args, async_op=False, **kwargs):
        work = all_to_all(*args, async_op=async_op, **kwargs)
        if async_op:
            events.append("start")
            return SimpleNamespace(wait=lambda: (work.wait(), events.append("wait")))
        return work

    def note(_, output):
        events.append("forward")
        output.register_hook(lambda _: events.append("backward"))

    watch(shared.down_proj, note)
    if is_hooked and engine.dp_rank == 0:
        shared.up_proj.register_forward_hook(lambda *_: None)
    with mock.patch.object(dist, "all_to_all_single", started):
        loss = engine.forward_backward(batches[engine.dp_rank])
    return finish_step(engine, loss), " ".join(events)


@pytest.mark.parametrize(
    ("parallel", "is_hooked"),
    [
        ({}, False),
        ({"ep_dispatcher": "eager"}, False),
        ({"recompute": True}, False),
        ({"recompute": True}, True),
    ],
    ids=str,
)
def test_shared_experts_run_while_tokens_travel(ranks, checkpoint, parallel, is_hooked):
    path, batches = checkpoint("deepseek_v3"), text_batches(2, 1)
    steps, events = zip(
        *ranks(2).run(_events, path, {"ep_size": 2} | parallel, batches, is_hooked), strict=True
    )
    assert_parity(steps, reference_step(zoo.plain(path), batches))
    assert [f"start {name} wait" in events[0] for name in ("forward", "backward")] == [not is_hooked] * 2
    assert events[0].count("forward") == 1 + ("recompute" in parallel)


def test_experts_are_gathered_a_block_ahead():
    blocks = [f"layers.{index}" for index in range(4)]
    experts = [f"{block}.mlp.experts" for block in blocks[1:]]
    forward, backward = plan_prefetch(["", *sorted(blocks + experts)], experts, FSDPPlanConfig())
    assert forward["layers.1"] == [experts[0], "layers.2"]
    assert (forward["layers.2"], forward[experts[0]]) == (["layers.3"], [experts[1]])
    assert backward == {experts[1]: ["layers.1", experts[0]], experts[2]: ["layers.2", experts[1]]}
