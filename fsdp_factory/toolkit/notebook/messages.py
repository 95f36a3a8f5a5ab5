"""What the kernel and a rank say to each other. Printed text goes by files instead, so a crash loses none."""

import contextlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, Literal

from fsdp_factory.runtime.workers.launch import Stream

RANK_VARIABLE = "FSDP_FACTORY_NOTEBOOK_RANK"
"""Set in a rank's environment."""

GroupKey = tuple[str, tuple[int, ...]]
"""A process group's name and members."""
Collectives = dict[GroupKey, int | None]
"""How many a rank has begun in this task. None if the backend does not count."""
TaskKind = Literal["join", "cell", "call", "push", "pull", "clean_up"]


@dataclass(frozen=True)
class Task:
    kind: TaskKind
    argument: Any = None
    shown: frozenset[int] = frozenset()
    """The ranks whose output the cell shows."""


@dataclass(frozen=True)
class Release:
    """The reply to `AtGate`."""

    ticket: int
    error: BaseException | None = None
    wind_down: bool = False
    """Go on, and raise KeyboardInterrupt once the step has ended."""


class Locate:
    """Asks for a `Location`, which a rank gives even while it is busy."""


class Quit:
    pass


class WoundDown:
    pass


class Began:
    """From now on, a SIGINT stops the task."""


@dataclass(frozen=True)
class Progress:
    """How far a rank has come in a task."""

    collectives: Collectives
    facts: dict[tuple[Any, ...], object]
    """Equal on all ranks that have the key, which begins with words for the user."""
    is_in_optimizer_step: bool
    with_changed_gradients: set[int]


@dataclass(frozen=True)
class AtGate:
    """The rank waits to begin a call that all must make."""

    call: str
    ticket: int
    progress: Progress | None
    """Only after a SIGINT that the cell has caught."""


@dataclass(frozen=True)
class Displayed:
    method: Literal["publish", "clear_output"]
    """Of IPython's display publisher."""
    arguments: dict[str, Any]
    written: dict[Stream, int]
    """The bytes that the rank had printed by then."""


@dataclass(frozen=True)
class Location:
    frames: str
    is_in_collective: bool
    collectives: Collectives
    accelerator_bytes: int | None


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
