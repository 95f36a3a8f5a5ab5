"""Checks and times the package on this machine's accelerator, from configs alone.

It needs no network and no installation. Each part has its own processes and time limit, and writes each
result as soon as it has it. After a crash, a part goes on with its next case.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from on_accelerator.results import NOT_RUN, Results

ROOT = Path(__file__).resolve().parents[1]
SLOWER_WHEN_SMALL = 3
"""Parts then share a few cores."""
PROMPT_EXIT_SECONDS = 20
_stopping = threading.Event()


@dataclass(frozen=True)
class Part:
    ranks: int
    seconds: int
    is_timed: bool = False
    """It then has the device to itself. The other parts run side by side."""


PARTS = {
    "kernels": Part(1, 140),
    "parity-fp32": Part(2, 140),
    "parity-bf16": Part(2, 140),
    "parity-delayed": Part(2, 140),
    "failing": Part(2, 140),
    "dense": Part(1, 180, is_timed=True),
    "uneven": Part(1, 90, is_timed=True),
    "experts": Part(1, 80, is_timed=True),
    "lora": Part(1, 160, is_timed=True),
}
_DESCRIBE = """
import json, torch, transformers
from fsdp_factory.runtime.device import device_type
kind = device_type()
module = torch.get_device_module(kind)
name = "" if kind == "cpu" else module.get_device_name()
print(json.dumps({"device": kind, "name": name, "count": module.device_count(),
                  "torch": torch.__version__, "transformers": transformers.__version__}))
