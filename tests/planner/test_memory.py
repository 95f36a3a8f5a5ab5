"""The planner's bytes against those of real steps."""

import gc

import pytest
import torch

import fsdp_factory
from benchmarks.tensor_peak import TensorPeak, steady_step
from fsdp_factory import ModelFactory, ParallelArguments, ParallelEngine

DEEP = {"num_hidden_layers": 5}
WIDE = DEEP | {"hidden_size": 128, "intermediate_size": 300}
"""Parameters outweigh activations, so that FSDP's own buffers decide the peak."""
BF16, RECOMPUTE = {"param_dtype": "bf16"}, {"recompute": True}
LAYERS = "model.layers.{*}"
SWITCHES = dict.fromkeys(
    ("use_fused_rmsnorm", "use_fused_swiglu", "use_flash_attn", "moe_grouped_gemm"), True
)


def case(family, changes, parallel, **more):
    return family, changes, parallel, more


CASES = {
    "fsdp": case("llama", DEEP, {}),
    "fsdp's buffers": case("qwen3", WIDE, {}, length=4),
    "replicas": case("qwen3", WIDE, {"fsdp_size": 2, "reduce_dtype": "bf16"} | BF16, length=4),
    "no shards": case("llama", WIDE, {"fsdp_size": 1}, length=4),
    "kept gathered": case("llama", WIDE, {"reshard_after_forward": False}, length=4),
    "second dimension": case("llama", WIDE, {"shard_placement_fn": "shard_by_dim_1"}, length=4),
    "no prefetch": case(
        "llama", WIDE, {"num_to_forward_prefetch": 0, "num_to_backward_prefetch": 0}, length=4
    ),
    "deep prefetch": case(
        "llama", WIDE, {"num_to_forward_prefetch": 3, "num_to_backward_prefetch": 3}, length=4
    ),
    "own units": case("llama", WIDE, {"fsdp_modules": [f"{LAYERS}.mlp"]} | RECOMPUTE, length=4),
    "ignored": case("llama", WIDE, {"ignored_modules": [f"{LAYERS}.self_attn"]} | BF16, length=4),
    "offload": case("llama", WIDE, {"cpu_offload": True}, length=4),
    "accumulated": case("llama", WIDE, BF16, length=4, micro_batches=2),
    "frozen": case(
        "qwen3", DEEP, BF16, model={"freeze_modules": ["model.embed_tokens", "model.layers.{0-2}"]}
    ),
    "lora": case(
        "llama", DEEP, {"tp_size": 2}, model={"peft_config": {"r": 4, "target_modules": "all-linear"}}
    ),
    "eager attention": case("gemma2", DEEP, {"param_dtype": "fp16"}, model={"attn_implementation": "eager"}),
    "dropout": case("gpt2", {"n_layer": 5}, RECOMPUTE, model={"config_overrides": {"attn_pdrop": 0.1}}),
    "tp with shared heads": case("llama", DEEP, {"tp_size": 4}),
    "sequence parallel": case("qwen3", DEEP, {"tp_size": 2, "sequence_parallel": True} | RECOMPUTE),
    "ulysses": case("llama", DEEP, {"cp_size": 2, "tp_size": 2}, length=128),
    "ring": case("llama", DEEP, {"cp_size": 4, "cp_type": "ring"} | RECOMPUTE, length=128),
    "selective": case("qwen3_moe", DEEP, {"ep_size": 2, "recompute_policy": "selective"} | RECOMPUTE),
    "fp8": case(
        "llama", WIDE | {"intermediate_size": 256}, BF16, length=8, model={"quant_recipe_name": "float8"}
    ),
    "experts by value": case("llama4", DEEP, {"ep_size": 2}),
    "experts whole": case("mixtral", DEEP, {}),
    "ep": case("qwen3_moe", DEEP, {"ep_size": 4} | BF16),
    "eager ep beside cp": case("mixtral", DEEP, {"ep_size": 2, "cp_size": 2, "ep_dispatcher": "eager"}),
    "recomputed experts": case(
        "deepseek_v3",
        {"num_hidden_layers": 8, "moe_intermediate_size": 256},
        {"ep_size": 2} | RECOMPUTE,
        length=4,
    ),
    "kernel switches": case("mixtral", DEEP, {"tp_size": 2}, optimization=SWITCHES),
    "fused eager attention": case("gpt_oss", DEEP, {}, length=128, optimization={"use_flash_attn": True}),
    "encoder and decoder": case("t5", {"num_layers": 5}, {}),
    "whole logits": case("bert", DEEP, {}),
    "a split scan": case("qwen3_next", {}, {"cp_size": 4}, length=256),
    "whole documents": case(
        "deepseek_v4",
        {},
        {"cp_size": 2},
        length=16,
        model={"freeze_modules": ["model.layers.1.self_attn.compressor.indexer"]},
    ),
    "state space": case("mamba", DEEP, RECOMPUTE, length=8),
}


def measure(model_args, parallel, optimization, length, micro_batches):
    model = ModelFactory.create(model_args, parallel, optimization)
    engine = ParallelEngine.of(model)
    generator = torch.Generator().manual_seed(engine.dp_rank)
    rows = torch.randint(3, 60, (micro_batches, 2, length), generator=generator)
    sizes = {
        "fsdp_size": engine.config.fully_shard_parallel_size,
        "ep_fsdp_size": engine.config.expert_fully_shard_parallel_size,
    }
    return sizes, steady_step(model, [{"input_ids": tokens, "labels": tokens} for tokens in rows])


