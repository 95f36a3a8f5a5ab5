"""What a step costs whatever the clock says: bytes sent, and waits of the host. The tests hold both."""

import inspect
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsdp_factory import ModelFactory, ParallelEngine
from fsdp_factory._base import kept
from fsdp_factory._base.compat.torch_backports import ALL_GATHER, REDUCE_SCATTER

TOKENS, MICRO_BATCHES = 256, 2
LAYOUTS = {
    "fsdp": {},
    "replica": {"fsdp_size": 1},
    "tp": {"tp_size": 2},
    "cp": {"cp_size": 2},
    "ep": {"ep_size": 2},
}
"""By the axis on which two ranks lie. `ep` needs a model with experts in each layer."""

aten = torch.ops.aten


def prepared_step(path: str, parallel: dict[str, Any], layers: int | None = None) -> tuple[Any, Any]:
    overrides = {"num_hidden_layers": layers} if layers else {}
    model = ModelFactory.create({"model_name_or_path": path, "config_overrides": overrides}, parallel)
    engine = ParallelEngine.of(model)
    generator = torch.Generator().manual_seed(engine.dp_rank)
    rows = torch.randint(model.config.vocab_size, (MICRO_BATCHES, 1, TOKENS), generator=generator)

    def step() -> None:
        engine.forward_backward([{"input_ids": ids, "labels": ids} for ids in rows])
        engine.clip_grad_norm_(1.0)
        model.zero_grad()

    return engine, step


def bytes_sent(path: str, axis: str) -> tuple[float, float]:
    """By this rank in one step on the axis, and the least that would do."""
    engine, step = prepared_step(path, LAYOUTS[axis])
    elsewhere: list[int] = []

    def note(experts: Any, args: Any) -> None:
        """The tokens that chose an expert on the other rank."""
        elsewhere.append(int((args[1] // len(experts.down_proj) != dist.get_rank()).any(1).sum()))

    for layer in engine.model.model.layers if axis == "ep" else ():
        layer.mlp.experts.register_forward_pre_hook(note)
    with counting_bytes(axis) as sent:
        step()
    return sent[axis], least_bytes(engine, axis, sum(elsewhere))


def least_bytes(engine: Any, axis: str, routed_away: int) -> float:
    """For two ranks and a Llama-like model. A ring sends half of what it gathers, and all that it sums."""
    model, config = engine.model, engine.model.config
    width = 4 if engine.config.fsdp_plan.param_dtype == "fp32" else 2
    layers, hidden = config.num_hidden_layers, TOKENS * config.hidden_size * width
    weights = sum(p.numel() for p in model.parameters())
    if axis == "fsdp":  # backward starts with the last block, and with the parameters outside the blocks
        gathered_again = sum(p.numel() for p in model.model.layers[:-1].parameters())
        return MICRO_BATCHES * ((weights + gathered_again) * width + weights * 4) / 2
    if axis == "replica":
        return weights * 4
    if axis == "tp":  # attention and MLP in both passes, the embedding's output, and the head's input
        return MICRO_BATCHES * (4 * layers + 2) * hidden
    if axis == "cp":  # in both passes, half of its half of the queries, keys, values and outputs
        keys = config.num_key_value_heads / config.num_attention_heads
        return MICRO_BATCHES * layers * 2 * (2 + 2 * keys) * hidden / 4
    # Such a token goes there once and comes back, in both passes. True for the ranks' mean.
    return 4 * routed_away * config.hidden_size * width


@contextmanager
def counting_bytes(axis: str) -> Iterator[Counter[str]]:
    """What FSDP does not send counts for `axis`."""
    sent: Counter[str] = Counter()

    def size(name: str, group: Any, /, *args: Any, **kwargs: Any) -> float:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        ranks, largest = dist.get_world_size(group), max(tensor.nbytes for tensor in tensors)
        if name == "all_to_all_single" and len(args) > 3:
            rows, splits = args[1], args[3]
            return rows.nbytes * (1 - splits[dist.get_rank(group)] / max(len(rows), 1))
        return largest * (ranks - 1) / ranks * (2 if name == "all_reduce" else 1)

    def counted(name: str) -> Any:
        collective = getattr(dist, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            group = next((x for x in (*args, *kwargs.values()) if isinstance(x, dist.ProcessGroup)), None)
            is_fsdps = any("_fsdp_collectives" in file for file in _callers())
            owner = ("replica" if name == "all_reduce" else "fsdp") if is_fsdps else axis
            sent[owner] += size(name, group, *args, **kwargs)
            return collective(*args, **kwargs)

        return call

    with ExitStack() as stack:
        for name in ("all_reduce", ALL_GATHER, REDUCE_SCATTER, "all_to_all_single"):
            stack.enter_context(mock.patch.object(dist, name, counted(name)))
        yield sent


def waits(path: str, parallel: dict[str, Any]) -> tuple[float, float]:
    """For each layer of a micro-batch, both passes together, and for the rest of a step."""
    counts = []
    for layers in (1, 2):
        _, step = prepared_step(path, parallel, layers)
        for _ in range(4):  # the first calls check that peers have the same batch
            step()
        with CountingWaits() as counter:
            step()
        counts.append(counter.count)
    return (counts[1] - counts[0]) / MICRO_BATCHES, 2 * counts[0] - counts[1]


class CountingWaits(TorchDispatchMode):
    """Of operators after which the host has waited for an accelerator. Blocking copies to it count too."""

    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs := kwargs or {}))
        on_host = {leaf.is_cpu for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)}
        if False in on_host and _waits(operator, args, kwargs, True in on_host):
            modes = (__file__, kept.__file__)
            caller = next(file for file in _callers() if not ("/torch/" in file or file in modes))
            self.count += "stand_in" not in caller  # its kernels compute on the host
        return result


def _waits(operator: Any, args: Any, kwargs: dict[str, Any], has_host_tensor: bool) -> bool:
    packet = operator.overloadpacket
    if packet.__name__ in ("_to_copy", "copy_"):
        return has_host_tensor and not (kwargs.get("non_blocking") or args[2:] == (True,))
    if packet in (aten.index, aten.index_put, aten.index_put_):
        return any(index is not None and (index.dtype == torch.bool or index.is_cpu) for index in args[1])
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return packet is aten.lift_fresh or (
        kwargs.get("output_size") is None and not tags.isdisjoint(operator.tags)
    )


def _callers() -> Iterator[str]:
    return (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))


class CountingKernels(TorchDispatchMode):
    """Of operators that write something, with the bytes that those other than matmuls read and write."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: Counter[str] = Counter()
        self.other_bytes = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **(kwargs := kwargs or {})), operator.overloadpacket.__name__
        if not (
            operator.is_view or "empty" in name or name == "_unsafe_view" or operator.namespace == "profiler"
        ):
            self.kernels[name] += 1
            read, written = (
                [leaf.nbytes for leaf in tree_leaves(own) if isinstance(leaf, Tensor)]
                for own in (args, result)
            )
            if name in ("gather", "index", "index_select"):
                read = written
            elif name == "scatter_":  # it touches only what its index names
                read, written = read[1:], []
            self.other_bytes += 0 if name.removesuffix("_").endswith("mm") else sum(read + written)
        return result
