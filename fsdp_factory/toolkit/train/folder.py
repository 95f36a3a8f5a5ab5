"""A run's folder: whether a command may write there, and from which checkpoint it goes on."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fsdp_factory._base import log
from fsdp_factory._base.errors import PlanError, abridge, show
from fsdp_factory._base.writing import write_whole
from fsdp_factory.config import limits
from fsdp_factory.config.reading import read_json
from fsdp_factory.config.run import RunArguments
from fsdp_factory.models.hf_files.source import TOKENIZER_FILES
from fsdp_factory.training.checkpoint.store import MANIFEST, candidates

STATE, RESOLVED, METRICS, PLOT = "run_state.json", "resolved.yaml", "metrics.jsonl", "loss.png"
STATE_VERSION = 1

Settings = dict[str, Any]
"""All that decides the result, by `section.key`."""
SAMPLES, WEIGHTS = "the samples or the tokenizer", "the weights or the config that it starts from"
"""The keys of its digests."""

_SCHEDULE = ("training.max_steps", "training.num_train_epochs", "rows in a step")
"""These may change while a run goes on."""
_RESULTS = re.compile(
    r"checkpoint-[0-9]+|metrics\.jsonl|loss\.png|tokenizer\.json|(adapter_|generation_)?config\.json|"
    r"(adapter_|pytorch_)?model(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?"
)
_LOCK_SECONDS = 5
"""The ranks of a run that was just killed may take a moment to end."""


class RunFolder:
    """Rank 0's."""

    def __init__(self, run: RunArguments) -> None:
        self._training, self.path = run.training, Path(run.training.output_dir).expanduser()
        self._lock, self._replaced = FileLock(self.path / ".lock"), list[Path]()
        adapter = run.model.peft_config if isinstance(run.model.peft_config, str) else None
        for name in filter(
            None, (run.model.model_name_or_path, run.tokenizer.tokenizer_name_or_path, adapter)
        ):
            source, own = Path(name).expanduser().resolve(), self.path.resolve()
            if source == own or (source.parent == own and _RESULTS.fullmatch(source.name)):
                raise PlanError(
                    f"output_dir={str(self.path)!r} holds the model that the run starts from. Name another."
                )
        if self.path.exists() and not self.path.is_dir():
            raise PlanError(f"output_dir={str(self.path)!r} is a file. Name a folder.")

    def close(self) -> None:
        self._lock.release()

    def lock(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(_LOCK_SECONDS)
        except Timeout:
            raise PlanError(
                f"another run is writing to {self.path}. End it, or name another output_dir."
            ) from None

    def start(self, settings: Settings) -> Path | bool:
        """The folder to resume from, True to start anew, or False if all is done. It changes nothing."""
        asked, overwrites = self._training.resume_from_checkpoint, self._training.overwrite_output_dir
        state, results = _read_state(self.path), self._results()
        if isinstance(asked, str):
            return self._start_from(Path(asked).expanduser(), state, settings)
        if asked and self._is_resumable():
            _require_same_run(candidates(self.path)[0].folder, settings)
            return self.path
        if state.get("finished"):
            if not (changes := _differences(state, settings)) and not overwrites and asked is None:
                if not self._training.save_hf_weights or any(self.path.glob("*.safetensors")):
                    return False
                if self._is_resumable():  # to write the model
                    return self.path
                self._take_over(results, "holds this run, which is finished, but not its model")
            further = " To train it further, pass --training.resume_from_checkpoint true."
            is_longer = changes and changes.keys() <= {*_SCHEDULE} and self._is_resumable()
            self._take_over(results, f"holds a finished run{_listed(changes)}", further * bool(is_longer))
        elif not state:
            self._take_over(results, f"holds {abridge(own.name for own in results)}")
        elif self._is_resumable():
            changes = {n: own for n, own in _differences(state, settings).items() if n not in _SCHEDULE}
            if asked is None and not changes:
                _require_same_run(candidates(self.path)[0].folder, settings)
                return self.path
            self._take_over(results, f"holds an interrupted run{_listed(changes)}")
        elif any(self.path.glob("*.safetensors")) or any(self.path.glob("checkpoint-*/*.safetensors")):
            self._take_over(results, "holds a model, and no checkpoint from which its run could go on")
        return True

    def begin(self, settings: Settings, resolved: str) -> None:
        """Once nothing can be refused any more."""
        for own in self._replaced:
            shutil.rmtree(own) if own.is_dir() and not own.is_symlink() else own.unlink(missing_ok=True)
        write_state(self.path, settings)
        write_whole(self.path / RESOLVED, resolved)

    def _start_from(self, folder: Path, state: dict[str, Any], settings: Settings) -> Path:
        _require_same_run(checkpoint := candidates(folder)[0].folder, settings)
        is_begun = state and not (state.get("finished") or _differences(state, settings))  # by this command
        if self.path.resolve() not in (folder.resolve(), checkpoint.resolve().parent):
            if is_begun and self._is_resumable():
                return self.path
            self._take_over(self._results(), "holds another run")
        elif not is_begun and folder.resolve() != self.path.resolve():
            later = [own for own in self._results() if _step(own) > _step(checkpoint)]
            self._take_over(later, f"holds a run that went on after {checkpoint.name}")
            self._replaced = later
        return folder

    def _results(self) -> list[Path]:
        return sorted(own for own in self.path.glob("*") if _RESULTS.fullmatch(own.name))

    def _is_resumable(self) -> bool:
        return any(self.path.glob(f"checkpoint-*/{MANIFEST}"))

    def _take_over(self, results: list[Path], cause: str, advice: str = "") -> None:
        if results and not self._training.overwrite_output_dir:
            raise PlanError(
                f"{self.path} {cause}. Name another output_dir, or pass --training.overwrite_output_dir to "
                f"replace that.{advice}"
            )
        self._replaced = results and [*results, *map(self.path.joinpath, TOKENIZER_FILES)]


def _step(path: Path) -> int:
    """Zero for what is no checkpoint."""
    return int(found[1]) if (found := re.fullmatch("checkpoint-([0-9]+)", path.resolve().name)) else 0


def write_state(folder: Path, settings: Settings, finished: bool = False) -> None:
    state = {"version": STATE_VERSION, "finished": finished, "settings": settings}
    write_whole(folder / STATE, json.dumps(state, indent=1) + "\n")


def _read_state(folder: Path) -> dict[str, Any]:
    if not (folder / STATE).exists():
        return {}
    state = read_json(folder / STATE, limits.SETTINGS_BYTES)
    if state.get("version") != STATE_VERSION or not isinstance(state.get("settings"), dict):
        raise PlanError(
            f"{folder / STATE} has version {show(state.get('version'))} or is damaged, and this release "
            f"reads version {STATE_VERSION}. Upgrade fsdp-factory, or name another output_dir."
        )
    return state


def _differences(state: dict[str, Any], settings: Settings) -> dict[str, str]:
    """A key that only a later release has does not count."""
    return {
        name: f"{name} differ" if name in (SAMPLES, WEIGHTS) else f"{name} was {show(old)} and is {show(new)}"
        for name, old in state.get("settings", {}).items()
        if (new := settings.get(name, old)) != old
    }


def _listed(changes: dict[str, str]) -> str:
    return f" with other settings: {abridge(changes.values())}" if changes else ""


def _require_same_run(checkpoint: Path, settings: Settings) -> None:
    """Its weights and its optimizer's settings would silently replace those of the file."""
    changes = _differences(_read_state(checkpoint), settings)
    if others := {name: own for name, own in changes.items() if name not in _SCHEDULE}:
        raise PlanError(
            f"{checkpoint} is of a run{_listed(others)}. Use its settings, or start a new run from its "
            "weights, which `fsdp-factory export` writes."
        )
    if changes:
        log.warning(f"The run goes on{_listed(changes)}.")
