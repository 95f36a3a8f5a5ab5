"""On an accelerator, what is not given is fast, and changes nothing but rounding."""

from unittest import mock

import pytest
import torch
from transformers.models.llama import modeling_llama

from fsdp_factory import ParallelEngine
from fsdp_factory._base import log
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.engine.defaults import plan_for
from fsdp_factory.features.fusion import checks
from fsdp_factory.ops import rms_norm
from fsdp_factory.parallel.context.unpadding import Unpadding
from fsdp_factory.parallel.layout import resolve_layout
from fsdp_factory.runtime.transfer import to_device, to_host
from .support import zoo
from .support.parity import assert_parity, create, finish_step, lean_step, reference_step, text_batches

ALL = {
    "use_fused_rmsnorm",
    "use_fused_rotary_pos_emb",
    "use_fused_swiglu",
    "use_flash_attn",
    "moe_grouped_gemm",
}


@pytest.mark.parametrize(
    ("device", "optimization", "features", "is_varlen", "chunk"),
    [
        ("cpu", {}, set(), False, 1024),
        ("cuda", {}, ALL, True, 4096),
        ("npu", {}, ALL, True, 1024),
        ("cuda", {"use_flash_attn": False, "chunk_loss_size": 7}, ALL - {"use_flash_attn"}, False, 7),
        ("cuda", {"optimization_level": 0}, set(), False, 4096),
        ("cuda", {"compile": True}, {"moe_grouped_gemm"}, True, 4096),
        (
            "cuda",
            {"compile": True, "use_fused_swiglu": True},
            {"moe_grouped_gemm", "use_fused_swiglu"},
            True,
            4096,
        ),
    ],
    ids=lambda own: str(sorted(own) if isinstance(own, set) else own),
)
def test_what_is_on(device, optimization, features, is_varlen, chunk):
    plan = plan_for(zoo.build("llama"), Arguments.parse("llama", None, optimization), device)
    assert (set(plan.features), plan.cp_plan.is_varlen, plan.chunk_loss_size) == (features, is_varlen, chunk)


@pytest.mark.parametrize(
    ("device", "converters", "expected"),
    [("cuda", None, False), ("cuda", ["quantize.moe.float8"], True), ("npu", None, True)],
    ids=str,
)
def test_on_cuda_experts_stay_in_high_precision(device, converters, expected):
    model = zoo.build("mixtral", intermediate_size=64)
    args = Arguments.parse(
        {"model_name_or_path": "m", "quant_recipe_name": "float8", "quant_converters": converters}
    )
    fp8 = resolve_layout(plan_for(model, args, device), model, 1, device).fp8
    assert any(name.endswith("experts") for name in fp8.converted) == expected
    assert any("lacks quantize.moe.float8" in warning for warning in fp8.warnings) != expected


def _with_a_faulty_norm(path):
    checks.is_right_on.cache_clear()
    with (
        mock.patch.object(
            rms_norm, "fused", lambda inputs, weight, _: rms_norm.reference(inputs, weight, 1.0)
        ),
        mock.patch.object(log, "warning") as warn,
    ):
        summary = repr(ParallelEngine.of(create(path)))
    checks.is_right_on.cache_clear()
    return summary, [call.args[0] for call in warn.call_args_list]


@pytest.mark.slow
def test_a_kernel_that_is_wrong_on_this_device_stays_off(ranks, checkpoint):
    ((summary, (warning,)),) = ranks(1, "npu").run(_with_a_faulty_norm, checkpoint("llama"))
    assert {name for name in ALL if name in summary} == ALL - {"use_fused_rmsnorm", "moe_grouped_gemm"}
    assert warning.startswith("use_fused_rmsnorm stays off")


