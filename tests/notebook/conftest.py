import pytest

from fsdp_factory import Ranks

PRELUDE = """
import os, signal, time, torch, torch.distributed as dist
from fsdp_factory import ParallelEngine
from tests.support import parity
rank = dist.get_rank()
"""


@pytest.fixture(scope="package")
def started():
    with Ranks(2, "cpu") as ranks:
        yield ranks


@pytest.fixture
def two(started):
    """Two ranks with empty variables. They are restarted only if a test has spoilt them."""
    if started.status().problem:
        started.restart()
    started.run(f"%reset -f\n{PRELUDE}")
    return started
