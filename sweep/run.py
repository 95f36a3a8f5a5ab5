"""Runs the sweep, or goes on with it, and writes the support table once every type has a record."""

import argparse
import functools
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from fsdp_factory._base.writing import write_whole
from fsdp_factory.runtime.workers.pool import WorkerPool
from .starters import NAMES
from .table import faults, write_table
from .trials import EVERY_MODE, RANKS, try_type

ROOT = Path(__file__).parent.parent


@functools.cache
def own_pool():
    torch.set_num_threads(1)
    return WorkerPool(RANKS, timeout=120).start()


def record(folder, modes, model_type):
    path, found = folder / f"{model_type}.json", try_type(own_pool(), model_type, modes)
    if path.exists() and "modes" in found:
        found["modes"] = json.loads(path.read_text()).get("modes", {}) | found["modes"]
    write_whole(path, json.dumps(found, indent=1))
    outcomes = (f"{mode} {outcome['status']}" for mode, outcome in found.get("modes", {}).items())
    print(f"{model_type}: {', '.join(outcomes) or 'plain transformers cannot train it'}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="./dev sweep", description=__doc__)
    parser.add_argument("types", nargs="*", help="run these again (default: those with no record)")
    parser.add_argument(
        "--modes", nargs="+", choices=EVERY_MODE, default=EVERY_MODE, help="for the types named"
    )
    parser.add_argument("--records", type=Path, default=ROOT / "build/sweep", help="empty it to start anew")
    parser.add_argument(
        "--jobs", type=int, default=min(os.cpu_count(), 8), help="types at a time; each takes 2 GB"
    )
    flags = parser.parse_args()
    if unknown := set(flags.types) - set(NAMES):
        parser.error(f"the sweep has no {', '.join(sorted(unknown))}")
    flags.records.mkdir(parents=True, exist_ok=True)
    left = flags.types or [name for name in NAMES if not (flags.records / f"{name}.json").exists()]
    modes = flags.modes if flags.types else EVERY_MODE
    with ProcessPoolExecutor(flags.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(functools.partial(record, flags.records, modes), left))

    paths = (flags.records / f"{name}.json" for name in NAMES)
    records = {path.stem: json.loads(path.read_text()) for path in paths if path.exists()}
    if len(records) == len(NAMES):
        write_table(records, ROOT / "docs/supported-models.md")
    if found := faults({name: records[name] for name in flags.types or records}):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
