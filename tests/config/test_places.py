"""Every refusal says where: the file and the line, or the override."""

import os
import re

import pytest

from fsdp_factory import PlanError, load_arguments
from .test_files import written

MODEL = ["--model.model_name_or_path", "m"]
FAULTY = {
    "run.yaml": """# tp_size: 0
parallel:
  tp_size: 0
  fsdp_sise: 2
  fsdp_modules: [a,
    'b.{']
  cp_size: 1
  cp_size: 2
  seed: 1
training:
  fix_router: true
modle: {}
""",
    "run.json": r"""{"data": ["{\"tp_size\": [", {"tp_size": 1}],
"parallel": {
  "tp_size": 0,
  "fsdp_sise": 2,
  "fsdp_modules": ["a",
    "b.{"],
  "cp_size": 1,
  "cp_si\u007ae": 2,
  "seed": 1},
"training": {
  "fix_router": true},
"modle": {}}
""",
    "run.toml": """data.note = "[parallel] # tp_size = 1" # [x
[parallel]
tp_size = 0
"fsdp_sise" = 2
recompute_modules = '''a'''
fsdp_modules = ["a", "b.{"]
cp_size = 1
'cp_size' = 2
seed = 1
[training]
fix_router = true
[modle]
""",
}
EXPECTED = {
    3: "tp_size=0",
    4: "Did you mean 'fsdp_size'",
    6: "rising range",
    8: "'cp_size' is given twice, first on line 7",
    9: "belongs in the model",
    11: "fix_router=True is not supported",
    12: "no section 'modle'",
}


def problems_of(path, overrides=MODEL):
    with pytest.raises(PlanError) as caught:
        load_arguments(path, overrides)
    return caught.value.problems


@pytest.mark.parametrize("name", FAULTY)
def test_all_problems_come_at_once_each_with_its_line(tmp_path, name):
    problems = problems_of(path := written(tmp_path, name, FAULTY[name]))
    found = {int(re.match(rf"{re.escape(str(path))}, line (\d+): ", text)[1]): text for text in problems}
    assert (len(problems), found.keys()) == (len(EXPECTED), EXPECTED.keys())
    for line, words in EXPECTED.items():
        assert words in found[line]


def test_a_value_from_an_override_names_the_override(tmp_path):
    path = written(tmp_path, "run.yaml", "parallel:\n  tp_size: 0\n  cp_size: 0\n")
    flags = ["--parallel.tp_size", "x", "--paralel.a", "1", "--ep_size", "2", "--training.fix_router"]
    problems = problems_of(path, [*MODEL, *flags])
    assert sorted(problem.split(": ")[0].split(" lacks")[0] for problem in problems) == [
        f"{path}, line 3",
        "the override --ep_size",
        "the override --paralel.a",
        "the override --parallel.tp_size",
        "the override --training.fix_router",
    ]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.yaml", "model:\n\tseed: 1", "line 2: .*not tabs"),
        ("a.yaml", "```yaml\nmodel: {}\n```", "line 1: .*Markdown fence"),
        ("a.yaml", "model:\xa0\n  seed: 1", "line 2: .*no-break space"),
        ("a.yaml", "model: {}\n---\nparallel: {}", "line 3: a second document"),
        ("a.yaml", "model:\n  seed: 010", "line 2: .*leading zero"),
        ("a.yaml", "model:\n  config_overrides: {a: 09}", "line 2: .*leading zero"),
        ("a.yaml", "parallel:\n  timeout: 1:30", "line 2: .*colon"),
        ("a.yaml", "parallel:\n  timeout: .nan", "line 2: timeout=nan"),
        ("a.yaml", "model:\n  seed: !!python/name:os.getpid", "line 2: tags"),
        ("a.yaml", "model:\n  seed: !!bool maybe", "line 2: this is no bool"),
        ("a.yaml", "model:\n  seed: \0", "line 2: .*no character"),
        ("a.yaml", "data:\n  1: a\n  0x1: b", "line 3: '1' is given twice"),
        ("a.yaml", "data:\n  <<: {a: 1,\n    a: 2}", "line 3: 'a' is given twice"),
        ("a.json", '{"model": {\n"seed": 1,}}', "line 2: .*no comma after the last"),
        ("a.json", '{"model": {"config_overrides":\n{"a": NaN}}}', "line 2: 'a' is NaN"),
        ("a.toml", "[model]\nseed = 1\n[model]\nseed = 2", "line 3: 'model' is given twice, first on line 1"),
        ("a.toml", "\nmodel = {seed = 1, seed = 2}", "line 2: Duplicate inline table key 'seed'"),
        ("a.toml", "[[data.sets]]\na = 1\n[[data.sets]]\na = 1\na = 2", "line 5: a key is given twice"),
        ("a.toml", "[model]\npack = True", "line 2: .*lower case"),
        ("a.toml", '[data]\na = """\n[model]\n"""\nb = [\n1]\n[model]\nseed = -1', "line 8: seed=-1"),
        ("a.toml", "[model.config_overrides]\na = 2024-01-02", "line 2: 'a' is a date"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, name, text, words):
    (problem,) = problems_of(written(tmp_path, name, text))
    assert re.search(f"{name}, {words}", problem)


def test_what_is_no_text_file_is_named(tmp_path):
    os.mkfifo(tmp_path / "pipe.yaml")
    (tmp_path / "folder.yaml").mkdir()
    (tmp_path / "latin.yaml").write_bytes("model:\n  task: é".encode("latin-1"))
    (tmp_path / "empty.json").touch()
    causes = {
        "pipe.yaml": "not a regular file",
        "folder.yaml": "not a regular file",
        "latin.yaml": "line 2: this is not utf-8",
        "empty.json": "is empty",
    }
    for name, words in causes.items():
        assert words in problems_of(tmp_path / name, [])[0]
