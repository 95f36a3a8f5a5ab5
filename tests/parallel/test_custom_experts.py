"""Expert parallelism for experts that bypass transformers' interface."""

import pytest
import torch
import transformers
from torch import nn

from fsdp_factory import PlanError
from fsdp_factory.models.custom_experts import find_custom_experts
from fsdp_factory.models.initialize import construct_on_meta
from ..support import zoo
from ..support.parity import assert_parity, create, lean_step, plain_step, reference_step, text_batches

CHANGES = {"llama4": {"num_local_experts": 4}, "dbrx": {}, "jetmoe": {}}
LAYOUTS = {
    "ep4": {"ep_size": 4},
    "ep2 x fsdp2": {"ep_size": 2, "recompute": True, "ep_dispatcher": "eager"},
    "cp2 x ep4": {"ep_size": 4, "cp_size": 2},
    "tp2 x ep2": {"ep_size": 2, "tp_size": 2},
}


@pytest.mark.grid
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", CHANGES)
def test_parity(ranks, checkpoint, family, layout):
    parallel = LAYOUTS[layout]
    path = checkpoint(family, **CHANGES[family])
    batches = text_batches(4 // parallel.get("tp_size", 1) // parallel.get("cp_size", 1))
    assert_parity(ranks(4).run(lean_step, path, batches, parallel), reference_step(zoo.plain(path), batches))


@pytest.mark.parametrize("family", CHANGES)
def test_ranks_whose_experts_get_no_token(ranks, checkpoint, family):
    path, tokens = checkpoint(family, **CHANGES[family]), torch.full((1, 2), 7)
    batches = [[{"input_ids": tokens, "labels": tokens + rank}] for rank in range(4)]
    assert_parity(
        ranks(4).run(plain_step, path, batches, {"ep_size": 4}), reference_step(zoo.plain(path), batches)
    )


def test_full_size_custom_experts_are_checked_in_small():
    model = construct_on_meta(
        transformers.Llama4ForCausalLM, transformers.Llama4TextConfig(num_hidden_layers=2)
    )
    customs = find_custom_experts(model)
    assert list(customs) == [f"model.layers.{index}.feed_forward.experts" for index in (0, 1)]
    assert {(custom.count, custom.output_width) for custom in customs.values()} == {(16, 5120)}


class Stacked(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.num_experts, self.after, self.weight = 4, after, nn.Parameter(torch.randn(4, 8, 8))

    def forward(self, rows):
        rows = rows.view(self.num_experts, -1, rows.shape[1])
        return self.after((rows @ self.weight) * rows).flatten(0, 1)


@pytest.mark.parametrize(
    ("after", "is_custom"),
    [
        (torch.tanh, True),
        (lambda rows: rows + 1, False),
        (lambda rows: rows - rows.mean(0), False),
        (lambda rows: rows.cumsum(1), False),
    ],
    ids=["plain", "answers to zeros", "mixes experts", "mixes rows"],
)
def test_only_what_passes_the_check_counts_as_custom_experts(after, is_custom):
    assert bool(find_custom_experts(nn.Sequential(Stacked(after)))) == is_custom


def test_an_adapter_on_custom_experts_is_refused(ranks, checkpoint):
    lora = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    (message, _) = ranks(2).refusals(
        PlanError, create, checkpoint("llama4"), {"ep_size": 2}, peft_config=lora
    )
    assert "bypasses transformers' experts interface" in message
