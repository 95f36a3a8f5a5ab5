"""IPython on a rank, so that magics, `display` and plots work there as in any cell."""

import itertools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from fsdp_factory.runtime.workers.launch import STREAMS
from ..messages import Displayed
from .traces import CELL


class _Publisher(DisplayPublisher):
    send: Callable[[Displayed], None] | None = None
    """None while the cell does not show this rank."""

    def publish(
        self, data: Any, metadata: Any = None, *, transient: Any = None, update: bool = False, **_: Any
    ) -> None:
        if self.send:
            self._pass_on("publish", data=data, metadata=metadata, transient=transient, update=update)
        elif "text/plain" in data and not update:
            print(data["text/plain"])

    def clear_output(self, wait: bool = False) -> None:
        self._pass_on("clear_output", wait=wait)

    def _pass_on(self, method: Any, **arguments: Any) -> None:
        if self.send:
            written = {stream: os.fstat(number).st_size for number, stream in enumerate(STREAMS, start=1)}
            self.send(Displayed(method, arguments, written))


class _LastValue(DisplayHook):
    """Keeps no value, since a model that was once displayed could never be freed."""

    def __call__(self, result: object = None) -> None:
        if result is not None and not self.shell.is_quiet:
            data, metadata = self.compute_format_data(result)
            if data:
                self.shell.display_pub.publish(data, metadata)


class _Compiler(CachingCompiler):
    _numbers = itertools.count(1)

    def get_code_name(self, *_: Any) -> str:
        return f"{CELL} {next(self._numbers)}>"

    def format_code_name(self, name: str) -> None:
        return None


class RankShell(InteractiveShell):
    is_quiet = False

    @classmethod
    def start(cls, folder: str) -> "RankShell":
        os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
        warnings.filterwarnings("ignore", "To exit: use")  # a script may end with sys.exit(0)
        return cls.instance(
            config=Config({"HistoryManager": {"enabled": False}}),
            ipython_dir=f"{folder}/ipython-{os.getpid()}",
            display_pub_class=_Publisher,
            displayhook_class=_LastValue,
            compiler_class=_Compiler,
        )

    def execute(self, code: str) -> None:
        self._error: BaseException | None = None
        self.is_quiet = code.rstrip().endswith(";")
        result = self.run_cell(code)
        error = self._error or result.error_before_exec or result.error_in_exec
        self._error = self.last_execution_result = result = None
        if error and not (isinstance(error, SystemExit) and not error.code):
            raise error

    def showtraceback(self, exc_tuple: Any = None, *_: Any, **__: Any) -> None:
        """The kernel shows it. Magics such as `%run` catch an error, and only call this."""
        self._error = self._error or (exc_tuple or sys.exc_info())[1]

    def showsyntaxerror(self, *_: Any, **__: Any) -> None:
        self.showtraceback()

    def showindentationerror(self) -> None:
        self.showtraceback()

    def ask_exit(self) -> None:
        raise SystemExit

    def enable_gui(self, gui: object = None) -> None:
        """Plots are inline."""

    def init_virtualenv(self) -> None:
        """The kernel has chosen the environment."""
