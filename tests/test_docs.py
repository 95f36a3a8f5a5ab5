import contextlib
import re

import pytest

from fsdp_factory import ModelArguments, OptimizationArguments, ParallelArguments

from .support.launch import ROOT
from .support.ranks import Ranks

PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
CODE = {name: "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)) for name, text in PAGES.items()}


def _execute(code, folder):
    with contextlib.chdir(folder):
        exec(code, {"__name__": __name__})


@pytest.mark.real
@pytest.mark.parametrize("page", sorted(name for name, code in CODE.items() if code))
def test_examples_run(page, tmp_path):
    with contextlib.closing(Ranks(1 if page == "verify.md" else 2)) as pool:
        pool.run(_execute, CODE[page], tmp_path)


@pytest.mark.parametrize("cls", [ModelArguments, ParallelArguments, OptimizationArguments])
def test_the_reference_matches_the_fields(cls):
    for name, field in cls.model_fields.items():
        default = "required" if field.is_required() else f"`{field.get_default(call_default_factory=True)!r}`"
        assert f"| `{name}` | {default} | {field.description} |" in PAGES["arguments.md"]
