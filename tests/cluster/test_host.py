"""What one machine says of itself, from files and variables that the tests make."""

import sys
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from fsdp_factory.cluster import host
from fsdp_factory.runtime import hccl

INFO = "cann/aarch64-linux/ascend_toolkit_install.info"
CONFIG = "ascend-toolkit/latest/version.cfg"
INSTALLED = "toolkit_installed_version=[7.6.0.1.220:8.0.T63][8.2.0.2.220:8.2.RC2]\n"


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "ASCEND", tmp_path)
    monkeypatch.setattr(host, "NVIDIA_DRIVER", tmp_path / "nvidia")
    monkeypatch.setattr(host, "PROC", tmp_path)
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "home"))
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, "unknown"),
        ({INFO: "innerversion=V100\nversion=9.0.0-beta.1\n", "cann/version.cfg": INSTALLED}, "9.0.0-beta.1"),
        ({CONFIG: INSTALLED + "toolkit_running_version=[7.6.0.1.220:8.0.T63]"}, "8.0.T63"),
        ({CONFIG: INSTALLED}, "8.2.RC2"),
        ({"cann/version.cfg": "", "cann/opp/version.info": "Version=8.5.0\r\n"}, "8.5.0"),
        ({"home/runtime/version.info": "Version=8.0.RC3.alpha003", INFO: "version=9"}, "8.0.RC3.alpha003"),
        ({INFO: "version=9\n" + "#" * 2**16}, "unknown"),
    ],
)
def test_cann(lay_out, files, expected):
    lay_out(files)
    assert host.cann_version() == expected


@pytest.mark.parametrize(("answer", "expected"), [("8.3.RC2", "8.3.RC2"), ("", "9"), (OSError(), "9")])
def test_torch_npu_is_asked_first(lay_out, monkeypatch, answer, expected):
    lay_out({INFO: "version=9"})
    torch_npu = mock.Mock(**{"npu.utils.get_cann_version.side_effect": [answer]})
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    assert host.cann_version() == expected


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("driver/version.info", "Version=24.1.rc3\npackage_version=24.1.0", "24.1.0"),
        ("driver/version.info", "Innerversion=V1\nascendhal_version=7.35\nVersion=24.1.rc3", "24.1.rc3"),
        ("driver/version.info", "Innerversion=V1", "unknown"),
        (
            "nvidia",
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat\nGCC 12.3 ",
            "535.104.05",
        ),
        ("nvidia", "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  570.86  Release", "570.86"),
    ],
)
def test_drivers(lay_out, name, text, expected):
    lay_out({name: text})
    assert host.driver_version() == expected
    assert host.driver_version("npu" if name == "nvidia" else "cuda") == "unknown"


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text("089.-RCTalph", min_size=1, max_size=12), min_size=1), st.text(), st.data())
def test_the_running_release_is_found_among_any_other_lines(releases, noise, data):
    running = data.draw(st.sampled_from(releases))
    lines = [
        "toolkit_installed_version=" + "".join(f"[1.{i}:{name}]" for i, name in enumerate(releases)),
        "old_toolkit_running_version=[0:wrong]",
        noise,
    ]
    assert host.active_release(noise) is None
    assert host.active_release("\n".join(lines)) == releases[-1]
    lines = data.draw(st.permutations([*lines, f"toolkit_running_version=[1.0:{running}]"]))
    assert host.active_release(data.draw(st.sampled_from(["\n", "\r\n"])).join(lines)) == running


_SCRAPS = [b"Version=", b"version=", b"toolkit_running_version=", b"NVRM version: ", b" 1.2 ", b"\xff", b"\0"]


@settings(
    derandomize=True,
    max_examples=50,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.sampled_from([*_SCRAPS, b"[", b"]", b":", b"\n", b"\x1b"]) | st.binary(max_size=3)))
def test_any_version_file_gives_one_printable_line(lay_out, tmp_path, scraps):
    names = (INFO, CONFIG, "driver/version.info", "nvidia")
    lay_out(dict.fromkeys(names, ""))
    for name in names:
        (tmp_path / name).write_bytes(b"".join(scraps))
    for found in (host.cann_version(), host.driver_version("npu"), host.driver_version("cuda")):
        assert found
        assert found.isprintable()


@pytest.mark.parametrize(
    ("text", "seconds", "is_flagged"),
    [
        ("", 1836, False),
        ("1800", 1800, False),
        ("60", 60, False),
        ("0", 0, False),
        ("1e3", 1836, True),
    ],
)
def test_the_hccl_timeout(text, seconds, is_flagged):
    with mock.patch.dict("os.environ", {"HCCL_EXEC_TIMEOUT": text}, clear=True):
        assert (hccl.exec_timeout(), bool(host.environment_problems())) == (seconds, is_flagged)


@pytest.mark.parametrize(
    ("text", "is_flagged"), [("0,1,12", False), ("0, 1", True), ("0-3", True), ("", True)]
)
def test_visible_devices(text, is_flagged):
    with mock.patch.dict("os.environ", {"ASCEND_RT_VISIBLE_DEVICES": text}, clear=True):
        assert bool(host.environment_problems()) == is_flagged


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"self/cgroup": "0::/\n", "memory.max": "max\n"}, 10240),
        (
            {
                "self/cgroup": "0::/job/step\n",
                "job/step/memory.max": "9000\n",
                "job/memory.max": "5000\n",
                "job/memory.current": "3000\n",
                "job/memory.stat": "anon 2300\ninactive_file 500\nactive_file 200\n",
            },
            2700,
        ),
        (
            {
                "self/cgroup": "5:cpu:/\n4:memory:/docker/hidden\n",
                "memory/memory.limit_in_bytes": "4000\n",
                "memory/memory.usage_in_bytes": "1000\n",
            },
            3000,
        ),
    ],
)
def test_host_memory_respects_cgroups(lay_out, files, expected):
    lay_out({"meminfo": "MemTotal: 99 kB\nMemAvailable:   10 kB\n"} | files)
    assert host.available_memory() == expected
