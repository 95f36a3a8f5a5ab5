"""Names for the phases of a step, which any torch profiler shows beside FSDP's own."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.profiler import record_function


@contextmanager
def phase(name: str) -> Iterator[None]:
    with record_function(f"fsdp_factory::{name}"):
        yield
