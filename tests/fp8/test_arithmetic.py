"""Quantizers and products on one device, against torchao's."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.moe_training.config import MXFP8TrainingOpConfig, MXFP8TrainingRecipe
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.quantization import quantize_

from fsdp_factory import QuantizeConfig
from fsdp_factory.ops.fp8 import cuda
from fsdp_factory.ops.fp8.formats import E4M3, E5M2
from fsdp_factory.ops.fp8.matmul import matmul
from fsdp_factory.ops.fp8.recipes import Arithmetic, Scheme
from fsdp_factory.ops.fp8.scaling import Scaling
from fsdp_factory.ops.grouped import GroupSizes
from ..support.low_precision import RECIPES
from ..support.parity import assert_identical

EDGES = [
    0.0,
    -0.0,
    1e-45,
    1e-39,
    2.0**-126,
    448.0,
    448.00003,
    57344.0,
    3.4e38,
    torch.inf,
    -torch.inf,
    torch.nan,
]


def noise(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).exp()


def scheme(recipe, **settings):
    return Scheme.of(QuantizeConfig(recipe_name=recipe, **settings))


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    st.sampled_from([E4M3, E5M2]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([16, 32, 64]),
    st.integers(0, 2**16),
    st.lists(st.none() | st.integers(-152, 127), min_size=3, max_size=3),
    st.dictionaries(st.integers(0, 191), st.sampled_from(EDGES) | st.floats(width=32), max_size=6),
)
def test_the_mx_quantizer_is_torchaos_bit_for_bit(format, dtype, block, seed, exponents, edges):
    sizes = torch.tensor([0.0 if exponent is None else 2.0**exponent for exponent in exponents])
    values = noise(3, 64, seed=seed) * sizes[:, None]
    for place, value in edges.items():
        values.view(-1)[place] = value
    values, scaling = values.to(dtype), Scaling(format, (1, block), "mx")
    scales, data = to_mx(values, format.dtype, block, ScaleCalculationMode.RCEIL)
    expected = to_dtype(data, scales, format.dtype, block, torch.float32)
    for ours in (scaling.quantize(values), scaling.mT.quantize(values.T.contiguous()).mT):
        assert_identical(ours.scales.contiguous(), scales.view(torch.uint8))
        is_nan = data.float().isnan()  # whose sign means nothing
        assert_identical(ours.data.view(format.dtype).float().isnan(), is_nan)
        assert_identical(ours.data[~is_nan], data.view(torch.uint8)[~is_nan])
        torch.testing.assert_close(ours.restored(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", [E4M3, E5M2])
def test_chips_without_the_dtype_round_alike(format):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()  # every tie is among them
    values = torch.cat([halves, halves.nextafter(halves * 2), halves.nextafter(halves * 0)])
    values = values.clamp(-format.largest, format.largest)
    actual, expected = (encode(values) for encode in (format.encode_without_dtype, format.encode))
    assert_identical(actual[~values.isnan()], expected[~values.isnan()])
    assert format.decode(actual[values.isnan()]).isnan().all()


def both_passes(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    return output, *torch.autograd.grad(output, leaves, noise(*output.shape, seed=9).to(output))


def torchaos(recipe, layers):
    if recipe == "mxfp8":
        if not hasattr(torch.distributed.tensor._dispatch, "is_pinned_handler"):
            pytest.skip("torchao's own mxfp8 training refuses this torch")
        quantize_(layers, MXFP8TrainingOpConfig.from_recipe(MXFP8TrainingRecipe.MXFP8_EMULATED_RCEIL))
        return layers
    config = copy.copy(Float8LinearConfig.from_recipe_name("tensorwise" if recipe == "float8" else "rowwise"))
    object.__setattr__(config, "emulate", True)
    return convert_to_float8_training(layers, config=config)


class ExactMatmuls(TorchDispatchMode):
    """The order in which a processor sums depends on its instructions and on the operands' layout."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default and {type(own) for own in args} <= {torch.Tensor, nn.Parameter}:
            return func(*(own.double() for own in args)).to(args[0].dtype)
        return NotImplemented if set(types) - {torch.Tensor} else func(*args, **kwargs or {})


