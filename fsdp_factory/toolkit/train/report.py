"""What a run shows and writes as it goes: a progress bar, `metrics.jsonl` and a plot of the loss."""

import json
import math
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tqdm.auto import tqdm
from transformers import TrainerCallback

from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.writing import write_whole
from .folder import METRICS, PLOT

_BAR = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}{postfix}, {remaining} left"


class Report(TrainerCallback):
    """In a log file, the bar is one line for each logged step."""

    def __init__(self, folder: Path, steps: int) -> None:
        self._folder, self._steps = folder, steps
        self._bar: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            # The steps that came after the checkpoint are taken again.
            write_whole(self._folder / METRICS, "".join(map(_line, state.log_history)))
            total, file = min(self._steps, state.max_steps), sys.stderr if sys.stderr.isatty() else _Nowhere()
            self._bar = tqdm(
                total=total, initial=state.global_step, bar_format=_BAR, file=file, dynamic_ncols=True
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._bar is not None:
            self._bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if self._bar is not None and (line := _line(logs | {"step": state.global_step})):
            with (self._folder / METRICS).open("a", encoding="utf-8") as file:
                file.write(line)
            self._show(state.global_step, logs)
        if not math.isfinite(loss := logs.get("loss", 0)):
            raise PlanError(
                f"the loss is {loss} at step {state.global_step}, so the run ends, and keeps the checkpoints "
                "from before. Try a lower lr, or another param_dtype."
            )

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._bar is not None:
            _plot(state.log_history, self._folder / PLOT)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_save(args, state, control)
        if self._bar is not None:
            self._bar.close()

    def _show(self, step: int, logs: dict[str, Any]) -> None:
        if "loss" not in logs:
            losses = ", ".join(f"{name} {logs[name]:.4f}" for name in _losses(logs))
            self._bar.write(f"step {step}: {losses}", sys.stderr)
            return
        mfu = f", MFU {logs['utilization']:.1%}" if "utilization" in logs else ""
        self._bar.set_postfix_str(f"loss {logs['loss']:.4f}, {logs['tokens_per_second']:,.0f} tokens/s{mfu}")
        if not sys.stderr.isatty():
            print(str(self._bar).rpartition("| ")[2], file=sys.stderr, flush=True)


class _Nowhere:
    def write(self, text: str) -> None:
        pass


def _losses(row: dict[str, Any]) -> list[str]:
    return [name for name in row if name == "loss" or (name.startswith("eval_") and name.endswith("_loss"))]


def _line(row: dict[str, Any]) -> str:
    """JSON has no NaN."""
    values = {name: own if math.isfinite(own) else None for name, own in row.items()}
    return json.dumps({"step": row["step"]} | values) + "\n" if _losses(row) else ""


def _plot(history: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(name for row in history for name in _losses(row)):
        points = [(row["step"], row[name]) for row in history if name in row]
        axes.plot(
            *zip(*points, strict=True), marker="." * (len(points) < 100), label=name.replace("$", r"\$")
        )
    axes.set(xlabel="step", ylabel="loss")
    axes.locator_params("x", integer=True)
    axes.legend()
    figure.savefig(path, dpi=120)
