import math

import pytest
import torch
import torch.distributed as dist

from fsdp_factory import ParallelEngine
from fsdp_factory.parallel.fsdp.shards import local
from ..support import zoo
from ..support.parity import assert_parity, create, finish_step, reference_step, text_batches

LAYOUTS = [
    {},
    {"fsdp_size": 1},
    {"tp_size": 2},
    {"cp_size": 2, "fsdp_size": 2},
    {"ep_size": 2, "ep_fsdp_size": 1},
]


def _skip_bad_steps(path, batches, parallel):
    """The last rank alone meets a bad activation, then a bad gradient in each kind of weight."""
    engine = ParallelEngine.of(model := create(path, parallel))
    is_last, own, norms = dist.get_rank() == dist.get_world_size() - 1, batches[engine.dp_rank], []
    block = model.model.layers[1]
    with block.mlp.register_forward_hook(lambda _, __, out: out * (math.nan if is_last else 1)):
        engine.forward_backward(own)
    norms.append(engine.clip_grad_norm_(1.0))
    for weight in (block.input_layernorm.weight, block.self_attn.q_proj.weight, block.mlp.experts.down_proj):
        model.zero_grad()
        engine.forward_backward(own)
        if is_last:
            local(weight.grad).view(-1)[0] = math.inf
        norms.append(engine.clip_grad_norm_(1.0))
    model.zero_grad()
    return torch.stack(norms), finish_step(engine, engine.forward_backward(own))


@pytest.mark.parametrize("parallel", LAYOUTS, ids=str)
def test_all_ranks_see_a_non_finite_norm_and_go_on(ranks, checkpoint, parallel):
    path, batches = (
        checkpoint("mixtral"),
        text_batches(4 // parallel.get("tp_size", parallel.get("cp_size", 1)), 1),
    )
    norms, steps = zip(*ranks(4).run(_skip_bad_steps, path, batches, parallel), strict=True)
    expected = torch.tensor([math.nan, math.inf, math.inf, math.inf]).expand(4, 4)
    torch.testing.assert_close(torch.stack(norms), expected, equal_nan=True)
    assert_parity(steps, reference_step(zoo.plain(path), batches))
