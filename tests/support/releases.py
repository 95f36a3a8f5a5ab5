"""What the installed releases allow. The extra `trainer` asks for a newer transformers than the package."""

from importlib import import_module

import pytest
import transformers
from packaging.version import Version

from fsdp_factory._base.compat.names import TRAINERS_FROM

HAS_TRAINERS = Version(transformers.__version__).release >= TRAINERS_FROM
needs_trainers = pytest.mark.skipif(not HAS_TRAINERS, reason="trainers need a newer transformers")
trainers = import_module(".trainers", __package__) if HAS_TRAINERS else None
