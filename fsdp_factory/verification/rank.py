"""The main program of a `Crew`'s ranks."""

import faulthandler
import os
import pickle
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from ..errors import PlanError
from .crew import Raised


def serve(pipe: Connection, folder: str, device: str) -> None:
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _join(folder, device)
    while True:
        message = pipe.recv_bytes()
        try:
            function, args = pickle.loads(message)
            answer = pickle.dumps(function(*args))
        except Exception as error:
            refusal = error.problems if isinstance(error, PlanError) else None
            answer = pickle.dumps(Raised(traceback.format_exc(), refusal))
        pipe.send_bytes(answer)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _join(folder: str, device: str) -> None:
    import torch
    import torch.distributed as dist

    from ..devices.selection import BACKENDS

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if device == "cpu":
        # Fresh memory then reads as NaN, so that a tensor that nothing filled cannot look right by luck.
        torch.use_deterministic_algorithms(True, warn_only=True)
    else:
        torch.accelerator.set_device_index(rank)
        torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group(
        BACKENDS[device], store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size
    )


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), *sys.argv[2:])
