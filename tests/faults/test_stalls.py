"""Ranks that die, freeze or stay away. Each case breaks its group, so each has ranks of its own."""

import faulthandler
import os
import signal
import threading
import time
from contextlib import closing

import pytest
import torch
import torch.distributed as dist

from fsdp_factory import ParallelEngine, StepMeter
from fsdp_factory.runtime.stragglers import RankReport, judge
from fsdp_factory.runtime.watchdog import current_watchdog
from ..support.parity import create, text_batches
from ..support.ranks import Ranks

TIMEOUT = 6


def sleep_in_my_code():
    time.sleep(600)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def step(engine, folder):
    engine.forward_backward(text_batches(engine.dp_size)[engine.dp_rank])


def save(engine, folder):
    engine.save_checkpoint(folder / "saved")


def read_meter(engine, folder):
    StepMeter(engine.model, peak_tflops=1).read()


def receive(engine, folder):
    """gloo's timeout does not reach this wait."""
    hook = engine.model.register_forward_pre_hook(lambda *_: dist.recv(torch.ones(1), 1), prepend=True)
    with hook:
        engine.model(torch.ones(1, 2, dtype=torch.long))


def _misbehave(path, parallel, fault, call, folder, in_forward):
    """Rank 1 has the fault. The others write down how their call ended, and then end as a script would."""
    os.dup2(os.open(folder / f"stderr-{dist.get_rank()}", os.O_WRONLY | os.O_CREAT), 2)
    step(ParallelEngine.of(create(path, parallel)), folder)  # the first is slow
    engine = ParallelEngine.of(create(path, parallel | {"timeout": TIMEOUT}))
    if dist.get_rank() == 1 and in_forward:
        engine.model.model.layers[1].mlp.register_forward_pre_hook(lambda *_: fault())
    elif dist.get_rank() == 1:
        fault()
    try:
        call(engine, folder)
    except dist.DistBackendError as error:
        (folder / f"error-{dist.get_rank()}").write_text(str(error))
    os._exit(3)


def run_with_fault(size, path, parallel, fault, call, folder, in_forward=False):
    """Returns the others' exit codes. Without our timeout, they would wait for half an hour."""
    with closing(Ranks(size)) as pool:
        pool.submit(_misbehave, path, parallel, fault, call, folder, in_forward)
        return pool.exit_codes([rank for rank in range(size) if rank != 1])


def texts(folder, kind):
    return [file.read_text() for file in sorted(folder.glob(f"{kind}-*"))]


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (step, "forward_backward"),
        pytest.param(read_meter, "StepMeter.read", marks=pytest.mark.slow),
        pytest.param(save, "save_checkpoint", marks=pytest.mark.slow),
    ],
)
def test_a_stalled_job_says_who_is_missing_from_what(checkpoint, tmp_path, call, name):
    assert run_with_fault(3, checkpoint("llama"), {}, sleep_in_my_code, call, tmp_path) == [3, 3]
    assert "".join(texts(tmp_path, "stderr")).count(f"rank 1 is missing from {name}.") == 1
    for error in texts(tmp_path, "error") or [""]:
        assert f"rank 1 is missing from {name}." in error
        assert "(sleep_in_my_code)" in error
        assert "ranks 0, 2 are waiting" in error


@pytest.mark.parametrize(
    "fault", [die, *(pytest.param(f, marks=pytest.mark.slow) for f in (freeze, sleep_in_my_code))]
)
def test_a_rank_lost_in_a_subgroup_ends_all_others(checkpoint, tmp_path, fault):
    codes = run_with_fault(4, checkpoint("llama"), {"tp_size": 2}, fault, step, tmp_path, in_forward=True)
    assert codes == [3, 3, 3]
    assert ["rank 1 is missing from forward_backward." in e for e in texts(tmp_path, "error")] == [True] * 3


@pytest.mark.slow
def test_a_wait_that_the_backend_never_ends_is_ended(checkpoint, tmp_path):
    assert run_with_fault(2, checkpoint("llama"), {}, sleep_in_my_code, receive, tmp_path) == [1]
    assert "Rank 0 ends, since the timeout of 0:00:06 is over" in texts(tmp_path, "stderr")[0]


