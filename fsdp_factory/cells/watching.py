"""Hooks around the cells of the IPython shell in which a model was built."""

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
        self.names.before_cell()

    def _before_cell(self, info: Any) -> None:
        self.names.before_cell()
        if self._is_alone:
            self.training.before_cell()

    def _after_cell(self, result: Any) -> None:
        has_failed = result is None or not result.success
        if has_failed and self._is_alone:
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
