"""Adapters that come before or after `create` and are switched, beside plain PEFT in one process."""

import peft
import pytest
import torch

from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory.training.checkpoint.export import checkpoint_saver
from .support import zoo
from .support.parity import (
    assert_identical,
    assert_parity,
    assert_tensors_close,
    create,
    data_ranks,
    finish_step,
    full_tensors,
    reference_step,
    text_batches,
)

TP, SP = {"tp_size": 2}, {"tp_size": 2, "sequence_parallel": True}
DRAWN = {"init_lora_weights": False}
FIRST = {"r": 2, "target_modules": ["q_proj", "v_proj"], **DRAWN}
WIDER = {"r": 3, "target_modules": ["q_proj", "o_proj", "down_proj"], **DRAWN}
EXPERTS = {"r": 2, "target_modules": ["k_proj"], "target_parameters": ["experts.down_proj"], **DRAWN}
HEAD = {"r": 2, "target_modules": ["k_proj"], "modules_to_save": ["lm_head"], **DRAWN}
DORA = {"r": 2, "target_modules": ["up_proj"], "use_dora": True, **DRAWN}


def _plain(path, second, is_late):
    model = zoo.plain(path)
    torch.manual_seed(42)
    model = peft.get_peft_model(model, peft.LoraConfig(**FIRST))
    if is_late:
        torch.manual_seed(7)
    model.add_adapter("second", peft.LoraConfig(**second))
    return model


def _sharded(path, parallel, second, when, batches):
    if when == "before":
        return create(path, parallel, peft_config={"default": FIRST, "second": peft.LoraConfig(**second)})
    model = create(path, parallel, peft_config=FIRST if when == "after" else None)
    engine = ParallelEngine.of(model)
    engine.forward_backward(batches[engine.dp_rank])
    model.zero_grad()
    if when == "both after":
        torch.manual_seed(42)
        model = engine.add_adapter("default", FIRST)
    trained = [own for own in model.parameters() if own.requires_grad]
    torch.manual_seed(7 + torch.distributed.get_rank())
    model.add_adapter("second", peft.LoraConfig(**second))
    assert set(trained) <= set(model.parameters()), "an optimizer would hold the wrong ones"
    return model


def _switched(path, parallel, second, when, batches):
    model, steps = _sharded(path, parallel, second, when, batches), []
    engine = ParallelEngine.of(model)
    with model.disable_adapter():
        engine.token_logprobs(batches[engine.dp_rank][0])
    for name in ("default", "second", "default"):
        model.set_adapter(name)
        steps.append(finish_step(engine, engine.forward_backward(batches[engine.dp_rank]), 0.001))
        model.zero_grad()
    return steps


@pytest.mark.grid
@pytest.mark.parametrize("when", ["before", "after", "both after"])
@pytest.mark.parametrize(
    ("family", "parallel", "second"),
    [
        ("llama", {"ignored_modules": ["model.layers.0.self_attn"]}, WIDER),
        ("qwen3", SP | {"recompute": True}, WIDER),
        ("qwen3", TP | {"cp_size": 2}, HEAD),
        ("qwen3_moe", TP | {"ep_size": 2}, EXPERTS),
        ("qwen3", TP, DORA),
        ("qwen3", {"pp_size": 2}, HEAD),
    ],
    ids=str,
)
def test_each_adapter_has_the_gradient_of_one_process(ranks, checkpoint, family, parallel, second, when):
    if second is DORA and when == "before":
        second = WIDER  # DoRA would have every rank load the weights first
    path = checkpoint(family)
    batches = text_batches(data_ranks(4, parallel))
    model, results = (
        _plain(path, second, when != "before"),
        ranks(4).run(_switched, path, parallel, second, when, batches),
    )
    for name, steps in zip(("default", "second", "default"), zip(*results, strict=True), strict=True):
        model.set_adapter(name)
        assert_parity(steps, reference_step(model, batches, 0.001))


def _in_bf16(path, batches):
    model = _sharded(path, {"param_dtype": "bf16"}, WIDER, "both after", batches)
    engine = ParallelEngine.of(model)
    with model.disable_adapter():  # FSDP takes its dtypes from what trains in its first call
        engine.token_logprobs(batches[engine.dp_rank][0])
    model.set_adapter("second")
    dtypes = {("lora" in name, own.dtype) for name, own in model.named_parameters()}
    return dtypes, finish_step(engine, engine.forward_backward(batches[engine.dp_rank]), 0.001)


def test_adapters_are_stored_in_fp32_whether_or_not_they_are_active(ranks, checkpoint):
    path, batches = checkpoint("qwen3"), text_batches(2)
    (model := _plain(path, WIDER, True)).set_adapter("second")
    for dtypes, step in ranks(2).run(_in_bf16, path, batches):
        assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}
        assert_parity([step], reference_step(model, batches, 0.001), tolerance=0.1)


