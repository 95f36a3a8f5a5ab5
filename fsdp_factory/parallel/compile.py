"""Compiling a model block by block.

The compiler sees the model's own code, float8 linear layers, and one rank's varlen attention as an operator.
Whatever else a pass has added inside a block, such as a collective, a reseeding or a dispatch of tokens, runs
as it is between the graphs. Blocks that are alike share their graphs.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import Cache, PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.chain import Forward, chain, existing_chain
from fsdp_factory._base.compat.hf_models import gate_of_class, has_own_gate, set_experts_gate
from fsdp_factory._base.compat.names import require_names
from fsdp_factory._base.compat.torch_backports import compile_with
from fsdp_factory._base.compat.torch_compiler import map_hooks, tracing_settings
from fsdp_factory._base.compat.torch_internals import leaves_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.structure import is_experts, output_dim
from .forward_context import current_context
from .layout import Layout

RECOMPILE_LIMIT = 32
"""For each function. Kinds of block, masks or none, and rows of one or more multiply."""
_TOOLCHAINS = {
    "cpu": "a C++ compiler",
    "cuda": "Triton",
    "npu": "the triton-ascend that is made for this torch",
}


@functools.cache
def check_compiler(device: torch.device) -> None:
    """It would otherwise fail in the first step, after the weights are loaded."""
    require_names("compiler")
    try:
        _compile(_trial)(torch.ones(2, device=device))
    except Exception as error:
        cause = " ".join(str(error).strip().partition("\n\n")[0].split())
        raise PlanError(
            f"compile=True, but torch.compile does not work on this host's {device.type}: {cause}. "
            f"It needs {_TOOLCHAINS[device.type]}. Install that, or set compile=False."
        ) from error


def apply_compile(model: PreTrainedModel, layout: Layout, _: object) -> None:
    """Runs before the passes that wrap a block, while a changed forward is still someone else's."""
    if not layout.compiled:
        return
    # Blocks of another kind could meet the guards of a graph that ends before they differ.
    by_kind = functools.cache(lambda *kinds: _compile(_call))

    def compiled(module: nn.Module) -> Forward:
        return by_kind(*map(type, module.modules()))

    # Sequence parallelism wraps a block's sublayers, which would hide their own code too.
    sublayers = (name for span in layout.tensor.spans for name in span.sublayers)
    for name in (*layout.compiled, *sublayers):
        if name not in layout.compiled and _routes(model.get_submodule(name)):
            continue
        if not _is_changed(module := model.get_submodule(name)):
            chain(module).wrap("compile", _in_training, module, compiled(module))
        elif name in layout.compiled:
            log.warning_once(f"A {type(module).__name__} whose forward was replaced stays uncompiled.")
    for experts in filter(is_experts, _inside(model, layout.compiled)):
        if experts.has_gate and not has_own_gate(experts):
            set_experts_gate(experts, functools.partial(_gate, experts, compiled(experts)))


def hide_passes(model: PreTrainedModel, layout: Layout, _: object) -> None:
    """Runs after the last pass."""
    for module in _inside(model, layout.compiled):
        map_hooks(module, lambda hook: functools.wraps(hook)(functools.partial(_as_it_is, hook)))
        is_traced = layout.fp8.is_traced and _is_fp8_linear(module)
        if (_is_changed(module) and not is_traced) or _routes(module):
            chain(module).wrap("compile.skip", _as_it_is)


def _routes(module: nn.Module) -> bool:
    """Experts, whose shapes depend on the routing, and their layer, which would add two small graphs."""
    return is_experts(module) or any(map(is_experts, module.children()))


def _is_fp8_linear(module: nn.Module) -> bool:
    own = existing_chain(module)
    return own is not None and str(own) == "fp8" and output_dim(module) is not None


def _gate(experts: nn.Module, compiled: Forward, projected: torch.Tensor) -> torch.Tensor:
    if not torch.is_grad_enabled() or len(projected) < 2:  # so few rows would get graphs of their own
        return gate_of_class(experts, projected)
    with tracing_settings(RECOMPILE_LIMIT):
        return compiled(gate_of_class, experts, projected)


def _compile(function: Forward) -> Forward:
    # Dynamic from the first call: a block must be recomputed by the graph that ran its forward.
    return compile_with(function, dynamic=True, recompile_limit=RECOMPILE_LIMIT, isolate_recompiles=True)


def _inside(model: nn.Module, blocks: tuple[str, ...]) -> Iterator[nn.Module]:
    for block in map(model.get_submodule, blocks):
        yield from (module for module in block.modules() if module is not block)


def _is_changed(module: nn.Module) -> bool:
    return any(callable(value) and hasattr(type(module), name) for name, value in vars(module).items())


def _in_training(module: nn.Module, compiled: Forward, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if obstacle := _obstacle(module, (args, kwargs)):
        log.warning_once(f"A call is not compiled if {obstacle}.")
        return forward(*args, **kwargs)
    with tracing_settings(RECOMPILE_LIMIT):
        return compiled(forward, *args, **kwargs)


def _obstacle(module: nn.Module, inputs: object) -> str | None:
    if any(isinstance(leaf, Cache) for leaf in leaves_in(inputs)):
        return "its blocks pass a cache on, since each block would need graphs of its own"
    if (hooked := current_context().hooked - {module}) and not hooked.isdisjoint(module.modules()):
        return "a module inside a block has a hook, for which split tensors are all-gathered"
    if (state := current_context().cp) and state.backbone.counting_sites:
        return "its tokens are packed or split, and the model's attention counts positions itself"
    return None


def _call(function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _as_it_is(function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _trial(values: torch.Tensor) -> torch.Tensor:
    return values + 1
