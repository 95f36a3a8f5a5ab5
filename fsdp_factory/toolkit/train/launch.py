"""`--nproc`: the ranks of a run on this host. Run as a module, this is one of them."""

import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from fsdp_factory._base.compat.names import MovedName, explaining_moved_names
from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.run import RunArguments
from fsdp_factory.runtime.backends import BrokenTorchNpu, explaining_torch_npu
from fsdp_factory.runtime.workers.launch import LocalRanks

_GRACE_SECONDS = 3
"""For a rank's refusal to come in, once another has ended over it."""


def launch(arguments: RunArguments, size: int) -> None:
    """The first rank to fail ends all. Its refusal is raised here, and so is said once."""
    arguments.check_batching(size)
    ranks = LocalRanks(size, __name__, captures=False)

    def pass_on(number: int, _: object) -> None:
        for process in ranks.processes:
            process.send_signal(number)

    signal.signal(signal.SIGTERM, pass_on)
    try:
        for pipe in ranks.pipes:
            pipe.send(arguments)
        running = list(ranks.pipes)
        while running:
            pipe = next(own for ready in wait(running) for own in running if own is ready)
            running.remove(pipe)
            _raise_refusal(pipe)
            if status := ranks.processes[rank := ranks.pipes.index(pipe)].wait():
                for other in filter(wait(running, _GRACE_SECONDS).__contains__, running):
                    _raise_refusal(other)
                if status in (-signal.SIGTERM, 128 + signal.SIGTERM):
                    sys.exit(128 + signal.SIGTERM)
                raise PlanError(f"rank {rank} failed. {ranks.cause_of_death(rank)}")
    finally:
        ranks.close()


def _raise_refusal(pipe: Connection) -> None:
    with suppress(EOFError, ConnectionError):
        raise PlanError(pipe.recv())


def _be_a_rank(pipe: Connection, folder: str) -> None:
    arguments = pipe.recv()
    try:
        with explaining_torch_npu(), explaining_moved_names():
            from .api import train

            train(arguments, folder)
    except (PlanError, OSError, BrokenTorchNpu, MovedName) as error:
        pipe.send(str(error))
        signal.pause()  # until the parent ends it: the others would complain of its absence


if __name__ == "__main__":
    _be_a_rank(parent := Connection(int(sys.argv[1])), sys.argv[2])
