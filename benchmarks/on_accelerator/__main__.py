"""One rank of one part. An error ends the process, and the driver starts another for the remaining cases."""

import faulthandler
import functools
import gc
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from fsdp_factory.runtime.ranks import join_ranks
from . import checks, parity, speed
from .bench import Bench
from .results import NOT_RUN

CASES = {
    "kernels": checks.kernels,
    "parity-fp32": lambda bench: parity.cases(bench, "fp32") | checks.life_cycle(bench),
    "parity-bf16": lambda bench: parity.cases(bench, "bf16") | checks.eight_bits(bench),
    "parity-delayed": parity.delayed,
    "failing": checks.failing,
} | {name: functools.partial(speed.cases, workloads) for name, workloads in speed.WORKLOADS.items()}


def main(part: str, out: str, device_type: str, small: str = "") -> None:
    faulthandler.enable()
    bench = Bench(part, Path(out), join_ranks(), bool(small))
    assert bench.device.type == device_type, f"this rank is on {bench.device}"
    torch.backends.cudnn.allow_tf32 = False
    if bench.is_small:  # it traces both passes, but generates no code, which would take a minute each time
        torch.compile = functools.partial(torch.compile, backend="aot_eager")
    cases = CASES[part](bench)
    rows = bench.results.read() or [{"case": name, "status": NOT_RUN} for name in cases]
    dist.barrier()  # all have read it
    write = bench.results.write if dist.get_rank() == 0 else lambda _: None
    for row in rows:
        if row["status"] == NOT_RUN:
            row |= {"status": "running", "device": str(bench.device)}
            write(rows)
            start = time.monotonic()
            row |= cases[row["case"]]() | {"seconds": round(time.monotonic() - start)}
            write(rows)
            gc.collect()


if __name__ == "__main__":
    main(*sys.argv[1:])
