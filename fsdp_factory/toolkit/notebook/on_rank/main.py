"""The main program of a rank."""

import faulthandler
import os
import signal
import sys
from multiprocessing.connection import Connection

from fsdp_factory.runtime.backends import explaining_torch_npu
from fsdp_factory.runtime.workers.pool import Answer
from ..messages import RANK_VARIABLE, Line
from .traces import failure_of


def serve(descriptor: str, folder: str, device_type: str) -> None:
    os.set_inheritable(int(descriptor), False)
    os.environ[RANK_VARIABLE] = os.environ["RANK"]
    sys.argv = [""]  # for a script's own parser
    faulthandler.enable()
    signal.signal(signal.SIGINT, lambda *_: None)  # ignoring it would be inherited
    line = Line(Connection(int(descriptor)))
    line.tasks.get()
    try:
        with explaining_torch_npu():
            from .worker import Worker

        worker = Worker(line, folder, device_type)
    except Exception as error:
        line.send(Answer(None, failure_of(error)))
        line.tasks.get()
        return
    line.send(Answer(str(worker.device)))
    while task := line.tasks.get():
        line.send(worker.perform(task))


if __name__ == "__main__":
    serve(*sys.argv[1:])
