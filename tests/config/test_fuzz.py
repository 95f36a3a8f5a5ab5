"""Whatever they are given, the parsers answer or raise `PlanError`."""

import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import given, settings, strategies as st

from fsdp_factory import PlanError, load_arguments
from fsdp_factory.config.formats import read_document
from fsdp_factory.config.patterns import ModulePattern
from .test_files import FILES, MINDSPEED
from .test_places import FAULTY

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)

NAMES = "model parallel training optimization version config_overrides peft_config tp_size fsdp_modules a"
MARKS = [
    *"[]{}:,.=#'\"\\*?-|>%!\n\t\r\0 ",
    *("&a ", "*a", "<<: ", "- ", ": ", "\n  ", "---\n", "? ", '"""', "'''", "[[", "]]", "\\ud800", "\x85"),
    *("!!int ", "!!float ", "!!set ", "!!map ", "0x", "0b_", "010", "1:30", "1e999", "NaN", "2024-13-45"),
    *("null", "true", "1", "9" * 4400),
]
names = st.sampled_from(NAMES.split())
scraps = st.lists(names | st.sampled_from(MARKS) | st.text(max_size=2), max_size=8).map("".join)
trees = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | scraps,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=8,
)
flags = st.builds(
    lambda start, keys: ".".join([start, *keys]),
    st.sampled_from(["--", "--version", "--model", "--model.config_overrides", "--parallel.tp_size"]),
    st.lists(names | scraps, max_size=2),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@seeded
@given(st.lists(st.sampled_from([*"{}*?-.09a", "{*}", "{0-9}"]) | scraps).map("".join), st.text("a.019"))
def test_patterns(pattern, name):
    with suppress(PlanError):
        assert ModulePattern(pattern).select([name]) in ([], [name])


@seeded
@given(flags, st.lists(flags | scraps | trees.map(json.dumps), max_size=5))
def test_overrides(folder, first, words):
    (folder / "run.toml").write_text(FILES["run.toml"])
    with suppress(PlanError):
        load_arguments(folder / "run.toml", [first, *words])


@seeded
@given(
    st.sampled_from([*FILES.items(), *FAULTY.items(), ("run.yaml", MINDSPEED)]),
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 20), scraps), min_size=1, max_size=3),
)
def test_damaged_files(folder, sample, edits):
    name, text = sample
    for start, length, scrap in edits:
        text = text[:start] + scrap + text[start + length :]
    (folder / name).write_text(text, "utf-8")
    problems = ()
    try:
        load_arguments(folder / name)
    except PlanError as error:
        problems = error.problems
    assert all(problem.startswith(str(folder / name)) for problem in problems)


@seeded
@given(st.dictionaries(names, trees))
def test_any_tree_is_read_back_and_then_taken_or_refused(folder, tree):
    for name, text in (("a.json", json.dumps(tree)), ("a.yaml", yaml.safe_dump(tree, default_style='"'))):
        (folder / name).write_text(text, "utf-8")
        assert read_document(folder / name).values == tree
        with suppress(PlanError):
            load_arguments(folder / name)
