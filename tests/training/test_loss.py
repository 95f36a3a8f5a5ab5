import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.distributed.nn.functional import all_gather
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory.training.loss.chunked import _by_one_softmax
from ..support import custom, zoo
from ..support.parity import (
    assert_identical,
    assert_parity,
    assert_tensors_close,
    create,
    finish_step,
    full_tensors,
    joined,
    lean_step,
    plain_step,
    reference_step,
    text_batches,
)

BOTH_PATHS = pytest.mark.parametrize(("step", "micro_batches"), [(lean_step, 3), (plain_step, 1)])


@pytest.mark.grid
@BOTH_PATHS
@pytest.mark.parametrize("family", zoo.OTHERS)
def test_every_kind_of_head_has_parity(ranks, checkpoint, family, step, micro_batches):
    batches = text_batches(3, micro_batches)
    torch.manual_seed(0)
    for rank, own in enumerate(batches):
        for batch in own:
            if family == "bert_pretraining":
                batch["next_sentence_label"] = torch.randint(2, (2,))
            elif family in ("bert_classifier", "llama_classifier", "bert_regressor"):
                batch["labels"] = torch.randint(3, (2,)) if "classifier" in family else torch.randn(2)
                batch |= {name: value[: 2 if rank else 1] for name, value in batch.items()}
    path = checkpoint(family)
    assert_parity(ranks(3).run(step, path, batches), reference_step(zoo.plain(path), batches))


@BOTH_PATHS
@pytest.mark.parametrize(
    "style",
    ["shifted", "weighted", "by hand", "summed", "ctc", "summed by hand", "by row", "a mean by hand too"],
)
def test_losses_that_users_write_have_parity(ranks, tmp_path, style, step, micro_batches):
    reference, batches = custom.handmade(tmp_path, loss_style=style), text_batches(3, micro_batches)
    assert_parity(ranks(3).run(step, tmp_path, batches), reference_step(reference, batches))


@BOTH_PATHS
@pytest.mark.parametrize(
    ("style", "cause"),
    [
        ("root of a mean", "applies sqrt"),
        ("log of a sum", "applies log1p"),
        *((style, "is no sum or mean") for style in ("mean and sum", "weighted by hand", "variance of rows")),
    ],
)
def test_losses_that_do_not_add_up_are_refused(ranks, tmp_path, style, cause, step, micro_batches):
    custom.handmade(tmp_path, loss_style=style)
    for message in ranks(3).refusals(PlanError, step, tmp_path, text_batches(3, micro_batches)):
        assert cause in message


def _full_rows_first(path, batches, parallel):
    engine = ParallelEngine.of(create(path, parallel, model_id="by-row"))
    engine.forward_backward([batches[0][0] | {"labels": batches[0][0]["input_ids"]}])
    engine.model.zero_grad()
    return finish_step(engine, engine.forward_backward(batches[engine.dp_rank]))


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 2e-5), ("bf16", 5e-2)])
def test_a_mean_over_rows_is_found_though_the_first_batch_hides_it(ranks, checkpoint, dtype, tolerance):
    reference, batches = zoo.plain(path := checkpoint("llama"), custom.LlamaByRow), text_batches(3)
    steps = ranks(3).run(_full_rows_first, path, batches, {"param_dtype": dtype})
    assert_parity(steps, reference_step(reference, batches), tolerance)


def test_a_penalty_in_a_subclass_sees_full_weights(ranks, checkpoint):
    path, batches = checkpoint("llama"), text_batches(2)
    steps = ranks(4).run(lean_step, path, batches, {"tp_size": 2}, model_id="penalized")
    assert_parity(steps, reference_step(zoo.plain(path, custom.PenalizedLlama), batches))


def _contrasted(path, batch, is_by_hand):
    engine = ParallelEngine.of(create(path))
    own = {name: value.chunk(2)[engine.dp_rank] for name, value in batch.items()}
    output = engine.model(**own, return_loss=not is_by_hand)
    texts, images = (torch.cat(all_gather(rows)) for rows in (output.text_embeds, output.image_embeds))
    logits = texts @ images.T * engine.model.logit_scale.exp()
    loss = sum(F.cross_entropy(side, torch.arange(4)) for side in (logits, logits.T)) / 2
    loss.backward()
    return full_tensors(engine, grad=True)


