"""A fixed slice of the sweep, with one type for each mechanism, gives what the manual's table says."""

import re

import pytest
import transformers
from packaging.version import Version

from sweep import table
from sweep.starters import NAMES
from sweep.trials import try_type
from ..support.launch import ROOT

PAGE = (ROOT / "docs/supported-models.md").read_text()
SLICE = {
    "experts for all tokens, chunked attention": "llama4_text",
    "experts in flat matrices, no plan": "dbrx",
    "experts in attention": "jetmoe",
    "sparse attention": "deepseek_v32",
    "positions that count words": "roberta",
    "state space and experts": "jamba",
    "linear attention": "qwen3_next",
    "a bias on scores, shared experts with gates": "inkling_text",
    "blocks that run twice": "dory",
    "weights changed in place, shared keys": "gemma3n_text",
    "a tower": "gemma3",
    "patches in a row, added between blocks": "qwen3_vl+image-text-to-text",
    "sequence to sequence": "bart+seq2seq-lm",
    "speech": "whisper+speech-seq2-seq",
    "one layer for all": "albert+masked-lm",
    "a reward model": "qwen3_moe+sequence-classification",
    "tags": "deberta-v2+token-classification",
    "batch norm": "resnet+image-classification",
}
LONG = ("deepseek_v32", "jamba", "inkling_text", "dory")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(n, id=what, marks=[pytest.mark.long] * (n in LONG)) for what, n in SLICE.items()]
)
def test_the_table_holds(pool, name):
    if name.partition("+")[0] not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    record = try_type(pool, name)
    assert not table.faults({name: record})
    if Version(transformers.__version__) >= Version(re.search(r"transformers (\d\S+)", PAGE)[1]):
        # An older release has other model code.
        rows = [line.strip("| ").split(" | ") for line in PAGE.splitlines() if line.startswith("| ")]
        assert [own[0] for own in rows if table.label(name) in own[-1].split(", ")] == [
            table.remarks_on(record)
        ]


def test_the_table_has_every_type_and_no_fault():
    assert [name for name in NAMES if f"`{name.replace('+', '` ')}" not in PAGE] == []
    assert "**" not in PAGE


@pytest.mark.parametrize(
    ("mode", "status", "count"), [("tp", "refused", 0), ("ep", "refused", 1), ("cp", "departs", 1)]
)
def test_what_fails_the_sweep(mode, status, count):
    assert len(table.faults({"x": {"modes": {mode: {"status": status, "cause": ""}}}})) == count
