"""Measuring what the planner predicts. It shares no code with the planner."""

import collections
import weakref

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsdp_factory import ParallelEngine


class TensorPeak(TorchDispatchMode):
    """After each operator, adds up the storages that any operator has touched and that are still alive."""

    def __init__(self):
        super().__init__()
        self.peak, self._storages = 0, weakref.WeakValueDictionary()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(issubclass(own, DTensor) for own in types):
            return NotImplemented  # it comes back as operators on the local tensors
        output = operator(*args, **kwargs or {})
        for tensor in tree_leaves((args, kwargs, output)):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                self._storages[id(storage)] = storage
        # FSDP resizes storages, so their sizes are read anew.
        self.peak = max(self.peak, self.live)
        return output

    @property
    def live(self):
        return sum(storage.nbytes() for storage in self._storages.values())


def steady_step(model, batches):
    """This rank's bytes in a step with AdamW after the first. An accelerator's allocator gives its peak.

    It is the lower of two steps, since gloo's threads let go of a collective's buffers late at random.
    """
    engine, meter, peaks = ParallelEngine.of(model), TensorPeak(), []
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-6)
    with meter:
        for _ in range(3):
            optimizer.zero_grad()
            meter.peak = 0
            if engine.device.type != "cpu":
                torch.accelerator.reset_peak_memory_stats()
            engine.forward_backward(batches)
            optimizer.step()
            peaks.append(
                meter.peak if engine.device.type == "cpu" else torch.accelerator.max_memory_allocated()
            )
    moments = [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    return {
        "peak": min(peaks[1:]),
        "weights": _local_bytes(model.parameters()),
        "gradients": _local_bytes(p.grad for p in model.parameters() if p.grad is not None),
        "optimizer": _local_bytes(moments),
    }


def streaming_peak(engine):
    """What streaming the weights holds beside the shards, in units of the largest full tensor.

    It is the lowest of three passes, since gloo's threads let go of a collective's buffers late at random.
    """
    parameters, peaks = list(engine.model.parameters()), []
    for _ in range(3):
        with TensorPeak() as meter:
            for parameter in parameters:
                parameter.to_local().detach()
            shards = meter.live
            collections.deque(engine.named_full_tensors(), 0)
        peaks.append(meter.peak - shards)
    return min(peaks) / max(parameter.numel() * parameter.element_size() for parameter in parameters)


def _local_bytes(tensors):
    return sum(tensor.to_local().nbytes for tensor in tensors)
