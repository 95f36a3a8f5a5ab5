"""The table of docs/performance.md, on whatever device is here.

Each measurement runs in fresh processes, the sides take turns, and all must reach the same numbers.
"""

import argparse
import math
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from cases import CASES, FLOOR, OURS
from huggingface_hub import snapshot_download
from launch import on_ranks, spread
from plot import plot_ratios

from fsdp_factory._base.compat.torch_backports import cpu_has_bf16
from fsdp_factory.cluster.host import processor_name
from fsdp_factory.runtime.device import device_type

ROOT = Path(__file__).parent.parent
Round = dict[str, dict[str, Any]]
"""Each side's result."""

_SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 1024}
_SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2}


def compare(name: str, others: list[str], dtype: str, count: int) -> list[Round]:
    case = CASES[name]
    path = snapshot_download(case.model, allow_patterns=["*config.json", "model*.safetensors*"])
    for file in Path(path).glob("*.safetensors"):  # no side should be the one that meets a cold disk
        with file.open("rb") as stream:
            while stream.read(2**24):
                pass
    rounds = []
    for turn in range(count):
        order = (OURS, *others)[:: 1 if turn % 2 else -1]
        results = {side: on_ranks(case.ranks, "worker.py", name, side, path, dtype) for side in order}
        checks = {side: result["checks"] for side, result in results.items() if side != FLOOR}
        tolerance = 1e-3 if dtype == "fp32" else 5e-2
        pairs = (pair for own in checks.values() for pair in zip(own, checks[OURS], strict=True))
        if not all(math.isclose(*pair, rel_tol=tolerance) for pair in pairs):
            sys.exit(f"The sides disagree on the loss or the gradient's norm: {checks}")
        rounds.append(results)
    return rounds


def ratios(rounds: list[Round], side: str, quantity: str) -> list[float]:
    return [results[side][quantity] / results[OURS][quantity] for results in rounds]


def timed_rows(name: str, rounds: list[Round]) -> Iterator[str]:
    case = CASES[name]

    def median(side: str, quantity: str) -> float:
        return statistics.median(results[side][quantity] for results in rounds)

    for side in (side for side in (OURS, *case.others) if side in rounds[0]):
        seconds, is_step = median(side, "seconds"), case.kind == "step"
        cells = [
            f"{seconds:.2f}",
            side != OURS and spread(ratios(rounds, side, "seconds")),
            is_step and f"{case.tokens * case.ranks / case.tp_size / seconds:,.0f}",
            is_step and f"{median(OURS, 'seconds_at_peak') / seconds:.0%}",
            side != FLOOR and f"{median(side, 'peak_bytes') / 1e9:.2f}",
            side not in (OURS, FLOOR) and spread(ratios(rounds, side, "peak_bytes")),
        ]
        yield f"| {name} | {side} | {' | '.join(cell or '' for cell in cells)} |"


def counted_rows(device: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as dense, tempfile.TemporaryDirectory() as routed:
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SMALL)).save_pretrained(dense)
        transformers.MixtralForCausalLM(transformers.MixtralConfig(**_SMALL)).save_pretrained(routed)
        sent = on_ranks(2, "counts_worker.py", "bytes", dense, routed)
        # A CPU has no device to wait for, so the tests' stand-in plays one.
        environment = {"PYTHONPATH": str(ROOT / "tests/stand_in")} if device == "cpu" else {}
        waits = on_ranks(2, "counts_worker.py", "waits", dense, routed, **environment)
    yield "\n| Axis | MB sent | Sent / least | Waits in a layer | Other waits in a step |"
    yield "|---" * 5 + "|"
    for axis, (own, least) in sent.items():
        yield f"| {axis} | {own / 1e6:.2f} | {own / least:.3f} | {waits[axis][0]:g} | {waits[axis][1]:g} |"


def scale_rows(count: int) -> Iterator[str]:
    depths = (20, 40, 80)
    yield f"\n| Seconds of `create` | {' | '.join(f'{n} layers' for n in depths)} |\n|---|---|---|---|"
    for tp_size in (1, 8):
        rounds = [[on_ranks(1, "scale_worker.py", n, tp_size) for n in depths] for _ in range(count)]
        yield f"| `tp_size={tp_size}` | {' | '.join(map(spread, zip(*rounds, strict=True)))} |"


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), [*CASES, "counts", "scale"]
    parser.add_argument("--cases", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sides", nargs="+", help="only these beside ours, where a case has any of them")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--plot", type=Path, default=ROOT / "build/performance.png")
    args, device = parser.parse_args(), device_type()
    dtype = "bf16" if device != "cpu" or cpu_has_bf16() else "fp32"
    hardware = processor_name() if device == "cpu" else torch.get_device_module(device).get_device_name()
    print(title := f"{hardware}, {dtype}, torch {torch.__version__}, transformers {transformers.__version__}")
    print("\n| Case | Side | Seconds | Over ours | Tokens/s | Utilisation | Peak GB | Over ours |")
    print("|---" * 8 + "|", flush=True)
    bars = {}
    for name in (name for name in args.cases if name in CASES):
        if device != "cpu" and torch.accelerator.device_count() < CASES[name].ranks:
            print(f"| {name} | needs {CASES[name].ranks} devices |")
            continue
        others = [side for side in CASES[name].others if side in (args.sides or ())] or [*CASES[name].others]
        # transformers has no bf16 compute on fp32 weights without FSDP.
        rounds = compare(name, others, "fp32" if CASES[name].tp_size > 1 else dtype, args.rounds)
        print(*timed_rows(name, rounds), sep="\n", flush=True)
        quantity = "peak_bytes" if name == "memory" else "seconds"
        bars[name] = {side: ratios(rounds, side, quantity) for side in others}
    if bars:
        plot_ratios(bars, title, args.plot)
    if "counts" in args.cases:
        print(*counted_rows(device), sep="\n", flush=True)
    if "scale" in args.cases:
        print(*scale_rows(args.rounds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