def _step(path, parallel, batches):
    engine = ParallelEngine.of(create(path, parallel))
    with mock.patch.object(torch.nn.functional, "embedding", wraps=torch.nn.functional.embedding) as look_up:
        loss = engine.forward_backward(batches[engine.dp_rank])
    return finish_step(engine, loss), {
        len(call.args[0]) for call in look_up.call_args_list if not call.args[0].is_cpu
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "parallel", "is_predicted_from_padding"),
    [
        ("llama", {"recompute": True}, False),
        ("gpt_oss", {"ep_size": 2}, False),
        ("gpt2", {"tp_size": 2, "sequence_parallel": True}, False),
        ("llama", {}, True),
    ],
    ids=str,
)
def test_padded_rows_are_joined_unless_padding_counts(
    ranks, checkpoint, family, parallel, is_predicted_from_padding
):
    path, batches = checkpoint(family), text_batches(2 // parallel.get("tp_size", 1))
    for batch in batches[0] if is_predicted_from_padding else ():
        batch["labels"] = batch["input_ids"].where(batch["attention_mask"] == 1, -100)
    steps, rows = zip(*ranks(2, "npu").run(_step, path, parallel, batches), strict=True)
    assert_parity(steps, reference_step(zoo.plain(path), batches))
    assert rows[0] == {2 if is_predicted_from_padding else 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "parallel"), [("npu", {}), ("cpu", {"cp_size": 2, "cp_type": "ring"})], ids=str
)
def test_padding_whose_embedding_is_zero_gives_no_nan(ranks, tmp_path, device, parallel):
    zoo.gemma3n().save_pretrained(tmp_path)
    batches = text_batches(2 // parallel.get("cp_size", 1))
    steps = ranks(2, device).run(lean_step, tmp_path, batches, parallel)
    for batch in (batch for own in batches for batch in own):  # left padding would be NaN there
        batch["input_ids"] = batch["input_ids"].where(batch["attention_mask"] == 1, 5)
    assert_parity(steps, reference_step(zoo.plain(tmp_path), batches))


def _as_on_cuda(path, batches):
    with mock.patch.object(Unpadding, "_gains", return_value=False):
        return lean_step(path, batches)


@pytest.mark.slow
def test_full_rows_that_stay_with_sdpa(ranks, checkpoint):
    path, batches = checkpoint("mixtral"), text_batches(2)
    for own in batches:
        own[0]["attention_mask"].fill_(1)
        own[0]["input_ids"].clamp_(min=3)
    assert_parity(ranks(2, "npu").run(_as_on_cuda, path, batches), reference_step(zoo.plain(path), batches))


def _summary(path):
    return repr(ParallelEngine.of(create(path)))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "expected"), [("llama", True), ("qwen3_next", False)])
def test_the_summary_names_varlen_only_where_it_runs(ranks, checkpoint, family, expected):
    assert ("  varlen " in ranks(1, "npu").run(_summary, checkpoint(family))[0]) == expected


def _changes(model):
    """Each would be passed over by a kernel that went by its trial alone."""
    rotate, norm, attend = (
        modeling_llama.apply_rotary_pos_emb,
        modeling_llama.LlamaRMSNorm.forward,
        modeling_llama.LlamaAttention.forward,
    )
    first, second = (layer.mlp for layer in model.model.layers)
    first.act_fn = torch.nn.Tanh()
    second.act_fn.register_forward_hook(lambda _, __, output: output * 2)
    yield mock.patch.object(
        modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: rotate(q, k, sin, cos)
    )
    yield mock.patch.object(modeling_llama.LlamaRMSNorm, "forward", lambda self, x: norm(self, x) + 0.1)
    yield mock.patch.object(
        modeling_llama.LlamaAttention,
        "forward",
        lambda *args, **kwargs: (attend(*args, **kwargs)[0] * 3, None),
    )


def _changed_after_create(path, batches):
    engine = ParallelEngine.of(create(path, None, dict.fromkeys(ALL, True)))
    engine.model(**batches[0][0])
    rotary, norm, attention = _changes(engine.model)
    with rotary, norm, attention:
        return finish_step(engine, engine.forward_backward(batches[engine.dp_rank]))


def test_kernels_yield_to_later_changes(ranks, checkpoint):
    model, batches = zoo.plain(checkpoint("llama")), text_batches(2)
    rotary, norm, attention = _changes(model)
    with rotary, norm, attention:
        expected = reference_step(model, batches)
    assert_parity(ranks(2).run(_changed_after_create, checkpoint("llama"), batches), expected)


def _read_back():
    given = torch.arange(3)
    moved = to_device(given, torch.device("npu", torch.npu.current_device()))
    given += 10
    before = to_host(moved).tolist()
    moved[1:] += 1
    return before, to_host(moved).tolist()


@pytest.mark.slow
def test_the_hosts_copy_of_an_input_is_never_stale(ranks):
    assert ranks(1, "npu").run(_read_back) == [([0, 1, 2], [0, 2, 3])]
