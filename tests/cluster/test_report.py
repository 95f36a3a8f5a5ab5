"""The report's file. `report-1.json` holds invented figures in format 1, and is never rewritten."""

import json
import os
import stat
from pathlib import Path
from unittest import mock

import pytest

from fsdp_factory import ClusterReport, PlanError
from fsdp_factory.cluster.report import MAX_BYTES, describe

STORED = Path(__file__).with_name("report-1.json")
FIELDS = json.loads(STORED.read_text())
REPORT = ClusterReport.read(STORED)


def test_version_1_opens_whole():
    assert json.loads(REPORT.to_json()) == FIELDS | {"settings": {}}
    assert (REPORT.figures.matmul_flops["bf16"], REPORT.census.parameters) == (3e14, 48)


def test_the_table_shows_what_matters():
    text = describe(REPORT)
    for part in ("300.0 TFLOP/s", "8.0.T63 on ranks 2-3", "16  layers.* (2)", "1836 s", "an example"):
        assert part in text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is not JSON"),
        pytest.param("[" * 10**5, "is not JSON", id="deep"),
        ("[1]", "is not a cluster report"),
        ({"version": 2}, "format version 2"),
        ({"version": True}, "format version True"),
        ({"world_size": 0}, "damaged: world_size"),
        ({"free_memory": "1"}, "damaged: free_memory"),
        ({"device_type": "tpu"}, "damaged: device_type"),
        ({"figures": FIELDS["figures"] | {"latency": float("inf")}}, "damaged: figures.latency"),
        ({"figures": FIELDS["figures"] | {"matmul_flops": {"bf16": 0}}}, "damaged: figures.matmul_flops"),
    ],
)
def test_bad_content_is_refused(tmp_path, content, message):
    (path := tmp_path / "r").write_text(content if isinstance(content, str) else json.dumps(FIELDS | content))
    with pytest.raises(PlanError, match=message):
        ClusterReport.read(path)


def test_bad_files_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "large").touch()
    os.truncate(tmp_path / "large", MAX_BYTES + 1)
    for name, message in {
        "absent": "cannot be read",
        "pipe": "regular",
        ".": "regular",
        "large": "larger",
    }.items():
        with pytest.raises(PlanError, match=message):
            ClusterReport.read(tmp_path / name)


def test_it_is_written_for_the_owner_alone(tmp_path):
    (path := tmp_path / "r").touch(0o644)
    REPORT.write(path)
    assert (stat.S_IMODE(path.stat().st_mode), ClusterReport.read(path)) == (0o600, REPORT)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "r").write_text("old")
    with mock.patch("os.fsync", side_effect=OSError("full")), pytest.raises(OSError, match="full"):
        REPORT.write(path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_links_and_special_files_are_left_alone(tmp_path):
    (tmp_path / "kept").write_text("old")
    (tmp_path / "link").symlink_to("kept")
    (tmp_path / "dangling").symlink_to("absent")
    os.mkfifo(tmp_path / "pipe")
    for name in ("link", "dangling", "pipe", "."):
        with pytest.raises(PlanError, match="Name a plain file"):
            REPORT.write(tmp_path / name)
    assert (tmp_path / "link").read_text() == "old"
    assert not (tmp_path / "absent").exists()
