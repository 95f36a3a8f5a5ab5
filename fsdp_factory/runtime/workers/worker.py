"""The main program of a `WorkerPool`'s ranks."""

import contextlib
import faulthandler
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

from fsdp_factory._base.errors import PlanError
from .pool import Answer, Failure


def serve(pipe: Connection, dumps: Callable[[Answer], bytes] = pickle.dumps) -> None:
    """Until the parent closes its end."""
    with contextlib.suppress(EOFError):
        while task := pipe.recv():
            try:
                function, args, kwargs = pickle.loads(task)
                answer = dumps(Answer(function(*args, **kwargs)))
            except BaseException as error:
                problems = error.problems if isinstance(error, PlanError) else (str(error),)
                kind = next(cls for cls in type(error).__mro__ if _is_importable(cls))
                answer = dumps(Answer(None, Failure(repr(error), traceback.format_exc(), kind, problems)))
            pipe.send_bytes(answer)


def _is_importable(cls: type) -> bool:
    return (
        cls.__module__ != "__main__" and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
    )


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
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    _join(*sys.argv[2:])
    serve(Connection(int(sys.argv[1])))
