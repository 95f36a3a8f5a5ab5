"""Models whose widths suit blocks of 32, and several steps with a recipe."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist

from fsdp_factory import ParallelEngine
from fsdp_factory._base.compat.torch_backports import ALL_GATHER
from .parity import create, finish_step, full_tensors

RECIPES = ["mxfp8", "mxfp8-32x32", "float8", "float8-rowwise"]
GATHERS = {
    "off": {"enable_fsdp_low_precision_all_gather": False},
    "on-demand": {},
    "all": {"fsdp_low_precision_all_gather_mode": "all"},
}
_WIDE = {"hidden_size": 128, "intermediate_size": 192}
# The balance loss is taken over ranks but not over micro-batches, so it has no twin in one process.
_EXPERTS = _WIDE | {"output_router_logits": False}
WIDTHS = {
    "llama": _WIDE,
    "phi": _WIDE,
    "gpt2": {"n_embd": 64},
    "mixtral": _EXPERTS,
    "gpt_oss": _EXPERTS | {"head_dim": 32, "intermediate_size": 64},
    "mamba": {"hidden_size": 32, "time_step_rank": 32, "state_size": 16},
    "llama4": _WIDE,
}


def wide(checkpoint, family, **changes):
    return checkpoint(family, **WIDTHS[family] | changes)


def steps(path, batches, parallel=None, weights=None, count=3, **model_args):
    """Each step's result and the weights before it, which are replaced by `weights` if those are given."""
    engine, results = ParallelEngine.of(create(path, parallel, **model_args)), []
    optimizer = torch.optim.SGD(engine.model.parameters(), lr=20)
    own = batches[engine.dp_rank] if engine.dp_size > 1 else [batch for own in batches for batch in own]
    for index in range(count):
        if weights:
            engine.model.load_state_dict(weights[index], strict=False)
        results.append((full_tensors(engine), finish_step(engine, engine.forward_backward(own))))
        optimizer.step()
        optimizer.zero_grad()
    return tuple(zip(*results, strict=True))


def distance(actual, expected):
    """The largest relative error of a matrix's gradient."""
    matrices = (name for name, grad in expected.gradients.items() if grad is not None and grad.ndim > 1)
    return max(
        float((actual.gradients[name] - expected.gradients[name]).norm() / expected.gradients[name].norm())
        for name in matrices
    )


@contextlib.contextmanager
def counting_weight_traffic():
    """Yields a list of the bytes of FSDP's gathers, and twice those of the all-reduces of scales."""
    counted, gather, reduce = [], getattr(dist, ALL_GATHER), dist.all_reduce

    def gathering(output, *args, **kwargs):
        counted.append(output.nbytes)
        return gather(output, *args, **kwargs)

    def reducing(tensor, op=dist.ReduceOp.SUM, *args, **kwargs):
        counted.append(2 * tensor.nbytes * (op == dist.ReduceOp.MAX))
        return reduce(tensor, op, *args, **kwargs)

    with mock.patch.multiple(dist, **{ALL_GATHER: gathering}, all_reduce=reducing):
        yield counted
