"""A real Jupyter kernel, driven as a front end drives it."""

import time
from dataclasses import dataclass, field

import psutil
from jupyter_client import KernelManager

from .launch import ROOT

TIMEOUT = 240


@dataclass
class Cell:
    messages: list = field(default_factory=list)

    def of(self, *kinds):
        return [content for kind, content in self.messages if kind in kinds]

    @property
    def text(self):
        return "".join(content["text"] for content in self.of("stream"))

    @property
    def error(self):
        return next((f"{own['ename']}\n" + "\n".join(own["traceback"]) for own in self.of("error")), None)

    @property
    def shown(self):
        return [content["data"] for content in self.of("display_data", "execute_result")]


class Kernel:
    def __init__(self, folder=ROOT):
        self._folder = folder

    def __enter__(self):
        self.manager = KernelManager()
        self.manager.start_kernel(cwd=str(self._folder))
        self._client = self.manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(TIMEOUT)
        self.process = psutil.Process(self.manager.provisioner.pid)
        return self

    def __exit__(self, *_):
        self._client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def run(self, code):
        cell = self.attempt(code)
        assert cell.error is None, cell.error
        assert "UsageError" not in cell.text, cell.text
        return cell

    def attempt(self, code, once=None, then=None):
        """`once` that text is printed, it calls `then`, or interrupts. True from `then` ends the wait."""
        cell, request = Cell(), self._client.execute(code, stop_on_error=False)
        while True:
            message = self._client.get_iopub_msg(timeout=TIMEOUT)
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["content"].get("execution_state") == "idle":
                return cell
            cell.messages.append((message["msg_type"], message["content"]))
            if once and once in cell.text:
                once = None
                if (then or self.manager.interrupt_kernel)() is True:
                    return cell


def survivors(processes, timeout=30):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + timeout
    while (running := list(filter(is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return running
