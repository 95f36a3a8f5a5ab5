"""Finding out what a piece of a model computes, by running it on the host."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from fsdp_factory._base.compat.torch_autograd import has_users_hooks
from fsdp_factory._base.scoped import overridden

Function = Callable[..., Tensor]

_TOLERANCE = 1e-4
_MAGNITUDES = (1e-4, 1e-3, 1e-2, 1.0, 30.0, 1e4)
"""The small ones show an epsilon, and the large ones a clamp."""


def noise(*shape: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def tokens(width: int, seed: int = 0) -> Tensor:
    """[2, 3, width], each token of another magnitude."""
    return noise(2, 3, width, seed=seed) * torch.tensor(_MAGNITUDES, device="cpu").view(2, 3, 1)


def alike(actual: object, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    """Each row is judged by its own size."""
    if not isinstance(actual, Tensor) or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(((actual - expected).abs() <= tolerance * expected.abs().amax(-1, keepdim=True)).all())


def computes(module: nn.Module, own: Function, reference: Function, inputs: Sequence[Tensor]) -> bool:
    """Whether `own`, which runs the module, has the reference's values, gradients and dtype."""
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            state, expected = torch.get_rng_state(), _with_gradients(reference, inputs)
            for training in (True, False):
                with _in_mode(module, training):
                    if not all(map(alike, _with_gradients(own, inputs), expected)):
                        return False
            keeps_dtype = own(*(tensor.bfloat16() for tensor in inputs)).dtype == torch.bfloat16
            # Dropout at a small rate may well have spared all of these.
            return keeps_dtype and state.equal(torch.get_rng_state())
    except Exception:  # it takes other inputs, so it is something else
        return False


def has_own_forward(module: nn.Module) -> bool:
    """Somebody has replaced it on this one module, and it is theirs to keep."""
    return "forward" in vars(module)


def as_tried(module: nn.Module, called: Iterable[str] = ()) -> Callable[[], bool]:
    """Whether the module still is what a trial saw. A kernel skips all children but the `called`."""
    forward = type(module).forward
    skipped = {name: child for name, child in module.named_children() if name not in called}
    return lambda: (
        type(module).forward is forward
        and all(
            getattr(module, name) is child and not (has_own_forward(child) or has_users_hooks(child))
            for name, child in skipped.items()
        )
    )


def _with_gradients(function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return [output, *torch.autograd.grad(output, leaves, noise(*output.shape, seed=7))]


@contextmanager
def _in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for part in module.modules():
            stack.enter_context(overridden(part, "training", training))
        yield
