"""Everything together on an accelerator: the stand-in for an NPU, and a GPU where there is one."""

import sys

import pytest
import torch
import torch.distributed as dist

from fsdp_factory import ModelFactory, ParallelEngine, PlanError
from ..support import zoo
from ..support.loop import resumed, straight
from ..support.packed import packed_batches, reference_by_document
from ..support.parity import (
    assert_identical,
    assert_parity,
    assert_tensors_close,
    create,
    data_ranks,
    finish_step,
    lean_step,
    plain_step,
    reference_step,
    text_batches,
)
from ..support.releases import needs_trainers, trainers
from ..support.switches import ALL_OFF, ALL_ON, observed

pytestmark = pytest.mark.slow

WORLD = 4
LORA = {"r": 2, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False}
GROUPED = {"npu_grouped_matmul", "npu_moe_token_permute", "npu_moe_token_unpermute"}
ATTENTION = {"npu_fusion_attention", "npu_fusion_attention_grad"}
LAYERS = {"npu_rms_norm", "npu_rotary_mul", "npu_swiglu"}


@pytest.fixture(params=["npu", *["cuda"] * torch.cuda.is_available()])
def pool(request, ranks):
    return ranks(WORLD, request.param)


@pytest.fixture
def npus(ranks):
    return ranks(WORLD, "npu")


def check(pool, path, parallel, switches, is_packed=False, is_lean=True, **model_args):
    """Asserts parity, and returns what rank 0 did."""
    step, count = (lean_step, 2) if is_lean else (plain_step, 1)
    batches = (packed_batches if is_packed else text_batches)(data_ranks(WORLD, parallel), count)
    runs = pool.run(observed, step, path, batches, parallel, optimization=switches, **model_args)
    expected = (reference_by_document if is_packed else reference_step)(zoo.plain(path), batches)
    assert_parity([run.result for run in runs], expected)
    return runs[0]


def assert_ran(pool, run, ops):
    assert set(run.ops) == (ops if pool.device == "npu" else set())


def _defaults(path):
    engine = ParallelEngine.of(ModelFactory.create({"model_name_or_path": path}))
    names = [
        "flash_attn",
        "torch_npu.contrib",
        *["triton"] * (not torch.version.cuda),
    ]  # a CUDA build imports it
    unwanted = [name for name in names if name in sys.modules]
    return str(engine.device), dist.get_backend(), engine.config.fsdp_plan.param_dtype, unwanted


def test_each_rank_takes_its_own_npu(npus, checkpoint):
    expected = [(f"npu:{rank}", "hccl", "bf16", []) for rank in range(WORLD)]
    assert npus.run(_defaults, checkpoint("llama")) == expected


LAYOUTS = {
    "fsdp": ("llama", {"ignored_modules": ["*.norm"]}, set()),
    "hsdp, offloaded": ("gpt2", {"fsdp_size": 2, "cpu_offload": True}, set()),
    "tp": ("phi3", {"tp_size": 4}, set()),
    "sp": ("mixtral", {"tp_size": 2, "sequence_parallel": True}, GROUPED),
    "ep eager": ("qwen2_moe", {"ep_size": 2, "ep_dispatcher": "eager"}, set()),
    "ep fused": ("gpt_oss", {"ep_size": 4}, GROUPED),
    "ulysses": ("gemma2", {"cp_size": 4, "cp_type": "ulysses"}, set()),
    "ring": ("llama4", {"cp_size": 4, "cp_type": "ring"}, set()),
    "kvallgather": ("deepseek_v3", {"cp_size": 2, "cp_type": "kvallgather"}, set()),
    "1f1b pp": ("gemma2", {"pp_size": 4}, set()),
    "interleaved": ("gpt2", {"pp_size": 2, "pp_schedule": "interleaved", "cpu_offload": True}, set()),
    "pp with ep": ("gpt_oss", {"pp_size": 2, "ep_size": 2}, GROUPED),
}


@pytest.mark.grid
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_with_the_switches_off(pool, checkpoint, layout):
    family, parallel, ops = LAYOUTS[layout]
    assert_ran(pool, check(pool, checkpoint(family), parallel, ALL_OFF, is_lean=len(layout) % 2), ops)


