"""A parameter is the full weight to whoever reads it, however TP or EP has cut it."""

import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor.placement_types import _StridedShard

from fsdp_factory import ParallelEngine
from fsdp_factory._base.compat.torch_internals import collectives_issued
from ..support import zoo
from ..support.parity import (
    assert_identical,
    assert_tensors_close,
    create,
    full_tensors,
    plain_model,
    reference_step,
    text_batches,
)

TP, QKV = {"tp_size": 2}, "model.layers.0.self_attn.qkv_proj.weight"
ON_EXPERTS = {
    "r": 2,
    "init_lora_weights": False,
    "target_modules": [],
    "target_parameters": ["experts.down_proj"],
}


def _after_backward(path, parallel, **model_args):
    engine = ParallelEngine.of(create(path, parallel, **model_args))
    engine.forward_backward(text_batches(engine.dp_size)[engine.dp_rank])
    return engine


def _as_torch_reads_them(path, parallel, peft_config):
    engine = _after_backward(path, parallel, peft_config=peft_config)
    named = dict(engine.model.named_parameters())
    norm = torch.nn.utils.clip_grad_norm_(named.values(), 0.05, foreach=True).full_tensor()
    state = engine.model.state_dict()
    return engine.dp_size, {
        "shapes": {name: p.shape for name, p in named.items()},
        "weights": {name: p.full_tensor().detach() for name, p in named.items()},
        "state": {name: state[name].full_tensor() for name in named},
        "squares": {name: p.pow(2).sum().full_tensor().detach() for name, p in named.items()},
        "gradients": {name: p.grad if p.grad is None else p.grad.full_tensor() for name, p in named.items()},
        "norm": norm,
    }


@pytest.mark.parametrize(
    ("family", "world", "parallel", "peft_config"),
    [
        ("phi3", 2, TP, None),
        ("phi3", 4, TP | {"shard_placement_fn": "shard_by_dim_1"}, None),
        ("gpt2", 4, TP, None),
        ("llama", 4, TP, None),
        ("llama", 4, {"tp_size": 4}, None),
        ("gpt_oss", 4, TP | {"fsdp_size": 1}, None),
        ("mixtral", 4, {"ep_size": 2}, ON_EXPERTS),
    ],
)
def test_shapes_values_and_gradients(ranks, checkpoint, family, world, parallel, peft_config):
    model = plain_model(checkpoint(family), peft_config)
    weights = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    results = ranks(world).run(_as_torch_reads_them, checkpoint(family), parallel, peft_config)
    expected = reference_step(model, text_batches(results[0][0]))
    for _, read in results:
        assert read["shapes"] == {name: weight.shape for name, weight in weights.items()}
        assert_identical((read["weights"], read["state"]), (weights, weights))
        assert_tensors_close(read["squares"], {name: weight.pow(2).sum() for name, weight in weights.items()})
        assert_tensors_close(read["gradients"], expected.gradients)
        torch.testing.assert_close(read["norm"], expected.norm)


def _optimized(model, kind, options):
    optimizer = kind([p for p in model.parameters() if p.ndim == 2], lr=0.1, **options)
    optimizer.step()
    torch.save(optimizer.state_dict(), saved := io.BytesIO())
    with torch.serialization.safe_globals([_StridedShard]):  # torch 2.10 does not know its own
        optimizer.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    optimizer.step()


def _updated(path, kind, options):
    engine = _after_backward(path, TP)
    engine.clip_grad_norm_(0.05)
    before = collectives_issued()
    _optimized(engine.model, kind, options)
    return collectives_issued() == before, full_tensors(engine)


@pytest.mark.parametrize(
    ("kind", "options", "tolerance"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1, "foreach": True}, 2e-5),
        *((torch.optim.AdamW, {"eps": 1e-3, how: True}, 2e-5) for how in ("amsgrad", "foreach", "fused")),
        (torch.optim.Muon, {}, 3e-2),  # it orthogonalizes in bf16
    ],
)
def test_optimizers(ranks, checkpoint, kind, options, tolerance):
    reference_step(model := zoo.plain(checkpoint("phi3")), text_batches(2))
    _optimized(model, kind, options)
    for is_local, weights in ranks(4).run(_updated, checkpoint("phi3"), kind, options):
        assert is_local == (kind is not torch.optim.Muon)
        assert_tensors_close(weights, dict(model.named_parameters()), tolerance)


@torch.no_grad()
def _edit(weight):
    rows = weight.data[30:50]
    weight.mul_(2)
    rows.add_(1)
    weight[3] = weight[60]
    weight.T[:5].zero_()


def _edited(path):
    engine = ParallelEngine.of(create(path, TP))
    _edit(weight := engine.model.get_parameter(QKV))
    weight.full_tensor().square().sum().backward()
    assert torch.equal(weight, weight.detach().clone())
    with pytest.raises(dcp.CheckpointException, match=r"engine\.save_checkpoint"):
        dcp.save({"weight": weight}, checkpoint_id=f"{path}-unused")
    return engine.full_tensor(QKV), engine.full_tensor(QKV, grad=True)


def test_views_write_through_and_full_tensor_has_a_gradient(ranks, checkpoint):
    _edit(expected := zoo.plain(checkpoint("phi3")).get_parameter(QKV).detach())
    assert_identical(ranks(4).run(_edited, checkpoint("phi3")), [(expected, 2 * expected)] * 4)


def _with_a_forward_for_logging(model, batch):
    optimizer, loss = torch.optim.SGD(model.parameters(), 0.5), model(**batch).loss
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    loss.backward()
    model(**batch)
    optimizer.step()
    model.zero_grad()
    return shapes, [p.grad for group in optimizer.param_groups for p in group["params"]], model(**batch).loss


def _kept_gathered(path, batch):
    model = create(path, TP | {"reshard_after_forward": False, "recompute": True})
    *facts, loss = _with_a_forward_for_logging(model, batch)
    return *facts, loss.detach()


def test_weights_that_stay_gathered_are_neither_shown_nor_used_again(ranks, checkpoint):
    batch = text_batches(1)[0][0]
    *expected, expected_loss = _with_a_forward_for_logging(zoo.plain(checkpoint("phi3")), batch)
    for *facts, loss in ranks(2).run(_kept_gathered, checkpoint("phi3"), batch):
        assert facts == expected
        torch.testing.assert_close(loss, expected_loss.detach())
