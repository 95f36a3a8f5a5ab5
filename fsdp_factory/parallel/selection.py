"""Turning a user's patterns into modules."""

from collections.abc import Collection

from torch import nn

from fsdp_factory._base.errors import Problems, abridge, did_you_mean
from fsdp_factory.config.patterns import ModulePattern, generalize
from fsdp_factory.models.structure import is_callable


def select(model: nn.Module, pattern: str) -> list[str]:
    return ModulePattern(pattern).select(name for name, _ in model.named_modules() if name)


def select_callable(model: nn.Module, field: str, pattern: str, problems: Problems) -> list[str]:
    """The modules with a forward of their own that a pattern names. Naming none is a problem."""
    names = select(model, pattern)
    found = [name for name in names if is_callable(model.get_submodule(name))]
    if not names:
        problems.append(f"{field}: {no_match(model, pattern)}")
    elif not found:
        problems.append(
            f"{field}: {pattern!r} matches only {abridge(names)}, which is never called. "
            f"Name its members, as in {names[0] + '.{*}'!r}."
        )
    return found


def as_patterns(model: nn.Module, names: Collection[str]) -> tuple[str, ...]:
    """Patterns that select just these modules: with `{*}` where that fits, else by name."""
    patterns: list[str] = []
    for pattern in generalize(names):
        members = ModulePattern(pattern).select(names)
        patterns += [pattern] if len(select(model, pattern)) == len(members) else members
    return tuple(patterns)


def no_match(model: nn.Module, pattern: str) -> str:
    known = generalize(name for name, _ in model.named_modules() if name)
    return (
        f"the pattern {pattern!r} matches no module of {type(model).__name__}. {did_you_mean(pattern, known)}"
    )
