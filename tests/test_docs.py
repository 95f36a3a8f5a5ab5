import contextlib
import re

import pytest

from fsdp_factory import ModelArguments, OptimizationArguments, ParallelArguments

from .support.kernel import Kernel
from .support.launch import ROOT
from .support.ranks import Ranks

PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
BLOCKS = {name: re.findall(r"```i?python\n(.*?)```", text, re.DOTALL) for name, text in PAGES.items()}
START_THEIR_OWN_RANKS = ("notebooks.md", "verify.md")


def _execute(code, folder):
    with contextlib.chdir(folder):
        exec(code, {"__name__": __name__})


@pytest.mark.real
@pytest.mark.parametrize("page", sorted(name for name, blocks in BLOCKS.items() if blocks))
def test_examples_run(page, tmp_path):
    if page in START_THEIR_OWN_RANKS:
        with Kernel() as kernel:
            for block in BLOCKS[page]:
                kernel.run(block)
    else:
        with contextlib.closing(Ranks(2)) as pool:
            pool.run(_execute, "\n".join(BLOCKS[page]), tmp_path)


@pytest.mark.parametrize("cls", [ModelArguments, ParallelArguments, OptimizationArguments])
def test_the_reference_matches_the_fields(cls):
    for name, field in cls.model_fields.items():
        default = "required" if field.is_required() else f"`{field.get_default(call_default_factory=True)!r}`"
        assert f"| `{name}` | {default} | {field.description} |" in PAGES["arguments.md"]
