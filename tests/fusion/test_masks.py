"""Reading tiles from a dense mask."""

import pytest
import torch
from hypothesis import given, settings, strategies as st

from fsdp_factory.features.fusion.masks import MaskReader, unmasked
from ..support.tiles import coverage


def assert_covers(schedule, is_seen):
    expected = torch.block_diag(*is_seen.float())
    if schedule.keys is not None:
        assert expected.sum() == expected[:, schedule.keys].sum()
        expected = expected[:, schedule.keys]
    for in_parts in (False, True):
        assert torch.equal(coverage(schedule.tiles, *expected.shape, in_parts), expected)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.integers(1, 3),
    st.integers(1, 9),
    st.integers(0, 3),
    st.integers(0, 9),
    st.sampled_from([0, 2, 9]),
    st.data(),
)
def test_windows_padding_and_caches(rows, queries, cached, before, after, data):
    keys = queries + cached
    is_real = torch.tensor(
        data.draw(st.lists(st.sampled_from([1, 1, 1, 0]), min_size=rows * keys, max_size=rows * keys))
    )
    is_seen = (
        torch.ones(queries, keys).tril(cached + after).triu(cached - before) * is_real.view(rows, 1, keys)
    ).bool()
    for mask in (is_seen, torch.zeros(is_seen.shape).masked_fill(~is_seen, torch.finfo().min)):
        assert_covers(MaskReader().read(mask[:, None], rows, queries, keys), is_seen)


def test_any_mask_is_followed_exactly_or_left_alone():
    masks = torch.rand(300, 2, 1, 3, 3, generator=torch.Generator().manual_seed(0)) < 0.7
    read = [(schedule, mask) for mask in masks if (schedule := MaskReader().read(mask, 2, 3, 3))]
    assert 10 < len(read) < 200
    for schedule, mask in read:
        assert_covers(schedule, mask[:, 0])


@pytest.mark.parametrize("mask", [torch.full((1, 1, 3, 3), -2.0), torch.ones(1, 2, 3, 3, dtype=torch.bool)])
def test_a_bias_and_masks_by_head_are_left_alone(mask):
    assert MaskReader().read(mask, 1, 3, 3) is None


def test_a_mask_is_read_once_until_it_changes():
    reader, mask = MaskReader(), torch.ones(1, 1, 4, 4, dtype=torch.bool)
    assert reader.read(mask, 2, 4, 4) is reader.read(mask, 2, 4, 4)
    assert_covers(reader.read(mask.tril_(), 2, 4, 4), mask[0].expand(2, 4, 4))


@pytest.mark.parametrize(("keys", "is_causal"), [(4, True), (4, False), (6, False)])
def test_rows_without_a_mask(keys, is_causal):
    is_seen = torch.ones(3, 4, keys).tril(0 if is_causal else keys)
    assert_covers(unmasked(3, 4, keys, is_causal, torch.device("cpu")), is_seen)
