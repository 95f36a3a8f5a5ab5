"""Which modules get a kernel, on the CPU, in one process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama import modeling_llama

from fsdp_factory import PatchManager
from fsdp_factory._base import log
from fsdp_factory.features.fusion import attention, mlp, norms, rotary
from fsdp_factory.ops import rotary as rotary_kernel
from ..support import zoo
from ..support.parity import assert_parity, lean_step, reference_step, text_batches
from ..support.switches import ALL_ON, SWITCHES, observed

PASSES = [
    norms.fuse_norms,
    rotary.fuse_rotary,
    mlp.fuse_swiglu,
    attention.fuse_attention,
    mlp.fuse_experts,
]
FOUND = {
    "llama": (5, 2, 2, 2, 0),
    "gemma2": (9, 2, 0, 2, 0),
    "gemma4": (16, 2, 0, 2, 0),
    "phi": (0, 2, 0, 2, 0),
    "phi3": (5, 2, 2, 2, 0),
    "olmo2": (9, 2, 2, 2, 0),
    "cohere": (0, 2, 2, 2, 0),
    "gpt2": (0, 0, 0, 2, 0),
    "gpt_oss": (5, 2, 0, 2, 2),
    "deepseek_v3": (9, 2, 3, 2, 1),
    "llama4": (6, 0, 2, 2, 0),
    "modernbert": (0, 2, 0, 2, 0),
    "bloom": (0, 0, 0, 0, 0),
    "nemotron_h": (3, 0, 0, 1, 0),
}


def fused_step(model, batches):
    return [len(fuse(model)) for fuse in PASSES], reference_step(model, batches)


@pytest.mark.grid
@pytest.mark.parametrize("family", FOUND)
def test_what_is_found_runs_fused_with_the_same_gradients(family):
    batches = text_batches(1)
    run = observed(fused_step, zoo.build(family), batches)
    counts, step = run.result
    assert (tuple(counts), run.log) == (FOUND[family], "")
    assert_parity([step], reference_step(zoo.build(family), batches))


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.tiny, self.scale, self.formula = 1e-5, nn.Parameter(torch.ones(16)), formula

    def forward(self, inputs):
        return self.formula(self, inputs, inputs.square().mean(-1, keepdim=True)) * self.scale


NORMS = {
    "true": lambda norm, x, power: x / (power + norm.tiny).sqrt(),
    "epsilon outside the root": lambda norm, x, power: x / (power.sqrt() + norm.tiny),
    "another epsilon": lambda norm, x, power: x / (power + 2 * norm.tiny).sqrt(),
    "centred": lambda norm, x, power: F.layer_norm(x, (16,), eps=norm.tiny),
    "detached": lambda norm, x, power: x / (power.detach() + norm.tiny).sqrt(),
    "clamped": lambda norm, x, power: x.clamp(-500, 500) / (power + norm.tiny).sqrt(),
    "rare dropout": lambda norm, x, power: F.dropout(x / (power + norm.tiny).sqrt(), 1e-7, norm.training),
    "in fp32": lambda norm, x, power: x.float() / (power + norm.tiny).sqrt(),
}


@pytest.mark.parametrize("kind", NORMS)
def test_only_a_true_norm_is_fused(kind):
    assert norms.fuse_norms(nn.Sequential(Norm(NORMS[kind]))) == ["0"] * (kind == "true")


class MLP(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.c, self.b, self.a, self.formula = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), formula

    def forward(self, inputs):
        return self.formula(self, inputs)


MLPS = {
    "true": lambda mlp, x: mlp.c(mlp.b(x) * F.silu(mlp.a(x))),
    "gelu": lambda mlp, x: mlp.c(mlp.b(x) * F.gelu(mlp.a(x))),
    "clamped": lambda mlp, x: mlp.c(mlp.b(x).clamp(-100, 100) * F.silu(mlp.a(x))),
    "scaled input": lambda mlp, x: mlp.c(mlp.b(x) * F.silu(mlp.a(x * 1.01))),
    "scaled output": lambda mlp, x: mlp.c(mlp.b(x) * F.silu(mlp.a(x))) * 1.01,
    "residual": lambda mlp, x: mlp.c(mlp.b(x) * F.silu(mlp.a(x))) + x,
    "a pair": lambda mlp, x: (mlp.c(mlp.b(x) * F.silu(mlp.a(x))), None),
}


@pytest.mark.parametrize("kind", MLPS)
def test_only_a_true_swiglu_is_fused(kind):
    model, inputs = nn.Sequential(MLP(MLPS[kind])), torch.randn(3, 8)
    expected = model(inputs)
    assert mlp.fuse_swiglu(model) == ["0"] * (kind == "true")
    torch.testing.assert_close(model(inputs), expected)


def logits(model):
    return model(torch.arange(3, 12)[None]).logits


def test_other_models_and_the_library_are_untouched(monkeypatch):
    calls, before = [], dict(vars(modeling_llama))
    monkeypatch.setattr(
        rotary_kernel, "fused", lambda *args: calls.append(1) or rotary_kernel.reference(*args)
    )
    fused, other = zoo.build("llama"), zoo.build("llama")
    for fuse in PASSES:
        fuse(fused)
    expected = logits(other)
    assert (calls, vars(modeling_llama)) == ([], before)
    torch.testing.assert_close(logits(fused), expected)
    assert len(calls) == 4


@pytest.mark.parametrize(
    ("function", "wrapper", "line"),
    [
        ("apply_rotary_pos_emb", lambda _: lambda q, k, cos, sin: (q * cos[:, None], k), "no plain rotation"),
        (
            "eager_attention_forward",
            lambda own: lambda *a, **k: (own(*a, **k)[0].tanh(), None),
            "formula of its own",
        ),
    ],
)
def test_a_function_that_computes_something_else_is_kept(caplog, function, wrapper, line):
    log.warning_once.cache_clear()
    with PatchManager() as patches:
        patches.register_wrapper(f"{modeling_llama.__name__}.{function}", wrapper)
        patches.apply_patches()
        model = zoo.build("llama", attn_implementation="eager")
        expected = logits(copy.deepcopy(model))
        assert rotary.fuse_rotary(model) == attention.fuse_attention(model) != []
        torch.testing.assert_close(logits(model), expected)
    assert caplog.text.count(line) == 1


def test_attention_weights_are_still_there_when_asked_for():
    model = zoo.build("gpt_oss")
    attention.fuse_attention(model)
    assert model(torch.arange(3, 12)[None], output_attentions=True).attentions[0].shape == (1, 4, 9, 9)


def test_the_summary_and_the_log_say_what_each_switch_did(ranks, checkpoint):
    path, batches = checkpoint("phi3"), text_batches(1)
    runs = ranks(2).run(
        observed, lean_step, path, batches, {"tp_size": 2, "recompute": True}, optimization=ALL_ON
    )
    assert_parity([run.result for run in runs], reference_step(zoo.plain(path), batches))
    assert "use_fused_swiglu: model.layers.{*}.mlp (2)" in runs[0].log
    assert "moe_grouped_gemm changes nothing" in runs[0].log


def test_level_0_turns_the_switches_off(ranks, checkpoint):
    optimization = ALL_ON | {"optimization_level": 0}
    (run,) = ranks(1).run(
        observed, lean_step, checkpoint("llama"), text_batches(1), optimization=optimization
    )
    assert all(f"{switch} stays off" in run.log for switch in SWITCHES)
    assert "  feature" not in run.log


@pytest.mark.parametrize(
    ("family", "attention_kind"), [("gemma2", "eager"), ("llama", "eager"), ("llama", "sdpa")]
)
def test_the_last_of_a_left_padding_may_have_a_target(family, attention_kind):
    batches = text_batches(1)
    for batch in batches[0]:
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    fused, plain = (zoo.build(family, attn_implementation=attention_kind) for _ in range(2))
    assert_parity([observed(fused_step, fused, batches).result[1]], reference_step(plain, batches))


def test_a_mask_that_is_changed_in_inference_mode_is_read_again():
    fused, plain = (zoo.build("llama", attn_implementation="eager") for _ in range(2))
    attention.fuse_attention(fused)
    with torch.inference_mode():
        ids, mask = torch.arange(3, 12)[None], torch.zeros(1, 1, 9, 9)
        fused(ids, attention_mask=mask)
        mask += torch.full((9, 9), torch.finfo().min).triu(1)
        torch.testing.assert_close(*(model(ids, attention_mask=mask).logits for model in (fused, plain)))
