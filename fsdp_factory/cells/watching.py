"""Hooks around the cells of the IPython shell in which a model was built."""

import signal
import threading
from typing import Any

from .. import log
from . import GRADIENTS_DROPPED, current_shell
from .freeing import collect_if_worthwhile
from .names import Names
from .training import Training, clean_up

_ATTRIBUTE = "_fsdp_factory_watch"


class Watch:
    """With `is_alone` false, someone who knows how all ranks fared cleans up after a failed cell."""

    def __init__(self, shell: Any, is_alone: bool = True) -> None:
        self.names, self.training, self._is_alone = Names(shell), Training(), is_alone
        setattr(shell, _ATTRIBUTE, self)
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)
        self._usual_handler: Any = None
        self._before_cell()

    def _before_cell(self, info: Any = None) -> None:
        self.names.before_cell()
        self._was_interrupted = False
        if self._is_alone:
            self.training.before_cell()
            self._note_interrupts()

    def _note_interrupts(self) -> None:
        """A cell that catches one does not fail, but its step is as unfinished."""
        usual = signal.getsignal(signal.SIGINT)
        if (
            callable(usual)
            and usual != self._on_signal
            and threading.current_thread() is threading.main_thread()
        ):
            self._usual_handler = signal.signal(signal.SIGINT, self._on_signal)

    def _on_signal(self, *args: Any) -> None:
        self._was_interrupted = True
        self._usual_handler(*args)

    def _after_cell(self, result: Any) -> None:
        has_failed = result is None or not result.success
        if signal.getsignal(signal.SIGINT) == self._on_signal:
            signal.signal(signal.SIGINT, self._usual_handler)
        if self._is_alone and (has_failed or self._was_interrupted):
            self._clean_up()
        self.names.release(keep_error=has_failed)

    def _clean_up(self) -> None:
        if self.training.is_in_step:
            log.warning(
                "The cell ended inside optimizer.step(), so only some weights may be updated. "
                "Restart from a checkpoint, or create the model and the optimizer again."
            )
        if clean_up(self.training.with_changed_gradients()):
            log.warning(GRADIENTS_DROPPED)


def watch_cells() -> None:
    """Does nothing in a script."""
    if (shell := current_shell()) and not hasattr(shell, _ATTRIBUTE):
        Watch(shell)


def make_room() -> None:
    """Before a model is built, frees those that were dropped."""
    if watch := getattr(current_shell(), _ATTRIBUTE, None):
        watch.names.release()
    collect_if_worthwhile()