@pytest.mark.slow
@pytest.mark.grid
@pytest.mark.parametrize(("family", "changes", "parallel", "more"), CASES.values(), ids=CASES)
def test_state_is_exact_and_the_peak_near(ranks, checkpoint, family, changes, parallel, more):
    model_args = {"model_name_or_path": str(checkpoint(family, **changes))} | more.get("model", {})
    optimization, length, count = (
        more.get("optimization"),
        more.get("length", 32),
        more.get("micro_batches", 1),
    )
    sizes, measured = zip(
        *ranks(4, "cpu").run(measure, model_args, parallel, optimization, length, count), strict=True
    )
    (layout,) = fsdp_factory.plan(
        model_args,
        dict(ParallelArguments(**sizes[0] | parallel)),
        optimization,
        world_size=4,
        device="cpu",
        memory="1GiB",
        seq_len=length,
        micro_batch=2,
        micro_batches=count,
    ).layouts
    busiest = {name: max(own[name] for own in measured) for name in measured[0]}
    assert layout.peak_bytes == pytest.approx(busiest.pop("peak"), rel=0.1)
    assert {name: getattr(layout.memory, name) for name in busiest} == busiest


@pytest.mark.slow
@pytest.mark.grid
@pytest.mark.parametrize(
    ("changes", "parallel", "length"),
    [
        ({"num_hidden_layers": 8}, {"pp_size": 4}, 128),
        ({"num_hidden_layers": 8}, {"pp_size": 2, "pp_schedule": "interleaved"} | RECOMPUTE, 128),
        (WIDE, {"pp_size": 2}, 4),
    ],
    ids=["activations", "interleaved", "weights"],
)
def test_each_stages_peak_is_near(ranks, checkpoint, changes, parallel, length):
    path = str(checkpoint("qwen3", **changes))
    sizes, measured = zip(*ranks(4, "cpu").run(measure, path, parallel, None, length, 6), strict=True)
    work = {"seq_len": length, "micro_batch": 2, "micro_batches": 6}
    given = dict(ParallelArguments(**sizes[0] | parallel))
    (layout,) = fsdp_factory.plan(path, given, world_size=4, device="cpu", memory="1GiB", **work).layouts
    peaks = [own["peak"] for own in measured[:: 4 // parallel["pp_size"]]]
    assert list(layout.stage_peaks) == pytest.approx(peaks, rel=0.1)


def _saved_by_offloading(path, parallel):
    def peak(offloads):
        model = ModelFactory.create(path, parallel | {"activation_offload": offloads})
        tokens = torch.full((2, 512), 3)
        with TensorPeak("npu") as meter:
            ParallelEngine.of(model).forward_backward([{"input_ids": tokens, "labels": tokens}])
        return meter.peak

    return peak(False) - peak(True)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["full", "selective"])
def test_offloading_saves_what_it_does_on_the_stand_in(ranks, checkpoint, policy):
    path = str(checkpoint("llama", num_hidden_layers=24))
    parallel = {"recompute_policy": policy, "param_dtype": "fp32"} | RECOMPUTE
    options = {"world_size": 1, "device": "910b", "seq_len": 512, "micro_batch": 2}
    kept, offloaded = (
        fsdp_factory.plan(path, parallel | {"activation_offload": own}, **options).layouts[0].peak_bytes
        for own in (False, True)
    )
    assert kept - offloaded == pytest.approx(
        ranks(1, "npu").run(_saved_by_offloading, path, parallel)[0], rel=0.1
    )


def _held(model_args, parallel, name):
    engine = ParallelEngine.of(ModelFactory.create(model_args, parallel))
    optimizer, reference, tokens = engine.optimizer(name), engine.frozen_copy("bf16"), torch.full((2, 32), 3)
    engine.forward_backward([{"input_ids": tokens, "labels": tokens}])
    optimizer.step()
    state = [own for entries in optimizer.state.values() for own in entries.values() if own.ndim]
    weights = [*engine.model.parameters(), *reference.parameters()]
    return [sum(getattr(own, "_local_tensor", own).nbytes for own in kind) for kind in (weights, state)]


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("adamw_8bit", {}),
        ("adafactor", {}),
        ("muon", {}),
        ("adamw", {"quantize_frozen": "nf4", "freeze_modules": "*.mlp"}),
    ],
)
def test_optimizers_quantized_weights_and_a_reference_are_counted(ranks, checkpoint, name, more):
    model_args = {
        "model_name_or_path": str(checkpoint("mixtral", hidden_size=128, intermediate_size=64))
    } | more
    parallel = {
        "ep_size": 2,
        "param_dtype": "bf16",
        "fsdp_size": 2,
        "tp_size": 1,
        "cp_size": 1,
        "recompute": False,
    }
    options = {
        "world_size": 2,
        "device": "cpu",
        "memory": "1GiB",
        "seq_len": 32,
        "optimizer": name,
        "reference": True,
    }
    memory = fsdp_factory.plan(model_args, parallel, **options).layouts[0].memory
    assert [memory.weights, memory.optimizer] == ranks(2, "cpu").run(_held, model_args, parallel, name)[0]


def tensors_in_cycles(path, parallel):
    model, tokens = ModelFactory.create({"model_name_or_path": path}, parallel), torch.full((2, 32), 3)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        ParallelEngine.of(model).forward_backward([{"input_ids": tokens, "labels": tokens}])
        gc.collect()
        return [list(found.shape) for found in gc.garbage if isinstance(found, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.slow
@pytest.mark.parametrize("cp_type", ["ring", "ulysses", "kvallgather"])
def test_no_activation_waits_for_the_garbage_collector(ranks, checkpoint, cp_type):
    parallel = {"cp_size": 2, "ep_size": 2, "tp_size": 2, "cp_type": cp_type}
    assert ranks(4, "cpu").run(tensors_in_cycles, str(checkpoint("mixtral")), parallel) == [[]] * 4
