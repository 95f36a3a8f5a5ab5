import pytest
import torch
from torch.overrides import TorchFunctionMode

from fsdp_factory import ParallelEngine
from ..support import zoo
from ..support.parity import (
    assert_parity,
    create,
    finish_step,
    joined,
    lean_step,
    reference_step,
    text_batches,
)

EP = {"ep_size": 2}
WEIGHT = "model.layers.{}.mlp.experts.down_proj"


@pytest.mark.parametrize(
    ("parallel", "shapes"),
    [
        (EP, [(3, 32, 12)] * 2),
        ({"ep_size": 4}, [(3, 32, 12)] * 2),
        (EP | {"efsdp_shard_placement_fn": "shard_by_dim_1"}, [(6, 16, 12)] * 2),
        (EP | {"ep_fsdp_size": 1}, [(6, 32, 12)] * 2),
        (EP | {"ep_fsdp_modules": ["*.0.mlp.experts"]}, [(3, 32, 12), (6, 32, 12)]),
        (EP | {"ep_modules": ["*.1.mlp.experts"], "fsdp_size": 1}, [(12, 32, 12), (3, 32, 12)]),
        (EP | {"fsdp_modules": ["*.mlp", "*.experts"], "cpu_offload": True}, [(3, 32, 12)] * 2),
        (EP | {"ignored_modules": ["*.gate"], "reshard_after_forward": False}, [(3, 32, 12)] * 2),
        ({"tp_size": 2}, [(6, 32, 6)] * 2),
    ],
    ids=str,
)
def test_options_change_what_is_stored_and_not_the_result(ranks, checkpoint, parallel, shapes):
    path, batches = checkpoint("qwen3_moe"), text_batches(4 // parallel.get("tp_size", 1))
    assert ranks(4).run(_stored_shapes, path, parallel) == [shapes] * 4
    assert_parity(ranks(4).run(lean_step, path, batches, parallel), reference_step(zoo.plain(path), batches))


def _stored_shapes(path, parallel):
    model = create(path, parallel)
    return [tuple(model.get_parameter(WEIGHT.format(layer)).to_local().shape) for layer in (0, 1)]


def test_fewer_experts_than_shards_are_cut_on_the_second_dim(ranks, checkpoint):
    assert (
        ranks(4).run(_stored_shapes, checkpoint("mixtral", num_local_experts=2), EP)
        == [[(1, 16, 40)] * 2] * 4
    )


def _route_to_the_first_two(model):
    def reroute(module, args, output):
        logits, weights, chosen = output
        return logits, weights, torch.arange(2).expand_as(chosen)

    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(reroute)
    return model


def _step_with_idle_experts(path, batches, parallel):
    engine = ParallelEngine.of(_route_to_the_first_two(create(path, parallel)))
    return finish_step(engine, engine.forward_backward(batches[engine.dp_rank]))


@pytest.mark.parametrize("dispatcher", ["eager", "fused"])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_idle_experts_and_ranks_get_zero_gradients(ranks, checkpoint, family, dispatcher):
    path, batches = checkpoint(family), text_batches(4)
    parallel = {"ep_size": 4, "ep_dispatcher": dispatcher, "recompute": True}
    steps = ranks(4).run(_step_with_idle_experts, path, batches, parallel)
    assert_parity(steps, reference_step(_route_to_the_first_two(zoo.plain(path)), batches))
    assert not steps[0].gradients[WEIGHT.format(0)][2:].any()


def test_fewer_tokens_than_tp_ranks(ranks, checkpoint):
    ids = torch.tensor([[5, 6]])
    path, batches = checkpoint("gpt_oss"), [[{"input_ids": ids, "labels": ids}]]
    steps = ranks(4).run(lean_step, path, batches, {"tp_size": 4, "ep_size": 4, "recompute": True})
    assert_parity(steps, reference_step(zoo.plain(path), batches))


def _step_with_router_noise(path, recompute):
    model = create(path, EP | {"recompute": recompute}, config_overrides={"router_jitter_noise": 0.5})
    engine = ParallelEngine.of(model)
    torch.manual_seed(0)
    return finish_step(engine, engine.forward_backward(text_batches(2)[engine.dp_rank]))


def test_recomputation_routes_as_forward_did(ranks, checkpoint):
    once, again = (ranks(2).run(_step_with_router_noise, checkpoint("mixtral"), r) for r in (False, True))
    assert_parity(again, once[0])


def _choices_with_router_noise(path):
    parallel = {"tp_size": 2, "sequence_parallel": True}
    model, chosen = create(path, parallel, config_overrides={"router_jitter_noise": 0.9}), []
    model.model.layers[1].mlp.gate.register_forward_hook(
        lambda module, args, output: chosen.append(output[2])
    )
    ParallelEngine.of(model).forward_backward(text_batches(1, 1)[0] * 2)
    return chosen


def test_ranks_of_a_batch_that_split_an_expert_route_alike(ranks, checkpoint):
    first, second = ranks(2).run(_choices_with_router_noise, checkpoint("mixtral"))
    assert not torch.equal(*first), "the noise must matter"
    torch.testing.assert_close(first, second)


def _usage(path, batches, parallel):
    engine = ParallelEngine.of(create(path, parallel | {"recompute": True}))
    engine.forward_backward(batches[engine.dp_rank])
    return engine.tokens_per_expert(), engine.tokens_per_expert()


@pytest.mark.parametrize("parallel", [{}, {"ep_size": 4, "tp_size": 2}], ids=str)
def test_tokens_per_expert(ranks, checkpoint, parallel):
    path, batches = checkpoint("mixtral"), text_batches(4 // parallel.get("tp_size", 1))
    layers = zoo.plain(path)(**joined([batch for own in batches for batch in own])).router_logits
    expected = {
        f"model.layers.{index}.mlp.experts": logits.topk(2).indices.flatten().bincount()
        for index, logits in enumerate(layers)
    }
    for counts, afterwards in ranks(4).run(_usage, path, batches, parallel):
        torch.testing.assert_close(counts, expected)
        assert not any(count.any() for count in afterwards.values())


def _calls_inside_experts(path, dispatcher):
    model, calls = create(path, EP | {"ep_dispatcher": dispatcher}), []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return func(*args, **kwargs or {})

    experts = model.model.layers[0].mlp.experts
    forward = experts.forward

    def watched(*args):
        with Watch():
            return forward(*args)

    experts.forward = watched
    ParallelEngine.of(model).forward_backward(text_batches(1, 1)[0])
    waits = {"tolist", "item", "nonzero", "bincount", "cpu", "__int__", "__bool__", "__index__"}
    return sum(name in waits for name in calls), sum("grouped_mm" in name for name in calls)


@pytest.mark.parametrize(("dispatcher", "grouped_gemms"), [("fused", 2), ("eager", 0)])
def test_the_host_waits_once_a_layer(ranks, checkpoint, dispatcher, grouped_gemms):
    assert ranks(2).run(_calls_inside_experts, checkpoint("mixtral"), dispatcher) == [(1, grouped_gemms)] * 2
