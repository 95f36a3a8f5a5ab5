"""A rank's end of its pipe. Other threads serve it, so that no interrupt cuts a message in two."""

import contextlib
import os
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import SimpleQueue

from ..messages import Locate, Location, Quit, Release, Task


class Line:
    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._outgoing = pipe, SimpleQueue[object]()
        self.send = self._outgoing.put
        self.tasks = SimpleQueue[Task | None]()
        """None ends them."""
        self.releases = SimpleQueue[Release]()
        self.locate: Callable[[], Location] | None = None
        for work in (self._read, self._write):
            threading.Thread(target=work, daemon=True).start()

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                match message := self._pipe.recv():
                    case Task():
                        self.tasks.put(message)
                    case Quit():
                        self.tasks.put(None)
                    case Release():
                        self.releases.put(message)
                    case Locate() if self.locate:
                        self.send(self.locate())
        os._exit(1)  # the kernel is gone

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._pipe.send(self._outgoing.get())
