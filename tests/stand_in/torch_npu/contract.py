"""Defining an op with torch_npu's schema, and holding its callers to the documented limits."""

from collections import Counter
from itertools import compress

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)

calls = Counter()
with_backward = {}
"""Both by op."""
_library = torch.library.Library("npu", "DEF")


def require(condition, limit):
    if not condition:
        raise RuntimeError(f"beyond an Ascend limit: {limit}")


def require_one_dtype(*tensors, among=FLOATS):
    dtypes = {tensor.dtype for tensor in tensors}
    require(len(dtypes) == 1 and dtypes <= set(among), f"one dtype of {among}, not {dtypes}")


def op(arguments, results, has_backward):
    """The decorated function gets the tensors on the host, and all arguments by name."""

    def define(function):
        with_backward[name := function.__name__] = has_backward
        _library.define(f"{name}({arguments}) -> {results}")
        schema = getattr(torch.ops.npu, name).default._schema
        defaults = {argument.name: argument.default_value for argument in schema.arguments}

        def kernel(*args, **kwargs):
            leaves, structure = tree_flatten(defaults | dict(zip(defaults, args, strict=False)) | kwargs)
            device = torch.device("npu", torch.npu.current_device())
            for tensor in filter(torch.is_tensor, leaves):
                require(type(tensor) in (torch.Tensor, torch.nn.Parameter), f"{name} takes plain tensors")
                require(tensor.device == device, f"{name} takes tensors on {device}, not {tensor.device}")
                wants_gradient = tensor.requires_grad and torch.is_grad_enabled()
                require(has_backward or not wants_gradient, f"{name} has no backward")
            calls[name] += 1

            def run(*leaves, device=device):
                with torch.autocast("cpu", enabled=False):
                    outputs = function(**tree_unflatten(_moved(leaves, "cpu"), structure))
                return _moved(tree_map_only(torch.Tensor, torch.Tensor.contiguous, outputs), device)

            return _OneNode.apply(run, *leaves) if has_backward else run(*leaves)

        _library.impl(name, kernel, "CompositeImplicitAutograd")
        return function

    return define


class _OneNode(torch.autograd.Function):
    """Nodes on the host would run in another thread, and so shuffle the order of the device's."""

    @staticmethod
    def forward(ctx, run, *leaves):
        ctx.run, ctx.others = run, [None if torch.is_tensor(leaf) else leaf for leaf in leaves]
        ctx.save_for_backward(*(leaf if torch.is_tensor(leaf) else None for leaf in leaves))
        return run(*leaves)

    @staticmethod
    def backward(ctx, grad, *_):
        is_wanted = ctx.needs_input_grad[1:]
        leaves = [
            other if tensor is None else tensor.detach().cpu().requires_grad_(wanted)
            for tensor, other, wanted in zip(ctx.saved_tensors, ctx.others, is_wanted, strict=True)
        ]
        with torch.enable_grad():
            output = tree_flatten(ctx.run(*leaves, device="cpu"))[0][0]
        grads = iter(torch.autograd.grad(output, list(compress(leaves, is_wanted)), grad.cpu()))
        return None, *(next(grads).to(grad.device) if wanted else None for wanted in is_wanted)


def _moved(tree, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)
