"""The main program of a `WorkerPool`'s ranks."""

import faulthandler
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from fsdp_factory._base.errors import PlanError

from .pool import Raised


def serve(pipe: Connection, folder: str, device: str) -> None:
    faulthandler.register(signal.SIGUSR1, all_threads=False)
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


def _join(folder: str, device: str) -> None:
    import torch  # after the handler: a hang may be reported while this still loads

    from ..ranks import join_local_ranks

    join_local_ranks(folder, device)
    if device == "cpu":
        # Fresh memory then reads as NaN, so that a tensor that nothing filled cannot look right by luck.
        torch.use_deterministic_algorithms(True, warn_only=True)
    elif device == "npu":
        torch.get_device_module(device).conv.allow_hf32 = False
    else:
        torch.backends.cudnn.allow_tf32 = False


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), *sys.argv[2:])
