"""How fast a run goes: tokens per second, MFU and peak memory."""

import math
import resource
import sys
import time
import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fsdp_factory._base.chain import by_name
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.adapters.wrappers import inner_model
from fsdp_factory.models.structure import (
    ancestors,
    first_names,
    is_experts,
    output_dim,
    parameter_aliases,
    projection_names,
)
from fsdp_factory.parallel.layout import Layout
from fsdp_factory.runtime.timing import matmul_flops
from fsdp_factory.runtime.transfer import to_device
from fsdp_factory.runtime.watchdog import on_all_ranks
from .build import parts_of
from .engine import ParallelEngine

_PASSES = 3
"""A matmul in forward has two like it in backward. A frozen weight spares one."""


@dataclass(frozen=True)
class FlopCount:
    """In floating-point operations."""

    per_token: float
    per_pair: Mapping[int | None, float]
    """For each pair of a query and a key that it sees, by the window of the layers."""
    is_causal: bool

    def of(self, is_real: Tensor, positions: Tensor | None, is_computed: Tensor | None = None) -> Tensor:
        """All are [rows, tokens]. The result stays on their device."""
        counts = is_real if is_computed is None else is_computed
        if not self.is_causal:
            seen = is_real.sum(1, keepdim=True).expand_as(is_real)
        else:
            seen = is_real.cumsum(1) if positions is None else positions + 1
        total = counts.sum() * self.per_token
        for window, cost in self.per_pair.items():
            total = total + ((seen if window is None else seen.clamp(max=window)) * counts).sum() * cost
        return total


def count_flops(model: PreTrainedModel, layout: Layout) -> FlopCount | None:
    """None unless one sequence of tokens passes through all layers. Towers for images are left out."""
    config = model.config.get_text_config()
    if (
        model.main_input_name != "input_ids"
        or model.config.is_encoder_decoder
        or layout.modalities.idle is None
    ):
        return None
    stored, per_token = first_names(parameter_aliases(model)), 0.0
    for path, module in model.named_modules():
        if path in layout.modalities.idle:
            continue
        for leaf, parameter in module.named_parameters(recurse=False):
            shape = layout.placements[stored[f"{path}.{leaf}" if path else leaf]].shape
            if (share := _share_used(model, path, leaf, shape, config)) is None:
                return None
            per_token += 2 * math.prod(shape) * share * (_PASSES - (not parameter.requires_grad))
    is_causal = model.can_generate() or any(getattr(m, "is_causal", False) is True for m in model.modules())
    return FlopCount(per_token, _attention(config), is_causal)


def _share_used(model: nn.Module, path: str, leaf: str, shape: tuple[int, ...], config: Any) -> float | None:
    """Of a parameter's entries, by which one token is multiplied. None if that cannot be told."""
    module = model.get_submodule(path)
    if len(shape) < 2 or isinstance(module, nn.Embedding) or leaf.endswith("bias"):
        return 0.0
    chosen = getattr(config, "num_experts_per_tok", None)
    if is_experts(module) and leaf in projection_names(module):
        return chosen / shape[0] if isinstance(chosen, int) else None
    is_routed = any("expert" in n.rpartition(".")[2] and "shared" not in n for n in (path, *ancestors(path)))
    is_plain = output_dim(module) is not None or len(shape) == 2 or isinstance(module, nn.Conv1d)
    return 1.0 if is_plain and not is_routed else None


def _attention(config: Any) -> dict[int | None, float]:
    if not isinstance(heads := getattr(config, "num_attention_heads", None), int):
        return {}
    head = getattr(config, "head_dim", None) or config.hidden_size // heads
    widths = (getattr(config, "qk_head_dim", None) or head) + (getattr(config, "v_head_dim", None) or head)
    window = getattr(config, "sliding_window", None)
    usual = "sliding_attention" if window else "full_attention"
    kinds = Counter(getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers)
    windows = {
        "full_attention": None,
        "attention": None,
        "chunked_attention": None,
        "sliding_attention": window,
    }
    per_pair: Counter[int | None] = Counter()
    for kind, window in windows.items():
        per_pair[window] += kinds[kind] * _PASSES * 2 * heads * widths
    return {window: float(cost) for window, cost in per_pair.items() if cost}


@dataclass(frozen=True)
class Reading:
    """The same on all ranks. `utilization` is the MFU."""

    seconds: float
    tokens: int
    """Of all ranks, without padding. A model that takes no text counts rows."""
    tokens_per_second: float
    tflops: float | None
    """The model's own arithmetic, for each rank and second. None if it cannot be told for this model."""
    utilization: float | None
    """`tflops` as a share of the device's peak."""
    peak_memory: int
    """Bytes on the busiest rank, since the process began."""
    tokens_saved: int = 0
    """Those of `tokens` that `share_prefixes` did not compute, and that `tflops` leaves out."""

    def __str__(self) -> str:
        rate = "" if self.tflops is None else f", {self.tflops:.3g} TFLOP/s a rank ({self.utilization:.1%})"
        saved = f" ({self.tokens_saved / self.tokens:.0%} saved)" if self.tokens_saved else ""
        return f"{self.tokens_per_second:,.0f} tokens/s{saved}{rate}, peak {self.peak_memory / 2**30:.2f} GiB"


