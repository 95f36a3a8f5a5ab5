"""Running scripts as users do."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
STAND_IN = ROOT / "tests/stand_in"


def launch(script, *flags, ranks=None, cwd=None, **environment):
    """Under torchrun, or with no launcher if `ranks` is None."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []
    command = [sys.executable, *launcher, *map(str, (script, *flags))]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment, timeout=900)
