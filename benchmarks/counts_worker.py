"""The counted rows, on two ranks under torchrun. Rank 0 writes them as JSON."""

import json
import sys
from pathlib import Path

import counting
import torch
import torch.distributed as dist

from fsdp_factory.runtime.ranks import join_ranks


def main() -> None:
    kind, dense, routed, output = sys.argv[1:]
    device, rows = join_ranks(), {}
    for axis, parallel in counting.LAYOUTS.items():
        path = routed if axis == "ep" else dense
        own = counting.bytes_sent(path, axis) if kind == "bytes" else counting.waits(path, parallel)
        dist.all_reduce(total := torch.tensor(own, dtype=torch.float32, device=device))
        rows[axis] = (total / dist.get_world_size()).tolist()
    if dist.get_rank() == 0:
        Path(output).write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
