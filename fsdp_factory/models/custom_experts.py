"""Custom experts modules, which bypass transformers' experts interface.

Their own forward is all that says what they compute. So a rank runs it on its own experts, and what has to be
known is only how it is called. That goes by its number of arguments, and is checked on a small twin.
"""

import copy
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fsdp_factory._base.scoped import overridden
from .structure import enclosing, is_experts, map_parameters

Route = Callable[[Tensor, Tensor, Tensor], Tensor]
"""The interface's own call: [tokens, features], each token's chosen experts, and their weights."""


class _Convention:
    def call(self, route: Route, count: int, *args: Any) -> Tensor:
        """Answers the model's call through `route`."""
        raise NotImplementedError

    def arguments(self, rows: Tensor, sizes: Sequence[int]) -> tuple[Any, ...]:
        """A call for rows that are sorted by expert, `sizes[i]` of them for expert i."""
        raise NotImplementedError

    def rows_of(self, output: Tensor, sizes: Sequence[int]) -> Tensor:
        return output.flatten(0, -2)


@dataclass(frozen=True)
class _Routed(_Convention):
    """(hidden states, chosen experts, their weights), as in DBRX."""

    has_batch_dim: bool = False

    def call(self, route: Route, count: int, *args: Any) -> Tensor:
        hidden, chosen, weights = args
        output = route(*(tensor.flatten(0, -2) for tensor in (hidden, chosen, weights)))
        return output.unflatten(0, hidden.shape[:-1])

    def arguments(self, rows: Tensor, sizes: Sequence[int]) -> tuple[Any, ...]:
        hidden = rows[None] if self.has_batch_dim else rows
        return hidden, _expert_of_row(rows, sizes), rows.new_ones(len(rows), 1)


class _Sorted(_Convention):
    """(rows sorted by expert, the number that each has), as in JetMoE."""

    def call(self, route: Route, count: int, *args: Any) -> Tensor:
        rows, sizes = args
        return route(*_Routed().arguments(rows, sizes))

    def arguments(self, rows: Tensor, sizes: Sequence[int]) -> tuple[Any, ...]:
        return rows, list(sizes)


def chosen_rows(rows: Tensor, experts: int) -> Tensor:
    """The planner, whose rows have no values, replaces this."""
    return rows.detach().any(-1).nonzero().squeeze(1)


