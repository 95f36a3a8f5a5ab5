"""What Ascend's sources refuse, or run slowly, on the stand-in."""

import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import fsdp_factory
from fsdp_factory import ParallelEngine
from fsdp_factory.planner.api import choose_hardware
from fsdp_factory.planner.hardware import nearest
from fsdp_factory.runtime import hccl, process_groups
from fsdp_factory.runtime.watchdog import Watchdog
from fsdp_factory.runtime.workers import worker as verifying_rank
from fsdp_factory.runtime.workers.launch import LocalRanks
from ..support import zoo
from ..support.parity import assert_parity, create, lean_step, plain_step, reference_step, text_batches
from ..support.switches import ALL_OFF, observed

pytestmark = pytest.mark.slow

WORLD = 4


@pytest.fixture
def npus(ranks):
    return ranks(WORLD, "npu")


def test_a_rank_whose_one_expert_has_a_bias_and_no_tokens(npus, tmp_path):
    model, batches = zoo.build("gpt_oss"), text_batches(WORLD, 1)
    for layer in model.model.layers:
        layer.mlp.router.bias.data[-1] = -100
    model.save_pretrained(tmp_path)
    steps = npus.run(lean_step, tmp_path, batches, {"ep_size": WORLD})
    assert_parity(steps, reference_step(zoo.plain(tmp_path), batches))


class _Calls(TorchFunctionMode):
    """Those of this package, on the device."""

    def __init__(self):
        super().__init__()
        self.made = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if sys._getframe(1).f_code.co_filename.startswith(fsdp_factory.__path__[0]):
            first = args[0][0] if function is torch._foreach_mul_ else args and args[0]
            if isinstance(first, torch.Tensor) and first.device.type == "npu":
                self.made.add((function.__name__, first.dtype, len(args) > 1 and torch.is_tensor(args[1])))
        return function(*args, **kwargs or {})


def _calls_of_a_step(path, parallel, **model_args):
    engine = ParallelEngine.of(create(path, parallel, **model_args))
    with _Calls() as calls:
        engine.forward_backward(text_batches(WORLD, 1)[engine.dp_rank])
        engine.clip_grad_norm_(0.01)
    return calls.made


@pytest.mark.parametrize(
    ("dispatcher", "model_args"),
    [("eager", {"quant_recipe_name": "mxfp8", "quant_block_size": 8}), ("fused", {})],
)
def test_a_step_takes_none_of_the_slow_paths(npus, checkpoint, dispatcher, model_args):
    parallel = {"ep_size": 2, "ep_dispatcher": dispatcher}
    made, *_ = npus.run(_calls_of_a_step, checkpoint("mixtral"), parallel, **model_args)
    assert {"scatter_add_", "_foreach_mul_"} <= {name for name, *_ in made}
    assert not [
        name
        for name, dtype, has_tensor in made
        if "shift" in name
        or (name in ("scatter_add_", "argsort", "cumsum") and dtype == torch.int64)
        or (name == "_foreach_mul_" and has_tensor)
    ]


@pytest.mark.parametrize(
    ("parallel", "switches", "warns"),
    [({}, ALL_OFF, True), ({}, {}, False), ({"ep_size": 2}, ALL_OFF, False)],
)
def test_experts_that_would_run_one_by_one_draw_a_warning(npus, checkpoint, parallel, switches, warns):
    run, *_ = npus.run(observed, _build, checkpoint("mixtral"), parallel, switches)
    assert ("Set moe_grouped_gemm=True" in run.log) == warns


def _build(*args):
    create(*args)


def _masks_given_to_sdpa(*args):
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as sdpa:
        step = plain_step(*args, optimization=ALL_OFF)
    return step, {(call.kwargs["attn_mask"].dtype, call.args[0].shape[2]) for call in sdpa.call_args_list}


def _additive_batches(bias=0.0):
    """The first query of each first row sees nothing, and its logits have a label."""
    batches, hidden = text_batches(WORLD, 1), torch.finfo(torch.float32).min
    for (batch,) in batches:
        batch["attention_mask"] = torch.full((2, 1, 11, 11), hidden).triu(1) + bias
        batch["attention_mask"][0, :, :, 0], batch["labels"][0, 1] = hidden, 5
    return batches


def _eager_step(path, batches):
    """The CPU's fused SDPA has a wrong backward for a query that sees nothing."""
    (model := zoo.plain(path)).set_attn_implementation("eager")
    return reference_step(model, batches)


