"""A copy of a model that runs at full width and depth in almost no memory or time.

Its linear layers have no weights. Each reduces a token's input to one number, its fingerprint, and expands
that into an output that looks random. Everything between the layers is the model's own code.
"""

import functools
import inspect
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from fsdp_factory._base.chain import FOREIGN, Forward, chain, has_foreign_implementation
from fsdp_factory._base.compat.hf_models import attention_of, set_attention
from fsdp_factory._base.compat.torch_internals import tensors_in
from fsdp_factory.models.custom_experts import count_experts, find_custom_experts
from fsdp_factory.models.inputs import signal_shape
from fsdp_factory.models.structure import (
    configs_in,
    input_embeddings,
    is_experts,
    map_parameters,
    output_dim,
    silence_noise,
    stacked_names,
    widths,
)
from fsdp_factory.models.weights import materialize_buffers
from ..placement import Split, chunk_ranges
from ..rng import seeded

BATCH, LENGTH = 2, 16
"""Enough tokens that a ReLU is all but sure to pass each feature for one of them."""
OUTPUT = ""
"""The name under which the model's own output is fingerprinted."""

_LARGEST_RANDOM_WEIGHT = 2**18
_LARGEST_WRITTEN_WEIGHT = 2**8
"""A model may clamp a few coefficients in place."""
_OFFSETS = 997
_METADATA = {"dtype", "device", "shape", "size", "ndim", "dim", "requires_grad"}

LinearHandler = Callable[[str, Tensor], Tensor]


class ProxyModel:
    def __init__(self, model: PreTrainedModel) -> None:
        """Takes over `model`, which is a weightless copy."""
        self.model = model
        _make_runnable(self.model)
        modules = dict(self.model.named_modules())
        self.linears = {name: module for name, module in modules.items() if output_dim(module) is not None}
        embeddings: dict[str, Any] = {
            n: m
            for n, m in modules.items()
            if isinstance(m, nn.Embedding)
            and _looks_up_tokens(m, self.model)
            and not has_foreign_implementation(m)
        }
        experts = [module for module in modules.values() if is_experts(module)]
        self.customs = find_custom_experts(self.model)
        self.expert_counts = count_experts(self.model, self.customs)
        customs = {modules[name]: custom for name, custom in self.customs.items()}
        unused = [m.weight for m in (*self.linears.values(), *embeddings.values())]
        unused += [parameter for module in customs for parameter in module.parameters()]
        _fill_parameters(
            self.model, unused + [getattr(m, name) for m in experts for name in stacked_names(m)]
        )

        self._generator = torch.Generator().manual_seed(0)
        self._noise = torch.empty(3, 0)
        self.on_linear: LinearHandler = self.linear
        stand_ins: dict[nn.Module, Forward] = dict.fromkeys(experts, _mix_in_place_of_experts)
        for name, module in self.linears.items():
            stand_ins[module] = functools.partial(self._call_linear, name)
        for name, module in embeddings.items():
            stand_ins[module] = functools.partial(self._embed, name, module.embedding_dim)
        for module, custom in customs.items():
            mix = functools.partial(_mix_in_place_of_custom, custom.output_width)
            stand_ins[module] = custom.answering(module, mix)
        for module in modules.values():
            sizes = (own.numel() for own in module.parameters(recurse=False))
            if module not in stand_ins and max(sizes, default=0) > _LARGEST_RANDOM_WEIGHT:
                chain(module).wrap("dry_run.constant", _with_constant_weights)
        for module, forward in stand_ins.items():
            before = chain(module).implemented_by  # someone else's must still be known as such
            chain(module).replace(FOREIGN if before == FOREIGN else "dry_run", forward, supersedes=[before])

    def tokens(self) -> Tensor:
        tokens = torch.randperm(BATCH * LENGTH, generator=torch.Generator().manual_seed(0))
        return (tokens.view(BATCH, LENGTH) + 3) % self.model.config.get_text_config().vocab_size

    def run(
        self, on_linear: LinearHandler, also_in_eval: bool = False, inputs: Mapping[str, Tensor] | None = None
    ) -> None:
        """In train mode, and then in eval mode if asked: a model may take other branches in each."""
        inputs, self.on_linear = inputs or self.usual_inputs(), on_linear
        try:
            for training in (True, False) if also_in_eval else (True,):
                with torch.no_grad(), seeded(0, torch.device("cpu")):
                    output = self.model.train(training)(**inputs)
                    on_linear(OUTPUT, next(tensor for tensor in tensors_in(output) if tensor.ndim > 1))
        finally:
            self.model.train()

    def linear(self, name: str, inputs: Tensor) -> Tensor:
        return self.expand(name, self.terms(name, inputs).sum(-1))

    def terms(self, name: str, inputs: Tensor, start: int = 0, width: int | None = None) -> Tensor:
        """The fingerprint before it is summed, for features from `start` on of an input `width` wide."""
        stop = start + inputs.shape[-1]
        return inputs.float() * self._noise_for(name, stop)[0, start:] / (width or stop) ** 0.5

    def expand(self, name: str, fingerprint: Tensor, width: int | None = None) -> Tensor:
        if name == OUTPUT:
            return fingerprint
        _, frequency, phase = self._noise_for(name, width or widths(self.linears[name])[1])
        return torch.addcmul(phase * 3, fingerprint.unsqueeze(-1), frequency.tanh() + 5).sin_()

    def usual_inputs(self) -> dict[str, Tensor]:
        config, takes = self.model.config, inspect.signature(self.model.forward).parameters
        inputs = {"decoder_input_ids": self.tokens()} if config.is_encoder_decoder else {}
        if "input_ids" not in takes and (shape := signal_shape(self.model)):
            signal = torch.randn(BATCH, *shape, generator=torch.Generator().manual_seed(0))
            return inputs | {self.model.main_input_name: signal}
        inputs["input_ids"] = tokens = self.tokens()
        if config.is_encoder_decoder and isinstance(end := getattr(config, "eos_token_id", None), int):
            tokens[tokens == end] += 1
            tokens[:, -2] = end  # which a classifier looks for
        if "attention_mask" in takes:
            # With padding, attention takes the path that goes by the module's own head counts.
            inputs["attention_mask"] = torch.ones_like(tokens)
            inputs["attention_mask"][-1, -1] = 0
        return inputs

    def _call_linear(self, name: str, inputs: Tensor) -> Tensor:
        return self.on_linear(name, inputs)

    def _embed(self, name: str, width: int, tokens: Tensor) -> Tensor:
        return self.expand(name, tokens * 0.37, width)

    def _noise_for(self, name: str, width: int) -> Tensor:
        if (missing := width + _OFFSETS - self._noise.shape[1]) > 0:
            self._noise = torch.cat([self._noise, torch.randn(3, missing, generator=self._generator)], 1)
        offset = zlib.crc32(name.encode()) % _OFFSETS
        return self._noise[:, offset : offset + width]


