import pytest

from fsdp_factory.runtime.workers.pool import WorkerPool


@pytest.fixture(scope="package")
def pool():
    with WorkerPool(2, timeout=240) as pool:
        yield pool
