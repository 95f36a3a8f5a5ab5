"""Changes that last for one `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def overridden(target: object, name: str, value: object) -> Iterator[None]:
    """Shadows an attribute in the object's own dict, then restores exactly what was there."""
    own = vars(target)
    previous = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(previous)
