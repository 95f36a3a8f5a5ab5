"""Real ranks that stay alive for the whole run. Tests send them functions."""

import contextlib
import io
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist

from fsdp_factory._base.errors import PlanError
from fsdp_factory.runtime.backends import BACKENDS
from fsdp_factory.runtime.workers.launch import LocalRanks
from fsdp_factory.runtime.workers.pool import WorkerPool
from fsdp_factory.runtime.workers.worker import serve
from .launch import STAND_IN

DEADLINE_SECONDS = 300

# Forking from a server that has done the imports makes a rank cheap to start.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["fsdp_factory.factory", "tests.support.parity", "tests.support.custom", "tests.support.releases"]
)


class Ranks(WorkerPool):
    grace_seconds = 20

    def __init__(self, size, device="cpu"):
        super().__init__(size, device, DEADLINE_SECONDS)

    def launch(self):
        return _Launched(self.size, self.device)

    def run(self, function, /, *args, **kwargs):
        """Returns each rank's result."""
        if failures := self._failures_of(function, *args, **kwargs):
            self.close()  # they may have left collectives half done
            raise AssertionError(f"a rank failed:\n{next(iter(failures.values())).trace}")
        return [self.answers[rank].value for rank in self.ranks]

    def refusals(self, kind, function, /, *args, **kwargs):
        """Returns each rank's message, asserting that all raised `kind`."""
        failures = self._failures_of(function, *args, **kwargs)
        for failure in failures.values():
            assert issubclass(failure.kind, kind), failure.trace
        assert len(failures) == self.size, "a rank did not raise"
        return [str(PlanError(*failures[rank].problems)) for rank in self.ranks]

    def run_until_killed(self, function, *args):
        self.submit(function, *args)
        self.wait()
        assert self.deaths, f"the ranks were not killed: {self.answers}"

    def submit(self, function, /, *args, **kwargs):
        if any(codes := [process.poll() for process in self.start().local.processes]):
            self.close()  # or every later test of this pool would fail too
            raise AssertionError(f"ranks have died since their last test, with the exit codes {codes}")
        self._signal(signal.SIGCONT)
        self.begin(pickle.dumps((function, args, kwargs)))

    def memory(self):
        """In bytes, with a share of the pages that the ranks have in common with other processes."""
        alive = [own for own in self.local.processes if own.poll() is None] if self.is_started else []
        return sum(psutil.Process(own.pid).memory_full_info().pss for own in alive)

    def exit_codes(self, ranks):
        """Waits for these ranks to end. None for one that hangs."""
        deadline = time.monotonic() + DEADLINE_SECONDS / 2
        return [self.local.processes[rank].wait(max(deadline - time.monotonic(), 0)) for rank in ranks]

    def _failures_of(self, function, /, *args, **kwargs):
        self.submit(function, *args, **kwargs)
        failures = self.wait()
        if self.busy or self.deaths:
            self.close()
            raise AssertionError("ranks hang or died.\n" + "".join(own.trace for own in failures.values()))
        # Each gloo group polls a hundred times a second, and all idle pools together would take a core.
        self._signal(signal.SIGSTOP)
        return failures

    def _signal(self, number):
        for process in self.local.processes:
            process.send_signal(number)


class _Process:
    """One of multiprocessing's, as a `Popen`."""

    def __init__(self, process):
        self._process, self.pid = process, process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self._process.exitcode

    def send_signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)


class _Launched(LocalRanks):
    """Forks, where the package starts fresh processes."""

    def __init__(self, size, device):
        self._folder = tempfile.TemporaryDirectory()
        self.folder, self.processes, self.pipes = Path(self._folder.name), [], []
        # An accelerator must be there when transformers is imported, and does not survive a fork.
        context = _context if device == "cpu" else multiprocessing.get_context("spawn")
        path = [str(STAND_IN)] * (device == "npu") + sys.path
        for rank in range(size):
            ours, theirs = context.Pipe()
            self.log(rank, "stderr").touch()
            arguments = (rank, size, device, self.folder, theirs)
            process = context.Process(target=_serve, args=arguments)
            with theirs, mock.patch.object(sys, "path", path):
                process.start()
            self.pipes.append(ours)
            self.processes.append(_Process(process))

    def close(self):
        for process in self.processes:
            if process.poll() is None:
                process.send_signal(signal.SIGKILL)
            process.wait()
        self._folder.cleanup()


class _ToHost(pickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, torch.Tensor) and value.device.type in ("cuda", "npu"):
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _pickled(value):
    _ToHost(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def _claim_gpu(rank, size):
    if size > torch.cuda.device_count():
        # NCCL lets ranks share a GPU if it takes them for hosts of their own.
        os.environ.update(
            LOCAL_RANK="0", NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
        )
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.backends.cudnn.allow_tf32 = False


def _serve(rank, size, device, folder, pipe):
    torch.set_num_threads(1)
    # As torchrun tells it, for accelerate.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="localhost", OMP_NUM_THREADS="1")
    # Fresh memory reads as NaN, so that a tensor that nothing filled cannot look right by luck.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = True
    if device == "cuda":
        _claim_gpu(rank, size)
    elif device == "npu":
        torch.npu.set_device(rank)
    dist.init_process_group(
        BACKENDS[device], init_method=f"file://{folder}/store", rank=rank, world_size=size
    )
    serve(pipe, _pickled)
