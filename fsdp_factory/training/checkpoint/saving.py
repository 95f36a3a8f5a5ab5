"""Saving a run: the state is taken on the training thread, and may be written on another."""

import atexit
import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fsdp_factory._base import log
from fsdp_factory._base.boxes import full_box
from fsdp_factory._base.compat.torch_checkpoint import METADATA_FILE, files_of
from fsdp_factory.models.adapters.files import DEFAULT, adapter_names, keys_to_save, save_config
from fsdp_factory.models.adapters.wrappers import inner_model, is_peft_model
from fsdp_factory.models.hf_files.save import outputs_of, save_configs
from fsdp_factory.models.hf_files.writer import flush
from fsdp_factory.models.origin import origin_of
from fsdp_factory.models.structure import VALUES_SHAPE
from fsdp_factory.runtime.process_groups import new_host_group
from fsdp_factory.runtime.ranks import from_first_rank, require_agreement, together
from fsdp_factory.runtime.watchdog import current_watchdog
from ..data.loader import ShardedDataLoader
from . import store
from .optimizer import SplitStates, split_states
from .record import (
    CONFIG,
    MODEL,
    OPTIMIZER,
    RECORD,
    VALUES,
    Companions,
    Record,
    Run,
    SourceTensor,
    adapter_folder,
    as_list,
    capture_rng,
    rank_file,
)
from .store import encode
from .tensors import LocalChunks, write_tensors


class _SaveFuture(Future[None]):
    was_asked = False

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error, self.was_asked = super().exception(timeout), True
        return error


