"""Does a rank's tasks, says how far it came, and packs values for the kernel, which has no process group."""

import atexit
import contextlib
import io
import itertools
import math
import pickle
import signal
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fsdp_factory._base.compat.torch_internals import collectives_issued, groups_made
from fsdp_factory._base.errors import PlanError, did_you_mean
from fsdp_factory.engine.engine import ParallelEngine
from fsdp_factory.engine.ipython.hooks import CellHooks, clean_up
from fsdp_factory.runtime.device import device_type
from fsdp_factory.runtime.ranks import join_local_ranks
from fsdp_factory.runtime.watchdog import on_all_ranks, supervisor
from fsdp_factory.runtime.workers.pool import Answer
from fsdp_factory.training.data.loader import ShardedDataLoader
from ..messages import AtGate, Began, Collectives, Line, Location, Progress, Task, WoundDown
from .shell import RankShell
from .traces import brief_stack, failure_of, main_stack

_POINT_TO_POINT = {"send", "recv"}


class Worker:
    def __init__(self, line: Line, folder: str, device_type: str) -> None:
        self.device, self._line = join_for_good(folder, device_type), line
        self._shell = RankShell.start(folder)
        self._hooks = CellHooks(self._shell, is_alone=False)
        self._tickets = itertools.count()
        self._issued_before = collectives_issued()
        self._is_interruptible = self._was_signalled = self._is_winding_down = False
        line.locate = self._locate

    def perform(self, task: Task) -> Answer:
        self._shell.display_pub.send = self._line.send if dist.get_rank() in task.shown else None
        self._issued_before = collectives_issued()
        self._was_signalled = self._is_winding_down = False
        self._hooks.training.before_cell()
        signal.signal(signal.SIGINT, self._on_signal)
        supervisor.set(self)
        value = failure = None
        try:
            self._is_interruptible = True
            self._line.send(Began())
            value = getattr(self, f"_{task.kind}")(task.argument)
            self._is_interruptible = False
        except BaseException as error:
            self._is_interruptible = False
            failure = failure_of(error)
        return Answer(value, failure, self._progress())

    def at_gate(self, call: str) -> None:
        self._stop_if_due()
        ticket = next(self._tickets)
        self._line.send(AtGate(call, ticket, self._progress() if self._was_signalled else None))
        while (release := self._line.releases.get()).ticket != ticket:
            pass  # for a wait that a signal ended
        if release.error:
            self._is_winding_down = False
            raise release.error
        self._is_winding_down |= release.wind_down

    def before_batch(self) -> None:
        self._stop_if_due()

    def _cell(self, code: str) -> None:
        self._shell.execute(code)

    def _call(self, packed: bytes) -> Any:
        function, args, kwargs = pickle.loads(packed)
        return pack(function(*args, **kwargs))

    def _push(self, packed: bytes) -> None:
        self._shell.push(pickle.loads(packed))

    def _pull(self, name: str) -> Any:
        variables = self._shell.user_ns
        if dist.get_rank() == 0:
            if name not in variables:
                own = [key for key in variables if key[0] != "_" and key not in self._shell.user_ns_hidden]
                raise NameError(
                    f"there is no variable {name!r}. {did_you_mean(name, own) if own else ''}".strip()
                )
            return pack(variables[name])
        # Only the shards are needed from here. If they are missing, the gate tells rank 0.
        with contextlib.suppress(pickle.PicklingError, TypeError, PlanError):
            pack(variables.get(name), is_wanted=False)
        return None

    def _clean_up(self, unfinished: set[int]) -> bool:
        return clean_up(unfinished)

    def _on_signal(self, *_: object) -> None:
        if self._is_interruptible:
            self._was_signalled, self._is_winding_down = True, False
            raise KeyboardInterrupt

    def _stop_if_due(self) -> None:
        if self._is_winding_down and self._hooks.training.is_between_steps():
            self._is_winding_down = False
            self._line.send(WoundDown())
            raise KeyboardInterrupt

    def _progress(self) -> Progress:
        training = self._hooks.training
        facts = training.progress() | {("the process groups that they made",): groups_made()}
        for name, value in list(self._shell.user_ns.items()):
            if type(value) is ShardedDataLoader:
                facts[f"the epoch of {name}",] = value.epoch
        return Progress(self._collectives(), facts, training.is_in_step, training.with_changed_gradients())

    def _collectives(self) -> Collectives:
        before = self._issued_before
        return {group: n and n - (before.get(group) or 0) for group, n in collectives_issued().items()}

    def _locate(self) -> Location:
        frames = main_stack()
        in_torch = itertools.takewhile(lambda frame: "/torch/" in frame.filename, reversed(frames))
        names = [frame.name for frame in in_torch if "/torch/distributed/" in frame.filename]
        is_in_collective = bool(names) and _POINT_TO_POINT.isdisjoint(names)
        held = None if self.device.type == "cpu" else torch.accelerator.memory_allocated(self.device.index)
        return Location(brief_stack(frames), is_in_collective, self._collectives(), held)


def join_for_good(folder: str, wanted: str) -> torch.device:
    """A script's own calls to start and end the group then leave it as it is."""
    device, destroy = join_local_ranks(folder, wanted or device_type()), dist.destroy_process_group

    def init_process_group(backend: str | None = None, *_: Any, **__: Any) -> None:
        if backend and str(dist.get_backend()) not in backend.lower():
            raise PlanError(
                f"the ranks already have a {dist.get_backend()} group, and not {backend}. "
                "Choose with --device when you start them."
            )

    def destroy_process_group(group: Any = None) -> None:
        if group not in (None, dist.group.WORLD):
            destroy(group)

    vars(dist).update(init_process_group=init_process_group, destroy_process_group=destroy_process_group)
    atexit.register(vars(dist).update, destroy_process_group=destroy)
    return device


class _Pickler(cloudpickle.Pickler):
    """Sets aside the tensors that are sharded, in a graph or on an accelerator."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[Tensor, int] = {}

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, FSDPModule | ParallelEngine):
            raise PlanError(
                "a sharded model cannot leave the ranks. Pull its state_dict(), or use save_pretrained."
            )
        if isinstance(value, Tensor) and (
            isinstance(value, DTensor) or value.grad_fn or not (value.is_cpu or value.is_meta)
        ):
            return self.tensors.setdefault(value, len(self.tensors))
        return None


def pack(value: object, is_wanted: bool = True) -> tuple[bytes, bytes] | None:
    """The tensors, and the rest. Where it `is_wanted` or not, every rank helps to gather."""
    pickler = _Pickler(rest := io.BytesIO())
    pickler.dump(value)
    shapes = [tensor.shape for tensor in pickler.tensors if isinstance(tensor, DTensor)]

    def gather() -> list[Tensor]:
        fulls = (t.full_tensor() if isinstance(t, DTensor) else t for t in pickler.tensors)
        return [_on_host(full, like) for full, like in zip(fulls, pickler.tensors, strict=True) if is_wanted]

    call = f"the gathering of {len(shapes)} sharded tensors ({sum(map(math.prod, shapes)):,} numbers)"
    tensors = on_all_ranks(call)(gather)() if shapes else gather()
    return (pickle.dumps(tensors), rest.getvalue()) if is_wanted else None


def _on_host(full: Tensor, like: Tensor) -> Tensor:
    full = full.detach().cpu()
    return nn.Parameter(full, like.requires_grad) if isinstance(like, nn.Parameter) else full
