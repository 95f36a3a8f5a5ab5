"""Real ranks over gloo that stay alive for the whole run. Tests send them functions."""

import contextlib
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

DEADLINE_SECONDS = 300

# Forking from a server that has done the imports makes a rank cheap to start.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["fsdp_factory.factory", "tests.support.parity", "tests.support.custom", "tests.support.trainers"]
)


@dataclass
class Failure:
    kind: type
    message: str
    trace: str


class Ranks:
    def __init__(self, size):
        self.size = size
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

    def outcomes(self, function, *args, **kwargs):
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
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
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes = []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes = []
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            arguments = (rank, self.size, f"file://{self._folder.name}/store", theirs)
            process = _context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)


def _serve(rank, size, address, pipe):
    torch.set_num_threads(1)
    # As torchrun tells it, for accelerate.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="localhost", OMP_NUM_THREADS="1")
    # Fresh memory reads as NaN, so that a tensor that nothing filled cannot look right by luck.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = True
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=size)
    while True:
        try:
            function, args, kwargs = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            answer = pickle.dumps(function(*args, **kwargs))
        except BaseException as error:
            answer = pickle.dumps(Failure(type(error), str(error), traceback.format_exc()))
        pipe.send_bytes(answer)
