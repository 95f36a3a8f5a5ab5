"""Pretrained models, by their Hub ids."""

from contextlib import closing

import pytest
import torch
import transformers
from safetensors import safe_open

from fsdp_factory import ModelFactory, ModelLoader, ParallelEngine, PlanError
from .support.parity import assert_tensors_close, data_ranks, joined, text_batches
from .support.ranks import Ranks

pytestmark = pytest.mark.real

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def on_fresh_ranks(size, function, *args):
    """Ranks of their own, which give the model's memory back when they end."""
    with closing(Ranks(size)) as pool:
        return pool.run(function, *args)


def plain(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def backward_of_exact_loss(model, batches):
    """Over a real vocabulary, the rounding of transformers' own fp32 softmax exceeds what we test for."""
    batch = joined([own[0] for own in batches])
    labels = batch.pop("labels")
    logits = model(**batch).logits[:, :-1].double()
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())
    loss.backward()
    return loss.detach().float()


def exact_norm(model):
    """torch's fp32 norm loses digits on tensors this large."""
    return torch.stack([parameter.grad.double().norm() for parameter in model.parameters()]).norm().float()


def _loss_and_save(batches, out):
    model = ModelFactory.create({"model_name_or_path": GRANITE})
    model.save_pretrained(out)
    with torch.no_grad():
        return model.eval()(**batches[ParallelEngine.of(model).dp_rank][0]).loss


@pytest.mark.long
@pytest.mark.parametrize("world", [2, 4])
def test_granite_gives_the_plain_loss_and_saves_back_the_same_bytes(tmp_path, world):
    batches = text_batches(world, 1, vocab=40000)
    with torch.no_grad():
        expected = plain(GRANITE)(**joined([own[0] for own in batches])).loss
    for loss in on_fresh_ranks(world, _loss_and_save, batches, tmp_path):
        torch.testing.assert_close(loss, expected)
    _, source = ModelLoader({"model_name_or_path": GRANITE}, "meta").create_model()
    file = tmp_path / "model.safetensors"
    with safe_open(f"{source}/model.safetensors", "pt") as before, safe_open(file, "pt") as after:
        assert before.keys() == after.keys()
        for key in before.keys():  # noqa: SIM118
            a, b = before.get_tensor(key), after.get_tensor(key)
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
            assert torch.equal(a.view(torch.uint8), b.view(torch.uint8)), key
    file.unlink()


def _gradients(name, batches):
    model = ModelFactory.create({"model_name_or_path": name}, {"recompute": True}).eval()
    engine = ParallelEngine.of(model)
    loss = engine.forward_backward(batches[engine.dp_rank])
    gradients = ((name, engine.full_tensor(name, grad=True)) for name, _ in model.named_parameters())
    return loss, {name: gradient for name, gradient in gradients if engine.dp_rank == 0}


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLLM, "distilbert/distilgpt2"])
def test_dense_models_have_parity(name):
    batches, model = text_batches(3, 1, vocab=40000), plain(name)
    expected = backward_of_exact_loss(model, batches)
    loss, gradients = on_fresh_ranks(3, _gradients, name, batches)[0]
    torch.testing.assert_close(loss, expected)
    # Thirty layers with outlying activations round more than the tiny models do.
    assert_tensors_close(gradients, {name: p.grad for name, p in model.named_parameters()}, tolerance=1e-4)


def _loss_norm_and_save(name, parallel, batches, out):
    model = ModelFactory.create({"model_name_or_path": name}, parallel)
    engine = ParallelEngine.of(model)
    model.save_pretrained(out)
    return engine.forward_backward(batches[engine.dp_rank]), engine.clip_grad_norm_(1.0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "world", "parallel"),
    [
        (GRANITE, 2, {"ep_size": 2}),
        (GRANITE, 2, {"pp_size": 2}),
        (SMOLLM, 3, {"tp_size": 3, "sequence_parallel": True}),
    ],
    ids=["granite-ep2", "granite-pp2", "smollm-tp3"],
)
def test_split_models_give_the_plain_loss_and_norm(tmp_path, name, world, parallel):
    batches = text_batches(data_ranks(world, parallel), 1, vocab=40000)
    results = on_fresh_ranks(world, _loss_norm_and_save, name, parallel, batches, tmp_path)
    model = plain(name)
    loss = backward_of_exact_loss(model, batches)
    for result in results:
        torch.testing.assert_close(result, (loss, exact_norm(model)), rtol=1e-4, atol=0)
    model.zero_grad()
    torch.testing.assert_close(plain(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
    (tmp_path / "model.safetensors").unlink()


def _under_each_type(batch):
    results = []
    for kind in ("ulysses", "ring", "kvallgather"):
        engine = ParallelEngine.of(
            ModelFactory.create({"model_name_or_path": SMOLLM}, {"cp_size": 2, "cp_type": kind})
        )
        results.append((engine.forward_backward([batch]), engine.clip_grad_norm_(1.0)))
    return results


@pytest.mark.long
def test_2048_tokens_give_the_plain_loss_and_norm_under_each_type():
    ids = torch.randint(40000, (1, 2048), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids}
    results, model = on_fresh_ranks(2, _under_each_type, batch), plain(SMOLLM)
    expected = backward_of_exact_loss(model, [[batch]]), exact_norm(model)
    torch.testing.assert_close(results, [[expected] * 3] * 2, rtol=1e-4, atol=0)


def test_an_unknown_hub_id_is_refused():
    with pytest.raises(PlanError, match="is no local folder"):
        ModelLoader({"model_name_or_path": f"{SMOLLM}-misspelt"}).create_model()
