"""Running scripts as users do."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def launch(script, *flags, ranks=None, cwd=None):
    """Under torchrun, or with no launcher if `ranks` is None."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []
    command = [sys.executable, *launcher, *map(str, (script, *flags))]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=900)