class _Dense(_Convention):
    """(all tokens once for each expert, zero where it was not chosen), as in Llama 4. Zeros stay at home."""

    def call(self, route: Route, count: int, *args: Any) -> Tensor:
        (rows,) = args
        kept = chosen_rows(rows, count)
        output = route(rows[kept], (kept // (len(rows) // count))[:, None], rows.new_ones(len(kept), 1))
        return output.new_zeros(len(rows), output.shape[1]).index_copy(0, kept, output)

    def arguments(self, rows: Tensor, sizes: Sequence[int]) -> tuple[Any, ...]:
        return (pad_sequence(list(rows.split(list(sizes))), batch_first=True).flatten(0, 1),)

    def rows_of(self, output: Tensor, sizes: Sequence[int]) -> Tensor:
        return torch.cat([own[:size] for own, size in zip(output.chunk(len(sizes)), sizes, strict=True)])


_BY_ARGUMENTS: dict[int, list[_Convention]] = {1: [_Dense()], 2: [_Sorted()], 3: [_Routed(), _Routed(True)]}


@dataclass(frozen=True)
class CustomExperts:
    count: int
    """Each of its parameters has them one after another in its first dimension."""
    convention: _Convention
    output_width: int

    def answering(self, module: nn.Module, route: Route) -> Callable[..., Tensor]:
        """A forward for the module that has `route` do the work."""
        signature = inspect.signature(module.forward)

        def forward(*args: Any, **kwargs: Any) -> Tensor:
            return self.convention.call(route, self.count, *signature.bind(*args, **kwargs).args)

        return forward

    def run(
        self, module: nn.Module, forward: Callable[..., Tensor], rows: Tensor, sizes: list[int]
    ) -> Tensor:
        """The module's own forward, when it holds only `len(sizes)` of the experts."""
        # One more row, since not every forward copes with none, and backward has to come by here.
        rows, sizes = torch.cat([rows, rows.new_zeros(1, rows.shape[1])]), [*sizes[:-1], sizes[-1] + 1]
        with _counting(module, self.count, len(sizes)):
            return self.convention.rows_of(forward(*self.convention.arguments(rows, sizes)), sizes)[:-1]


def find_custom_experts(model: nn.Module) -> dict[str, CustomExperts]:
    customs, by_kind = dict[str, CustomExperts](), dict[object, CustomExperts | None]()
    for name, module in model.named_modules():
        if (count := _count_of(module)) and not enclosing(name, customs):
            kind = (type(module), *(parameter.shape for parameter in module.parameters()))
            if kind not in by_kind:
                by_kind[kind] = _checked(module, count)
            if custom := by_kind[kind]:
                customs[name] = custom
    return customs


def count_experts(model: nn.Module, customs: Mapping[str, CustomExperts]) -> dict[str, int]:
    """By module, of either kind."""
    return {
        name: customs[name].count if name in customs else len(module.down_proj)
        for name, module in model.named_modules()
        if name in customs or is_experts(module)
    }


def _count_of(module: nn.Module) -> int | None:
    count = vars(module).get("num_experts")
    if not isinstance(count, int) or count < 2:
        return None
    if any(is_experts(inner) or isinstance(inner, nn.Linear | nn.Embedding) for inner in module.modules()):
        return None  # it holds experts, or their router
    shapes = [parameter.shape for parameter in module.parameters()]
    # A router has a single vector for each expert.
    are_stacked = all(len(shape) > 1 and shape[0] % count == 0 for shape in shapes)
    has_matrices = any(len(shape) > 2 or shape[0] > count for shape in shapes if shape)
    return count if are_stacked and has_matrices else None


def _checked(module: nn.Module, count: int) -> CustomExperts | None:
    """None unless single experts give the rows and gradients that the whole module gives."""
    if not (conventions := _BY_ARGUMENTS.get(len(inspect.signature(module.forward).parameters))):
        return None
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        torch.default_generator.manual_seed(0)
        twin, factor, widths = _small_twin(module, count)
        for convention, width in itertools.product(conventions, widths):
            try:
                return CustomExperts(
                    count, convention, factor * _compare(twin, CustomExperts(count, convention, 0), width)
                )
            except Exception:  # mostly another width than that of its input
                continue
    return None


def _compare(twin: nn.Module, custom: CustomExperts, width: int) -> int:
    """Returns the width of the output."""
    sizes = [2, *[0] * (custom.count - 2), 3]
    rows, *routing = custom.convention.arguments(torch.randn(sum(sizes), width), sizes)
    routing = [torch.rand_like(x) if isinstance(x, Tensor) and x.is_floating_point() else x for x in routing]
    rows.requires_grad_()

    def expert_by_expert(hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        outputs = []
        for expert, own in zip((0, custom.count - 1), hidden.split([sizes[0], sizes[-1]]), strict=True):
            single = copy.deepcopy(twin)
            map_parameters(single, functools.partial(_part, custom.count, expert))
            outputs.append(custom.run(single, single.forward, own, [len(own)]))
        return torch.cat(outputs) * weights

    expected = twin(rows, *routing)
    actual = custom.convention.call(expert_by_expert, custom.count, rows, *routing)
    noise = torch.randn_like(expected)
    gradients = (torch.autograd.grad(output, rows, noise)[0] for output in (actual, expected))
    torch.testing.assert_close((actual, next(gradients)), (expected, next(gradients)), rtol=1e-3, atol=1e-4)
    return expected.shape[-1]


def _small_twin(module: nn.Module, count: int) -> tuple[nn.Module, int, list[int]]:
    """With all widths divided by one factor. Returns that too, and the widths."""
    shapes = {id(p): (len(p) // count, *p.shape[1:]) for p in module.parameters()}
    widths = {size for shape in shapes.values() for size in shape if size > 1}
    common = math.gcd(*widths)
    factor = common // math.gcd(common, 4)

    def small(shape: tuple[int, ...]) -> nn.Parameter:
        first, *rest = (max(size // factor, 1) for size in shape)
        return nn.Parameter(torch.randn(first * count, *rest) / max(rest) ** 0.5)

    twin = copy.deepcopy(module, {key: small(shape) for key, shape in shapes.items()}).eval()
    for settings in map(vars, twin.modules()):
        for name, value in settings.items():
            if type(value) is int and (value in widths or 2 * value in widths) and not _counts_experts(name):
                settings[name] = value // factor
    return twin, factor, sorted(width // factor for width in widths)


def _part(count: int, expert: int, parameter: Tensor) -> Tensor:
    return parameter.detach().chunk(count)[expert]


@contextmanager
def _counting(module: nn.Module, full: int, own: int) -> Iterator[None]:
    with ExitStack() as stack:
        for owner in module.modules():
            for name in [n for n, value in vars(owner).items() if _counts_experts(n) and value == full]:
                stack.enter_context(overridden(owner, name, own))
        yield


def _counts_experts(name: str) -> bool:
    return name.endswith("_experts")


def _expert_of_row(rows: Tensor, sizes: Sequence[int]) -> Tensor:
    counts = torch.as_tensor(sizes, device=rows.device)
    return torch.repeat_interleave(counts, output_size=len(rows))[:, None]
