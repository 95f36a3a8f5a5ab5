import fnmatch

import pytest
from hypothesis import given, settings, strategies as st

from fsdp_factory import PlanError
from fsdp_factory.config.patterns import ModulePattern

NAMES = ["h", "h.1", "h.2", "h.11", "h.1.gate", "h.1.gate_proj", "hx1"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("h.{*}", ["h.1", "h.2", "h.11"]),
        ("h.{2-11}", ["h.2", "h.11"]),
        ("*.{1-1}", ["h.1"]),
        ("*{1-1}", ["h.1", "hx1"]),
        ("h.1*", ["h.1", "h.11", "h.1.gate", "h.1.gate_proj"]),
        ("*gate", ["h.1.gate"]),
        ("h?1", ["h.1", "hx1"]),
        ("h.[12]", []),
    ],
)
def test_selection(pattern, expected):
    assert ModulePattern(pattern).select(NAMES) == expected


@pytest.mark.parametrize("pattern", ["", "h.{", "h.}", "h.{}", "h.{1}", "h.{a-b}", "h.{2-1}", "h.{{*}}"])
def test_malformed_patterns_are_refused(pattern):
    with pytest.raises(PlanError):
        ModulePattern(pattern)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("ab.*?", min_size=1, max_size=6), st.text("ab.", max_size=6))
def test_wildcards_agree_with_fnmatch(pattern, name):
    assert ModulePattern(pattern).matches(name) == fnmatch.fnmatchcase(name, pattern)
