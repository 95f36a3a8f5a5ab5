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
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from unittest import mock

import torch
import torch.distributed as dist

from fsdp_factory.runtime.backends import BACKENDS

from .launch import STAND_IN

DEADLINE_SECONDS = 300

# Forking from a server that has done the imports makes a rank cheap to start.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["fsdp_factory.engine.factory", "tests.support.parity", "tests.support.custom", "tests.support.releases"]
)


@dataclass
class Failure:
    kind: type
    message: str
    trace: str


class Ranks:
    def __init__(self, size, device="cpu"):
        self.size, self.device = size, device
        self._processes = []

    def run(self, function, *args, **kwargs):
        """Returns each rank's result."""
        results = self.outcomes(function, *args, **kwargs)
        if failures := [result for result in results if isinstance(result, Failure)]:
            self.close()  # they may have left collectives half done
            raise AssertionError(f"a rank failed:\n{failures[0].trace}")
        return results

    def refusals(self, kind, function, *args, **kwargs):
        """Returns each rank's message, asserting that all raised `kind`."""
        results = self.outcomes(function, *args, **kwargs)
        for result in results:
            assert isinstance(result, Failure), "a rank did not raise"
            assert issubclass(result.kind, kind), result.trace
        return [result.message for result in results]

    def run_until_killed(self, function, *args):
        with contextlib.suppress(EOFError, ConnectionResetError):
            raise AssertionError(f"the ranks were not killed: {self.outcomes(function, *args)}")

    def send(self, function, *args, **kwargs):
        if not self._processes:
            self._start()
        if any(codes := [process.exitcode for process in self._processes]):
            self.close()  # or every later test of this pool would fail too
            raise AssertionError(f"ranks have died since their last test, with the exit codes {codes}")
        self._signal(signal.SIGCONT)
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))

    def exit_codes(self, ranks):
        """Waits for these ranks to end. None for one that hangs."""
        deadline = time.monotonic() + DEADLINE_SECONDS / 2
        for rank in ranks:
            self._processes[rank].join(max(deadline - time.monotonic(), 0))
        return [self._processes[rank].exitcode for rank in ranks]

    def outcomes(self, function, *args, **kwargs):
        self.send(function, *args, **kwargs)
        results, deadline = {}, time.monotonic() + DEADLINE_SECONDS
        try:
            while pending := [pipe for pipe in self._pipes if pipe not in results]:
                ready = wait(pending, timeout=max(deadline - time.monotonic(), 0))
                traces = [result.trace for result in results.values() if isinstance(result, Failure)]
                assert ready, f"{len(pending)} ranks hang.\n{''.join(traces)}"
                for pipe in ready:
                    results[pipe] = pickle.loads(pipe.recv_bytes())
                    if isinstance(results[pipe], Failure):
                        deadline = min(deadline, time.monotonic() + 20)
        except BaseException:
            self.close()
            raise
        # Each gloo group polls a hundred times a second, and all idle pools together would take a core.
        self._signal(signal.SIGSTOP)
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes = []

    def _signal(self, number):
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes = []
        # An accelerator must be there when transformers is imported, and does not survive a fork.
        context = _context if self.device == "cpu" else multiprocessing.get_context("spawn")
        path = [str(STAND_IN)] * (self.device == "npu") + sys.path
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.size, self.device, f"file://{self._folder.name}/store", theirs)
            process = context.Process(target=_serve, args=arguments)
            with mock.patch.object(sys, "path", path):
                process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)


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


def _serve(rank, size, device, address, pipe):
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
    dist.init_process_group(BACKENDS[device], init_method=address, rank=rank, world_size=size)
    while True:
        try:
            function, args, kwargs = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            answer = _pickled(function(*args, **kwargs))
        except BaseException as error:
            answer = pickle.dumps(Failure(type(error), str(error), traceback.format_exc()))
        pipe.send_bytes(answer)
