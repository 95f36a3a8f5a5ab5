import functools
import os
import runpy
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # beside busy ranks, more threads only wait for one another
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built
STARTUP = Path(__file__).parent / "support/startup"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
runpy.run_path(STARTUP / "sitecustomize.py")
pytest.register_assert_rewrite("tests.support")

from .support import selection, tiny_models, zoo  # noqa: E402
from .support.ranks import Ranks  # noqa: E402
from .support.releases import HAS_TRAINERS  # noqa: E402

IDLE_BYTES = 4 * 2**30

collect_ignore = (
    []
    if HAS_TRAINERS
    else [
        "test_public_api.py",
        "train",
        "test_trainers.py",
        "test_trl.py",
        "test_trl_models.py",
        "compat/test_trainer_names.py",
    ]
)


def pytest_addoption(parser):
    parser.addoption(
        "--device", choices=["cpu", "cuda", "npu"], default="cpu", help="of the ranks; npu is the stand-in"
    )
    parser.addoption("--quick", action="store_true", help="the quick tier, of named paths too")
    parser.addoption("--slow", action="store_true", help="the slow tier; with --quick, both")
    parser.addoption("--all", action="store_true", help="every test")


def pytest_collection_modifyitems(config, items):
    wanted = [tier for tier in ("quick", "slow") if config.getoption(tier)]
    if wanted or not (config.getoption("all") or config.args_source is pytest.Config.ArgsSource.ARGS):
        tiers, wanted = selection.tiers(items), wanted or ["quick"]
        config.hook.pytest_deselected(items=[item for item in items if tiers[item] not in wanted])
        items[:] = [item for item in items if tiers[item] in wanted]


@pytest.fixture(scope="session")
def _pools():
    yield (pools := {})
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="session")
def ranks(request, _pools):
    """`ranks(n)` is the pool of n ranks."""
    usual = request.config.getoption("device")
    return lambda size, device=usual: _pools.setdefault((size, device), Ranks(size, device))


@pytest.fixture(scope="module", autouse=True)
def _room(_pools):
    """Ranks keep what they imported and compiled, which two workers' pools would fill the machine with."""
    held = {pool: pool.memory() for pool in _pools.values()}
    while sum(held.values()) > IDLE_BYTES:
        (largest := max(held, key=held.get)).close()
        del held[largest]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family)` is a folder with a tiny model. Copy it before changing it."""

    @functools.cache
    def saved(family, **changes):
        folder = tmp_path_factory.mktemp(family)
        zoo.build(family, **changes).save_pretrained(folder)
        return folder

    return saved


@pytest.fixture(scope="session")
def _tiny_models(tmp_path_factory):
    tiny_models.save_all(folder := tmp_path_factory.mktemp("tiny_models"))
    return folder


@pytest.fixture
def workplace(request, tmp_path):
    """A folder to run examples in. There the Hub's names mean tiny models, unless `--all` is given."""
    if not request.config.getoption("all"):
        for owner in request.getfixturevalue("_tiny_models").iterdir():
            (tmp_path / owner.name).symlink_to(owner)
    return tmp_path


@pytest.fixture
def learning(request):
    """The share of its loss that may be left to a real model in `workplace`. A tiny one's need only fall."""
    return lambda share: share if request.config.getoption("all") else 1
