"""Writes docs/api.md from the public names' signatures and docstrings: `python -m tools.api`."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import fsdp_factory

PAGE = Path(__file__).parents[1] / "docs/api.md"
_HEAD = """# API

`python -m tools.api` writes this page. Import these names from `fsdp_factory`, and the trainers from
`fsdp_factory.integrations`. [Arguments and plans](arguments.md) has the fields of {}."""


def page() -> str:
    from fsdp_factory import integrations

    values = {name: getattr(own, name) for own in (fsdp_factory, integrations) for name in own.__all__}
    tabled = [
        n for n, v in values.items() if n.endswith(("Arguments", "Config")) and issubclass(v, BaseModel)
    ]
    entries = ("\n\n".join(_entry(name, value)) for name, value in values.items() if name not in tabled)
    return "\n\n".join([_HEAD.format(", ".join(f"`{name}`" for name in tabled)), *entries]) + "\n"


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"## {name}"
    if not inspect.isclass(value):
        yield from _function(name, _tree(value))
        return
    yield from filter(None, [_text(ast.get_docstring(_tree(value)))])
    is_trainer = name.startswith("ParallelTrainer")  # its other methods only override the Trainer's
    for cls in (own for own in reversed(value.__mro__) if own.__module__.startswith("fsdp_factory")):
        body = _tree(cls).body
        for node, following in zip(body, [*body[1:], None], strict=True):
            if isinstance(node, ast.FunctionDef) and node.name == "__init__":
                yield from _function(name, node)
            elif is_trainer or (issubclass(cls, BaseModel) and cls is not value):
                continue
            elif isinstance(node, ast.FunctionDef) and node.name[0] != "_" and not _has(node, "overload"):
                yield from _function(f"{name}.{node.name}", node)
            elif isinstance(node, ast.AnnAssign) and (field := ast.unparse(node.target))[0] != "_":
                text = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
                yield (
                    f"- `{field}: {ast.unparse(node.annotation)}`. {' '.join(text.split())}".rstrip(". ")
                    + "."
                )


def _function(name: str, node: Any) -> Iterator[str]:
    arguments = re.sub(r"^(self|cls)(, /)?(, )?", "", ast.unparse(node.args))
    returns = f" -> {ast.unparse(node.returns)}" * (node.name != "__init__")
    yield f"**`{name}{f'({arguments})' * (not _has(node, 'property'))}{returns}`**"
    yield from filter(None, [_text(ast.get_docstring(node))])


def _tree(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def _has(node: ast.FunctionDef, decorator: str) -> bool:
    return decorator in map(ast.unparse, node.decorator_list)


def _text(docstring: str | None) -> str:
    """The entries of `Args:` and `Raises:` become a list."""
    return re.sub(r"\n    (\w+):", r"\n\n- `\1`:", docstring or "").replace("\n        ", "\n  ")


if __name__ == "__main__":
    PAGE.write_text(page())