def test_a_contrastive_loss_is_refused_and_the_advice_works(ranks, tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config=tower | {"vocab_size": 20, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=tower | {"image_size": 8, "patch_size": 4},
    )
    torch.manual_seed(0)
    (model := transformers.CLIPModel(config)).save_pretrained(tmp_path)
    batch = {"input_ids": torch.randint(20, (4, 5)), "pixel_values": torch.randn(4, 3, 8, 8)}
    for message in ranks(2).refusals(PlanError, _contrasted, tmp_path, batch, False):
        assert "as when it compares rows" in message
    model(**batch, return_loss=True).loss.backward()
    for gradients in ranks(2).run(_contrasted, tmp_path, batch, True):
        assert_tensors_close(gradients, {name: own.grad for name, own in model.named_parameters()})


def _step_with_a_hook_on_the_logits(path, batches, hook):
    model = create(path)
    model.lm_head.register_forward_hook(hook)
    engine = ParallelEngine.of(model)
    return finish_step(engine, engine.forward_backward(batches[engine.dp_rank]))


def _pointwise(module, args, logits):
    logits = 2 * torch.tanh(logits.float() - 0.25)
    logits *= 3
    return logits.div_(0.5)


def _not_pointwise(module, args, logits):
    logits = logits / 2
    logits[..., 1] = -5.0
    return logits - logits.mean(dim=1, keepdim=True)


@pytest.mark.parametrize("hook", [_pointwise, _not_pointwise])
def test_whatever_is_done_to_the_logits_counts(ranks, checkpoint, hook):
    path, batches = checkpoint("qwen3"), text_batches(2)
    reference = zoo.plain(path)
    reference.lm_head.register_forward_hook(hook)
    steps = ranks(2).run(_step_with_a_hook_on_the_logits, path, batches, hook)
    assert_parity(steps, reference_step(reference, batches))


def largest_logits(path, parallel=None, width=zoo.VOCAB):
    """The most rows in any tensor of that width."""
    rows = [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if type(result) is torch.Tensor and result.shape[-1:] == (width,) and result.stride(-1) == 1:
                rows.append(result.numel() // width if result.ndim > 1 else 0)
            return result

    engine = ParallelEngine.of(create(path, parallel))
    torch.manual_seed(0)
    ids = torch.randint(3, zoo.VOCAB, (2, 12))
    with Watch():
        engine.forward_backward([{"input_ids": ids, "labels": ids}])
    return max(rows)


@pytest.mark.parametrize(("family", "rows"), [("gemma2", 5), ("granitemoe", 5), ("phi", 5), ("bamba", 24)])
def test_only_a_chunk_of_logits_exists_at_a_time(ranks, checkpoint, family, rows):
    assert ranks(2).run(largest_logits, checkpoint(family)) == [rows] * 2


def _outputs(path, batches):
    model = create(path)
    batch = batches[ParallelEngine.of(model).dp_rank][0]
    with torch.no_grad():
        output = model(**batch)
        assert_identical(model(**batch, return_dict=False)[0], output.loss)
    return type(output), output.logits, output.aux_loss


def test_the_output_is_that_of_the_plain_model(ranks, checkpoint):
    path, batches = checkpoint("mixtral"), text_batches(2, 1)
    expected = zoo.plain(path)(**joined([own[0] for own in batches]))
    for rank, (kind, logits, aux_loss) in enumerate(ranks(2).run(_outputs, path, batches)):
        assert (kind, type(logits)) == (type(expected), torch.Tensor)
        torch.testing.assert_close((logits, aux_loss), (expected.logits.chunk(2)[rank], expected.aux_loss))


def _own_loss(model, batch):
    return model(input_ids=batch["input_ids"]).logits.square().mean()


def _own_loss_gradients(path, batches):
    model = create(path, {"ignored_modules": ["*norm"], "fsdp_size": 2})
    engine = ParallelEngine.of(model)
    sum(_own_loss(model, batch) for batch in batches[engine.dp_rank]).backward()
    return full_tensors(engine, grad=True)


def test_a_users_own_loss_gets_the_mean_over_data_ranks(ranks, checkpoint):
    path, batches = checkpoint("llama"), text_batches(4)
    model = zoo.plain(path)
    (sum(_own_loss(model, batch) for own in batches for batch in own) / 4).backward()
    for gradients in ranks(4).run(_own_loss_gradients, path, batches):
        assert_tensors_close(gradients, {name: p.grad for name, p in model.named_parameters()})


def _as_a_trainer(path, batches, items):
    model = create(path)
    engine = ParallelEngine.of(model)
    total = 0
    for batch in batches[engine.dp_rank]:
        loss = model(**batch, num_items_in_batch=items).loss
        (loss * engine.dp_size).backward()
        total += loss.detach()
    return total, full_tensors(engine, grad=True)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_num_items_in_batch_as_trainers_pass_it(ranks, checkpoint, family):
    path, batches = checkpoint(family), text_batches(3)
    items = sum((batch["labels"][:, 1:] != -100).sum() for own in batches for batch in own)
    model = zoo.plain(path)
    loss = sum(model(**joined(turn), num_items_in_batch=items).loss for turn in zip(*batches, strict=True))
    loss.backward()
    results = ranks(3).run(_as_a_trainer, path, batches, items)
    torch.testing.assert_close(sum(share for share, _ in results), loss)
    for _, gradients in results:
        assert_tensors_close(gradients, {name: p.grad for name, p in model.named_parameters()})


def _step(path, batches):
    engine = ParallelEngine.of(create(path))
    return finish_step(engine, engine.forward_backward(batches[engine.dp_rank]))


def test_labels_that_are_already_shifted(ranks, checkpoint):
    path, batches = checkpoint("llama"), text_batches(2)
    for batch in batches[0] + batches[1]:
        batch["shift_labels"] = F.pad(batch["labels"][:, 2:], (0, 2), value=5)
    assert_parity(ranks(2).run(_step, path, batches), reference_step(zoo.plain(path), batches))


def test_a_step_with_no_label_at_all_is_zero(ranks, checkpoint):
    for step in ranks(2).run(_step, checkpoint("llama"), [text_batches(2)[1]] * 2):
        assert (step.loss, step.norm) == (0, 0)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda batches: batches[1].pop(), "equally many"),
        (lambda batches: batches[1].clear(), "one or more dicts"),
        (lambda batches: batches[1][0].pop("labels"), "no labels"),
        (lambda batches: [batch.pop("labels") for own in batches for batch in own], "gave no loss"),
        (lambda batches: batches[0][1]["labels"].fill_(-1), "outside the vocabulary"),
    ],
)
def test_bad_batches_are_an_error_on_all_ranks(ranks, checkpoint, spoil, words):
    spoil(batches := text_batches(2))
    for message in ranks(2).refusals(PlanError, _step, checkpoint("llama"), batches):
        assert words in message


def test_positions_of_left_padding_are_not_packing(ranks, checkpoint):
    path, batches = checkpoint("gpt2"), text_batches(2)
    for batch in batches[0] + batches[1]:
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_parity(ranks(2).run(_step, path, batches), reference_step(zoo.plain(path), batches))


@pytest.mark.parametrize("margin", [-200.0, 0.0, 12.0, 16.0])
def test_a_softmax_in_bf16_loses_neither_a_hopeless_nor_a_sure_token(margin):
    raw, targets = torch.randn(8, 1000, generator=torch.Generator().manual_seed(0)), torch.arange(8)[:, None]
    raw = raw.scatter(1, targets, margin).bfloat16()
    (
        expected := F.cross_entropy(exact := raw.double().requires_grad_(), targets[:, 0], reduction="sum")
    ).backward()
    likelihood, grad = _by_one_softmax(raw, targets)
    torch.testing.assert_close(-likelihood.double().sum(), expected, rtol=1e-3, atol=0)
    torch.testing.assert_close(grad.double(), exact.grad, rtol=2**-7, atol=1e-30)
