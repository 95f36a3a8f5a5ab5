"""What people do to a model beside a plain step. Each use runs on ranks, and on plain transformers."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import transformers

from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory.training.checkpoint.export import checkpoint_saver
from ..support import zoo
from ..support.parity import (
    assert_identical,
    assert_parity,
    assert_tensors_close,
    create,
    full_tensors,
    lean_step,
    plain_model,
    plain_step,
    reference_step,
    text_batches,
)

BATCH = text_batches(1)[0][0]
IDS = torch.randint(3, zoo.VOCAB, (2, 9), generator=torch.Generator().manual_seed(0))
TP, CP, RECOMPUTE = {"tp_size": 2}, {"cp_size": 2}, {"recompute": True}
SP, KEPT = TP | {"sequence_parallel": True}, {"reshard_after_forward": False}
IGNORED, PACK = {"ignored_modules": ["model.layers.0.mlp"]}, {"pack": True}
LORA = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
EMBEDDING = "model.embed_tokens.weight"


def named(value):
    return getattr(value, "__name__", str(value))


def _on_ranks(use, path, parallel, peft_config):
    """All data ranks get the same rows, so their mean is what one process has."""
    model = create(path, {} if parallel == PACK else parallel, peft_config=peft_config, pack=parallel == PACK)
    result = use(model)
    return result, full_tensors(ParallelEngine.of(model), grad=True)


@pytest.fixture
def check(ranks, checkpoint):
    def run(use, parallel, family="qwen3", peft_config=None):
        model = plain_model(checkpoint(family), peft_config).train()
        expected, gradients = use(model), {name: own.grad for name, own in model.named_parameters()}
        for result, own in ranks(2).run(_on_ranks, use, checkpoint(family), parallel, peft_config):
            torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-5)
            assert [name for name in own if (own[name] is None) != (gradients[name] is None)] == []
            if any(gradient is not None for gradient in gradients.values()):
                assert_tensors_close(own, gradients)

    return run


def backward_from(tensor):
    (loss := (tensor * torch.linspace(0, 1, tensor.shape[-1])).square().mean()).backward()
    return loss.detach()


def on_the_last_norm(model):
    model.model.norm.register_forward_hook(lambda _, __, output: kept.append(output))
    kept = []
    model(input_ids=IDS)
    return backward_from(kept[0])


def on_the_input_of_an_mlp(model):
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: kept.append(args[0]))
    kept = []
    model(input_ids=IDS)
    return backward_from(kept[0])


def on_an_earlier_call_too(model):
    model.model.layers[1].self_attn.register_forward_hook(lambda _, __, output: kept.append(output[0]))
    kept = []
    model(input_ids=IDS)
    return backward_from(kept[0] + model(**BATCH).loss)


def on_what_a_wrapper_keeps(model):
    def forward(hidden):
        mlp.kept = mlp.act_fn(mlp.gate_proj(hidden))
        return mlp.down_proj(mlp.kept * mlp.up_proj(hidden))

    mlp = model.model.layers[1].mlp
    mlp.forward = forward
    model(input_ids=IDS)
    return backward_from(mlp.kept)


def on_a_cache(model):
    return backward_from(model(input_ids=IDS, use_cache=True).past_key_values.layers[1].values)


def after_a_cached_prefix(model):
    cache = model(input_ids=IDS[:, :4], use_cache=True).past_key_values
    return backward_from(model(input_ids=IDS[:, 4:], past_key_values=cache).logits)


@pytest.mark.parametrize(
    ("use", "parallel"),
    [
        (on_the_last_norm, {}),
        (on_the_last_norm, SP),
        (on_the_input_of_an_mlp, TP | RECOMPUTE),
        (on_the_input_of_an_mlp, KEPT | RECOMPUTE | IGNORED),
        (on_an_earlier_call_too, RECOMPUTE),
        (on_what_a_wrapper_keeps, {}),
        (on_a_cache, KEPT),
        (after_a_cached_prefix, {}),
        (after_a_cached_prefix, TP | IGNORED),
    ],
    ids=named,
)
def test_a_loss_on_an_inner_activation(check, use, parallel):
    check(use, parallel)


def everywhere(model):
    """Edits a token and a feature in each module, and keeps what the edits were made to."""
    kept = []

    def edit(module, args, output):
        first = output[0] if isinstance(output, tuple) else output
        if not (isinstance(first, torch.Tensor) and first.requires_grad and first.ndim > 2):
            return None
        kept.append(first)
        first.retain_grad()
        edited = first.clone()
        edited[:, 3] *= 0.5
        edited[..., 1] += 0.1
        return (edited, *output[1:]) if isinstance(output, tuple) else edited

    handles = [
        module.register_forward_hook(edit) for name, module in model.named_modules() if "experts" not in name
    ]
    loss = model(input_ids=IDS, labels=IDS, use_cache=False).loss
    seen = kept.copy()
    (loss + 1e-2 * sum(own[0, -1].square().mean() for own in seen)).backward()
    for handle in handles:
        handle.remove()
    model(**BATCH).loss.backward()
    return [(own.detach(), own.grad) for own in seen]


@pytest.mark.grid
@pytest.mark.parametrize(
    ("family", "parallel", "peft_config"),
    [
        ("qwen3", CP | {"cp_type": "ring"}, None),
        ("phi3", SP | RECOMPUTE, None),
        ("gpt2", TP, None),
        ("gpt_oss", TP, None),
        ("cohere", TP, None),
        ("bert", SP, None),
        ("llama", TP, LORA),
        ("qwen3_moe", CP | {"ep_size": 2} | RECOMPUTE, None),
        ("gpt_neo", CP, None),
        ("llama", PACK, None),
    ],
    ids=str,
)
def test_hooks_get_the_tensors_and_gradients_of_one_process(check, family, parallel, peft_config):
    check(everywhere, parallel, family, peft_config)


def an_adapted_layer(model):
    layer = model.base_model.model.model.layers[0].self_attn.o_proj
    layer.register_forward_hook(lambda _, __, output: output.cumsum(1))
    model(**BATCH).loss.backward()


def test_a_hook_on_an_adapted_layer_gets_all_tokens(check):
    check(an_adapted_layer, SP, peft_config=LORA)


def _hooked_on_one_rank(path, parallel):
    engine, seen = ParallelEngine.of(create(path, parallel)), []
    for module in (engine.model.model.layers[0], engine.model.model.layers[1].mlp.up_proj):
        if dist.get_rank() == 0:
            module.register_forward_hook(lambda _, __, output: seen.append(output.shape))
    engine.forward_backward([BATCH])
    return seen, full_tensors(engine, grad=True)


def test_a_hook_that_only_looks_may_be_on_one_rank(ranks, checkpoint):
    (model := zoo.plain(checkpoint("qwen3")))(**BATCH).loss.backward()
    results = ranks(4).run(_hooked_on_one_rank, checkpoint("qwen3"), SP | CP)
    assert results[0][0] == [(2, 11, 32), (2, 11, 40)]
    for _, gradients in results:
        assert_tensors_close(gradients, {name: own.grad for name, own in model.named_parameters()})


def retained(model):
    output = model(input_ids=IDS, labels=IDS, output_hidden_states=True)
    for hidden in output.hidden_states:
        hidden.retain_grad()
    output.loss.backward()
    return [hidden.grad for hidden in output.hidden_states]


def attributions(model):
    kept = []
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: kept.append(output))
    output = model(input_ids=IDS, output_hidden_states=True)
    return torch.autograd.grad(output.logits[:, -1].square().sum(), [*kept, *output.hidden_states])


def hooks_that_read_and_write_weights(model):
    def clamp(*_):
        model.model.norm.weight.data.clamp_(max=0.5)

    def steer(_, __, output):
        return output + model.get_parameter(EMBEDDING)[60] + model.model.layers[0].mlp.up_proj.weight[-1]

    model.register_forward_pre_hook(clamp)
    model.model.layers[1].register_forward_hook(steer)
    model(**BATCH).loss.backward()
    return model.model.norm.weight.max().item()


def a_hook_for_one_forward(model):
    with model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.tanh()):
        loss = model(**BATCH).loss
    model.model.layers[1].mlp.register_forward_pre_hook(lambda _, args: args[0] + 1)
    loss.backward()


def decoding(model):
    with torch.no_grad():
        output = model.eval()(reused := IDS.clone())
        reused.zero_()
        twin = copy.deepcopy(output.past_key_values)
        first, second = (model(IDS[:, :1], past_key_values=own) for own in (model(IDS)[1], twin))
    return first.logits, second.logits, twin.layers[1].keys


def the_last_logits(model):
    return backward_from(model(IDS, logits_to_keep=2).logits)


@pytest.mark.parametrize(
    ("use", "parallel"),
    [
        *((retained, parallel) for parallel in (TP, SP, CP)),
        *((decoding, parallel) for parallel in (CP, PACK)),
        *((attributions, parallel) for parallel in (TP, CP, PACK)),
        (hooks_that_read_and_write_weights, TP | KEPT),
        *((a_hook_for_one_forward, parallel) for parallel in (RECOMPUTE, RECOMPUTE | CP)),
        (after_a_cached_prefix, CP),
        (the_last_logits, CP),
    ],
    ids=named,
)
def test_what_a_split_call_returns(check, use, parallel):
    check(use, parallel)


def _long_on_one_rank(path, step, rows):
    return step(path, [[{"input_ids": row[None], "labels": row[None]}] for row in rows])


@pytest.mark.parametrize("step", [lean_step, plain_step])
@pytest.mark.parametrize("family", ["long_rope", "dynamic_rope"])
def test_rope_goes_by_the_longest_row_of_all_ranks(ranks, checkpoint, family, step):
    rows = [IDS.flatten()[:16], IDS[1, :5]]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    batch = {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.where(ids > 0, -100)}
    expected = reference_step(zoo.plain(checkpoint(family)), [[batch]])
    assert_parity(ranks(2).run(_long_on_one_rank, checkpoint(family), step, rows), expected)


def a_layer_inside_a_block(model):
    return backward_from(model.model.layers[0].mlp(torch.ones(1, 2, 32).cumsum(2).sin()))


def the_backbone(model):
    return backward_from(model.model(IDS).last_hidden_state)


def piece_by_piece(model):
    hidden = model.model(inputs_embeds=2 * model.get_input_embeddings()(IDS)).last_hidden_state
    return backward_from(model.lm_head(hidden))


def the_forward_itself(model):
    model.register_forward_hook(lambda *_: pytest.fail("forward runs no hooks"))
    return backward_from(model.forward(IDS).logits)


def embeddings_without_gradients(model):
    with torch.no_grad():
        embedded = model.get_input_embeddings()(IDS)
    return backward_from(model(inputs_embeds=embedded).logits)


@pytest.mark.parametrize(
    ("use", "parallel", "family"),
    [
        (the_backbone, {}, "qwen3"),
        (the_backbone, SP | RECOMPUTE, "llama"),
        (the_backbone, CP, "qwen3"),
        (piece_by_piece, KEPT | IGNORED, "qwen3"),
        (piece_by_piece, SP, "llama"),
        (the_forward_itself, TP, "qwen3"),
        (embeddings_without_gradients, {}, "qwen3"),
        (a_layer_inside_a_block, {}, "qwen3"),
    ],
    ids=named,
)
def test_a_part_can_be_called(check, use, parallel, family):
    check(use, parallel, family)


def a_reference_before_backward(model):
    logits = model(input_ids=IDS).logits
    with model.disable_adapter(), torch.no_grad():
        reference = model(input_ids=IDS).logits
    return backward_from(logits - reference)


def adapters_off_in_forward_alone(model):
    model.get_input_embeddings().requires_grad_(True)
    with model.disable_adapter():
        logits = model(input_ids=IDS).logits
    return backward_from(logits)


@pytest.mark.parametrize("use", [a_reference_before_backward, adapters_off_in_forward_alone])
@pytest.mark.parametrize("parallel", [IGNORED, KEPT | RECOMPUTE], ids=str)
def test_adapters_switched_between_forward_and_backward(check, use, parallel):
    check(use, parallel, peft_config=LORA)


def hooks_on_gradients(model):
    norms, is_new = [], torch.arange(zoo.VOCAB)[:, None] % 2
    model.get_parameter(EMBEDDING).register_hook(lambda grad: grad * is_new)
    model.model.layers[0].mlp.up_proj.weight.register_hook(lambda grad: norms.append(grad.norm()))
    model.model.norm.weight.register_hook(lambda grad: grad / grad.norm())
    for _ in range(2):
        model(**BATCH).loss.backward()
    return norms


@pytest.mark.parametrize("parallel", [IGNORED, TP], ids=str)
def test_gradient_hooks_get_the_full_gradient_of_each_backward(check, parallel):
    check(hooks_on_gradients, parallel)


def _step_without_the_embedding(path, parallel):
    engine = ParallelEngine.of(create(path, parallel))
    engine.model.lm_head.weight.register_hook(torch.zeros_like)
    batch = {"inputs_embeds": torch.ones(2, 9, 32).cumsum(2).sin(), "labels": IDS}
    engine.forward_backward([batch, batch])
    unused = engine.full_tensor(EMBEDDING, grad=True)
    # One rank's first micro-batch is enough for a gradient.
    engine.model.zero_grad()
    engine.forward_backward([{"input_ids": IDS, "labels": IDS} if dist.get_rank() else batch, batch])
    return unused, [bool(engine.full_tensor(name, grad=True).any()) for name in (EMBEDDING, "lm_head.weight")]


@pytest.mark.parametrize("parallel", [{}, {"fsdp_size": 1}, {"ignored_modules": "*embed_tokens"}], ids=str)
def test_a_weight_that_no_rank_used_in_a_step_has_no_gradient(ranks, checkpoint, parallel):
    assert (
        ranks(2).run(_step_without_the_embedding, checkpoint("qwen3"), parallel)
        == [(None, [True, False])] * 2
    )


def a_gradient_of_a_gradient(model):
    embedded = torch.ones(2, 9, 32, requires_grad=True)
    torch.autograd.grad(model(inputs_embeds=embedded).logits.square().sum(), embedded, create_graph=True)


def parameters_as_inputs(model):
    model(**BATCH).logits.square().mean().backward(inputs=list(model.parameters()))


def autograd_grad(model):
    torch.autograd.grad(model(**BATCH).loss, [model.lm_head.weight])


def a_hook_on_one_rank(model):
    if dist.get_rank() == 0:
        model.lm_head.weight.register_hook(torch.zeros_like)
    with contextlib.nullcontext() if dist.get_rank() else pytest.raises(PlanError) as caught:
        model(**BATCH).loss.backward()
    raise caught.value if caught else PlanError("not on all ranks")


def labels_on_one_rank(model):
    model(IDS, labels=IDS if dist.get_rank() else None)


def frozen_on_one_rank(model):
    model.lm_head.requires_grad_(dist.get_rank() == 0)
    try:
        ParallelEngine.of(model).forward_backward([BATCH])
    finally:
        model.lm_head.requires_grad_(True)


def gradients_on_one_rank(model):
    with torch.set_grad_enabled(dist.get_rank() == 0):
        model(**BATCH)


def other_tensors(model):
    ParallelEngine.of(model).full_tensor(EMBEDDING if dist.get_rank() else "lm_head.weight")


def other_norms(model):
    ParallelEngine.of(model).clip_grad_norm_(1 + dist.get_rank())


def weights_for_the_loss(model):
    ParallelEngine.of(model).forward_backward([BATCH | {"loss_weights": torch.ones(2, 11)}])


def assigning_a_state(model):
    model.load_state_dict(model.state_dict(), assign=True)


def _refused_and_then_sound(use, path):
    model = create(path)
    with pytest.raises(PlanError) as caught:
        use(model)
    model.zero_grad()
    if use is not a_hook_on_one_rank:
        model(**BATCH).loss.backward()
    return str(caught.value), full_tensors(ParallelEngine.of(model), grad=True)


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (a_gradient_of_a_gradient, "create_graph=True cannot be used"),
        (parameters_as_inputs, "cannot be the `inputs` of backward"),
        (autograd_grad, "cannot be the `inputs` of backward"),
        (a_hook_on_one_rank, "not on all ranks"),
        (labels_on_one_rank, "rank 0 has no labels and rank 1 has labels"),
        (frozen_on_one_rank, "rank 1 has lm_head.weight='frozen'"),
        (gradients_on_one_rank, "rank 1 has gradients='off'"),
        (other_tensors, "rank 0 has name='lm_head.weight'"),
        (other_norms, "rank 1 has max_norm=2.0"),
        (weights_for_the_loss, "the batch has loss_weights, which Qwen3ForCausalLM does not read"),
        (assigning_a_state, "Leave assign out"),
    ],
)
def test_it_is_refused(ranks, checkpoint, use, cause):
    (model := zoo.plain(checkpoint("qwen3")))(**BATCH).loss.backward()
    for message, gradients in ranks(2).run(_refused_and_then_sound, use, checkpoint("qwen3")):
        assert cause in message
        if use is not a_hook_on_one_rank:
            assert_tensors_close(gradients, {name: own.grad for name, own in model.named_parameters()})


def a_mask_for_each_head(model):
    model(IDS, attention_mask=torch.zeros(2, 4, 9, 9))


def a_cache_of_a_steered_call(model):
    with model.model.norm.register_forward_hook(lambda *_: None):
        cache = model(IDS).past_key_values
    model(IDS, past_key_values=cache)


def a_layer_deleted(model):
    del model.model.layers[1]
    model(IDS)


def a_gradient_hook_on_a_copy(model):
    output = model(IDS, labels=IDS, output_router_logits=True)
    output.router_logits[1].register_hook(torch.zeros_like)
    output.loss.backward()


def _use(use, path, parallel):
    use(create(path, parallel))


@pytest.mark.parametrize(
    ("use", "parallel", "cause"),
    [
        (a_mask_for_each_head, TP, "one mask for each head"),
        (a_layer_inside_a_block, TP, "was called outside its block"),
        (a_gradient_hook_on_a_copy, CP, "is a copy"),
        (a_cache_of_a_steered_call, CP, "hooks or adapters have been switched"),
        (a_layer_deleted, {}, "was removed, renamed or tied"),
    ],
    ids=named,
)
def test_it_is_refused_where_it_is_split(ranks, checkpoint, use, parallel, cause):
    for message in ranks(2).refusals(PlanError, _use, use, checkpoint("mixtral"), parallel):
        assert cause in message


def once_accumulated(model):
    calls = []
    model.lm_head.weight.register_post_accumulate_grad_hook(lambda own: calls.append(own.grad is None))
    embedded = torch.ones(2, 9, 32).cumsum(2).sin().requires_grad_()
    (saliency,) = torch.autograd.grad(model(inputs_embeds=embedded, labels=IDS).loss, embedded)
    calls.clear()
    model(**BATCH).loss.backward()
    return calls, saliency


def test_a_gradient_for_inputs_alone_and_hooks_after_accumulation(check):
    check(once_accumulated, {})


def _frozen_and_saved(path, folder):
    engine = ParallelEngine.of(
        create(path, {"param_dtype": "bf16"}, freeze_modules=["model.layers.0", "*.embed_tokens"])
    )
    engine.model.get_parameter(EMBEDDING).data[3] = 1
    engine.model.save_pretrained(folder / "saved")
    engine.save_checkpoint(folder / "checkpoint")


def test_frozen_weights_are_saved_as_their_source_has_them(ranks, checkpoint, tmp_path):
    ranks(2).run(_frozen_and_saved, checkpoint("mixtral"), tmp_path)
    checkpoint_saver(tmp_path / "checkpoint", None, False).save_pretrained(tmp_path / "exported")
    expected = zoo.plain(checkpoint("mixtral")).state_dict()
    expected[EMBEDDING][3] = 1
    for name in ("saved", "exported"):
        assert_identical(zoo.plain(tmp_path / name).state_dict(), expected)


def _in_fp16(path):
    model = create(path, {"param_dtype": "fp16"})
    with pytest.raises(PlanError, match="flush small gradients"):
        model(**BATCH).loss.backward()
    (1024 * model(**BATCH).loss).backward()
    return ParallelEngine.of(model).full_tensor(EMBEDDING, grad=True) / 1024


def test_a_backward_in_fp16_must_be_scaled(ranks, checkpoint):
    (model := zoo.plain(checkpoint("qwen3")))(**BATCH).loss.backward()
    for gradient in ranks(2).run(_in_fp16, checkpoint("qwen3")):
        assert_tensors_close({0: gradient}, {0: model.get_parameter(EMBEDDING).grad}, 2e-2)


def _hooked_in_fp16(path):
    engine, seen = ParallelEngine.of(create(path, {"param_dtype": "fp16"})), []
    engine.model.get_parameter(EMBEDDING).register_hook(lambda grad: seen.append(grad.clone()))
    engine.forward_backward([BATCH])
    return seen, [engine.full_tensor(EMBEDDING, grad=True)]


def test_a_hook_does_not_see_the_loss_scale(ranks, checkpoint):
    for seen, left in ranks(2).run(_hooked_in_fp16, checkpoint("qwen3")):
        assert_identical(seen, left)


def _in_bf16(path, batch, **model_args):
    model, seen = create(path, {"param_dtype": "bf16"}, **model_args), {}
    for name, module in model.named_modules():
        if name.endswith("self_attn"):
            module.register_forward_pre_hook(lambda _, __, inputs: seen.update(inputs), with_kwargs=True)
    (output := model(**batch)).loss.backward()
    return output.loss.detach(), output.logits.detach(), seen.get("position_embeddings")


def test_labels_are_not_rounded(ranks, checkpoint):
    labels = torch.tensor([1994.0, 2003.0])
    for loss, logits, _ in ranks(2).run(
        _in_bf16, checkpoint("bert_regressor"), {"input_ids": IDS, "labels": labels}
    ):
        torch.testing.assert_close(loss, (logits.float().squeeze() - labels).square().mean())


def test_rotary_tables_in_fp32_stay_so(ranks, checkpoint):
    for *_, tables in ranks(2).run(_in_bf16, checkpoint("olmo2"), BATCH):
        assert [table.dtype for table in tables] == [torch.float32] * 2


def _kept_in_fp32(path, out):
    model = create(path, {"param_dtype": "bf16", "ep_size": 2}, peft_config={"target_modules": ["q_proj"]})
    gate, dtypes = model.get_base_model().model.layers[1].mlp.gate, []
    gate.register_forward_pre_hook(lambda *_: dtypes.extend(own.dtype for own in gate.parameters()))
    ParallelEngine.of(model).forward_backward([BATCH])
    model.save_pretrained(out, merge=True)
    return dtypes


def test_what_transformers_keeps_in_fp32_is_not_rounded(ranks, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "moe_intermediate_size": 16, "num_hidden_layers": 2}
    config = transformers.Ernie4_5_MoeConfig(
        vocab_size=zoo.VOCAB,
        num_attention_heads=4,
        moe_num_experts=4,
        moe_k=2,
        moe_layer_start_index=1,
        **sizes,
    )
    model, name = transformers.Ernie4_5_MoeForCausalLM(config), "model.layers.1.mlp.gate.moe_statics"
    model.get_submodule(name).e_score_correction_bias.data.uniform_(8, 8.03)
    model.save_pretrained(tmp_path / "in")
    assert ranks(2).run(_kept_in_fp32, tmp_path / "in", tmp_path / "out") == [[torch.float32] * 2] * 2
    assert_identical(*(own.get_submodule(name).state_dict() for own in (zoo.plain(tmp_path / "out"), model)))


def _set(path, parallel, name):
    engine = ParallelEngine.of(create(path, parallel))
    with pytest.raises(PlanError, match=r"needs the shape \[64, 32\], not \[3\]"):
        engine.set_full_tensor(name, torch.ones(3))
    engine.model(**BATCH)
    engine.set_full_tensor(name, torch.arange(64 * 32.0).view(64, 32).sin() + dist.get_rank())
    return engine.model(**BATCH).loss.detach()


@pytest.mark.parametrize("parallel", [TP | KEPT, {"fsdp_size": 1}], ids=str)
def test_set_full_tensor(ranks, checkpoint, parallel):
    model, name = zoo.plain(checkpoint("phi3")), "model.layers.0.self_attn.qkv_proj.weight"
    model.get_parameter(name).data = torch.arange(64 * 32.0).view(64, 32).sin()
    expected = model(**BATCH).loss.detach()
    torch.testing.assert_close(ranks(2).run(_set, checkpoint("phi3"), parallel, name), [expected] * 2)
