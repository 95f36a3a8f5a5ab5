"""Defining an op with torch_npu's schema, and holding its callers to the documented limits."""

from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)

calls = Counter()
"""By op."""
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
        name = function.__name__
        _library.define(f"{name}({arguments}) -> {results}")
        schema = getattr(torch.ops.npu, name).default._schema
        defaults = {argument.name: argument.default_value for argument in schema.arguments}

        def kernel(*args, **kwargs):
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            device = torch.device("npu", torch.npu.current_device())
            for tensor in tensors:
                require(type(tensor) in (torch.Tensor, torch.nn.Parameter), f"{name} takes plain tensors")
                require(tensor.device == device, f"{name} takes tensors on {device}, not {tensor.device}")
                wants_gradient = tensor.requires_grad and torch.is_grad_enabled()
                require(has_backward or not wants_gradient, f"{name} has no backward")
            calls[name] += 1
            given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
            with torch.autocast("cpu", enabled=False):
                outputs = function(**tree_map_only(torch.Tensor, torch.Tensor.cpu, given))
            return tree_map_only(torch.Tensor, lambda tensor: tensor.contiguous().to(device), outputs)

        _library.impl(name, kernel, "CompositeImplicitAutograd")
        return function

    return define
