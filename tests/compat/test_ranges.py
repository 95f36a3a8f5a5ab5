import sys
import tomllib
from types import SimpleNamespace

import pytest
import transformers
from packaging.requirements import Requirement

from fsdp_factory._base.compat import names
from ..support.launch import ROOT
from ..support.parity import create
from ..support.releases import HAS_TRAINERS

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def _allowed(requirements):
    return {found.name.replace("-", "_"): found.specifier for found in map(Requirement, requirements)}


@pytest.mark.parametrize("package", names.TESTED)
def test_pip_allows_the_tested_releases_and_all_later_ones_of_that_major(package):
    extras = (text for extra in PROJECT["optional-dependencies"].values() for text in extra)
    allowed = _allowed([*extras, *PROJECT["dependencies"]])[package]
    major, minor = names.TESTED[package][0]
    assert [f"{major}.{n}" in allowed for n in (minor - 1, minor, 999)] == [False, True, True]


def test_the_trainer_extra_asks_for_its_transformers():
    allowed, (major, minor) = _allowed(PROJECT["optional-dependencies"]["trainer"]), names.TRAINERS_FROM
    assert [f"{major}.{n}" in allowed["transformers"] for n in (minor - 1, minor)] == [False, True]


@pytest.mark.parametrize(("version", "warnings"), [("2.10.0.post4", 0), ("2.13.9+cpu", 0), ("2.99.0rc1", 1)])
def test_an_untested_release_draws_one_warning(monkeypatch, caplog, version, warnings):
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(__version__=version))
    for _ in range(2):
        names.warn_of_untested_releases()
    assert sum("fsdp-factory verify" in text and version in text for text in caplog.messages) == warnings


def _build_a_trainer(path, out):
    transformers.Trainer(create(path), transformers.TrainingArguments(str(out), use_cpu=True))


@pytest.mark.skipif(HAS_TRAINERS, reason="needs a transformers that is too old for trainers")
def test_a_trainer_that_would_wrap_the_shards_in_ddp_is_refused(ranks, checkpoint, tmp_path):
    for message in ranks(2).refusals(names.MovedName, _build_a_trainer, checkpoint("llama"), tmp_path):
        assert "Install 'transformers>=5.27" in message
