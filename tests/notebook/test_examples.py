"""The example notebooks, in a real kernel."""

import json
import re
import shutil

import nbformat
import pytest
from nbclient import NotebookClient

from ..support.launch import ROOT
from ..support.releases import needs_trainers

pytestmark = [pytest.mark.real, pytest.mark.slow]


def executed(name, folder):
    """What it printed, and what it displayed."""
    shutil.copy(ROOT / "examples/lighthouse.jsonl", folder)
    notebook = nbformat.read(ROOT / f"examples/{name}.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(folder)}}).execute()
    nbformat.write(notebook, folder / "executed.ipynb")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return "".join(own.get("text", "") for own in outputs), [own["data"] for own in outputs if "data" in own]


def loss_ratio(text):
    before, after = map(float, re.search(r"loss (\S+) -> ([\d.]+)", text).groups())
    return after / before


def test_a_first_finetune(workplace, learning):
    text, shown = executed("first_finetune", workplace)
    assert loss_ratio(text) < learning(0.5)
    config = json.loads((workplace / "out/config.json").read_text())
    assert f"the weight is {[config['intermediate_size'], config['hidden_size']]}" in text
    assert sum("image/png" in data for data in shown) == 1
    assert (workplace / "out/model.safetensors").exists()


def test_comparing_layouts(workplace):
    text, shown = executed("compare_layouts", workplace)
    assert any("Parity: " in data.get("text/html", "") for data in shown)
    rows = [tuple(map(float, row)) for row in re.findall(r"loss (\S+) +gradient norm (\S+)", text)]
    assert rows == [pytest.approx(rows[0], rel=1e-4)] * 3


@needs_trainers
def test_the_trainer_on_ranks(workplace, learning):
    text, _ = executed("trainer_on_ranks", workplace)
    assert loss_ratio(text) < learning(0.8)
    assert "6/6" in text
    assert (workplace / "out-lora/adapter/adapter_model.safetensors").exists()
