import pytest

from fsdp_factory.runtime.workers.pool import Crew


@pytest.fixture(scope="package")
def crew():
    with Crew(2, timeout=240) as crew:
        yield crew
