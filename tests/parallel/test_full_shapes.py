"""A parameter is the full weight to whoever reads it, however TP or EP has cut it."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor.placement_types import _StridedShard

from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory._base.compat.torch_internals import collectives_issued
from fsdp_factory.parallel.fsdp.tensor import _placement_of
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
BATCH = text_batches(1)[0][0]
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
    assert all(_placement_of(parameter) == parameter.placement for parameter in named.values())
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


def _compiled_step(model):
    torch.compile(torch.optim.AdamW(model.parameters(), 0.1, eps=1e-3).step, backend="aot_eager")()


def _stepped_by_the_compiler(path):
    (engine := _after_backward(path, {})).clip_grad_norm_(0.05)
    _compiled_step(engine.model)
    return full_tensors(engine)


@pytest.mark.slow
def test_an_optimizer_can_be_compiled(ranks, checkpoint):
    reference_step(model := zoo.plain(checkpoint("llama")), text_batches(2))
    _compiled_step(model)
    for weights in ranks(2).run(_stepped_by_the_compiler, checkpoint("llama")):
        assert_tensors_close(weights, dict(model.named_parameters()))


def _refused(path):
    weight = create(path, TP).get_parameter(QKV)
    with pytest.raises(dcp.CheckpointException, match=r"engine\.save_checkpoint"):
        dcp.save({"weight": weight}, checkpoint_id=f"{path}-unused")
    with pytest.raises(PlanError, match="keeps its shape"):
        weight.data = torch.ones(3)


def test_what_the_shards_cannot_do_is_refused(ranks, checkpoint):
    ranks(2).run(_refused, checkpoint("phi3"))


def _through_torchs_files(path, folder):
    engine = ParallelEngine.of(model := create(path))
    before, state = full_tensors(engine), model.state_dict()
    torch.save(state, pickled := io.BytesIO())
    dcp.save(state, checkpoint_id=folder)
    for parameter in model.parameters():
        parameter.data.zero_()
    dcp.load(state, checkpoint_id=folder)
    assert_identical(full_tensors(engine), before)
    return b"fsdp_factory" in pickled.getvalue()


def test_evenly_sharded_weights_are_saved_as_torchs_own(ranks, checkpoint, tmp_path):
    assert ranks(2).run(_through_torchs_files, checkpoint("llama"), tmp_path) == [False] * 2


def edits(model, batch):
    model(**batch)
    torch.manual_seed(0)
    for weight in filter(lambda own: own.ndim > 1, model.parameters()):
        with torch.no_grad():
            rows = weight.data[1:3]
            weight.mul_(2)
            rows.add_(0.01)
            weight[0] = weight[-1]
            weight.transpose(0, -1)[:5].zero_()
            weight[weight > 0.05] = 0.05
        weight.data[-2:] = weight.data.mean(0)
        weight.data[torch.tensor([1, 3])] = 0.1 * torch.randn(2, *weight.shape[1:])
        weight.data += 0.01 * torch.randn_like(weight)
    torch.nn.init.normal_(model.lm_head.weight, std=0.1)
    model(**batch).loss.backward()


def swapped_data(model, batch):
    kept, losses = [parameter.data for parameter in model.parameters()], []
    for others in ([torch.full(own.shape, 0.1) for own in kept], [own * 2 for own in kept], kept):
        for parameter, values in zip(model.parameters(), others, strict=True):
            parameter.data = values
        with torch.inference_mode():
            model(**batch)
        losses.append(model(**batch).loss)
    losses[-1].backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return [loss.item() for loss in losses]


def penalties(model, batch):
    weights = list(model.to("cpu").parameters())
    anchors = [torch.full(weight.shape, 0.1) for weight in weights]
    model.lm_head.weight.register_hook(lambda grad: grad / 2)
    loss = sum(weight.norm() + weight.abs().mean() + weight.sum() for weight in weights) / 100
    loss += model(**batch).loss + 0.01 * sum(weight.pow(2).sum() for weight in weights)
    loss += sum((weight - anchor).square().sum() for weight, anchor in zip(weights, anchors, strict=True))
    loss.backward()
    return loss.item()


def numbers(model, batch):
    model(**batch).loss.backward()
    norm, facts = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05), []
    for grad in (copy.deepcopy(parameter.grad) for parameter in model.parameters()):
        results = [grad.norm(), grad.norm(1), grad.norm(torch.inf), grad.max(), grad.min(), grad.mean()]
        results += [grad.std(), (grad > 0).any(), (grad != 0).all(), (grad * torch.nan).max().isnan()]
        facts += [*map(float, results), *grad.flatten()[:3].tolist()]
    return float(f"{norm:.6f}"), facts


def a_scaler(model, batch):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    for factor in (torch.inf, 1):
        model.zero_grad()
        scaler.scale(model(**batch).loss).backward()
        model.lm_head.weight.grad[0, 0] *= factor
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


def _used(use, path, parallel):
    engine = ParallelEngine.of(create(path, parallel))
    return use(engine.model, BATCH), full_tensors(engine), full_tensors(engine, grad=True)


@pytest.mark.parametrize("use", [edits, swapped_data, penalties, numbers, a_scaler])
@pytest.mark.parametrize(
    ("family", "world", "parallel"),
    [
        ("llama", 2, {"ignored_modules": ["model.layers.0.mlp"]}),
        ("phi3", 4, TP),
        pytest.param("mixtral", 4, {"ep_size": 2, "fsdp_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_weight_acts_as_in_one_process(ranks, checkpoint, use, family, world, parallel):
    expected = use(model := zoo.plain(checkpoint(family)), BATCH)
    for result, weights, gradients in ranks(world).run(_used, use, checkpoint(family), parallel):
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-6)
        assert_tensors_close(weights, dict(model.named_parameters()))
        assert_tensors_close(gradients, {name: own.grad for name, own in model.named_parameters()})


def _reading_weights(model, ids):
    hidden = model.model(ids).last_hidden_state
    logits = torch.nn.functional.linear(hidden, model.lm_head.weight) + hidden @ model.lm_head.weight.T.flip(
        1
    )
    gain = model.model.norm.weight
    gain = gain.full_tensor() if hasattr(gain, "full_tensor") else gain
    return logits.square().mean() + (hidden[0, 0] * gain).sum() + ids[0, 0] * model.lm_head.weight.norm()


def _read_on_own_rows(path, parallel, ids):
    engine = ParallelEngine.of(create(path, parallel))
    _reading_weights(engine.model, ids[engine.dp_rank]).backward()
    torch.manual_seed(torch.distributed.get_rank())
    torch.nn.init.normal_(engine.model.model.norm.weight)
    return full_tensors(engine, grad=True), engine.full_tensor("model.norm.weight")


@pytest.mark.parametrize("parallel", [TP, TP | {"fsdp_size": 1}], ids=str)
def test_ranks_that_differ_get_the_mean_gradient_and_one_draw(ranks, checkpoint, parallel):
    model, ids = zoo.plain(checkpoint("qwen3")), torch.arange(3, 39).view(2, 2, 9)
    (sum(_reading_weights(model, own) for own in ids) / 2).backward()
    torch.manual_seed(0)
    expected = torch.randn(32)
    for gradients, drawn in ranks(4).run(_read_on_own_rows, checkpoint("qwen3"), parallel, ids):
        assert_tensors_close(gradients, {name: own.grad for name, own in model.named_parameters()})
        assert_identical(drawn, expected)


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
