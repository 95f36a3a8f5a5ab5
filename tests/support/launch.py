"""Running scripts as users do."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
STAND_IN = ROOT / "tests/stand_in"


def launch(script, *flags, ranks=None, cwd=None, **environment):
    """Under torchrun, or with no launcher if `ranks` is None."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []
    command = [sys.executable, *launcher, *map(str, (script, *flags))]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment, timeout=900)


def wait_for(words, log, process):
    """Until the log of a running process has the words."""
    deadline = time.monotonic() + 300
    while words not in log.read_text():
        assert process.poll() is None, log.read_text()
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.02)