class StepMeter:
    """Counts a model's training calls, with no wait for the device until it is read.

    Without `peak_tflops`, the peak is what a large matmul reaches on the device, measured now.
    """

    def __init__(self, model: nn.Module, peak_tflops: float | None = None) -> None:
        if peak_tflops is not None and not (isinstance(peak_tflops, int | float) and peak_tflops > 0):
            raise PlanError(f"peak_tflops={peak_tflops!r} must be a positive number, or None to measure it.")
        if isinstance(model, ParallelEngine):
            raise PlanError("StepMeter takes the model. Pass engine.model.")
        self.model, parts = model, parts_of(model)
        self._mesh, layout, model = parts.run.mesh, parts.layout, inner_model(model)
        self._peak_tflops = peak_tflops or matmul_flops(self._mesh.device, layout.compute_dtype) / 1e12
        self._tally = _Tally(count_flops(model, layout), self._mesh.device)
        weakref.finalize(self, model.register_forward_pre_hook(self._tally.start).remove)
        weakref.finalize(self, model.register_forward_hook(self._tally.add, with_kwargs=True).remove)

    @on_all_ranks("StepMeter.read")
    def read(self) -> Reading:
        """Covers all time since the last reading, or since the first training call. Call it on all ranks."""
        mesh, tally = self._mesh, self._tally
        own = [*tally.take(), self._peak_tflops, _peak_memory(mesh.device)]
        # As integers, since an NPU has no float64.
        bits = torch.tensor([own], dtype=torch.float64).view(torch.int64).to(mesh.device)
        found = mesh.world.all_gather(bits, 0).cpu().view(torch.float64)
        seconds, tokens, saved, flops, peaks, memory = found.T
        span, copies = seconds.max().item(), mesh.sizes.ranks_per_batch
        count, per_second = round(tokens.sum().item() / copies), 1 / span if span else 0.0
        tflops = flops.mean().item() / copies * per_second / 1e12 if tally.work else None
        utilization = None if tflops is None else tflops / peaks.mean().item()
        return Reading(
            span,
            count,
            count * per_second,
            tflops,
            utilization,
            int(memory.max()),
            round(saved.sum().item() / copies),
        )


class _Tally:
    """Apart from the meter, so that the model's hook does not keep that alive."""

    def __init__(self, work: FlopCount | None, device: torch.device) -> None:
        self.work, self._device = work, device
        self._tokens = self._saved = torch.tensor(0, device=device)
        self._flops = torch.tensor(0.0, device=device)
        self._start: float | None = None

    def start(self, model: nn.Module, _: Any) -> None:
        if model.training and torch.is_grad_enabled():
            self._start = self._start or time.perf_counter()

    def add(self, model: nn.Module, args: Any, kwargs: dict[str, Any], _: Any) -> None:
        parts = parts_of(model)
        stage = parts.stepper.pipeline and parts.stepper.pipeline.stage
        if not (model.training and torch.is_grad_enabled()) or (
            stage and stage.index >= parts.layout.sizes.pp
        ):
            return  # a rank's further stages see the same tokens
        inputs = {n: v for n, v in by_name(model.forward, args, kwargs).items() if isinstance(v, Tensor)}
        if (text := inputs.get("input_ids", inputs.get("inputs_embeds"))) is None or text.ndim < 2:
            self._tokens = self._tokens + next((len(value) for value in inputs.values() if value.ndim), 0)
            return
        shape, mask, positions = text.shape[:2], inputs.get("attention_mask"), inputs.get("position_ids")
        is_real = torch.ones(shape, dtype=torch.bool, device=self._device)
        if mask is not None and mask.shape == shape:
            is_real = mask.to(self._device) != 0
        self._tokens, is_computed = self._tokens + is_real.sum(), None
        if (copies := parts.context.last_copies) is not None:
            is_computed = is_real & ~to_device(copies, self._device)
            self._saved = self._saved + (is_real & ~is_computed).sum()
        if self.work:
            fits = positions is not None and positions.shape in (shape, (1, shape[1]))
            positions = positions.to(self._device) if fits and positions is not None else None
            self._flops = self._flops + self.work.of(is_real, positions, is_computed)

    def take(self) -> tuple[float, ...]:
        """Seconds, tokens, those saved, and operations."""
        totals = (self._tokens, self._saved, self._flops)
        self._tokens, self._saved, self._flops = map(torch.zeros_like, totals)
        counts = [own.item() for own in totals]
        if (start := self._start) is None:
            return 0.0, *counts
        self._start = time.perf_counter()
        return self._start - start, *counts


def _peak_memory(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
