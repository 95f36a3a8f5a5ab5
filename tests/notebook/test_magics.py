"""The magics, in a real kernel."""

import os
import signal
import stat
from ipaddress import ip_address
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from ..support.kernel import Kernel, survivors

IMPORTS = "%%ranks\nimport os, time, torch.distributed as dist\nrank = dist.get_rank()"


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as kernel:
        kernel.run("%load_ext fsdp_factory")
        assert "%ranks start" in kernel.attempt("%%ranks\n1").text
        kernel.run("ranks = %ranks start 2 --device cpu")
        kernel.run(IMPORTS)
        yield kernel


def processes_of(kernel):
    pids = kernel.run("print(*(own.pid for own in ranks.status().ranks))").text.split()
    return [psutil.Process(int(pid)) for pid in pids]


def test_state_stays_across_cells_and_the_kernel_needs_no_torch(kernel):
    kernel.run("base = 40\n%ranks push base")
    kernel.run("%%ranks\ntotal = base + dist.get_world_size() + rank")
    assert kernel.run("%%ranks\ntotal").shown == [{"text/plain": "42"}]
    assert kernel.run("%%ranks\ntotal;").shown == []
    kernel.run("%reload_ext fsdp_factory")
    assert (
        kernel.run("%ranks pull total\nimport sys\nprint(total, 'torch' in sys.modules)").text == "42 False\n"
    )


def test_other_ranks_are_shown_on_request(kernel):
    code = "print('from', rank)\nos.system(f'echo child of {rank}');"
    assert kernel.run(f"%%ranks\n{code}").text == "from 0\nchild of 0\n"
    assert kernel.run("%ranks output 1").text == "from 1\nchild of 1\n"
    assert kernel.run(f"%%ranks --show 1\n{code}").text == "[rank 1] from 1\n[rank 1] child of 1\n"
    assert len(kernel.run(f"%%ranks --show all\n{code}").text.splitlines()) == 4


def test_a_progress_bar_arrives_while_the_cell_runs(kernel, tmp_path):
    seen = tmp_path / "seen"
    code = f"""%%ranks
from tqdm.auto import tqdm
for step in tqdm(range(2), desc="Steps"):
    while not os.path.exists({str(seen)!r}):
        time.sleep(0.01)
"""
    cell = kernel.attempt(code, once="Steps:   0%", then=seen.touch)
    assert cell.error is None
    assert "\rSteps: 100%" in cell.text


def test_displays_keep_their_order_and_can_be_updated(kernel):
    code = """%%ranks
import matplotlib.pyplot as plt
from IPython.display import clear_output
print("before")
handle = display(1, display_id=True)
print("between")
handle.update(2)
clear_output(wait=True)
plt.plot([1, 2]);
"""
    cell = kernel.run(code)
    kinds = [kind for kind, _ in cell.messages if kind not in ("status", "execute_input")]
    # A line and its end may come as two messages.
    assert [kind for before, kind in pairwise([None, *kinds]) if not before == kind == "stream"] == [
        "stream",
        "display_data",
        "stream",
        "update_display_data",
        "clear_output",
        "display_data",
    ]
    assert "image/png" in cell.shown[-1]


def test_an_error_on_rank_1_shows_its_own_traceback(kernel):
    kernel.run("%%ranks\ndef divide():\n    return 1 / (1 - rank)")
    error = kernel.attempt("%%ranks\ndivide()").error
    for part in (
        "RankError",
        "on rank 1",
        "in divide",
        "return 1 / (1 - rank)",
        "ZeroDivisionError",
        "in step",
    ):
        assert part in error
    assert "session.py" not in error


def test_an_interrupt_stops_all_ranks_and_keeps_them(kernel):
    error = kernel.attempt("%%ranks\nprint('asleep')\ntime.sleep(600)", once="asleep").error
    assert error.startswith("KeyboardInterrupt")
    assert "in step" in error
    kernel.run("%%ranks\ndist.barrier()")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("%ranks start 2", "are running"),
        ("%ranks start two", "invalid int"),
        ("%ranks begin", "invalid choice"),
        ("%ranks push nothing", "no variable 'nothing'"),
        ("%ranks pull model.weight", "not the name of a variable"),
        ("%ranks output 2", "no rank 2"),
        ("%%ranks --show 0,7\n1", "no rank 7"),
    ],
)
def test_bad_use_is_explained(kernel, code, words):
    assert words in kernel.attempt(code).text


def test_nothing_is_reachable_from_outside(kernel):
    for process in processes_of(kernel):
        listening = [own.laddr.ip for own in process.net_connections() if own.status == psutil.CONN_LISTEN]
        assert [ip_address(ip).is_loopback for ip in listening] == [True]  # gloo's own
        assert stat.S_IMODE(Path(process.cmdline()[-2]).stat().st_mode) == 0o700


@pytest.mark.slow
def test_a_dead_rank_a_restart_and_a_killed_kernel(kernel):
    first = processes_of(kernel)
    error = kernel.attempt("%%ranks\nif rank:\n    os.kill(os.getpid(), 9)\ndist.barrier()").error
    for part in ("on rank 1", "signal 9", "out of memory", "%ranks restart"):
        assert part in error
    assert not survivors(first)
    assert "%ranks restart" in kernel.attempt("%%ranks\n1").error
    assert "ended" in kernel.run("%ranks status").shown[0]["text/html"]

    kernel.run("%ranks restart")
    assert "NameError" in kernel.attempt("%%ranks\nrank").error
    kernel.run(IMPORTS)
    kernel.run("%%ranks\nimport subprocess\ndist.barrier()\nchild = subprocess.Popen(['sleep', '600'])")
    ours, folder = kernel.process.children(recursive=True), Path(processes_of(kernel)[0].cmdline()[-2])
    assert len(ours) == 5

    # A fork of the kernel keeps its pipes open, and the ranks hold the GIL.
    fork = int(
        kernel.run("import os, time\nif not (pid := os.fork()):\n    time.sleep(300)\nprint(pid)").of(
            "stream"
        )[0]["text"]
    )
    try:
        code = "%%ranks\nimport ctypes\nprint('holding')\nctypes.PyDLL(None).sleep(600)"
        kernel.attempt(code, once="holding", then=lambda: kernel.process.kill() or True)
        assert not survivors(ours)
        assert not folder.exists()
    finally:
        os.kill(fork, signal.SIGKILL)