@pytest.mark.parametrize("recipe", ["mxfp8", "float8", "float8-rowwise"])
def test_all_three_matmuls_are_torchaos(recipe):
    inputs, weight = noise(2, 32, 160).bfloat16(), noise(96, 160, seed=1).bfloat16()
    layers = nn.Sequential(nn.Linear(160, 96, bias=False))
    layers[0].weight = nn.Parameter(weight)
    layers = torchaos(recipe, layers)
    with ExactMatmuls():
        output = layers(leaf := inputs.clone().requires_grad_())
        output.backward(noise(*output.shape, seed=9).bfloat16())
        ours = both_passes(lambda x, w: matmul(Arithmetic(scheme(recipe)), x, w, -1), inputs, weight)
    assert_identical(ours, (output, leaf.grad, layers[0].weight.grad))


def test_squares_share_one_scale():
    weight = noise(64, 96)
    peaks = weight.abs().view(2, 32, 3, 32).amax((1, 3))
    expected = (peaks / 448).log2().ceil() + 127
    assert_identical(scheme("mxfp8-32x32").weights.quantize(weight).scales.float(), expected)


@pytest.mark.parametrize("format", ["E4M3", "E5M2"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_stacks_and_turned_weights_are_as_single_layers(recipe, format):
    arithmetic, sizes = Arithmetic(scheme(recipe, format=format)), [37, 0, 1, 64]
    tensors = noise(sum(sizes), 64), noise(4, 96, 64, seed=1)

    def one_by_one(multiply):
        return lambda rows, stack: torch.cat(list(map(multiply, rows.split(sizes), stack)))

    expected = both_passes(one_by_one(lambda x, w: matmul(arithmetic, x, w, -1)), *tensors)
    stacked = both_passes(
        lambda x, w: matmul(arithmetic, x, w.mT, -2, GroupSizes(torch.tensor(sizes))), *tensors
    )
    torch.testing.assert_close(stacked, expected, rtol=1e-4, atol=1e-4)
    least, most = (0.02, 0.07) if format == "E4M3" else (0.05, 0.1)
    for rounded, exact in zip(expected, both_passes(one_by_one(lambda x, w: x @ w.T), *tensors), strict=True):
        assert least < (rounded - exact).norm() / exact.norm() < most


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_is_not_hidden(recipe, value):
    (inputs := noise(4, 32))[1, 2] = value
    assert not matmul(Arithmetic(scheme(recipe)), inputs, noise(32, 32), -1)[1].isfinite().any()


@pytest.mark.parametrize("recipe", ["float8", "float8-rowwise"])
def test_the_calls_for_cuda_give_the_emulations_numbers_on_the_host(recipe):
    actual, expected = (
        both_passes(lambda x, w, own=own: matmul(own(scheme(recipe)), x, w, -1), noise(37, 64), noise(96, 64))
        for own in (cuda.OnCuda, Arithmetic)
    )
    assert all((a - b).norm() / b.norm() < 2**-8 for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp8-32x32"])
def test_cudas_mx_calls_are_those_of_torchao(recipe):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.quantization.quantize_.common import KernelPreference

    rule, arithmetic = scheme(recipe), cuda.OnCuda(scheme(recipe))
    left, right = rule.inputs.quantize(noise(37, 160)), rule.weights.quantize(noise(96, 160))
    theirs = [
        MXTensor(
            *(own.data.view(E4M3.dtype), own.scales_by_row().view(torch.float8_e8m0fnu), E4M3.dtype, 32),
            *(torch.bfloat16, KernelPreference.AUTO, None, False),
        )
        for own in (left, right)
    ]
    with mock.patch.object(torch, "_scaled_mm", return_value=torch.empty(37, 96)) as kernel:
        arithmetic.multiply(left, right, torch.bfloat16)
        torch.mm(theirs[0], theirs[1].t())
    actual, expected = (
        [(own.dtype, own.stride(), own.view(torch.uint8).tolist()) for own in call.args]
        for call in kernel.call_args_list
    )
    assert actual == expected