"""


@dataclass(frozen=True)
class Host:
    facts: dict[str, Any]
    environment: dict[str, str]
    out: Path
    is_small: bool
    patience: float = 1

    def run(self, name: str) -> list[dict[str, Any]]:
        part, results = PARTS[name], Results(self.out / f"{name}.json")
        for old in self.out.glob(f"{name}.*.log"):
            old.unlink()
        results.write([])
        deadline = time.monotonic() + part.seconds * self.patience
        while cause := self._launch(name, part, deadline):
            rows = results.read()
            if not (row := next((row for row in rows if row["status"] == "running"), None)):
                results.write([*rows, {"case": "outside the cases", "status": "FAILED", "error": cause}])
                break
            if "raised_at" in row:
                seconds = time.time() - row.pop("raised_at")
                row |= {
                    "status": "ok" if seconds < PROMPT_EXIT_SECONDS else "FAILED",
                    "exit_seconds": seconds,
                }
            else:
                row |= {"status": "FAILED", "error": cause}
            results.write(rows)
            if time.monotonic() > deadline or _stopping.is_set() or all(r["status"] != NOT_RUN for r in rows):
                break
        for row in (rows := results.read()):
            print(_line(name, row), flush=True)
        return rows

    def _launch(self, name: str, part: Part, deadline: float) -> str | None:
        """As a launcher does, it ends all ranks when one fails. Returns why."""
        command = [sys.executable, "-m", "on_accelerator", name, str(self.out), self.facts["device"]]
        command += ["--small"] * self.is_small
        logs = [self.out / f"{name}.{rank}.log" for rank in range(part.ranks)]
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        with ExitStack() as stack:
            ranks = []
            for rank, log in enumerate(logs):
                environment, stream = self._place(rank, part.ranks, port), stack.enter_context(log.open("a"))
                ranks.append(subprocess.Popen(command, env=environment, stdout=stream, stderr=stream))
                stack.callback(ranks[-1].wait)
                stack.callback(ranks[-1].kill)
            while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
                if time.monotonic() > deadline:
                    return "the part's time was over"
                if _stopping.wait(0.1):
                    return "the run was stopped"
        for code, log in zip(codes, logs, strict=True):
            if code:
                lines = log.read_text(errors="replace").splitlines()
                last = next((line for line in reversed(lines) if "Error" in line), "")
                return f"exit status {code}, see {log.name}. {last[:300]}"
        return None

    def _place(self, rank: int, size: int, port: int) -> dict[str, str]:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        place |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"], "lo")
        place |= dict.fromkeys(["HCCL_NPU_SOCKET_PORT_RANGE", "HCCL_HOST_SOCKET_PORT_RANGE"], "auto")
        if size > 1 or self.is_small:
            place["OMP_NUM_THREADS"] = 1
        if self.facts["device"] == "cuda" and size > self.facts["count"]:
            # NCCL lets ranks share a GPU if it takes them for hosts of their own.
            place |= {"LOCAL_RANK": 0, "NCCL_HOSTID": f"host-{rank}", "NCCL_IB_DISABLE": 1}
        return self.environment | {name: str(value) for name, value in place.items()}


def _line(part: str, row: dict[str, Any]) -> str:
    figures = (
        f"{name}={value:,.{0 if value > 999 else 3}{'f' if value > 999 else 'g'}}"
        for name, value in row.items()
        if isinstance(value, float)
    )
    words = [*figures, *(row[name] for name in ("error", "needs") if name in row)]
    return f"{row['status']:<8}{part:<15}{row['case']:<42} {' '.join(words)}"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="gets each part's JSON, logs and traces")
    add("--device", choices=["cpu", "cuda", "npu"], help="refuse to run on any other")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--patience", type=float, default=1, metavar="FACTOR", help="multiplies every part's time limit")
    add("--small", action="store_true", help="tiny models, whose times mean nothing; always so on the CPU")
    add("--stand-in", action="store_true", help="run small on the tests' stand-in for an NPU")
    add("--wheels", type=Path, metavar="DIR", help="packages that this machine lacks; nothing is installed")
    flags = parser.parse_args()
    if flags.wheels and not any(flags.wheels.glob("*.whl")):
        parser.error(f"--wheels: {flags.wheels} holds no .whl file")
    for wheel in flags.wheels.glob("*.whl") if flags.wheels else ():
        if not zipfile.is_zipfile(wheel):
            parser.error(f"--wheels: {wheel} is damaged. Download it again.")
    if not flags.patience > 0:
        parser.error("--patience must be above 0")
    try:
        flags.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=flags.out).close()
    except OSError as error:
        parser.error(f"--out: {error}")
    return flags


def _host(flags: argparse.Namespace, scratch: str) -> Host:
    for wheel in flags.wheels.glob("*.whl") if flags.wheels else ():
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(Path(scratch, "packages"))
    paths = [
        ROOT,
        ROOT / "benchmarks",
        Path(scratch, "packages"),
        *[ROOT / "tests/stand_in"] * flags.stand_in,
    ]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}
    environment["ACCELERATOR_SCRATCH"] = scratch
    run = subprocess.run([sys.executable, "-c", _DESCRIBE], env=environment, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{run.stderr}\nThe package cannot be imported. Bring what is missing with --wheels.")
    facts = json.loads(run.stdout.splitlines()[-1])
    if flags.device not in (None, facts["device"]):
        sys.exit(f"--device {flags.device}, but torch {facts['torch']} would run on {facts['device']} here.")
    is_small = flags.small or flags.stand_in or facts["device"] == "cpu"
    facts |= {"small": is_small, "stand_in": flags.stand_in}
    if (record := flags.out / "host.json").exists() and record.read_text() != json.dumps(facts):
        sys.exit(f"{flags.out} has the results of another machine or mode. Name another folder.")
    record.write_text(json.dumps(facts))
    patience = flags.patience * (SLOWER_WHEN_SMALL if is_small else 1)
    return Host(facts, environment, flags.out.resolve(), is_small, patience)


def main() -> None:
    flags, start = _arguments(), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        host = _host(flags, scratch)
        for number in (signal.SIGINT, signal.SIGTERM):  # so that no rank and no model is left behind
            signal.signal(number, lambda *_: _stopping.set())
        print(", ".join(f"{name}: {value}" for name, value in host.facts.items()), flush=True)
        names, statuses = [name for name in PARTS if name in flags.parts], []
        if host.facts["device"] != "cuda" and "parity-delayed" in names:
            names.remove("parity-delayed")
            statuses.append("skipped")
            print(_line("parity-delayed", {"status": "skipped", "case": "all", "needs": "needs CUDA"}))
        alone = [name for name in names if PARTS[name].is_timed and not host.is_small]
        with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 2) if host.is_small else len(PARTS)) as pool:
            parts = list(pool.map(host.run, (name for name in names if name not in alone)))
        statuses += [row["status"] for rows in (*parts, *map(host.run, alone)) for row in rows]
    kinds = ("ok", "FAILED", NOT_RUN, "skipped")
    counts = ", ".join(f"{statuses.count(status)} {status.lower()}" for status in kinds)
    print(f"{counts} on {host.facts['device']}, in {time.monotonic() - start:.0f} s")
    sys.exit("FAILED" in statuses or NOT_RUN in statuses)


if __name__ == "__main__":
    main()
