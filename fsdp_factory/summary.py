"""The few lines that tell a user what was built."""

from transformers import PreTrainedModel

from .config.patterns import generalize
from .errors import abridge
from .models.origin import origin_of
from .parallel.layout import Layout
from .parallel.mesh import Mesh
from .parallel.shards import Shards, local


def summarize(model: PreTrainedModel, layout: Layout, mesh: Mesh, shards: Shards) -> str:
    plan, sizes = layout.config.fsdp_plan, layout.sizes
    count = sum(parameter.numel() for parameter in shards.parameters.values())
    held = sum(local(parameter).nbytes for parameter in shards.parameters.values())
    units = [name for name in layout.units if name]
    rows = [
        (
            "ranks",
            f"{sizes.world} on {mesh.device.type}: {sizes.replicas} replica(s) x {sizes.fsdp} shard(s)",
        ),
        ("weights", f"{held / 2**20:,.1f} MiB on rank 0" + ", in host memory" * plan.cpu_offload),
        ("units", f"{_modules(units)} and the root" if units else "the root alone, gathered whole"),
        ("unsharded", layout.replicated and _modules(list(layout.replicated))),
        ("recompute", layout.recomputed and _modules(list(layout.recomputed))),
        ("dtypes", f"compute {plan.param_dtype}, reduce {plan.reduce_dtype}, store fp32"),
        ("loss", _loss(layout)),
        *(("note", note) for note in origin_of(model).notes),
    ]
    lines = (f"  {label:<10}{text}" for label, text in rows if text)
    return "\n".join([f"{type(model).__name__}, {count:,} parameters", *lines])


def _modules(names: list[str]) -> str:
    return f"{abridge(generalize(names))} ({len(names)})"


def _loss(layout: Layout) -> str:
    if layout.head.output_layer:
        return f"chunked, {layout.config.chunk_loss_size} tokens at a time"
    return f"the model's own, with full logits: {layout.head.why_not}"
