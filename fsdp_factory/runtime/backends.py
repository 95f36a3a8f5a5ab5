"""The device types, and Ascend's toolkit. No torch is imported, since torch_npu without CANN breaks that."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


HOME = "ASCEND_HOME_PATH"
SET_UP = "Install CANN and run its set_env.sh in this shell, as in `source /usr/local/Ascend/cann/set_env.sh`"


class BrokenTorchNpu(ImportError):
    pass


def toolkit_home() -> Path | None:
    return Path(home) if (home := os.environ.get(HOME)) else None


@contextmanager
def explaining_torch_npu() -> Iterator[None]:
    """For a block that imports torch or transformers, whose own errors bury the cause."""
    try:
        yield
    except BrokenTorchNpu:
        raise
    except (ImportError, RuntimeError, OSError) as error:
        if not (causes := [cause for cause in _chain(error) if _arose_in_importing_torch_npu(cause)]):
            raise
        cause = str(causes[-1]).splitlines()[0]
        lacks_cann = "cannot open shared object file" in cause or "ASCEND_" in cause
        raise BrokenTorchNpu(
            f"torch_npu is installed, but {'CANN is missing' if lacks_cann else 'fails to load'} ({cause}). "
            f"{SET_UP if lacks_cann else 'It needs the CPU build of the same torch version'}. "
            "On a machine without an Ascend NPU, run `pip uninstall torch-npu`."
        ) from error


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _arose_in_importing_torch_npu(error: BaseException) -> bool:
    return any(
        frame.f_code.co_name == "<module>"
        and frame.f_globals.get("__name__", "").split(".")[0] == "torch_npu"
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )
