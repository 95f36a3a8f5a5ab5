"""`benchmarks/accelerator.py`, so that it works on the day that there is a GPU."""

import importlib
import json

import pytest

from .support.launch import ROOT, launch

SCRIPT = ROOT / "benchmarks/accelerator.py"


@pytest.mark.long
def test_every_part_passes_on_the_stand_in(tmp_path):
    run = launch(SCRIPT, "--out", tmp_path, "--stand-in", "--device", "npu")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "58 ok, 0 failed, 0 not run, 4 skipped on npu" in run.stdout
    rows = [
        row for file in tmp_path.glob("*.json") if file.stem != "host" for row in json.loads(file.read_text())
    ]
    assert {row["device"] for row in rows} == {"npu:0"}


WORKER = """
import json, os, sys, time
file = f"{sys.argv[2]}/{sys.argv[1]}.json"
cases = ["fine", "crashes", "fine too", "hangs", "never begun"]
rows = json.load(open(file)) or [{"case": case, "status": "not run"} for case in cases]
for row in (row for row in rows if row["status"] == "not run"):
    row["status"] = "running"
    with open(file, "w") as stream:
        json.dump(rows, stream)
    os.abort() if row["case"] == "crashes" else time.sleep(600 * (row["case"] == "hangs"))
    row["status"] = "ok"
"""


def test_a_crash_or_a_hang_loses_nothing_else(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    driver = importlib.import_module("accelerator")
    monkeypatch.setitem(driver.PARTS, "trial", driver.Part(ranks=1, seconds=4))
    (tmp_path / "on_accelerator.py").write_text(WORKER)
    host = driver.Host({"device": "cpu"}, {"PYTHONPATH": str(tmp_path)}, tmp_path, is_small=False)
    rows = host.run("trial")
    assert [row["status"] for row in rows] == ["ok", "FAILED", "ok", "FAILED", "not run"]
    assert (rows[3]["error"], rows) == (
        "the part's time was over",
        json.loads((tmp_path / "trial.json").read_text()),
    )
