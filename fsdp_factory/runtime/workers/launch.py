"""Ranks on this machine: fresh processes, never forks, that do not outlive their parent.

The parent needs no torch. It talks to each rank over a socket pair, which has no address, and the ranks find
one another through a file that only their owner can read.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Literal

Stream = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, ...] = ("stdout", "stderr")

_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")
_PORT_RANGES = ("HCCL_NPU_SOCKET_PORT_RANGE", "HCCL_HOST_SOCKET_PORT_RANGE")


class LocalRanks:
    """Each runs `module` with its end of the pipe, the folder and `arguments`. Returns at once.

    What they print goes to `log`, or without `captures` where the parent's output does.
    """

    def __init__(self, size: int, module: str, *arguments: str, captures: bool = True) -> None:
        self._captures = captures
        self.folder = Path(tempfile.mkdtemp(prefix="fsdp-factory-ranks-"))
        self.processes: list[Any] = []
        self.pipes: list[Connection] = []
        # In a process group of their own, a Ctrl-C reaches the ranks only if the parent passes it on.
        reaper = subprocess.Popen(
            [sys.executable, "-IS", Path(__file__).with_name("reaper.py"), str(os.getpid()), self.folder],
            stdin=subprocess.PIPE,
            process_group=0,
        )
        self.close = weakref.finalize(
            self, _end, os.getpid(), reaper, self.processes, self.pipes, self.folder
        )
        try:
            for rank in range(size):
                self._start(rank, size, module, arguments, reaper.pid)
        except BaseException:
            self.close()
            raise

    def log(self, rank: int, stream: Stream) -> Path:
        return self.folder / f"{rank}.{stream}"

    def cause_of_death(self, rank: int) -> str:
        status = self.processes[rank].wait()
        how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
        return f"The process ended with {how}." + " It may have run out of memory." * (
            status == -signal.SIGKILL
        )

    def _start(self, rank: int, size: int, module: str, arguments: tuple[str, ...], group: int) -> None:
        ours, theirs = Pipe()
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        place["OMP_NUM_THREADS"] = max((os.cpu_count() or 1) // size, 1)
        environment = os.environ | {name: str(value) for name, value in place.items()}
        environment |= dict.fromkeys(_INTERFACES, "lo0" if sys.platform == "darwin" else "lo")
        environment.pop("RANK_TABLE_FILE", None)  # HCCL would build the cluster's communicator from it
        for name in _PORT_RANGES:  # other ranks may be on the same NPUs
            environment.setdefault(name, "auto")
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        with (
            theirs,
            self.log(rank, "stdout").open("ab") as stdout,
            self.log(rank, "stderr").open("ab") as stderr,
        ):
            process = subprocess.Popen(
                [sys.executable, "-Pu", "-m", module, str(theirs.fileno()), self.folder, *arguments],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=stdout if self._captures else None,
                stderr=stderr if self._captures else None,
                process_group=group,
            )
        self.processes.append(process)
        self.pipes.append(ours)


def _end(
    parent: int,
    reaper: subprocess.Popen[bytes],
    processes: list[subprocess.Popen[bytes]],
    pipes: list[Connection],
    folder: Path,
) -> None:
    if os.getpid() != parent:  # a fork is exiting
        return
    with contextlib.suppress(ProcessLookupError, PermissionError):  # all have ended
        os.killpg(reaper.pid, signal.SIGKILL)
    for process in (reaper, *processes):
        process.kill()
        process.communicate()
    for pipe in pipes:
        pipe.close()
    shutil.rmtree(folder, ignore_errors=True)
