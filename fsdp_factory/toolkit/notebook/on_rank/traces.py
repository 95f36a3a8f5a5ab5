"""Tracebacks and stacks, without the frames that only run the cell."""

import itertools
import threading
import traceback
from pathlib import Path
from traceback import FrameSummary, StackSummary

from fsdp_factory.runtime.tracebacks import stack_of
from fsdp_factory.runtime.workers.pool import Failure

CELL = "<ranks cell"
_MACHINERY = (str(Path(__file__).parent), "/IPython/core/", "/runtime/watchdog.py", "<frozen runpy>")
_INNERMOST_SHOWN = 3


def failure_of(error: BaseException) -> Failure:
    described = traceback.TracebackException.from_exception(error)
    described.stack = StackSummary.from_list(_telling(described.stack))
    is_interrupt = isinstance(error, KeyboardInterrupt)
    trace = brief_stack(described.stack) if is_interrupt else "".join(described.format())
    return Failure(
        "".join(described.format_exception_only()).strip(),
        trace,
        KeyboardInterrupt if is_interrupt else Exception,
    )


def main_stack() -> list[FrameSummary]:
    return _telling(stack_of(threading.main_thread().ident))


def brief_stack(frames: list[FrameSummary]) -> str:
    """The frames of cells, and the innermost few."""
    outer, inner = frames[:-_INNERMOST_SHOWN], frames[-_INNERMOST_SHOWN:]
    kept = itertools.chain((frame for frame in outer if frame.filename.startswith(CELL)), inner)
    return "".join(StackSummary.from_list(list(kept)).format()).rstrip()


def _telling(frames: list[FrameSummary]) -> list[FrameSummary]:
    return [frame for frame in frames if not any(part in frame.filename for part in _MACHINERY)]