def _saved(path, batches, out):
    model = _sharded(path, TP, HEAD, "after", batches)
    engine, batch = ParallelEngine.of(model), batches[0][0]
    model.set_adapter("second")
    engine.forward_backward(batches[0])
    torch.optim.SGD(model.parameters(), 1.0).step()
    model.save_pretrained(out / "both")
    model.save_pretrained(out / "one", selected_adapters=["second"])
    model.save_pretrained(out / "merged", merge=True)
    engine.save_checkpoint(out / "checkpoint")
    logits, weights = model(**batch).logits.detach(), full_tensors(engine)

    again = create(path, {}, peft_config={"default": FIRST, "second": HEAD})
    ParallelEngine.of(again).load_checkpoint(out / "checkpoint")
    assert_identical(full_tensors(ParallelEngine.of(again)), weights)
    assert again.active_adapter == "second"

    model.set_adapter("default")
    model.delete_adapter("second")
    assert not any("second" in name for name, _ in model.named_parameters())
    first = model(**batch).logits.detach()
    model.save_pretrained(out / "first", merge=True)
    model.load_adapter(out / "one/second", "loaded")
    engine.add_adapter("added", out / "one/second")
    for name in ("loaded", "added"):
        model.set_adapter(name)
        torch.testing.assert_close(model(**batch).logits, logits)
    return first, logits


def test_several_adapters_are_saved_as_peft_does_and_come_back(ranks, checkpoint, tmp_path):
    path, batches = checkpoint("qwen3"), text_batches(1)
    first, second = ranks(2).run(_saved, path, batches, tmp_path)[0]
    saver = checkpoint_saver(tmp_path / "checkpoint", None, False)
    saver.save_pretrained(tmp_path / "exported")
    saver.save_pretrained(tmp_path / "exported-merged", merge=True)
    adapters = {
        "both": first,
        "exported": first,
        "both/second": second,
        "one/second": second,
        "exported/second": second,
    }
    models = {name: peft.PeftModel.from_pretrained(zoo.plain(path), tmp_path / name) for name in adapters}
    merged = {"merged": second, "exported-merged": second, "first": first}
    models |= {name: zoo.plain(tmp_path / name) for name in merged}
    assert_tensors_close(
        {name: own(**batches[0][0]).logits for name, own in models.items()}, adapters | merged
    )
    assert [file.name for file in (tmp_path / "one").iterdir()] == ["second"]


def _adapted_after_training(path, batches, out):
    model = create(path, {"param_dtype": "bf16"})
    engine, optimizer = ParallelEngine.of(model), torch.optim.AdamW(model.parameters(), 1e-5)
    engine.forward_backward(batches[engine.dp_rank])
    model.lm_head.weight.grad = None
    optimizer.step()
    trained = dict(engine.named_full_tensors())
    model = engine.add_adapter("default", FIRST | {"init_lora_weights": True})
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert_identical(dict(engine.named_full_tensors(merge=True)), trained)
    engine.save_checkpoint(out / "checkpoint", optimizer)
    model.save_pretrained(out)
    return trained


def test_a_first_adapter_loses_nothing_of_earlier_training(ranks, checkpoint, tmp_path):
    trained = ranks(2).run(_adapted_after_training, checkpoint("qwen3"), text_batches(2), tmp_path)[0]
    loaded = peft.PeftModel.from_pretrained(zoo.plain(checkpoint("qwen3")), tmp_path)
    assert_identical(loaded.merge_and_unload().state_dict(), trained)


def _refused(path, batches):
    model, seen = create(path, TP, peft_config=FIRST), []
    engine, rank = ParallelEngine.of(model), torch.distributed.get_rank()
    hook = model.get_input_embeddings().register_forward_hook(lambda *_: seen.append(1))
    calls = {
        "already exists": lambda: model.add_adapter("default", WIDER),
        "matches nothing": lambda: model.add_adapter("b", FIRST | {"target_modules": ["q_proj", "none"]}),
        "its folder's too": lambda: model.add_adapter("../b", WIDER),
        "same model": lambda: model.add_adapter("b", WIDER | {"r": 2 + rank}),
        "an optimizer may hold": lambda: model.add_adapter("b", DORA | {"target_modules": ["q_proj"]}),
        "keeps one": lambda: model.delete_adapter("default"),
        "must be a list": lambda: model.save_pretrained("unused", selected_adapters=["b"]),
    }
    for cause, call in calls.items():
        with pytest.raises(PlanError, match=cause):
            call()
        assert list(model.peft_config) == ["default"]
    with engine.gathered(), pytest.raises(PlanError, match="within engine"):
        model.add_adapter("b", WIDER)
    step = finish_step(engine, engine.forward_backward(batches[0]), 0.001)

    loss = model(**batches[0][0]).loss
    seen.clear()
    model.add_adapter("b", WIDER)
    with pytest.raises(PlanError, match="between this forward and its backward"):
        loss.backward()
    model.zero_grad()
    again = finish_step(engine, engine.forward_backward(batches[0]), 0.001)
    hook.remove()
    engine.token_logprobs(batches[0][0])
    assert len(seen) == len(batches[0])
    again.gradients = {name: again.gradients[name] for name in step.gradients.keys() & again.gradients.keys()}
    assert_tensors_close(again.gradients, {name: step.gradients[name] for name in again.gradients})

    model.set_adapter(["default", "b"][rank], inference_mode=True)
    with pytest.raises(PlanError, match="adapters="):
        engine.token_logprobs(batches[0][0])
    return step


def test_a_refused_adapter_leaves_the_model_as_it_was(ranks, checkpoint):
    path, batches = checkpoint("qwen3"), text_batches(1)
    model = zoo.plain(path)
    torch.manual_seed(42)
    expected = reference_step(peft.get_peft_model(model, peft.LoraConfig(**FIRST)), batches, 0.001)
    assert_parity(ranks(2).run(_refused, path, batches), expected)