@pytest.mark.grid
@pytest.mark.parametrize(
    ("switch", "family", "ops"),
    [
        ("use_fused_rmsnorm", "gemma3", {"npu_rms_norm"}),
        ("use_fused_rotary_pos_emb", "gpt_neox", {"npu_rotary_mul"}),
        ("use_fused_rotary_pos_emb", "cohere", {"npu_rotary_mul"}),
        ("use_fused_swiglu", "qwen2_moe", {"npu_swiglu"}),
        ("use_flash_attn", "bert", ATTENTION),
        ("use_flash_attn", "qwen3_next", ATTENTION),
        ("moe_grouped_gemm", "granitemoe", GROUPED),
    ],
)
def test_each_switch_alone(pool, checkpoint, switch, family, ops):
    assert_ran(pool, check(pool, checkpoint(family), {}, ALL_OFF | {switch: True}, is_lean=False), ops)


@pytest.mark.grid
@pytest.mark.parametrize(
    ("family", "parallel", "is_packed"),
    [
        ("qwen3_moe", {"tp_size": 2, "sequence_parallel": True}, False),
        ("qwen3_moe", {"tp_size": 2, "cp_size": 2, "ep_size": 4, "cp_type": "ring"}, True),
        ("gpt_oss", {}, False),
        ("gpt_oss", {"cp_size": 4, "cp_type": "ring"}, True),
        ("gpt_oss", {"cp_size": 2, "ep_size": 2, "cp_type": "ulysses"}, True),
        ("deepseek_v3", {"cp_size": 4, "cp_type": "kvallgather"}, False),
    ],
)
def test_all_switches_with_the_other_axes(pool, checkpoint, family, parallel, is_packed):
    run = check(pool, checkpoint(family), parallel | {"recompute": True}, ALL_ON, is_packed)
    assert_ran(pool, run, GROUPED | ATTENTION | LAYERS - ({"npu_swiglu"} if family == "gpt_oss" else set()))


def _step_on(path, batch, switches):
    engine = ParallelEngine.of(create(path, {"tp_size": WORLD}, switches))
    return finish_step(engine, engine.forward_backward([batch]))


@pytest.mark.parametrize("is_packed", [False, True])
def test_causal_and_window_layers_take_one_launch_each(npus, checkpoint, is_packed):
    path, (batch,) = checkpoint("gpt_oss"), packed_batches(1, 1)[0]
    if not is_packed:
        batch["position_ids"] = torch.arange(23).expand(2, -1)
    runs = npus.run(observed, _step_on, path, batch, ALL_OFF | {"use_flash_attn": True})
    assert_parity([run.result for run in runs], reference_by_document(zoo.plain(path), [[batch]]))
    assert runs[0].modes == {(3, True): 1, (4, True): 1}


def test_a_head_that_only_the_forward_op_would_take(npus, checkpoint):
    assert_ran(
        npus, check(npus, checkpoint("llama", head_dim=576), {}, ALL_OFF | {"use_flash_attn": True}), set()
    )


def test_inputs_beyond_a_limit_take_the_reference_with_one_line(npus, checkpoint):
    path = checkpoint("llama", head_dim=896, num_attention_heads=2)
    run = check(npus, path, {}, ALL_ON)
    assert_ran(npus, run, {"npu_rms_norm", "npu_swiglu"})
    assert run.log.count("npu_rotary_mul needs fewer than 896 features") == 1
    assert run.log.count("npu_fusion_attention needs at most 512 features") == 1


def test_a_bias_in_the_mask_survives_transformers_npu_path(npus, checkpoint):
    path, batches = checkpoint("llama"), text_batches(WORLD, 1)
    bias = torch.randn(2, 1, 11, 11, generator=torch.Generator().manual_seed(0))
    for (batch,) in batches:
        batch["attention_mask"] = bias + torch.full((11, 11), -torch.inf).triu(1)
    for switches in (ALL_OFF, {"use_flash_attn": True}):
        steps = npus.run(plain_step, path, batches, optimization=switches)
        assert_parity(steps, reference_step(zoo.plain(path), batches))


def test_transformers_flash_attention_is_refused_on_an_npu(npus, checkpoint):
    messages = npus.refusals(PlanError, create, checkpoint("gemma3"), attn_implementation="flash_attention_2")
    assert "use_flash_attn=True" in messages[0]


def test_adapters_with_the_switches_on(pool, ranks, checkpoint):
    arguments = (lean_step, checkpoint("qwen3_moe"), text_batches(2), {"tp_size": 2, "ep_size": 2})
    runs = pool.run(observed, *arguments, optimization=ALL_ON, peft_config=LORA)
    assert_parity([run.result for run in runs], ranks(WORLD, "cpu").run(*arguments, peft_config=LORA)[0])
    assert_ran(pool, runs[0], GROUPED | ATTENTION | LAYERS)


