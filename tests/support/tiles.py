"""What tiles cover, as a dense count."""

import torch


def coverage(tiles, queries, keys, in_parts=False):
    covered = torch.zeros(queries, keys)
    for tile in tiles:
        if tile.band and in_parts:
            covered += coverage(tile.parts(), queries, keys)
            continue
        area, mask = covered[tile.queries, tile.keys], tile.mask()
        seen = (
            torch.ones_like(area).tril()
            if tile.is_causal
            else torch.ones_like(area)
            if mask is None
            else mask
        )
        if tile.is_reversed:
            seen = seen.flip(0, 1)
        if tile.band:
            document = torch.bucketize(torch.arange(len(area)), torch.tensor(tile.band.ends), right=True)
            seen = seen.triu(1 - (tile.band.window or len(area))) * (document[:, None] == document)
        area += seen
    return covered
