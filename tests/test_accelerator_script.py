"""`benchmarks/accelerator.py`, so that it works on the day that there is a GPU."""

import importlib
import json

import pytest

from .support.launch import ROOT, launch

SCRIPT = ROOT / "benchmarks/accelerator.py"


@pytest.mark.slow
def test_every_part_passes_on_the_stand_in(tmp_path):
    run = launch(SCRIPT, "--out", tmp_path, "--stand-in", "--device", "npu")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "52 ok, 0 failed, 2 skipped on npu" in run.stdout
    rows = [
        row for file in tmp_path.glob("*.json") if file.stem != "host" for row in json.loads(file.read_text())
    ]
    assert {row["device"] for row in rows} == {"npu:0"}


WORKER = """
import json, os, sys, time
file = f"{sys.argv[2]}/{sys.argv[1]}.json"
rows = json.load(open(file))
for case in ["fine", "crashes", "fine too", "hangs", "never begun"][len(rows):]:
    with open(file, "w") as stream:
        json.dump([*rows, {"case": case, "status": "running"}], stream)
    os.abort() if case == "crashes" else time.sleep(600 * (case == "hangs"))
    rows.append({"case": case, "status": "ok"})
"""


def test_a_crash_or_a_hang_loses_nothing_else(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    driver = importlib.import_module("accelerator")
    monkeypatch.setitem(driver.PARTS, "trial", driver.Part(ranks=1, seconds=2))
    (tmp_path / "on_accelerator.py").write_text(WORKER)
    host = driver.Host({"device": "cpu"}, {"PYTHONPATH": str(tmp_path)}, tmp_path, is_small=False)
    rows = host.run("trial")
    assert [row["status"] for row in rows] == ["ok", "FAILED", "ok", "FAILED"]
    assert (rows[-1]["error"], rows) == (
        "the part's time was over",
        json.loads((tmp_path / "trial.json").read_text()),
    )
