"""The `hccl` backend: gloo, for just those calls that HCCL takes."""

import os
import zlib

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from .contract import FLOATS, require

REDUCTIONS = (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MAX, dist.ReduceOp.MIN)
REDUCIBLE = (*FLOATS, torch.int8, torch.int16, torch.int32, torch.int64)
MOVABLE = (*REDUCIBLE, torch.uint8, torch.bool)

communicators = {}
os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # torch cannot record a group that is written in Python


class HCCL(dist.ProcessGroup):
    """What it does not define, such as gather and scatter, fails."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "hccl"

    def setGroupName(self, name):
        self._name = name

    def getGroupName(self):
        return self._name

    def _get_backend(self, device):
        return self

    @property
    def _device_types(self):
        return [torch.device("npu")]

    def _get_sequence_number_for_group(self):
        return self.gloo._get_sequence_number_for_group()

    def get_hccl_comm_name(self, global_rank):
        require(global_rank == dist.get_rank(), "this process's global rank")
        communicators[self._name] = self
        return self._name

    def barrier(self, opts=None):
        return self.gloo.barrier()

    def broadcast(self, tensors, opts):
        return self.gloo.broadcast(self._admit("broadcast", *tensors), opts)

    def allreduce(self, tensors, opts=None):
        (tensor,) = self._admit("all-reduce", *tensors)
        self._reduce(tensor, opts)
        return _done(tensors)

    def allgather(self, outputs, inputs, opts=None):
        own, *parts = self._admit("all-gather", *inputs, *outputs[0])
        require(all(part.shape == own.shape for part in parts), "parts of one size")
        return self.gloo.allgather([parts], [own])

    def all_gather_single(self, output, input, opts=None):
        whole, own = self._admit("all-gather", output, input)
        self.gloo.allgather([list(whole.view(self.size(), own.numel()))], [own.flatten().clone()]).wait()
        return _done(output)

    def reduce_scatter_single(self, output, input, opts=None):
        own, whole = self._admit("reduce-scatter", output, input)
        self._reduce(total := whole.clone(), opts)
        own.copy_(total.view(self.size(), *own.shape)[self.rank()])
        return _done(output)

    def all_to_all_single(self, output, input, received, sent, opts=None):
        return self.gloo.alltoall_base(*self._admit("all-to-all", output, input, sized=False), received, sent)

    def all_gather_single_coalesced(self, outputs, inputs, opts=None):
        for pair in zip(outputs, inputs, strict=True):
            self.all_gather_single(*pair)
        return _done(outputs)

    # torch's names up to 2.12
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    alltoall_base, allgather_into_tensor_coalesced = all_to_all_single, all_gather_single_coalesced

    def send(self, tensors, peer, tag):
        return self.transfer([(dist.isend, tensors[0], peer)])

    def recv(self, tensors, peer, tag):
        return self.transfer([(dist.irecv, tensors[0], peer)])

    def transfer(self, batch):
        """A send ends only once its receive is posted, and nothing overtakes it but what is in its batch.

        There are no tags: transfers between two ranks are matched by their order.
        """
        works, sizes = [], []
        for start, tensor, peer in batch:
            run = self.gloo.send if start is dist.isend else self.gloo.recv
            sizes.append((size := torch.tensor([tensor.nbytes]), tensor.nbytes))
            works += [run([size], peer, 0), run(_on_host([tensor]), peer, 0)]
        for work in works:
            work.wait()
        require(all(sent == room for sent, room in sizes), "a receive of the size of its send")
        return _done([])

    def _admit(self, kind, *tensors, sized=True):
        """Ranks that disagree would hang on hardware, or read each other's bytes wrongly."""
        views, call = _on_host(tensors), f"{kind} of {tensors[0].numel() if sized else ''} {tensors[0].dtype}"
        digest = zlib.crc32(call.encode())
        self.gloo.allreduce(extremes := torch.tensor([digest, -digest]), dist.ReduceOp.MAX).wait()
        require(extremes.sum() == 0, f"the same call on all ranks, and this one's is the {call}")
        return views

    def _reduce(self, tensor, opts):
        reduction = opts.reduceOp.op if opts else dist.ReduceOp.SUM
        require(reduction in REDUCTIONS and tensor.dtype in REDUCIBLE, f"no {reduction} of {tensor.dtype}")
        self.gloo.allreduce(tensor, dist.ReduceOp(reduction)).wait()


def _on_host(tensors):
    for tensor in tensors:
        require(tensor.device == torch.device("npu", torch.npu.current_device()), f"not on {tensor.device}")
        require(tensor.is_contiguous(), "contiguous tensors")
        require(tensor.dtype == tensors[0].dtype in MOVABLE, f"no {tensor.dtype} here")
    return [torch.ops.stand_in.on_host(tensor.detach()) for tensor in tensors]


def _done(result):
    future = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def batch_isend_irecv(operations, of_others=dist.batch_isend_irecv):
    if not isinstance(group := operations[0].group or dist.group.WORLD, HCCL):
        return of_others(operations)
    return [group.transfer([(own.op, own.tensor, own.group_peer) for own in operations])]


dist.batch_isend_irecv = batch_isend_irecv  # torch_npu has its own too
dist.Backend.register_backend("hccl", HCCL, devices=["npu"])