def test_a_float_mask_that_only_hides_keys_gets_the_fused_kernel(npus, checkpoint):
    path, batches = checkpoint("llama"), _additive_batches()
    steps, masks = zip(*npus.run(_masks_given_to_sdpa, path, batches), strict=True)
    assert_parity(steps, _eager_step(path, batches))
    assert masks[0] == {(torch.bool, 11), (torch.float32, 1)}


def test_an_fp32_bias_beside_bf16_queries(npus, checkpoint):
    bias = torch.randn(11, 11, generator=torch.Generator().manual_seed(0))
    path, batches = checkpoint("llama"), _additive_batches(bias)
    (step, masks), *_ = npus.run(_masks_given_to_sdpa, path, batches, {"param_dtype": "bf16"})
    assert masks == {(torch.bfloat16, 11)}
    torch.testing.assert_close(step.loss, _eager_step(path, batches).loss, rtol=2**-7, atol=0)


def _attend_in_bf16(path):
    attention = create(path, None, ALL_OFF).model.layers[0].self_attn
    interface = attention._fsdp_factory_globals["forward"]["ALL_ATTENTION_FUNCTIONS"]
    query, key = (torch.ones(1, heads, 3, 8, dtype=torch.bfloat16, device="npu") for heads in (4, 2))
    return interface["sdpa"](attention, query, key, key, torch.rand(1, 1, 3, 3, device="npu"))[0]


def test_a_bias_that_a_model_makes_in_fp32(npus, checkpoint):
    assert npus.run(_attend_in_bf16, checkpoint("llama"))[0].allclose(torch.ones(1).bfloat16(), rtol=2**-7)


def test_the_ranks_meet_where_ascends_launcher_steers_them():
    with (
        mock.patch.object(dist.distributed_c10d, "rendezvous", side_effect=LookupError) as steered,
        pytest.raises(LookupError),
    ):
        process_groups.start_group("hccl", None)
    assert steered.call_args.args == ("env://",)


@pytest.mark.parametrize(
    ("given", "timeout", "connect", "execute"),
    [
        ({}, None, "1800", 1836),
        ({}, 5000.5, "5001", 5001),
        ({}, 30, "120", 30),
        ({}, 10_000, "7200", 10_000),
        ({"HCCL_OP_EXPANSION_MODE": "AIV"}, 5000, "5000", 1091),
        ({"HCCL_EXEC_TIMEOUT": "99", "HCCL_CONNECT_TIMEOUT": "300"}, 5000, "300", 99),
    ],
)
def test_hccls_limits_follow_the_timeout(given, timeout, connect, execute):
    with mock.patch.dict(os.environ, given, clear=True):
        hccl.set_timeouts(timeout)
        assert (os.environ["HCCL_CONNECT_TIMEOUT"], hccl.exec_timeout()) == (connect, execute)


def _the_watchs_limit():
    with mock.patch.dict(os.environ, HCCL_EXEC_TIMEOUT="200"), mock.patch("threading.Thread"):
        return Watchdog()._limit


def test_the_watch_speaks_before_hccl_ends_the_job(npus):
    assert npus.run(_the_watchs_limit) == [200] * WORLD


def test_local_ranks_leave_the_clusters_settings_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("RANK_TABLE_FILE", "cluster.json")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "tell.py").write_text(
        "import os\nprint(*map(os.getenv, ['RANK_TABLE_FILE', 'HCCL_NPU_SOCKET_PORT_RANGE']))"
    )
    local = LocalRanks(1, "tell")
    local.processes[0].wait()
    assert local.log(0, "stdout").read_text() == "None auto\n"
    local.close()


def _hf32_in_verify():
    with mock.patch("fsdp_factory.runtime.ranks.join_local_ranks"), mock.patch.object(torch.npu, "conv"):
        verifying_rank._join("", "npu")
        return torch.npu.conv.allow_hf32


def test_verify_convolves_in_full_precision(npus):
    assert npus.run(_hf32_in_verify)[0] is False


def test_the_planner_tells_the_chips_apart(npus):
    names = ["Ascend910B3", "Ascend910_9391", "Ascend950PR_9589", "Ascend950DT"]
    assert [nearest("npu", name).name for name in names] == ["910b", "a3", "950pr", "950dt"]
    (_, memory, hardware), *_ = npus.run(choose_hardware, 64, None, None, None, None)
    assert (hardware.devices_per_node, memory) == (16, int(0.9 * 32 * 2**30))
