"""Intercepting the calls of nodes, and what such a call leaves behind."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from fsdp_factory._base.chain import Forward
from fsdp_factory._base.compat.hf_models import recorded_outputs
from fsdp_factory._base.compat.torch_autograd import call_of, called_as
from fsdp_factory._base.compat.torch_internals import leaves_in
from ..context.mixers import Arguments, arguments_of
from ..forward_context import current_context

Node = tuple[str, int]
"""A module's name, and the number of its earlier calls."""
Place = tuple[Any, ...]
"""Of a tensor in a node's result."""
Writes = dict[Any, dict[Any, Any]]


@contextmanager
def intercepted(
    modules: Mapping[str, nn.Module], answer: Callable[[Node, Forward, Arguments], Any]
) -> Iterator[None]:
    """`answer` takes each outermost call of the modules, before any hook of theirs or of FSDP's."""
    counts, running = Counter[str](), list[str]()

    def on_call(name: str, call: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if running:
            return call(*args, **kwargs)
        running.append(name)
        counts[name] += 1
        try:
            node = (name, counts[name] - 1)
            return answer(node, functools.partial(call, *args, **kwargs), arguments_of(args, kwargs))
        finally:
            running.clear()

    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(called_as(module, functools.partial(on_call, name, call_of(module))))
        yield


def result_of(call: Forward, arguments: Arguments) -> tuple[Any, Writes]:
    """What a node returns, and what it writes into the mappings and lists that it can reach."""
    containers = _containers(arguments)
    before = {key: _entries(own) for key, own in containers.items()}
    output, writes = call(), Writes()
    for key, container in containers.items():
        old = before[key]
        if new := {at: own for at, own in _entries(container).items() if at not in old or old[at] is not own}:
            writes[key] = new
    return output, writes


def repeat_writes(writes: Writes, arguments: Arguments) -> None:
    containers = _containers(arguments) if writes else {}
    for key, entries in writes.items():
        for at, value in entries.items():
            set_entry(containers[key], at, value)


def set_entry(container: Any, at: Any, value: object) -> None:
    if isinstance(container, list) and at == len(container):
        container.append(value)
    else:
        container[at] = value


def objects_in(arguments: Arguments) -> list[object]:
    """Those that a node may hand on, such as a cache, and that each stage has its own of."""
    return [own for own in leaves_in(arguments) if hasattr(own, "__dict__") and not isinstance(own, Tensor)]


def places_in(value: object, place: Place = ()) -> Iterator[tuple[Tensor, Place]]:
    if isinstance(value, Tensor):
        yield value, place
    elif isinstance(value, Mapping | list | tuple):
        for at, own in _entries(value).items():
            yield from places_in(own, (*place, at))


def _containers(arguments: Arguments) -> dict[Any, Any]:
    """Among its arguments, in transformers' recorder of outputs, and in our context."""
    found = {"argument": arguments, "recorded": recorded_outputs(), "context": current_context().notes}
    return {
        (kind, key): own
        for kind, table in found.items()
        for key, own in table.items()
        if isinstance(own, MutableMapping | list)
    }


def _entries(container: Any) -> dict[Any, Any]:
    return dict(container.items() if isinstance(container, Mapping) else enumerate(container))
