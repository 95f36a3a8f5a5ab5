"""Each kernel against autograd on the textbook formula."""

from dataclasses import replace

import pytest
import torch

from fsdp_factory._base.compat import torch_attention
from fsdp_factory.ops.attention import cpu, cuda, kernel_for, plain
from fsdp_factory.ops.attention.block import Band, Block, Scoring

KINDS = {
    "full": {},
    "causal": {"is_causal": True},
    "masked": {"mask": torch.ones(37, 37, dtype=torch.bool).tril().triu(-5)},
}


def block_of(device="cpu", dtype=torch.float32, scoring=None, **kind):
    generator = torch.Generator().manual_seed(0)
    shapes = [(37, 6, 12), (37, 2, 12), (37, 2, 10)]
    tensors = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    kind = {name: value.to(device) if name == "mask" else value for name, value in kind.items()}
    return Block(*tensors, scoring or Scoring(0.3), **kind)


def textbook(block, grad):
    leaves = [tensor.detach().float().requires_grad_() for tensor in (block.query, block.key, block.value)]
    query, key, value = leaves[0], *(tensor.repeat_interleave(3, 1) for tensor in leaves[1:])
    scores = torch.einsum("qhd,khd->hqk", query, key) * block.scoring.scale
    if cap := block.scoring.softcap:
        scores = (scores / cap).tanh() * cap
    mask = torch.ones_like(scores[0]).tril().bool() if block.is_causal else block.mask
    scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
    output = torch.einsum("hqk,khe->qhe", scores.softmax(-1), value)
    return output, scores.logsumexp(-1).T, *torch.autograd.grad(output, leaves, grad.float())


def both_passes(kernel, block):
    output, lse = kernel.forward(block)
    grad = torch.linspace(-1, 1, output.numel()).view(output.shape).to(output)
    return grad, (output, lse, *kernel.backward(block, output, lse.contiguous(), grad))


def assert_exact(kernel, block, **tolerance):
    grad, results = both_passes(kernel, block)
    torch.testing.assert_close(results, textbook(block, grad), check_dtype=False, **tolerance)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("kernel", "softcap"), [(cpu, None), (plain, None), (plain, 0.7)])
def test_on_the_cpu(monkeypatch, kernel, softcap, kind):
    monkeypatch.setitem(plain._SCORES_AT_ONCE, "cpu", 1)  # several strips
    block = block_of(scoring=Scoring(0.3, softcap), **KINDS[kind])
    assert kernel_for(block) is (plain if softcap else cpu)
    assert_exact(kernel, block)


def test_dropout_has_one_pattern_in_both_passes():
    block = block_of(scoring=Scoring(0.3, dropout=0.5), is_causal=True, seed=3)
    grad, (output, _, _, _, grad_value) = both_passes(kernel_for(block), block)
    # The output is linear in the values.
    torch.testing.assert_close((output * grad).sum(), (block.value * grad_value).sum())
    assert not torch.equal(output, plain.forward(replace(block, seed=4))[0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cuda_kernels_fit_torchs_signatures(monkeypatch, dtype, kind):
    """Without a GPU this checks arguments and shapes alone, on torch's meta kernels."""
    if torch.cuda.is_available():
        block = block_of("cuda", dtype, **KINDS[kind])
        tolerance = 1e-4 if dtype == torch.float32 else 5e-2
        assert_exact(kernel_for(block), block, rtol=tolerance, atol=tolerance)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    block = block_of("meta", dtype, **KINDS[kind])
    kernel = next(kernel for kernel in (cuda.Flash(), cuda.Efficient()) if kernel.accepts(block))
    assert isinstance(kernel, cuda.Flash) == (dtype == torch.bfloat16 and kind != "masked")
    shapes = [tuple(tensor.shape) for tensor in both_passes(kernel, block)[1]]
    assert shapes == [(37, 6, 10), (37, 6), (37, 6, 12), (37, 2, 12), (37, 2, 10)]


def test_a_band_goes_only_to_a_kernel_that_takes_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    band = Band([20, 37], 5, torch.device("meta"))
    assert kernel_for(block_of(is_causal=True, band=band)) is None
    block = block_of("meta", torch.bfloat16, is_causal=True, band=band)
    assert [kernel.accepts(block) for kernel in (cuda.Flash(), cuda.Banded(), cuda.Efficient())] == [
        False,
        True,
        False,
    ]
    shapes = [tuple(tensor.shape) for tensor in both_passes(cuda.Banded(), block)[1]]
    assert shapes == [(37, 6, 10), (37, 6), (37, 6, 12), (37, 2, 12), (37, 2, 10)]


@pytest.mark.parametrize("kind", KINDS)
def test_the_efficient_kernels_layout_on_a_stand_in(monkeypatch, kind):
    """The CPU's kernel plays CUDA's, with its log-sum-exp padded to 32 queries."""

    def forward(query, key, value, bias, _, dropout, is_causal, scale):
        output, lse = torch_attention.cpu_flash(
            query, key, value, dropout, is_causal, attn_mask=bias, scale=scale
        )
        return output, torch.nn.functional.pad(lse, (0, 27))

    def backward(grad, query, key, value, bias, output, lse, *rest, scale):
        assert lse.shape[-1] == 64
        inputs = (grad, query, key, value, output, lse[..., :37], 0.0, rest[-1])
        return *torch_attention.cpu_flash_backward(*inputs, attn_mask=bias, scale=scale), None

    monkeypatch.setattr(torch_attention, "cuda_efficient", forward)
    monkeypatch.setattr(torch_attention, "cuda_efficient_backward", backward)
    assert_exact(cuda.Efficient(), block_of(**KINDS[kind]))
