"""What the package's source must keep to, beyond ruff, mypy and the import layers."""

import ast
from collections import Counter

from .support.launch import ROOT

NODES = [
    (file.name, node)
    for file in (ROOT / "fsdp_factory").rglob("*.py")
    for node in ast.walk(ast.parse(file.read_text()))
]


def test_no_two_classes_share_a_name():
    names = Counter(node.name.lstrip("_") for _, node in NODES if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_all_reduce_names_its_group():
    calls = [(f, n) for f, n in NODES if isinstance(n, ast.Call) and ast.unparse(n.func) == "dist.all_reduce"]
    assert calls
    assert [(file, n.lineno) for file, n in calls if "group" not in {word.arg for word in n.keywords}] == []
