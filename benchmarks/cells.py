"""What a notebook's ranks cost: an empty cell in a real kernel beside ipyparallel's, and a step's wait."""

import argparse
import tempfile
import time

from jupyter_client.manager import run_kernel
from launch import HEADER, row, spread

SETUP = """
import ipyparallel
client = ipyparallel.Cluster(n=2, profile_dir={folder!r}).start_and_connect_sync()
client.activate()
%load_ext fsdp_factory
%ranks start 2
"""
MODEL = """%%ranks
import torch
from fsdp_factory import ModelFactory, ParallelEngine
from fsdp_factory.runtime.watchdog import on_all_ranks
model = ModelFactory.create("HuggingFaceTB/SmolLM2-135M-Instruct")
ids = torch.ones(1, 8, dtype=torch.long)
ParallelEngine.of(model).forward_backward([{"input_ids": ids, "labels": ids}])
wait = on_all_ranks("nothing")(int)
"""
WAITS = 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    rounds = range(parser.parse_args().rounds)

    with tempfile.TemporaryDirectory() as folder, run_kernel() as kernel:

        def milliseconds(code: str) -> float:
            start = time.perf_counter()
            reply = kernel.execute_interactive(code, output_hook=lambda _: None)["content"]
            if reply["status"] != "ok":
                raise SystemExit(f"{code}\n{reply['ename']}: {reply['evalue']}")
            return 1000 * (time.perf_counter() - start)

        milliseconds(SETUP.format(folder=folder))
        print(HEADER)
        for case, preparation in (("an empty cell", "pass"), ("the same, with SmolLM2 on our ranks", MODEL)):
            milliseconds(preparation)
            ours, peer = zip(
                *((milliseconds("%%ranks\npass"), milliseconds("%%px\npass")) for _ in rounds), strict=True
            )
            print(row(case, f"ms (our slowest: {max(ours):.0f})", list(ours), list(peer)))
        milliseconds("client.cluster.stop_cluster_sync()")
        waits = [milliseconds(f"%%ranks\nfor _ in range({WAITS}): wait()") / WAITS for _ in range(5)]
        print(f"\nThe wait before a call on all ranks: {spread(waits)} ms")


if __name__ == "__main__":
    main()
