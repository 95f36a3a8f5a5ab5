"""Where a process is, for someone outside it."""

import ctypes
import faulthandler
import signal
import sys
import sysconfig
import traceback
from pathlib import Path
from traceback import StackSummary

_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<frozen")
_PACKAGE = f"{Path(__file__).parents[1]}/"
_STDERR = 2


def dump_on_sigusr1() -> None:
    """Every thread's stack goes to stderr, even while a thread holds the GIL. A user's handler stays."""
    # `signal.getsignal` does not see a handler that faulthandler, or other C code, has set.
    handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    if hasattr(signal, "SIGUSR1") and not handler_of(signal.SIGUSR1):
        faulthandler.register(signal.SIGUSR1, _STDERR, all_threads=True)


def stack_of(thread: int | None) -> StackSummary:
    frame = sys._current_frames().get(thread or 0)  # noqa: SLF001 (a documented name)
    return traceback.extract_stack(frame) if frame else StackSummary()


def lines_of(thread: int | None) -> list[str]:
    """The innermost line of the user's code, and the innermost of all if that is another."""
    stack = stack_of(thread)
    own = [frame for frame in stack if not frame.filename.startswith((*_LIBRARIES, _PACKAGE))]
    lines = (f"{frame.filename}:{frame.lineno} ({frame.name})" for frame in own[-1:] + stack[-1:])
    return list(dict.fromkeys(lines)) or ["the end of its program"]
