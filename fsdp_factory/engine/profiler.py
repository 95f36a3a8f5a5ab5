"""A profiler that follows the optimizer's steps, and so fits any loop or trainer."""

import atexit
import importlib
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from fsdp_factory._base import log
from fsdp_factory._base.errors import PlanError, Problems

_TRACE, _ASCEND_TRACE = ".pt.trace.json", "_*_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json"


def check_request(folder: Path, skip: int, steps: int, ranks: Collection[int]) -> None:
    world, problems = dist.get_world_size(), Problems()
    for name, value, least in (("skip", skip, 0), ("steps", steps, 1)):
        if not isinstance(value, int) or value < least:
            problems.append(f"{name}={value!r} must be a whole number from {least} up.")
    if not (isinstance(ranks, Collection) and ranks and all(rank in range(world) for rank in ranks)):
        problems.append(f"ranks={ranks!r} must list some of the ranks 0 to {world - 1}, as in ranks=[0].")
    problems.raise_if_any()
    if dist.get_rank() in ranks:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PlanError(f"no trace can be written to {folder} ({error}). Name another folder.") from None


class StepProfiler:
    """Of one rank. If the program ends first, the trace holds what there was."""

    def __init__(
        self, parameters: Iterable[Tensor], device: torch.device, folder: Path, skip: int, steps: int
    ) -> None:
        self._parameters, self._device, self._folder = set(map(id, parameters)), device, folder.absolute()
        self._skip, self._steps, self._taken = skip, steps, 0
        self._name = f"rank{dist.get_rank()}.{time.time_ns()}"
        self._optimizer: int | None = None
        self._profiler: Any = None
        self._hook: Any = register_optimizer_step_post_hook(self._after_step)
        atexit.register(self.finish)
        self._advance()

    def finish(self) -> None:
        if self._hook is None:
            return
        self._hook.remove()
        self._hook = None
        atexit.unregister(self.finish)
        self._write()

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._optimizer is None and self._updates_the_model(optimizer):
            self._optimizer = id(optimizer)  # of several that share the model, one counts the steps
        if self._optimizer == id(optimizer):
            self._taken += 1
            self._advance()

    def _updates_the_model(self, optimizer: Optimizer) -> bool:
        return any(id(p) in self._parameters for group in optimizer.param_groups for p in group["params"])

    def _advance(self) -> None:
        if self._taken == self._skip:
            self._profiler = _profiler_for(self._device, self._folder, self._name)
            self._profiler.start()
        elif self._taken == self._skip + self._steps:
            self._write()

    def _write(self) -> None:
        if self._profiler is None:
            if self._taken < self._skip:
                log.warning(
                    f"No trace was written to {self._folder}: with skip={self._skip}, the program ended or "
                    f"profile was called again after {self._taken} steps of a torch optimizer."
                )
            return
        profiler, self._profiler = self._profiler, None
        torch.get_device_module(self._device).synchronize()
        profiler.stop()
        # torch_npu's profiler prints its errors, and raises none.
        if written := next(
            self._folder.glob(self._name + (_ASCEND_TRACE if self._device.type == "npu" else _TRACE)), None
        ):
            log.info(f"Wrote the trace {written}.")
        else:
            log.warning(f"No trace was written to {self._folder}. The profiler's own messages say why.")


def _profiler_for(device: torch.device, folder: Path, name: str) -> Any:
    module = importlib.import_module("torch_npu.profiler") if device.type == "npu" else torch.profiler
    activities = [
        getattr(module.ProfilerActivity, kind) for kind in dict.fromkeys(["CPU", device.type.upper()])
    ]

    def export(profiler: Any) -> None:
        profiler.export_chrome_trace(str(folder / (name + _TRACE)))

    # Ascend's handler keeps the raw data too, which its analysis programs need.
    write = module.tensorboard_trace_handler(str(folder), name) if device.type == "npu" else export
    return module.profile(activities=activities, on_trace_ready=write)
