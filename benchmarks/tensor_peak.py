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

    def __init__(self, device_type="cpu"):
        super().__init__()
        self.peak, self._storages, self._device_type = 0, weakref.WeakValueDictionary(), device_type

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(issubclass(own, DTensor) for own in types):
            return NotImplemented  # it comes back as operators on the local tensors
        output = operator(*args, **kwargs or {})
        for tensor in tree_leaves((args, kwargs, output)):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.device.type == self._device_type:
                storage = tensor.untyped_storage()
                self._storages[id(storage)] = storage
        # FSDP resizes storages, so their sizes are read anew.
        self.peak = max(self.peak, self.live)
        return output

    @property
    def live(self):
        return sum(storage.nbytes() for storage in self._storages.values())


def steady_step(model, batches, optimizer=None, reference=False, full_logits=False):
    """This rank's bytes in a step after the first. An accelerator's allocator gives its peak.

    It is the lower of two steps, since gloo's threads let go of a collective's buffers late at random.
    """
    engine, meter, peaks = ParallelEngine.of(model), TensorPeak(), []
    trained = [p for p in model.parameters() if p.requires_grad]
    update = engine.optimizer(optimizer, lr=1e-6) if optimizer else torch.optim.AdamW(trained, lr=1e-6)
    weights = [*model.parameters(), *(engine.frozen_copy("bf16").parameters() if reference else ())]
    with meter:
        for weight in weights:
            weight.to_local().detach()
        for _ in range(3):
            update.zero_grad()
            meter.peak = 0
            if engine.device.type != "cpu":
                torch.accelerator.reset_peak_memory_stats()
            if full_logits:
                (output := model(**batches[0])).loss.backward()
                del output
            else:
                engine.forward_backward(batches)
            update.step()
            peaks.append(
                meter.peak if engine.device.type == "cpu" else torch.accelerator.max_memory_allocated()
            )
    return {
        "peak": min(peaks[1:]),
        "weights": _local_bytes(weights),
        "gradients": _local_bytes(p.grad for p in model.parameters() if p.grad is not None),
        "optimizer": _local_bytes(
            own for state in update.state.values() for own in state.values() if own.ndim
        ),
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
    return sum((own.to_local() if isinstance(own, DTensor) else own).nbytes for own in tensors)