class DirectReads(TorchFunctionMode):
    """Finds the parameters that are used at all. For a proxy's layers, that means from outside the layer."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name not in _METADATA:
            for given in (*args, *(kwargs or {}).values()):  # torch's functions nest no deeper
                for own in given if isinstance(given, list | tuple) else (given,):
                    if id(own) in self._names:
                        self.names.add(self._names[id(own)])
        return func(*args, **kwargs or {})


class _ConstantWeights(TorchFunctionMode):
    """A matmul with a weight that is one number is a sum."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.bmm, torch.matmul) and len(args) == 2 and not kwargs:
            left, right = args
            if (
                min(left.ndim, right.ndim) > 1
                and left.shape[-1] == right.shape[-2]
                and not any(right.stride())
            ):
                return left.sum(-1, keepdim=True) * right[..., :1, :]
        return func(*args, **kwargs or {})


def _with_constant_weights(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with _ConstantWeights():
        return forward(*args, **kwargs)


def alike(actual: Tensor, expected: Tensor, tolerance: float = 1e-3) -> bool:
    """To rounding, which the proxy's layers amplify."""
    return actual.shape == expected.shape and bool(
        (actual - expected).abs().max() <= tolerance * expected.abs().max()
    )


def _make_runnable(twin: PreTrainedModel) -> None:
    materialize_buffers(twin, {}, seed=0)
    for config in configs_in(twin):
        config.use_cache = False
        if attention_of(config) != "sdpa":  # other kernels need their device
            set_attention(config, "eager")
    silence_noise(twin)
    for owner in (*configs_in(twin), *twin.modules()):
        if "gradient_checkpointing" in vars(owner):
            vars(owner)["gradient_checkpointing"] = False


def _fill_parameters(model: nn.Module, unused: list[Any]) -> None:
    """Small weights get random values. The rest share one number."""
    generator, unused_ids = torch.Generator().manual_seed(0), set(map(id, unused))

    def filled(parameter: nn.Parameter) -> Tensor:
        if id(parameter) in unused_ids or parameter.numel() > _LARGEST_RANDOM_WEIGHT:
            shared = torch.tensor(1 / parameter.shape[-1]).expand(parameter.shape)
            return shared.clone() if shared.numel() <= _LARGEST_WRITTEN_WEIGHT else shared
        return torch.rand(parameter.shape, generator=generator) / 2 + 0.5

    is_random = [id(p) not in unused_ids and p.numel() <= _LARGEST_RANDOM_WEIGHT for p in model.parameters()]
    map_parameters(model, filled)
    for parameter, wants_grad in zip(model.parameters(), is_random, strict=True):
        parameter.requires_grad_(wants_grad)


def _looks_up_tokens(embedding: nn.Embedding, model: PreTrainedModel) -> bool:
    return embedding.weight is getattr(input_embeddings(model), "weight", None)


def _mix_in_place_of_experts(hidden_states: Tensor, *routing: Tensor, **named_routing: Tensor) -> Tensor:
    _, weights = (*routing, *named_routing.values())
    return hidden_states * weights.reshape(len(hidden_states), -1)[:, :1].sin()


def _mix_in_place_of_custom(width: int, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    return _mix_in_place_of_experts(hidden, chosen, weights)[:, torch.arange(width) % hidden.shape[1]]


def split_by_need(needs: Sequence[Tensor], dim: int) -> Split | None:
    """From each rank's mask of the entries that it needs. None unless that divides all entries among them."""
    stacked = torch.stack(list(needs))
    if not stacked.any(0).all() or not stacked.any(1).all() or stacked.all():
        return None
    edges = (
        torch.nn.functional.pad(need.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist() for need in needs
    )
    return Split.of(dim, [[range(start, stop) for start, stop in own] for own in edges])


def gradients_by_rank(output: Tensor, sources: Sequence[Tensor], degree: int) -> list[tuple[Tensor, ...]]:
    """For each rank's share of the output's features, a gradient that is nonzero where that share depends."""
    noise = torch.rand(output.shape, generator=torch.Generator().manual_seed(0)) + 0.5
    results = []
    for run in chunk_ranges(output.shape[-1], degree):
        seed = torch.zeros_like(noise)
        seed[..., run.start : run.stop] = noise[..., run.start : run.stop]
        results.append(torch.autograd.grad(output, sources, seed, retain_graph=True, allow_unused=True))
    return results


def needed_along(gradient: Tensor, dim: int) -> Tensor:
    return (gradient != 0).movedim(dim, 0).reshape(gradient.shape[dim], -1).any(1)
