"""Finding a model's files, in a local folder or on the Hub."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import WeakFileLock

from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.arguments import ModelArguments
from .files import CONFIG_FILE, entry_files, files_behind
from .source import PROCESSOR_FILES, TOKENIZER_FILES
from .writer import ADAPTER

GENERATION_FILE, CUSTOM_GENERATE = "generation_config.json", "custom_generate/generate.py"


class ModelSource:
    """`folder` holds the config at once, and the weights after `fetch_weights`.

    With `is_refreshed`, another rank has just asked the Hub, so the cache knows what the revision means.
    """

    def __init__(self, args: ModelArguments, is_refreshed: bool = False) -> None:
        self._args, self._trusts_cache = args, is_refreshed
        path = Path(args.model_name_or_path).expanduser()
        self.is_local = path.exists()
        self.revision = args.model_revision
        if self.is_local:
            if not path.is_dir():
                raise self._refuse("is a file. Name the folder that holds config.json and the weights.")
            if not (path / CONFIG_FILE).is_file():
                raise self._refuse(_why_no_config(path))
            self.folder = path
        elif config := self._download(CONFIG_FILE):
            self.folder = config.parent
            self.revision = self.folder.name  # the commit, so that all files are of one version
            self._trusts_cache = True
            self._download(GENERATION_FILE)
        else:
            raise self._refuse("is no local folder, and no config.json for it could be had from the Hub.")

    @property
    def name(self) -> str:
        """With `hub_options`, what transformers needs to find further files by itself."""
        return str(self.folder) if self.is_local else self._args.model_name_or_path

    @property
    def hub_options(self) -> dict[str, Any]:
        token = self._args.hf_hub_token and self._args.hf_hub_token.get_secret_value()
        return {"revision": self.revision, "cache_dir": self._args.cache_dir, "token": token or None}

    def has(self, filename: str) -> bool:
        return (self.folder / filename).is_file() if self.is_local else bool(self._download(filename))

    def fetch_weights(self, extra_files: Iterable[str] = ()) -> Path:
        if (self.folder / ADAPTER.config).is_file() and self._args.peft_config is None:
            raise self._refuse(
                "holds an adapter, which would be left out. Give this folder as peft_config too, or move "
                "the adapter's files elsewhere."
            )
        names = () if self.is_local else entry_files(self.folder)
        if entry := next(filter(None, map(self._download, names)), None):
            with ThreadPoolExecutor(max_workers=8) as pool:
                pool.map(self._download, (*TOKENIZER_FILES, *PROCESSOR_FILES))  # for an export, if they come
                list(pool.map(self._download, [*files_behind(entry), *extra_files]))
        return self.folder

    def _download(self, filename: str) -> Path | None:
        try:
            if not self._trusts_cache:
                return Path(hf_hub_download(self.name, filename, **self.hub_options))
            if (known := self._look_up(filename)) is None:
                # Those who come second find the file, and so never ask the Hub, which limits requests.
                with self._lock(filename):
                    known = self._look_up(filename) or hf_hub_download(
                        self.name, filename, **self.hub_options
                    )
            return Path(known) if isinstance(known, str) else None
        except errors.EntryNotFoundError:
            return None
        except errors.HFValidationError:
            raise self._refuse(f"is no folder (looked from {Path.cwd()}) and is no Hub id.") from None
        except errors.RevisionNotFoundError:
            raise self._refuse(f"has no model_revision={self.revision!r} on the Hub.") from None
        except errors.HfHubHTTPError as error:
            raise self._refuse(
                f"is no local folder, and the Hub answered {error.response.status_code} for its {filename}. "
                "Check the spelling; a gated or private model needs hf_hub_token."
            ) from None

    def _look_up(self, filename: str) -> object:
        """A path, None, or a mark that the Hub has no such file."""
        return try_to_load_from_cache(self.name, filename, self._cache, self.revision)

    @contextmanager
    def _lock(self, filename: str) -> Iterator[None]:
        digest = hashlib.sha256(f"{self.name}/{self.revision}/{filename}".encode()).hexdigest()
        with ExitStack() as stack:
            with suppress(OSError):  # a cache that cannot be written
                (folder := self._cache / ".locks" / "fsdp-factory").mkdir(parents=True, exist_ok=True)
                stack.enter_context(WeakFileLock(folder / f"{digest}.lock"))
            yield

    @property
    def _cache(self) -> Path:
        return Path(self._args.cache_dir or constants.HF_HUB_CACHE).expanduser()

    def _refuse(self, reason: str) -> PlanError:
        return PlanError(f"model_name_or_path={self._args.model_name_or_path!r} {reason}")


def _why_no_config(folder: Path) -> str:
    if (folder / "checkpoint.json").is_file():
        return (
            "is a checkpoint of a run. Create the model as that run did and call "
            "engine.load_checkpoint, or turn it into a model with `fsdp-factory export`."
        )
    if (folder / ADAPTER.config).is_file():
        return "holds an adapter. Name its base model, and this folder as peft_config."
    return "holds no config.json. Name a folder that `save_pretrained` wrote whole."
