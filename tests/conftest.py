import functools
import os

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built
pytest.register_assert_rewrite("tests.support")

from .support import selection, zoo  # noqa: E402
from .support.ranks import Ranks  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--device", choices=["cpu", "cuda", "npu"], default="cpu", help="of the ranks; npu is the stand-in"
    )
    parser.addoption("--quick", action="store_true", help="the quick tier, of named paths too")
    parser.addoption("--slow", action="store_true", help="the slow tier in place of the quick one")
    parser.addoption("--all", action="store_true", help="every test")


def pytest_collection_modifyitems(config, items):
    names_paths = config.args_source is pytest.Config.ArgsSource.ARGS
    if config.getoption("quick") or config.getoption("slow") or not (config.getoption("all") or names_paths):
        tiers, wanted = selection.tiers(items), "slow" if config.getoption("slow") else "quick"
        config.hook.pytest_deselected(items=[item for item in items if tiers[item] != wanted])
        items[:] = [item for item in items if tiers[item] == wanted]


@pytest.fixture(scope="session")
def ranks(request):
    """`ranks(n)` is the pool of n ranks."""
    pools, usual = {}, request.config.getoption("device")
    yield lambda size, device=usual: pools.setdefault((size, device), Ranks(size, device))
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family)` is a folder with a tiny model. Copy it before changing it."""

    @functools.cache
    def saved(family, **changes):
        folder = tmp_path_factory.mktemp(family)
        zoo.build(family, **changes).save_pretrained(folder)
        return folder

    return saved