def test_a_checkpoint_resumes_on_the_cpu_and_on_another_layout(pool, ranks, checkpoint, tmp_path):
    path = checkpoint("mixtral")
    saved, expected = pool.run(straight, path, {"ep_size": 2}, tmp_path, True, optimization=ALL_ON)[0]
    for other, parallel in ((pool, {"tp_size": 2}), (ranks(2, "cpu"), {})):
        loaded, final = other.run(resumed, path, parallel, tmp_path)[-1]
        assert_identical(loaded, saved)
        assert_tensors_close(final["weights"], expected["weights"])


def test_dropout_and_fp16_resume_bit_for_bit(npus, checkpoint, tmp_path):
    arguments = (checkpoint("gpt2"), {"tp_size": 2, "cp_size": 2, "param_dtype": "fp16"}, tmp_path)
    options = {"config_overrides": {"resid_pdrop": 0.2, "attn_pdrop": 0.2}}
    expected = npus.run(straight, *arguments, **options)
    assert_identical(npus.run(resumed, *arguments, **options), expected)


def _with_dropout(path, batches, parallel):
    return lean_step(path, batches, parallel, config_overrides={"attention_dropout": 0.3})


def test_recomputed_attention_draws_the_same_dropout(pool, checkpoint):
    arguments = (_seeded, _with_dropout, checkpoint("llama"), text_batches(WORLD, 1))
    expected, *_ = pool.run(*arguments, {})
    assert_parity(pool.run(*arguments, {"recompute": True, "recompute_modules": ["*.self_attn"]}), expected)


def _seeded(function, *args):
    torch.manual_seed(0)
    return function(*args)


def _generate_and_export(path, prompt, folder):
    model = create(path, {"tp_size": 2}, ALL_ON).eval()
    model.save_pretrained(folder)
    return model.generate(prompt, max_new_tokens=4, do_sample=False)


@pytest.mark.parametrize("family", ["gemma3", "t5"])
def test_generation_and_export(pool, checkpoint, tmp_path, family):
    plain, prompt = zoo.plain(checkpoint(family)).eval(), torch.arange(3, 12)[None]
    tokens = pool.run(_generate_and_export, checkpoint(family), prompt, tmp_path)
    assert_identical(tokens, [plain.generate(prompt, max_new_tokens=4, do_sample=False)] * WORLD)
    assert_identical(zoo.plain(tmp_path).state_dict(), plain.state_dict())


@pytest.mark.parametrize(("parallel", "stock"), [({"tp_size": 2, "ep_size": 2}, False), ({}, True)])
@needs_trainers
def test_trainers(npus, ranks, checkpoint, tmp_path, parallel, stock):
    arguments, options = ("trainer", checkpoint("mixtral"), tmp_path), {"count": 16}
    (_, expected), *_ = ranks(1, "cpu").run(trainers.train, *arguments, **options)
    for _, weights in npus.run(trainers.train, *arguments, parallel, stock=stock, **options):
        assert_tensors_close(weights, expected)


def _beyond_the_stand_ins_limits():
    import torch_npu

    ones, refused = torch.ones(2, 4, device="npu"), []
    for name, call in {
        "float64": ones.double,
        "AVG": lambda: dist.all_reduce(ones, dist.ReduceOp.AVG),
        "PREMUL_SUM": lambda: dist.all_reduce(ones, torch._C._distributed_c10d._make_nccl_premul_sum(0.5)),
        "a host tensor": lambda: dist.all_reduce(ones.cpu()),
        "a strided tensor": lambda: dist.all_reduce(ones.T),
        "a dtype that differs by rank": lambda: dist.all_reduce(ones.half() if dist.get_rank() else ones),
        "two devices": lambda: ones + ones.cpu(),
        "a narrow gamma": lambda: torch_npu.npu_rms_norm(ones, ones[0, :2]),
    }.items():
        try:
            call()
        except RuntimeError as error:
            refused += [name] * any(
                word in str(error) for word in ("Ascend limit", "NPU has no", "two devices")
            )
    return refused


def test_the_stand_in_is_strict(npus):
    assert len(npus.run(_beyond_the_stand_ins_limits)[0]) == 8
