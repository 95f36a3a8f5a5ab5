"""The releases of other packages that the tests have run on."""

import re
import sys

from .. import log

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
