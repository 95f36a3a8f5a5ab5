"""The tested releases of other packages, and one early, clear error when a private name has moved."""

import functools
import inspect
import re
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module, resources
from operator import attrgetter
from types import ModuleType

from .. import log
from ..errors import abridge

TESTED = {
    "torch": ((2, 10), (2, 16)),
    "torch_npu": ((2, 10), (2, 13)),
    "transformers": ((5, 17), (5, 27)),
    "accelerate": ((1, 16), (1, 16)),
    "peft": ((0, 22), (0, 22)),
    "torchao": ((0, 18), (0, 18)),
    "trl": ((1, 20), (1, 20)),
}
"""The oldest and the newest, each with all its patch releases."""
TRAINERS_FROM = (5, 27)
"""The oldest transformers for trainers."""


def known_range(package: str, oldest: tuple[int, int] | None = None) -> str:
    """As pip takes it."""
    (major, minor), (last_major, last_minor) = oldest or TESTED[package][0], TESTED[package][1]
    return f"{package}>={major}.{minor},<{last_major}.{last_minor + 1}"


def warn_of_untested_releases() -> None:
    """Of the packages that this process has imported."""
    for package, (oldest, newest) in TESTED.items():
        version = str(getattr(sys.modules.get(package), "__version__", ""))
        release = tuple(map(int, re.findall(r"[0-9]+", version)[:2]))
        if release and not oldest <= release <= newest:
            log.warning_once(
                f"{package} {version} is not among the releases that were tested ({known_range(package)}). "
                "Before a long run, check your model and layout with `fsdp-factory verify`."
            )


CORE = ("torch", "transformers")
"""The groups of `names.toml` without which nothing works."""
_FEATURES = {
    "attention": "'s context parallelism, packing or use_flash_attn",
    "checkpoints": "'s save_checkpoint or load_checkpoint",
    "compiler": "'s compile",
    "experts": "'s handling of experts",
    "gather": "'s FP8 all-gather",
    "pipeline": "'s pipeline parallelism",
    "planner": "'s planner",
    "torchao": "'s FP8 kernels",
    "trainer": "'s support of trainers",
}


class MovedName(ImportError):
    pass


def require_names(*groups: str) -> None:
    """The groups are those of `names.toml`."""
    modules = {module: names for group in groups for module, names in table()[group].items()}
    if moved := [name for path, names in modules.items() for name in _missing(path, names)]:
        packages = sorted({name.partition(".")[0] for name in moved})
        installed = " and ".join(f"{package} {import_module(package).__version__}" for package in packages)
        ranges = " and ".join(repr(_range_for(groups[0], package)) for package in packages)
        raise MovedName(
            f"fsdp-factory{_FEATURES.get(groups[0], '')} cannot work with {installed}, where it does not "
            f"find {abridge(moved)}. Install {ranges}, or upgrade fsdp-factory."
        )


@contextmanager
def explaining_moved_names() -> Iterator[None]:
    """For a block that imports our modules."""
    try:
        yield
    except MovedName:
        raise
    except (ImportError, AttributeError):
        if "torch" in sys.modules:  # an import of torch that failed cannot be tried again
            with suppress(_Broken):
                require_names(*CORE)
        raise


@functools.cache
def table() -> dict[str, dict[str, list[str]]]:
    return tomllib.loads(resources.files(__package__).joinpath("names.toml").read_text("utf-8"))


class _Broken(ImportError):
    """The package does not import at all, and its own error says more."""


def _missing(path: str, names: list[str]) -> list[str]:
    try:
        module = import_module(path)
    except Exception as error:
        absent = error.name if isinstance(error, ModuleNotFoundError) else None
        if absent and "." in absent and f"{path}.".startswith(f"{absent}."):
            return [path]
        raise _Broken(f"{path} cannot be imported: {error}") from error
    choices = (entry.split(" or ") for entry in names)
    gone = (first for first, *others in choices if not any(_has(module, n) for n in (first, *others)))
    return [f"{path}.{name.removeprefix('.')}" for name in gone]


def _has(module: ModuleType, name: str) -> bool:
    if name.startswith("."):
        return (words := _words_in(module)) is None or name[1:] in words
    try:
        attrgetter(name)(module)
    except AttributeError:
        return False
    return True


@functools.cache
def _words_in(module: ModuleType) -> frozenset[str] | None:
    with suppress(OSError):  # installed without its source
        return frozenset(re.findall(r"\w+", inspect.getsource(module)))
    return None


def _range_for(group: str, package: str) -> str:
    return known_range(package, TRAINERS_FROM if group == "trainer" else None)
