"""Two hosts on this machine: namespaces of their own, joined by one cable and cut off from all else.

It needs Linux with util-linux and iproute2, but not root.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from .launch import ROOT

ADDRESSES = ("10.0.0.1", "10.0.0.2")


class Hosts:
    """Each has a disk of its own at `local`. All other folders are shared."""

    def __init__(self, folder):
        self.local, self.disks = folder / "local", [folder / f"disk-{host}" for host in range(2)]
        self._folder, self._started, self._holders = folder, [], []

    def __enter__(self):
        self.local.mkdir()
        for host, disk in enumerate(self.disks):
            disk.mkdir()
            first = self._entering(0) if host else ["unshare", "--map-root-user"]
            holder = self._popen(
                [*first, "unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; exec cat"]
            )
            assert holder.stdout.readline(), "namespaces cannot be made here"
            self._holders.append(holder)
            self.run(host, "mount", "--bind", disk, self.local)
            self.run(host, "hostname", f"host-{host}")
        far_end = ("peer", "name", "eth0", "netns", self._holders[1].pid)
        self.run(0, "ip", "link", "add", "eth0", "type", "veth", *far_end)
        for host, address in enumerate(ADDRESSES):
            self.run(host, "ip", "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                self.run(host, "ip", "link", "set", link, "up")
            (names := self._folder / "hosts").write_text(
                "127.0.0.1 localhost\n" + "".join(f"{a} host-{n}\n" for n, a in enumerate(ADDRESSES))
            )
            self.run(host, "mount", "--bind", names, "/etc/hosts")
        return self

    def __exit__(self, *_):
        for process in self._started:
            if process.poll() is None:
                for member in (*psutil.Process(process.pid).children(recursive=True), process):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
            process.communicate()

    def run(self, host, *command):
        subprocess.run([*self._entering(host), *map(str, command)], check=True)

    def start(self, host, *command, log=None, **environment):
        environment = os.environ | {name: str(value) for name, value in environment.items()}
        with open(log or os.devnull, "w") as output:  # noqa: PTH123
            return self._popen([*self._entering(host), *command], output, output, environment)

    def torchrun(self, ranks_each, *program, **environment):
        """Starts it on both hosts. `log(host)` has the output."""
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=host-0"]
        return [
            self.start(
                host,
                *(*launcher, f"--nproc-per-node={ranks_each}", f"--node-rank={host}", *program),
                log=self.log(host),
                **environment,
            )
            for host in range(2)
        ]

    def log(self, host) -> Path:
        return self._folder / f"log-{host}"

    def _entering(self, host):
        spaces = ["--user", "--preserve-credentials", "--net", "--mount", "--uts"]
        return ["nsenter", f"--target={self._holders[host].pid}", *spaces, f"--wd={ROOT}"]

    def _popen(self, command, stdout=subprocess.PIPE, stderr=None, environment=None):
        streams = {"stdin": subprocess.PIPE, "stdout": stdout, "stderr": stderr}
        self._started.append(subprocess.Popen(list(map(str, command)), env=environment, **streams))
        return self._started[-1]
