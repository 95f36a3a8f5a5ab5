"""The schedule of attention, at lengths that the parity tests' rows do not reach."""

import random

import pytest
import torch

from fsdp_factory.parallel.context.documents import MASKED_QUERIES, Documents, cover, cover_with_bands
from fsdp_factory.parallel.context.strategies import shard_by_work
from ..support.tiles import coverage


def packed(lengths, mask=None):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return Documents.of(tuple(positions.shape), mask, positions)


def tiles_of(spans, queries, keys):
    return list(cover(spans.among(queries, keys), torch.device("cpu")))


def pairs_in(tile):
    queries, keys = (side.stop - side.start for side in (tile.queries, tile.keys))
    return queries * (keys + 1) // 2 if tile.is_causal else queries * keys


@pytest.mark.parametrize("seed", range(24))
def test_tiles_cover_each_visible_pair_once(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([1, 7, 300, 900]) for _ in range(draw.randint(1, 4))] + [40]
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    position = torch.cat([torch.arange(length) for length in lengths])
    is_real = (torch.rand(len(position), generator=torch.Generator().manual_seed(seed)) > 0.01) | (
        position == 0
    )
    documents, size = packed(lengths, is_real[None]), draw.choice([5, 280, 600])
    distance = position[:, None] - position
    spans, expected = [
        (documents.causal(), distance >= 0),
        (documents.causal(window=size), (distance >= 0) & (distance < size)),
        (documents.causal(chunk=size), (distance >= 0) & (position[:, None] // size == position // size)),
        (documents.bidirectional(size), distance.abs() <= size),
    ][seed % 4]
    expected &= document[:, None] == document
    sharding = shard_by_work(documents, draw.randint(1, 4))
    assert torch.equal(torch.cat(sharding).sort().values, documents.tokens)
    for queries in sharding:
        for keys in (shard[is_real[shard]] for shard in sharding):
            tiles = list(cover_with_bands(spans.among(queries, keys), torch.device("cpu")))
            for in_parts in (False, True):
                covered = coverage(tiles, len(queries), len(keys), in_parts)
                assert torch.equal(covered, expected[queries][:, keys].float())


@pytest.mark.parametrize("window", [None, 100])
def test_whole_causal_documents_are_one_band(window):
    (tile,) = cover_with_bands(packed([900, 1, 30, 400]).causal(window), torch.device("cpu"))
    assert (tile.band.ends, tile.band.window, tile.band.longest) == ([900, 901, 931, 1331], window, 900)


def test_a_packed_row_costs_the_squares_of_its_documents():
    lengths = [9000, 30, 4000, 1, 7000]
    documents = packed(lengths)
    tiles = tiles_of(documents.causal(), documents.tokens, documents.tokens)
    assert sum(map(pairs_in, tiles)) == sum(length * (length + 1) // 2 for length in lengths)
    assert all(tile.mask() is None for tile in tiles)


def test_a_window_costs_its_band_and_small_masks():
    documents = packed([20000])
    tiles = tiles_of(documents.causal(window=1024), documents.tokens, documents.tokens)
    assert sum(map(pairs_in, tiles)) < 1.25 * 20000 * 1024
    assert max(tile.mask().numel() for tile in tiles if tile.spans) <= 3 * MASKED_QUERIES**2


def test_a_window_takes_few_calls_in_a_ring():
    documents, device = packed([65536]), torch.device("cpu")
    spans, shards = documents.causal(window=4096), shard_by_work(documents, 8)
    for own in shards:
        assert sum(len(list(cover_with_bands(spans.among(own, keys), device))) for keys in shards) <= 3


@pytest.mark.parametrize("degree", [2, 3, 4, 8])
@pytest.mark.parametrize("lengths", [[8191], [6000, 100, 1500, 591], [50] * 40 + [6000]])
def test_cp_ranks_get_even_work(lengths, degree):
    documents = packed(lengths)
    sharding, spans = shard_by_work(documents, degree), documents.causal()
    work = [
        sum(pairs_in(tile) for keys in sharding for tile in tiles_of(spans, own, keys)) for own in sharding
    ]
    assert max(work) <= 1.1 * sum(work) / degree
    assert max(map(len, sharding)) <= 1.02 * len(documents) / degree
