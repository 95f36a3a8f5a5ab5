import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid

import pytest
import torch

from fsdp_factory import OpBuilder, PlanError
from fsdp_factory.ops.builder import build
from ..support.launch import ROOT, launch

EXAMPLE, ANSWER = ROOT / "examples/first_fit/first_fit.py", "rows [0, 1, 0, 2, 3, 1]"
MODULE = """#include <Python.h>
#include "answer.h"
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "NAME", ANSWER, -1};
PyMODINIT_FUNC PyInit_NAME() { return PyModule_Create(&definition); }
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(folder := tmp_path / "a cache; with $odd name"))
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    return folder


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Has a line for each run of the compiler, with its process id."""
    (compiler := tmp_path / "c++").write_text('#!/bin/sh\necho "$$ $*" >> "$0.log"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    return tmp_path / "c++.log"


@pytest.fixture
def builder(tmp_path, cache):
    """Of a Python module that compiles at once, and whose docstring comes from a header."""

    class Builder(OpBuilder):
        def sources(self):
            return [tmp_path / "module.cpp"]

    (tmp_path / "module.cpp").write_text(MODULE.replace("NAME", name := f"op_{uuid.uuid4().hex}"))
    (tmp_path / "answer.h").write_text('#define ANSWER "first"')
    return Builder(name)


@pytest.mark.slow
def test_four_ranks_build_once_and_the_cache_needs_no_compiler(cache, commands):
    run = launch(EXAMPLE, ranks=4)
    assert run.stdout.count(ANSWER) == 4, run.stderr
    (command,) = commands.read_text().splitlines()
    assert all(
        flag in command for flag in ("-fstack-protector-strong", "-D_FORTIFY_SOURCE=2", "-z,relro,-z,now")
    )
    assert ANSWER in launch(EXAMPLE, CXX="no-such-compiler").stdout


@pytest.mark.slow
def test_a_killed_build_recovers_beside_its_orphaned_compiler(cache, commands):
    with subprocess.Popen([sys.executable, EXAMPLE], start_new_session=True) as victim:
        while not commands.exists():
            assert victim.poll() is None
            time.sleep(0.05)
        victim.kill()
    try:
        (folder,) = cache.glob("*/first_fit-*")
        assert list(folder.glob("building-on-*"))
        assert not (folder / "first_fit.so").exists()
        (folder / "building-on-another-host@1").mkdir()
        assert ANSWER in launch(EXAMPLE).stdout
        assert [path.name for path in folder.glob("building-on-*")] == ["building-on-another-host@1"]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(victim.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_changed_header_is_built_again_but_not_loaded_twice(builder, tmp_path):
    module, library = builder.load(), build(builder._recipe(), False)
    assert (module.__doc__, builder.load()) == ("first", module)
    (tmp_path / "answer.h").write_text('#define ANSWER "second"')
    assert b"second" in build(builder._recipe(), False).read_bytes()
    assert b"first" in library.read_bytes()
    with pytest.raises(PlanError, match="Restart"):
        builder.load()


def test_what_is_missing_is_named(builder, cache, tmp_path, monkeypatch):
    def refusal(kind=PlanError):
        with pytest.raises(kind) as caught:
            builder.load()
        assert not list(cache.glob("*/*/*.so")) + list(cache.glob("*/*/building-on-*"))
        return str(caught.value)

    (tmp_path / "answer.h").write_text("#error no answer yet")
    assert "no answer yet" in refusal(RuntimeError)
    (tmp_path / "answer.h").write_text("#include <acl/acl.h>")
    assert "needs CANN" in refusal()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler was not found" in refusal()
    builder.requires_cann = True
    assert "ASCEND_HOME_PATH is not set" in refusal()
    (tmp_path / "module.cpp").unlink()
    assert "module.cpp" in refusal()


def test_schemas(builder):
    name = builder.name
    for _ in range(2):
        builder.register_op_proto(
            [f"{name}(Tensor x) -> Tensor", f"{name}.twice(Tensor x, Tensor y) -> Tensor"]
        )
    assert sorted(getattr(torch.ops.fsdp_factory, name).overloads()) == ["default", "twice"]
    for schema, words in (
        (f"{name}(int x) -> int", "already defined"),
        ("x ->", "no op schema"),
        ("a::b() -> ()", "namespace"),
    ):
        with pytest.raises(PlanError, match=words):
            builder.register_op_proto(schema)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["-I{}"], ["-isystem", "{}"]])
def test_headers_that_flags_point_to_count_as_sources(builder, tmp_path, flags):
    (folder := tmp_path / "elsewhere").mkdir()
    (tmp_path / "answer.h").rename(folder / "answer.h")
    builder.cxx_args = lambda: [flag.format(folder) for flag in flags]
    first = build(builder._recipe(), verbose=False)
    (folder / "answer.h").write_text('#define ANSWER "second"')
    assert b"second" in build(builder._recipe(), verbose=False).read_bytes() != first.read_bytes()
