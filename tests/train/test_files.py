"""Data files as people save them, and in each format."""

import csv
import gzip
import io
import json

import datasets
import pytest

from fsdp_factory import PlanError, read_samples
from fsdp_factory.config import limits
from .support import write_rows

ROWS = [
    {"instruction": "Größe?\u2028", "input": "", "output": 'Two lines,\n\nand "quotes"; 灯台'},
    {"instruction": "Add", "input": "2020-01-01", "output": "007"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", rows=ROWS):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def said(path, **description):
    return [(own.messages, own.tools) for own in read_samples(path, **description)]


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


EXPECTED = [
    (turns(("user", ROWS[0]["instruction"]), ("assistant", ROWS[0]["output"])), None),
    (turns(("user", "Add\n2020-01-01"), ("assistant", "007")), None),
]
FORMS = {
    "a.jsonl": LINES,
    "lines.JSON": f"\n \n{LINES}\n\n",
    "list.json": json.dumps(ROWS, indent=2),
    "list.jsonl": "\n" + json.dumps(ROWS),
    "a.csv": table(),
    "spaced.csv": table("\t").replace("\t", ", "),
    "semicolons.CSV": f"\nsep=;\n{table(';')}\n;;\n",
    "a.tsv": table("\t", [{name.title(): own for name, own in row.items()} for row in ROWS]),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_every_way_to_save_gives_the_same_samples(tmp_path, name, encoding, end):
    (tmp_path / name).write_bytes(content := FORMS[name].replace("\n", end).encode(encoding))
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
    assert said(tmp_path / name) == said(tmp_path / f"{name}.gz") == EXPECTED


def test_tables_folders_and_patterns(tmp_path):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "a[1].parquet")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    (parts := tmp_path / "parts").mkdir()
    for number, row in enumerate(ROWS):
        write_rows(parts / f"{number}.jsonl", [row])
    for path in ("a[1].parquet", "saved", "parts", "parts/*.jsonl"):
        assert said(tmp_path / path) == EXPECTED


def test_sharegpt_and_openai_rows_with_tools_are_alike(tmp_path):
    schema, call = {"name": "tide", "parameters": {}}, {"name": "tide", "arguments": {"day": 3}}
    words = [
        ("human", "When?"),
        ("function_call", json.dumps(call)),
        ("observation", "noon"),
        ("gpt", "At noon."),
    ]
    shared = {
        "conversations": [{"from": a, "value": b} for a, b in words],
        "system": "Hi",
        "tools": json.dumps([schema]),
    }
    messages = turns(
        ("system", "Hi"), ("user", "When?"), ("assistant", ""), ("tool", "noon"), ("assistant", "At noon.")
    )
    messages[2]["tool_calls"], tools = (
        [{"type": "function", "function": call}],
        [{"type": "function", "function": schema}],
    )
    openai = json.loads(json.dumps({"messages": messages, "tools": tools}))
    openai["messages"][1]["content"], openai["messages"][2]["content"] = (
        [{"type": "text", "text": "When?"}],
        None,
    )
    openai["messages"][2]["tool_calls"][0]["function"]["arguments"] = '{"day": 3}'
    assert said(write_rows(tmp_path / "a.jsonl", [shared, openai])) == [(messages, tools)] * 2


def test_columns_and_tags(tmp_path):
    row = {"q": "a", "input": "unlisted", "r": 4, "past": [["b", "c"]], "chat": [{"who": "me", "says": "d"}]}
    path = write_rows(tmp_path / "a.jsonl", [row])
    [(messages, _)] = said(path, columns={"prompt": "q", "response": "r", "history": "past"})
    assert [own["content"] for own in messages] == ["b", "c", "a", "4"]
    tags = {"role_tag": "who", "content_tag": "says", "user_tag": "me"}
    assert said(path, formatting="sharegpt", columns={"messages": "chat"}, tags=tags) == [
        (turns(("user", "d")), None)
    ]


GOOD = b'{"text": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", GOOD + b'\n{"text": \n', "a.jsonl, line 3: not JSON"),
        ("a.jsonl", GOOD + b'{"text": "a"},\n', "line 2: ',' follows the row"),
        ("a.jsonl", GOOD + b'{"text": "a", "text": "b"}', "line 2: 'text' is given twice"),
        ("a.jsonl", GOOD + b'{"text": "caf\xe9"}', "line 2: .* Save the file as UTF-8"),
        ("a.jsonl", GOOD + b'{"text": "\\ud83d"}', "line 2: .* is not valid text"),
        ("a.jsonl", GOOD + b'{"text": true}', "line 2: 'text' must be text"),
        ("a.jsonl", GOOD + b'{"text": ' + b"[" * 10**5, "line 2: it nests deeper"),
        ("a.jsonl", GOOD + b'"a"', "line 2: a row must be an object"),
        (
            "a.jsonl",
            b'{"question": "a", "output": "b"}',
            "no column 'instruction'.* has 'question', 'output'",
        ),
        ("a.jsonl", b'{"prompt": "a", "chosen": "b", "rejected": "c"}', "stage: dpo"),
        ("a.jsonl", b'{"messages": [{"role": "bot", "content": "a"}]}', "line 1: the role 'bot'"),
        ("a.jsonl", b'{"messages": [], "images": ["a.png"]}', "only text"),
        ("a.json", b'[\n{"text": "a"},\n{\n"txt": "b"}]', "a.json, line 3: there is no column"),
        ("a.json", b'[{"text": "a"}, {"txt": "b"}]', "a.json, line 1, row 2"),
        ("a.json", b'[\n{"text": "a"}\n', "cut off"),
        ("a.json", b'{"text": {"0": "a", "1": "b"}}', 'orient="records"'),
        ("a.json", b"[]", "holds no samples"),
        ("a.csv", b'text,id\n"a\nb",1\n\nc,d,2\n', "a.csv, line 5: it has 3 cells"),
        ("a.csv", b'text,id\na,1\n"b,2\n', "a.csv, line 3: unexpected end"),
        ("a.parquet", b"text", "cannot be read as parquet"),
        ("a.jsonl.gz", GOOD, "cannot be read"),
        ("a.xlsx", b"", "must end in one of"),
    ],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PlanError, match=cause):
        read_samples(tmp_path / name)


def test_the_limit_of_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 10)
    (tmp_path / "a.txt").write_text("short\n" + "a" * 11)
    with pytest.raises(PlanError, match="line 2 is longer than 10"):
        read_samples(tmp_path / "a.txt")
