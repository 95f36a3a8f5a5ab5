"""Ranks are killed at random moments of saving. Whatever had finished must load, and be of one piece."""

import itertools
import os
import random
import signal
import threading
import time
from contextlib import closing

import pytest
import torch
import torch.distributed as dist

from fsdp_factory import ParallelEngine
from .support.parity import create, full_tensors
from .support.ranks import Ranks

KILLS = 20


def _save_until_killed(path, folder, step, moment, pattern, asynchronous):
    """Every weight holds the number of the step. Rank 0 notes each save that has finished."""
    engine, pids = ParallelEngine.of(create(path)), [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())

    def kill():
        for pid in reversed(pids):
            os.kill(pid, signal.SIGKILL)

    for turn in itertools.count():
        started = time.monotonic()
        with torch.no_grad():
            for parameter in engine.model.parameters():
                parameter.fill_(step + turn)
        target, keep_last = folder / pattern.format(step + turn), 1 if "{}" in pattern else None
        if future := engine.save_checkpoint(
            target, extra=step + turn, keep_last=keep_last, asynchronous=asynchronous
        ):
            future.result()
        if dist.get_rank() == 0:
            (folder.parent / f"finished-{step + turn}").touch()
            if turn == 1:
                threading.Timer(moment * (time.monotonic() - started), kill).start()


def _load(path, folder):
    engine = ParallelEngine.of(create(path))
    step = engine.load_checkpoint(folder)
    assert all(tensor.eq(step).all() for tensor in full_tensors(engine).values())
    return step


@pytest.mark.slow
def test_kills_lose_no_finished_checkpoint(ranks, checkpoint, tmp_path):
    draw, path, folder, step, cut_short = random.Random(0), checkpoint("llama"), tmp_path / "run", 0, 0
    for kill in range(KILLS):
        pattern, is_asynchronous = ("step-{}", "latest")[kill % 2], kill % 4 > 1
        with closing(Ranks(2)) as pool:
            pool.run_until_killed(
                _save_until_killed, path, folder, step + 1, draw.random(), pattern, is_asynchronous
            )
        finished = max(int(file.name.partition("-")[2]) for file in tmp_path.glob("finished-*"))
        assert finished > step
        cut_short += len(list(folder.glob("*/state-*"))) > len(list(folder.glob("*/checkpoint.json")))
        step = ranks(3).run(_load, path, folder)[0]
        assert step in (finished, finished + 1)
    assert cut_short >= KILLS / 4, "too few kills met a save"
