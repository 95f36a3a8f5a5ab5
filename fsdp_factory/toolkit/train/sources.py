"""From the names and descriptions of data sets to where their rows are."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
from huggingface_hub import hf_hub_download

from fsdp_factory._base.errors import PlanError, did_you_mean, shorten, show
from fsdp_factory.config import limits
from fsdp_factory.config.data import DatasetDescription
from fsdp_factory.config.reading import read_json
from fsdp_factory.config.run import RunArguments
from fsdp_factory.training.data.files import (
    INFO_FILE,
    SUFFIXES,
    Row,
    data_files,
    rows_of,
    suffix_of,
    table_rows,
)
from fsdp_factory.training.data.samples import Sample, check_columns, samples_of

_USUAL_FOLDERS = (Path(), Path("configs/fsdp2/data"))


@dataclass(frozen=True)
class DataSource:
    """Files, a table from the Hub, or the prefix of Megatron's files."""

    name: str
    description: DatasetDescription
    files: tuple[Path, ...] = ()
    table: Any = None
    prefix: str | None = None
    weight: float | None = None

    def samples(self, stage: str) -> Iterator[Sample]:
        return samples_of(self._rows(), self.description, stage)

    def check_columns(self, stage: str) -> list[str]:
        return check_columns(self._rows(), self.description, stage)

    def _rows(self) -> Iterator[Row]:
        if self.table is not None:
            return table_rows(self.name, self.table)
        return (row for file in self.files for row in rows_of(file))

    def state(self) -> list[object]:
        """It changes when the rows may have."""
        files = [(str(own.resolve()), own.stat().st_size, own.stat().st_ctime_ns) for own in self.files]
        table = self.table and [*self.table.cache_files, *(self.table.info.download_checksums or ())]
        return [self.name, self.description.model_dump_json(), files, table]


class Sources:
    def __init__(self, run: RunArguments, streams: bool) -> None:
        self._run, self._streams, self._stage = run, streams, run.training.stage
        self._token = run.model.hf_hub_token.get_secret_value() if run.model.hf_hub_token else None
        place = run.data.dataset_dir or ""
        self._is_online, self._remote = place == "ONLINE", place.partition("REMOTE:")[2]
        is_local = place and not (self._is_online or self._remote)
        self._folders = (Path(place).expanduser(), Path()) if is_local else _USUAL_FOLDERS
        if not self._folders[0].is_dir():
            raise PlanError(f"dataset_dir={place!r} is no folder (looked from {Path.cwd()}).")

    def find(self, entries: list[DatasetDescription | str]) -> list[DataSource]:
        if (
            self._stage == "pt"
            and all(isinstance(own, str) for own in entries)
            and any(map(_is_number, entries))
        ):
            entries = [DatasetDescription(file_name=entries)]
        return [source for entry in entries for source in self._of(entry)]

    def _of(self, entry: DatasetDescription | str) -> list[DataSource]:
        description = self._described(entry) if isinstance(entry, str) else entry
        paths = description.file_name or []
        name = entry if isinstance(entry, str) else description.hf_hub_url or ", ".join(paths)
        if description.ranking and self._stage != "dpo":
            raise PlanError(f"{name} has ranking: true, and so is for stage: dpo.")
        if description.num_samples and (self._stage == "pt" or self._streams):
            raise PlanError(
                f"{name} has num_samples, which is not for pre-training or a stream. Use weights."
            )
        if description.hf_hub_url:
            return [DataSource(name, description, table=self._from_hub(description))]
        if self._stage != "pt":
            files = tuple(file for path in paths for file in self._located(path, description).files)
            return [DataSource(name, description, files)]
        if not any(map(_is_number, paths)):
            found = [self._located(path, description) for path in paths]
            return [replace(found[0], name=name)] if len(found) == 1 else found
        if len(paths) % 2 or not all(_is_number(own) and 0 < float(own) < math.inf for own in paths[::2]):
            raise PlanError(
                f"{name}: a blend has a positive weight before each path, as in 0.7,web,0.3,books."
            )
        pairs = zip(paths[::2], paths[1::2], strict=True)
        return [replace(self._located(path, description), weight=float(weight)) for weight, path in pairs]

    def _described(self, name: str) -> DatasetDescription:
        if self._is_online:
            return DatasetDescription(hf_hub_url=name)
        file = self._info_file()
        known = read_json(file, limits.SETTINGS_BYTES) if file else {}
        if name in known:
            try:
                if not isinstance(known[name], dict):
                    raise PlanError("it must be an object with a file_name.")
                return DatasetDescription(**known[name])
            except PlanError as error:
                raise PlanError(*(f"{file}, entry {name!r}: {own}" for own in error.problems)) from None
        path = Path(name).expanduser()
        is_hub_id = name.count("/") == 1 and not any((own / path.parent).exists() for own in self._folders)
        if is_hub_id and suffix_of(path) not in (*SUFFIXES, ".bin", ".idx"):
            return DatasetDescription(hf_hub_url=name)
        if not (path.suffix or "/" in name or self._locate(name)):
            hint = f"{file}. {did_you_mean(name, known)}" if known else f"a {INFO_FILE} in data.dataset_dir."
            raise PlanError(f"the data set {show(name)} is no file or folder, and is not in {hint}")
        return DatasetDescription(file_name=[name])

    def _info_file(self) -> Path | None:
        if not self._remote:
            return next(filter(Path.is_file, (own / INFO_FILE for own in self._folders)), None)
        try:
            return Path(hf_hub_download(self._remote, INFO_FILE, repo_type="dataset", token=self._token))
        except Exception as error:
            raise PlanError(f"the Hub gives no {INFO_FILE} for {self._remote}: {_cause(error)}") from None

    def _located(self, path: str, description: DatasetDescription) -> DataSource:
        if not (found := self._locate(path)):
            folders = " and ".join(str(own.absolute()) for own in self._folders if own.is_dir())
            raise PlanError(f"there is no data file or folder {show(path)} (looked from {folders}).")
        if isinstance(found, list):
            return DataSource(path, description, tuple(found))
        if self._stage != "pt" or self._streams:
            raise PlanError(
                f"{path} is in Megatron's format, which is for stage: pt, and needs no streaming."
            )
        return DataSource(path, description, prefix=found)

    def _locate(self, path: str) -> list[Path] | str | None:
        """Files, or a prefix."""
        for own in (folder / Path(path).expanduser() for folder in self._folders):
            prefix = str(own.with_suffix("") if own.suffix in (".bin", ".idx") else own)
            is_text = own.is_file() and suffix_of(own) in SUFFIXES
            if not is_text and any(Path(prefix + suffix).is_file() for suffix in (".bin", ".idx")):
                return prefix
            if files := data_files(own):
                return files
        return None

    def _from_hub(self, own: DatasetDescription) -> Any:
        options = {
            "data_dir": own.folder,
            "split": own.split,
            "streaming": self._streams,
            "token": self._token,
        }
        try:
            return datasets.load_dataset(own.hf_hub_url, own.subset, **options)
        except Exception as error:
            raise PlanError(
                f"the data set {own.hf_hub_url!r} is no local file, and cannot be had from the Hub: "
                f"{_cause(error)}"
            ) from None


def _is_number(text: object) -> bool:
    try:
        float(str(text))
    except ValueError:
        return False
    return True


def _cause(error: Exception) -> str:
    return shorten(" ".join(str(error).split()), 300)
