"""Tensor, sequence and expert parallelism give the loss, norm and gradients of one process."""

import pytest

from .support import zoo
from .support.parity import assert_parity, lean_step, plain_step, reference_step, text_batches

pytestmark = pytest.mark.grid

DENSE = ["llama", "qwen3", "gemma3", "gpt2", "opt", "gpt_neox", "phi3", "phi", "cohere", "olmo2", "falcon"]
ROUTED = ["mixtral", "granitemoe", "qwen3_moe", "qwen2_moe", "gpt_oss", "deepseek_v3", "ergo"]

TENSOR_LAYOUTS = {
    "tp2": (2, {"tp_size": 2}),
    "tp4": (4, {"tp_size": 4}),
    "tp2 x fsdp2": (4, {"tp_size": 2}),
    "sp4": (4, {"tp_size": 4, "sequence_parallel": True}),
    "sp2 x 2 replicas": (4, {"tp_size": 2, "fsdp_size": 1, "sequence_parallel": True}),
}
EXPERT_LAYOUTS = {
    "ep2": (2, {"ep_size": 2}),
    "ep4 eager": (4, {"ep_size": 4, "ep_dispatcher": "eager"}),
    "ep4": (4, {"ep_size": 4}),
    "ep2 x fsdp2": (4, {"ep_size": 2}),
    "ep2 x 2 replicas": (4, {"ep_size": 2, "ep_fsdp_size": 1, "fsdp_size": 2}),
    "tp2 x ep4": (4, {"tp_size": 2, "ep_size": 4}),
    "sp4 x ep2": (4, {"tp_size": 4, "ep_size": 2, "sequence_parallel": True}),
}
LAYOUTS = TENSOR_LAYOUTS | EXPERT_LAYOUTS
CASES = [
    (family, layout)
    for family in DENSE + ROUTED
    for layout in (LAYOUTS if family in ROUTED else TENSOR_LAYOUTS)
]


@pytest.mark.parametrize(
    ("step", "micro_batches", "recompute"), [(lean_step, 3, True), (plain_step, 1, False)]
)
@pytest.mark.parametrize(("family", "layout"), CASES)
def test_parity(ranks, checkpoint, family, layout, step, micro_batches, recompute):
    world, parallel = LAYOUTS[layout]
    path, batches = checkpoint(family), text_batches(world // parallel.get("tp_size", 1), micro_batches)
    steps = ranks(world).run(
        step, path, batches, parallel | {"recompute": recompute}, init_model_with_meta_device=recompute
    )
    assert_parity(steps, reference_step(zoo.plain(path), batches))
