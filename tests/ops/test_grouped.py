from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fsdp_factory.ops import grouped, permutation


def _gradient(sizes):
    weight = torch.ones(len(sizes), 4, 4, requires_grad=True)
    grouped.fused(torch.ones(sum(sizes), 4), weight, grouped.GroupSizes(torch.tensor(sizes))).sum().backward()
    return weight.grad


def test_an_empty_group_gets_zeros_where_the_kernel_leaves_its_memory_as_it_was():
    def careless(rows, weight, offs):
        (own := weight.clone()).register_hook(lambda grad: grad.index_fill(0, torch.tensor(1), torch.nan))
        return grouped.reference(rows, own, [3, 0])

    with mock.patch.object(F, "grouped_mm", careless), mock.patch.object(grouped, "skips_empty_groups"):
        assert _gradient([3, 0]).sum((1, 2)).tolist() == [48, 0]


def test_more_groups_than_cuda_takes():
    with mock.patch.object(F, "grouped_mm", side_effect=RuntimeError):
        assert _gradient([1] * 1024).eq(1).all()


@pytest.mark.parametrize("tokens", [0, 9])
def test_permuting_adds_nothing_atomically(tokens):
    hidden, chosen = torch.randn(tokens, 4, requires_grad=True), torch.rand(tokens, 5).topk(3).indices
    with torch.profiler.profile() as profile:
        rows, order = permutation.reference(hidden, chosen)
        order.restore(rows, torch.ones(tokens, 3)).square().sum().backward()
    torch.testing.assert_close(hidden.grad, 18 * hidden)
    assert not [event.name for event in profile.events() if "index_add" in event.name or "put" in event.name]