def _late_then_idle(path, folder):
    os.dup2(os.open(folder / f"stderr-{dist.get_rank()}", os.O_WRONLY | os.O_CREAT), 2)
    step(ParallelEngine.of(create(path)), folder)
    engine = ParallelEngine.of(create(path, {"timeout": TIMEOUT}))
    time.sleep(TIMEOUT * 0.85 * dist.get_rank())
    step(engine, folder)
    time.sleep(TIMEOUT * 1.5)
    step(engine, folder)


@pytest.mark.slow
def test_a_late_rank_is_one_warning_and_a_pause_of_all_is_none(checkpoint, tmp_path):
    with closing(Ranks(2)) as pool:
        pool.run(_late_then_idle, checkpoint("llama"), tmp_path)
    assert "".join(texts(tmp_path, "stderr")).count("held up") == 1


def _timeouts(path):
    create(path, {"tp_size": 2})
    engine = ParallelEngine.of(create(path, {"fsdp_size": 2, "timeout": 123}))
    groups = {*current_watchdog()._groups, *engine.mesh.get_all_groups()}
    seconds = {group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups}
    create(path, {"timeout": 1800})
    return (
        len(groups) >= 3,
        seconds,
        [thread.name for thread in threading.enumerate()].count("fsdp-factory watch"),
    )


def test_the_timeout_reaches_every_group_of_ours(ranks, checkpoint):
    assert ranks(4).run(_timeouts, checkpoint("llama")) == [(True, {123}, 1)] * 4


def seen(call=None, is_overdue=True, **collectives):
    return RankReport("host", call, ["train.py:1 (main)"], collectives, is_overdue)


@pytest.mark.parametrize(
    ("sightings", "words", "waiting"),
    [
        ([seen(a=1), seen(a=1)], "", []),
        ([seen("create", a=1), seen("create", a=1)], "", []),
        ([seen(a=1), None], "", []),  # it has finished, and rank 0 goes on alone
        ([seen("x", is_overdue=False, a=2), seen(a=1)], "", []),
        ([seen(a=2), seen(a=1)], "rank 1 is missing from a collective", [0]),
        ([seen("x", a=2), seen("x", a=1, b=2), seen("x", b=1)], "rank 2 is missing from x", [0, 1]),
        ([seen("x", a=1), None, None], "No answer from ranks 1, 2", [0]),
        ([seen("save"), seen("x"), seen("x")], "rank 0 is in save", [1, 2]),
        ([seen("save", a=1), seen("x", a=2)], "either side may have left one out", [1]),
        ([seen("x", a=2, b=1), seen("y", a=1, b=2)], "rank 1 is in y", [0, 1]),
    ],
)
def test_who_is_held_to_be_missing(sightings, words, waiting):
    verdict = judge({rank: own for rank, own in enumerate(sightings) if own}, len(sightings))
    assert (words in verdict.text, bool(verdict.text), list(verdict.waiting)) == (True, bool(words), waiting)


def _signalled(path, folder, handler):
    os.dup2(os.open(folder / "stderr", os.O_WRONLY | os.O_CREAT), 2)
    with (folder / "own").open("w") as own:
        if handler == "python":
            signal.signal(signal.SIGUSR1, lambda *_: own.write("_signalled"))
        elif handler == "faulthandler":
            faulthandler.register(signal.SIGUSR1, own)
        create(path)
        threading.Thread(target=sleep_in_my_code, daemon=True).start()
        time.sleep(0.1)
        signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize("handler", [None, "python", "faulthandler"])
def test_sigusr1_dumps_all_stacks_unless_it_is_taken(checkpoint, tmp_path, handler):
    with closing(Ranks(1)) as pool:
        pool.run(_signalled, checkpoint("llama"), tmp_path, handler)
    dump = (tmp_path / "stderr").read_text()
    assert ("in _signalled" in dump, "in sleep_in_my_code" in dump) == (not handler, not handler)
    assert ("_signalled" in (tmp_path / "own").read_text()) == bool(handler)