class BackgroundSaver:
    def __init__(self) -> None:
        watchdog = current_watchdog()
        self.group = new_host_group(watchdog.timeout)
        watchdog.cover([self.group])
        self._pending: _SaveFuture | None = None
        self.resumed: tuple[store.Checkpoint | None, int] = None, 0
        """The checkpoint that was last loaded, and when."""
        atexit.register(self._fail_if_unsaved)

    def start(self, work: Callable[[], None]) -> Future[None]:
        def run() -> None:
            try:
                work()
                outcome.set_result(None)
            except Exception as error:
                log.warning(f"An asynchronous checkpoint was not saved: {error}")  # the script may never ask
                outcome.set_exception(error)

        self._pending = outcome = _SaveFuture()
        outcome.set_running_or_notify_cancel()
        threading.Thread(target=run, name="checkpoint", daemon=False).start()
        return outcome

    def finish(self) -> None:
        """Waits for the last save. Raises its error on all ranks, unless all have been given it."""
        if pending := self._pending:
            unaware = torch.tensor(int(not pending.was_asked))
            error, self._pending = pending.exception(), None
            dist.all_reduce(unaware, group=self.group)
            if error and unaware:
                raise error

    def _fail_if_unsaved(self) -> None:
        """Python has joined the thread by now, and would end with status 0."""
        if (pending := self._pending) and not pending.was_asked and (error := pending.exception()):
            print(f"The last asynchronous checkpoint was not saved: {error}", file=sys.stderr)
            # No handler of Python's can set the status, and os._exit would lose what open files still hold.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def background_saver() -> BackgroundSaver:
    """All ranks must ask together the first time."""
    return _saver_of(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _saver_of(world: object) -> BackgroundSaver:
    return BackgroundSaver()


_HOST = torch.device("cpu")


@dataclass(frozen=True)
class _Snapshot:
    """What one rank writes."""

    tensors: Mapping[str, Mapping[str, LocalChunks]]
    files: Mapping[str, bytes]

    def copied(self) -> "_Snapshot":
        copies = {key: {n: part.copied() for n, part in parts.items()} for key, parts in self.tensors.items()}
        return replace(self, tensors=copies)


def save(
    run: Run,
    folder: Path,
    companions: Companions,
    extra: object,
    keep_last: int | None,
    asynchronous: bool,
    trainable_only: bool,
) -> Future[None] | None:
    saver, name = background_saver(), None
    saver.finish()
    require_agreement(
        {"path": str(folder), "asynchronous": asynchronous, "trainable_only": trainable_only}
        | companions.given()
    )
    folder = folder.resolve()  # the working directory may change while it is written
    with together(run.mesh.device):
        run.sharded.require_awake()
        store.check_destination(folder, keep_last)
    run.frozen.note_changes()
    frozen = [name for name, own in run.shards.parameters.items() if trainable_only and not own.requires_grad]
    left_out = run.frozen.in_source(frozen) if trainable_only else []
    fingerprint = run.frozen.fingerprint(left_out) if left_out else ""
    if frozen and not left_out:
        log.warning_once("The model's source no longer has its frozen weights, so checkpoints hold them too.")
    optimizers = split_states(as_list(companions.optimizer), run.shards, run.mesh)
    with together(run.mesh.device):
        snapshot = _take(run, companions, optimizers, extra, _record(run, left_out, fingerprint))
        if asynchronous:
            snapshot = snapshot.copied()
    with together(run.mesh.device):
        if run.mesh.rank == 0:
            _describe(run, folder / (name := store.begin(folder)) / CONFIG)
    work = functools.partial(_write, snapshot, folder / from_first_rank(name), keep_last, saver)
    return saver.start(work) if asynchronous else work()


def _take(
    run: Run, companions: Companions, optimizers: SplitStates, extra: object, record: Record
) -> _Snapshot:
    shards, is_first, left_out = run.shards, run.mesh.rank == 0, set(record.left_to_source)
    weights = {
        name: LocalChunks(shards.shape(name), shards.chunks(name, p, True))
        for name, p in shards.parameters.items()
        if name not in left_out
    }
    for name, buffer in run.buffers().items():
        is_ours = run.mesh.rank == shards.keeper_of(name) * run.mesh.stage.size
        weights[name] = LocalChunks(tuple(buffer.shape), [(full_box(buffer.shape), buffer)] * is_ours)
    tensors = {MODEL: weights}
    common = {"extra": extra, "loss_scaler": run.scaler and asdict(run.scaler)}
    own = {"random": capture_rng(run.mesh.device)}
    optimizer, scheduler, dataloader = companions
    if optimizer is not None:
        common["optimizer"], tensors[OPTIMIZER] = optimizers
    if scheduler is not None:
        common["scheduler"] = [
            {"class": type(own).__name__, "state": own.state_dict()} for own in as_list(scheduler)
        ]
    if dataloader is not None:  # only ours has a position that is the same on all ranks
        (common if isinstance(dataloader, ShardedDataLoader) else own)["dataloader"] = dataloader.state_dict()
    files = {rank_file(run.mesh.rank): encode(own)}
    if is_first:
        files |= {VALUES: encode(common), RECORD: record.model_dump_json().encode()}
    return _Snapshot(tensors, files)


def _record(run: Run, left_out: list[str], fingerprint: str) -> Record:
    files, parameters = origin_of(model := inner_model(run.model)).files, run.shards.parameters.items()
    active, *others = adapter_names(run.model) if is_peft_model(run.model) else [DEFAULT]
    return Record(
        model_class=type(model).__name__,
        plan=run.plan.model_dump(mode="json"),
        world_size=run.mesh.sizes.world,
        dp_size=run.mesh.dp_size,
        source={key: SourceTensor.of(tensor) for key, tensor in outputs_of(run.keymap).items()},
        adapter_keys=keys_to_save(run.model, active) if is_peft_model(run.model) else None,
        adapter_name=active,
        other_adapters={name: keys_to_save(run.model, name) for name in others},
        source_folder=files.folder,
        source_quantization=files.quantization,
        unloaded=files.unloaded,
        has_same_vocabulary=files.has_same_vocabulary,
        left_to_source=left_out,
        source_fingerprint=fingerprint,
        quantized={
            name: getattr(own, VALUES_SHAPE) for name, own in parameters if hasattr(own, VALUES_SHAPE)
        },
    )


def _describe(run: Run, folder: Path) -> None:
    folder.mkdir()
    save_configs(inner_model(run.model), folder, run.keymap.main_dtype)
    for turn, name in enumerate(adapter_names(run.model) if is_peft_model(run.model) else ()):
        save_config(run.model, name, folder.parent / adapter_folder(turn))


def _write(snapshot: _Snapshot, state: Path, keep_last: int | None, saver: BackgroundSaver) -> None:
    group, is_first = saver.group, saver.group.rank() == 0
    try:
        with together(_HOST, group):
            if not state.is_dir():
                raise OSError(f"{state} is not there. All ranks must save to one shared file system.")
            for name, data in snapshot.files.items():
                (state / name).parent.mkdir(exist_ok=True)
                (state / name).write_bytes(data)
        for name, parts in snapshot.tensors.items():
            write_tensors(state / name, parts, group)
        with together(_HOST, group):
            digests = _digests(state, snapshot, group.rank())
        everyones: list[Any] = [None] * group.size()
        dist.all_gather_object(everyones, digests, group)
        with together(_HOST, group):
            if is_first:
                store.commit(state, {name: digest for own in everyones for name, digest in own.items()})
                store.tidy(state.parent)
                if keep_last:
                    store.prune(state.parent, keep_last, *saver.resumed)
    except Exception:
        if is_first:
            store.tidy(state.parent)
        raise


def _digests(state: Path, snapshot: _Snapshot, rank: int) -> dict[str, store.Digest]:
    files = [*map(state.joinpath, snapshot.files), *state.glob(f"*/{files_of(rank)}")]
    if rank == 0:
        files += [*state.glob(f"*/{METADATA_FILE}"), *filter(Path.is_file, (state / CONFIG).iterdir())]
        files += state.glob("adapter-*/*")
    # One of these waits for the disk and the other for the CPU. An executor would refuse at exit.
    failures: list[OSError] = []
    (flusher := threading.Thread(target=_flush_all, args=(files, failures))).start()
    digests = {file.relative_to(state).as_posix(): store.Digest.of(file) for file in files}
    flusher.join()
    if failures:
        raise failures[0]
    return digests


def _flush_all(files: list[Path], failures: list[OSError]) -> None:
    try:
        for file in files:
            flush(file)
    except OSError as error:
        failures.append(error)
