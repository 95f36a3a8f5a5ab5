import torch
from hypothesis import given, settings, strategies as st

from fsdp_factory._base.boxes import shape_of
from fsdp_factory.config.sizes import Grid
from fsdp_factory.parallel.dry_run.proxy import split_by_need
from fsdp_factory.parallel.placement import Placement, chunk_ranges

SIZE = st.integers(1, 3)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(1, 20), st.integers(1, 9))
def test_chunks_cut_as_torch_does(size, count):
    assert [list(run) for run in chunk_ranges(size, count) if run] == [
        c.tolist() for c in torch.arange(size).chunk(count)
    ]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.builds(Grid, SIZE, SIZE, SIZE), st.integers(0, 1), st.booleans(), st.integers(0, 999))
def test_chunks_make_each_shard_and_count_each_element_once(grid, dim, prefer_second_dim, seed):
    whole = torch.arange(42).view(7, 6)
    needs = torch.rand(grid.degree, whole.shape[dim], generator=torch.Generator().manual_seed(seed)) < 0.6
    split = split_by_need(needs, dim)
    placement, counted = Placement.of((7, 6), grid, split, prefer_second_dim), torch.zeros_like(whole)
    for rank in range(grid.world):
        _, shard, mp_rank = grid.coordinates(rank)
        its_slice = whole.index_select(dim, needs[mp_rank].nonzero()[:, 0]) if split else whole
        box = placement.shard_box(mp_rank, shard)
        held = torch.full(shape_of(box), -1)
        for chunk in placement.chunks(rank):
            held[chunk.in_local] = whole[chunk.in_full]
            counted[chunk.in_full] += chunk.is_first_copy
        assert torch.equal(held, its_slice[box])
    assert counted.eq(1).all()
