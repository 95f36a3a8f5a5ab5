"""The manual against the code. `./dev docs` builds it as a site."""

import ast
import contextlib
import functools
import re
from unittest import mock

import pytest
import torch

from fsdp_factory._base.chain import ORDER
from fsdp_factory.engine.build import PASSES
from tools import api, reference
from .support.kernel import Kernel
from .support.launch import ROOT
from .support.ranks import Ranks
from .support.releases import needs_trainers

README = ROOT / "README.md"
PAGES = {page: page.read_text() for page in (README, *sorted(ROOT.glob("docs/*.md")))}
BLOCKS = {page.name: re.findall(r"```i?python\n(.*?)```", text, re.DOTALL) for page, text in PAGES.items()}
START_THEIR_OWN_RANKS = ("notebooks.md", "verify.md")
USE_TRAINERS = [name for name, blocks in BLOCKS.items() if "Trainer" in "".join(blocks)]


def _execute(code, folder, backend="inductor"):
    compile_with = functools.partial(torch.compile, backend=backend)
    with contextlib.chdir(folder), mock.patch.object(torch, "compile", compile_with):
        exec(code, {"__name__": __name__})


@pytest.mark.real
@pytest.mark.slow
def test_the_readme_runs_on_its_real_model(tmp_path):
    with contextlib.closing(Ranks(2)) as pool:
        pool.run(_execute, "\n".join(BLOCKS[README.name]), tmp_path)


@pytest.mark.real
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            name, marks=[needs_trainers] * (name in USE_TRAINERS) + [pytest.mark.slow] * (name != README.name)
        )
        for name, blocks in BLOCKS.items()
        if blocks
    ],
)
def test_examples_run(page, workplace, request):
    backend = "inductor" if request.config.getoption("all") else "aot_eager"  # test_compile.py generates code
    if page in START_THEIR_OWN_RANKS:
        with Kernel(workplace) as kernel:
            for block in BLOCKS[page]:
                kernel.run(block)
    else:
        with contextlib.closing(Ranks(2)) as pool:
            pool.run(_execute, "\n".join(BLOCKS[page]), workplace, backend)


def test_the_reference_is_up_to_date():
    page = PAGES[reference.PAGE]
    assert page == reference.up_to_date(page), "run `python -m tools.reference`"


@needs_trainers
def test_the_api_reference_is_up_to_date():
    assert PAGES[api.PAGE] == api.page(), "run `python -m tools.api`"


def _prose(page):
    return re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)


def _links(page):
    """Those within the repository, each as a file and an anchor."""
    for file, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", _prose(page)):
        yield (page.parent / file).resolve() if file else page, anchor


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", _prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_work_in_the_repository():
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in _links(page)
        if not file.exists() or (anchor and anchor not in _anchors(file))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    assert not PAGES.keys() - {README, *(file for file, _ in _links(README))}


def test_the_files_that_pages_name_exist():
    path = r"(?<![\w/.-])(?:\.ci|benchmarks|docs|examples|fsdp_factory|sweep|tests|tools)/[\w/.-]*\w"
    missing = [
        f"{page.name}: {name}"
        for page, text in PAGES.items()
        for name in re.findall(path, text)
        if not (ROOT / name).exists()
    ]
    assert not missing


@pytest.mark.parametrize("name", ["architecture.md", "forward.md"])
def test_the_architecture_names_real_files_and_every_pass(name):
    text, sources = PAGES[ROOT / "docs" / name], list(map(str, ROOT.glob("fsdp_factory/**/*.*")))
    files = [file for file in re.findall(r"`([\w/]+\.(?:py|toml))`", text) if not file.startswith("tests/")]
    assert [file for file in files if not any(source.endswith(f"/{file}") for source in sources)] == []
    names = [each.name for each in PASSES] if name == "architecture.md" else ORDER
    assert [own for own in names if f"`{own}`" not in text and not own.startswith("dry_run")] == []


def _texts(file):
    """The strings of a module. What an f-string fills in is left out."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value for part in node.values if isinstance(part, ast.Constant))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_troubleshooting_quotes_real_messages():
    texts = "\n".join(text for file in ROOT.glob("fsdp_factory/**/*.py") for text in _texts(file))
    quotes = re.findall(r'^\| "(.*?)" \|', PAGES[ROOT / "docs/troubleshooting.md"], re.MULTILINE)
    patterns = {quote: ".*".join(re.escape(part.strip()) for part in quote.split("…")) for quote in quotes}
    assert quotes
    assert not [quote for quote, pattern in patterns.items() if not re.search(pattern, texts)]
