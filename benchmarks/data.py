"""The time and the memory that pre-training's data takes until its first batch, at two sizes.

The sizes alternate in fresh processes. The time runs from the run file to the first batch, after the imports,
and the memory is how far the peak of resident memory rises meanwhile, mapped pages included.
"""

import argparse
import datetime
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MODEL, VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152
DOCUMENTS_AT_A_TIME, MEAN_LENGTH = 10_000, 500


def write(prefix: Path, tokens: int) -> None:
    from fsdp_factory.training.data.megatron import write_tokens

    generator = np.random.default_rng(0)
    count = tokens // (DOCUMENTS_AT_A_TIME * MEAN_LENGTH)
    lengths = (generator.geometric(1 / MEAN_LENGTH, DOCUMENTS_AT_A_TIME) for _ in range(count))
    write_tokens(prefix, ((generator.integers(VOCABULARY, size=own.sum()), own) for own in lengths))


def resident(field: str) -> int:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def measure(prefix: str) -> dict[str, float]:
    from fsdp_factory.config.run import load_run
    from fsdp_factory.toolkit.train.data import load_data
    from fsdp_factory.toolkit.train.schedule import StepPlan
    from fsdp_factory.toolkit.train.setup import set_up

    flags = f"--model.model_name_or_path {MODEL} --training.stage pt --training.output_dir out".split()
    start = time.perf_counter()
    setup = set_up(
        load_run(None, [*flags, "--data.cutoff_len=4096", "--data.dataset", prefix]), datetime.date.today()
    )
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, opened = resident("VmRSS"), time.perf_counter()
    data = load_data(setup)
    order = StepPlan.of(setup.arguments.training, 1, data.train).order(0)
    batch = data.collate([data.train[number] for number in order[:8]])
    assert batch["shift_labels"].shape == (8, 4096)
    first, risen = time.perf_counter(), resident("VmHWM") - before
    for number in order[8:1008]:
        data.train[number]
    return {
        "seconds to the first batch": first - start,
        "of those, after the model's config and tokenizer": first - opened,
        "MiB more resident": risen / 2**20,
        "MiB of the index": Path(f"{prefix}.idx").stat().st_size / 2**20,
        "million tokens a second after that": 1000 * 4096 / (time.perf_counter() - first) / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=100_000_000, help="in the smaller set")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.measure)))
        return
    results: dict[int, list[dict[str, float]]] = {args.tokens: [], 10 * args.tokens: []}
    with tempfile.TemporaryDirectory() as folder:
        for tokens in results:
            write(Path(folder, str(tokens)), tokens)
        for turn in range(args.rounds):
            for tokens in sorted(results, reverse=turn % 2 == 1):
                output = subprocess.check_output(
                    [sys.executable, __file__, "--measure", f"{folder}/{tokens}"]
                )
                results[tokens].append(json.loads(output))
    print("| |", " | ".join(f"{tokens:,} tokens" for tokens in results), "|\n|---|---|---|")
    for name in results[args.tokens][0]:
        columns = ([own[name] for own in rounds] for rounds in results.values())
        cells = (f"{statistics.median(own):.3g} ({min(own):.3g} to {max(own):.3g})" for own in columns)
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
