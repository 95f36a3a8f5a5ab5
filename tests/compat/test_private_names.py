"""Pins what we assume of each private name in `_compat`, so that an upgrade fails here first."""

import argparse
import inspect
from types import SimpleNamespace

import torch
import transformers
from torch import nn

from fsdp_factory._base.compat import (
    flags,
    fsdp_gather,
    hf_conversion,
    hf_models,
    torch_attention,
    torch_compiler,
    torch_dispatch,
    torch_internals,
)
from ..support import zoo
from ..support.parity import create


def test_put_reaches_parameters_buffers_and_attributes():
    model = nn.Sequential(nn.BatchNorm1d(2))
    model[0].plain = torch.zeros(2)
    for name in ("weight", "running_mean", "plain"):
        torch_internals.put(model, f"0.{name}", value := torch.ones(2))
        assert getattr(model[0], name) is value
    assert "0.running_mean" in dict(model.named_buffers())


def test_tensors_are_found_in_model_outputs():
    output = transformers.modeling_outputs.CausalLMOutput(
        logits=torch.ones(1), hidden_states=(torch.ones(2),)
    )
    assert [len(tensor) for tensor in torch_internals.tensors_in(output)] == [1, 2]


def test_tensors_are_mapped_inside_model_outputs():
    output = transformers.modeling_outputs.CausalLMOutput(logits=torch.ones(2)[:1])
    assert torch_internals.is_view(output.logits)
    assert torch_internals.map_tensors(lambda tensor: tensor, output) is output
    copied = torch_internals.map_tensors(torch.clone, output)
    assert (type(copied), torch_internals.is_view(copied.logits)) == (type(output), False)


def test_backward_is_recognised():
    leaf, seen = torch.ones((), requires_grad=True), [torch_internals.is_in_backward()]
    leaf.register_hook(lambda _: seen.append(torch_internals.is_in_backward()))
    leaf.backward()
    assert seen == [False, True]


def _counted(path):
    def counts():
        return torch_internals.collectives_issued()[group.group_name, (0, 1)], torch_internals.groups_made()

    made, group = torch_internals.groups_made(), torch.distributed.new_group()
    torch.distributed.all_reduce(torch.ones(1), group=group)
    assert counts() == (1, made + 1)
    model, seen = create(path), []
    assert not torch_internals.has_run(model)
    logits = model(input_ids=torch.ones(1, 2, dtype=torch.long)).logits
    logits.register_hook(lambda _: seen.append(torch_internals.backward_is_open(model)))
    logits.sum().backward()
    return torch_internals.has_run(model), *seen, torch_internals.backward_is_open(model)


def test_collectives_groups_and_passes_are_counted(ranks, checkpoint):
    assert ranks(2).run(_counted, checkpoint("llama")) == [(True, True, False)] * 2


def test_operators_are_seen_and_described():
    class Watch(torch_dispatch.DispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs)

    seen = []
    with Watch():
        ones = torch.ones(1)
        ones.add_(1).item()
        with torch_dispatch.without_dispatch():
            view = ones.view(1, 1)
    assert seen[2:] == [torch_dispatch.item]
    assert list(map(torch_dispatch.is_in_place, seen)) == [False, True, False]
    assert list(map(torch_dispatch.takes_device, seen)) == [True, False, False]
    assert torch_dispatch.storage_id(view) == torch_dispatch.storage_id(ones)
    assert torch_dispatch.storage_id(view) != torch_dispatch.storage_id(ones.clone())


def _types_of_stored_and_gathered(path):
    model = create(path, {"tp_size": 2})
    stored = model.model.norm.weight
    model.unshard()
    return stored.device_mesh.mesh_dim_names, type(model.model.norm.weight)


def test_slices_are_stored_as_dtensors_and_gathered_as_plain_ones(ranks, checkpoint):
    assert ranks(2).run(_types_of_stored_and_gathered, checkpoint("llama"))[0] == (
        ("fsdp", "tp"),
        nn.Parameter,
    )


def test_the_experts_own_steps():
    experts = zoo.build("mixtral").model.layers[0].mlp.experts
    rows = torch.tensor([[1.0, 3.0]])
    assert hf_models.activate_experts(experts, rows) == 3 * nn.functional.silu(rows[0, 0])
    hf_models.set_experts_gate(experts, lambda projected: projected.chunk(2, -1)[0] * 0)
    hidden = torch.ones(1, experts.hidden_dim)
    experts.config._experts_implementation = "batched_mm"
    assert not experts(hidden, torch.tensor([[0]]), torch.ones(1, 1)).any()
    source = inspect.getsource(transformers.integrations.moe)
    assert ("has_post_expert_norm" in source) == ("_apply_post_expert_norm(" in source)
    assert ("has_post_expert_norm" in source) == hasattr(transformers, "ErgoForCausalLM")


def test_models_say_whether_fused_attention_serves_them():
    answers = [hf_models.does_without_attention_weights(zoo.build(name)) for name in ("gpt_oss", "bloom")]
    assert answers == [True, False]


def test_schemas_and_flags_can_be_read():
    assert torch_internals.parse_schema("twice(Tensor x) -> Tensor").name == "twice"
    assert [action.dest for action in flags.actions_of(argparse.ArgumentParser())] == ["help"]


def test_cudas_attention_takes_documents_and_a_window():
    for op in (torch_attention.cuda_banded, torch_attention.cuda_banded_backward):
        assert {"cum_seq_q", "window_size_left"} <= {part.name for part in op.default._schema.arguments}


def test_writes_are_counted():
    tensor = torch.empty(2, dtype=torch.long)
    assert torch_internals.writes_to(tensor) == 0
    torch_internals.multiply_all_([tensor], torch.tensor(0))
    assert (torch_internals.writes_to(tensor) > 0, tensor.tolist()) == (True, [0, 0])


def test_the_callback_runs_after_backward():
    leaf, seen = torch.ones((), requires_grad=True), []
    loss = leaf * 2
    loss.register_hook(lambda _: torch_internals.after_backward(lambda: seen.append(leaf.grad.item())))
    loss.backward()
    assert seen == [2]


def _gathered_gradient_after_clearing(path):
    model = create(path)
    model.unshard()
    gathered = model.model.norm.weight
    gathered.grad = torch.ones_like(gathered)
    model.reshard()
    torch_internals.clear_unsharded_gradients(model)
    return gathered.grad


def test_unsharded_gradients_can_be_cleared(ranks, checkpoint):
    assert ranks(1).run(_gathered_gradient_after_clearing, checkpoint("llama")) == [None]


def _what_an_extension_meets(path):
    model, seen = create(path), []
    block = model.model.layers[0]
    handle = next(
        h for h in fsdp_gather.ShardHandle.all_of(block) if h.stored is block.input_layernorm.weight
    )
    handle.send_with(
        SimpleNamespace(
            gathered=(gathered := nn.Parameter(torch.ones(32))),
            pack=lambda: [handle.padded(), torch.tensor([7], dtype=torch.uint8)],
            unpack=lambda arrived: seen.append([len(part) for part in arrived]),
            release=lambda: seen.append("released"),
        )
    )
    block.input_layernorm.register_forward_pre_hook(lambda norm, _: seen.append(norm.weight is gathered))
    model(torch.arange(4)[None])
    block.set_reshard_after_forward(False)
    return seen, handle.stays_gathered()


def test_a_parameter_can_choose_what_is_gathered(ranks, checkpoint):
    assert ranks(3).run(_what_an_extension_meets, checkpoint("llama"))[0] == (
        [[33, 3], True, "released"],
        True,
    )


def test_what_models_declare():
    model = zoo.build("llama")
    assert hf_models.block_class_names(model) == {"LlamaDecoderLayer"}
    assert hf_models.auto_class_for(transformers.AutoModelForCausalLM, type(model.config)) is type(model)
    assert (hf_models.never_saved(model), hf_models.may_be_missing(model, "lm_head.weight")) == (set(), False)


def test_the_loss_function_has_a_slot():
    model = zoo.build("gpt2")
    assert hf_models.has_stock_causal_loss(model)
    model.loss_function = print
    assert vars(model)[hf_models.LOSS_FUNCTION_SLOT] is print
    assert not hf_models.has_stock_causal_loss(model)
    assert not hf_models.has_stock_causal_loss(zoo.build("bert"))


def test_construction_and_initialisation():
    config = zoo.build("llama").config
    config.dtype = torch.bfloat16
    hf_models.set_attention(config, "eager")
    model = hf_models.construct(transformers.LlamaForCausalLM, config)
    assert (model.dtype, model.config._attn_implementation) == (torch.float32, "eager")
    model.model.norm.weight.data.zero_()
    hf_models.init_weights(model, model.model.norm)
    assert model.model.norm.weight.eq(1).all()


def test_attention_has_a_slot_and_masks_tell_their_kind(monkeypatch):
    config, asked = zoo.build("llama").config, []
    masks = transformers.masking_utils
    monkeypatch.setitem(masks.AttentionMaskInterface._global_mapping, "spy", lambda **kw: asked.append(kw))
    setattr(config, hf_models.ATTENTION_SLOT, "spy")
    for create_mask in (masks.create_causal_mask, masks.create_bidirectional_mask):
        create_mask(config, torch.ones(1, 3, 2), torch.ones(1, 3), None)
    assert ["allow_is_bidirectional_skip" in options for options in asked] == [False, True]


def test_a_graph_sees_later_hooks_and_hooks_can_be_replaced():
    model, seen = nn.Sequential(nn.Linear(1, 1)), []
    compiled = torch.compile(lambda inputs: model(inputs), backend="eager")
    with torch_compiler.tracing_settings(8):
        compiled(torch.ones(1))
        model[0].register_forward_pre_hook(lambda *_: None)
        model[0].register_forward_hook(lambda *_: None)
        torch_compiler.map_hooks(model[0], lambda _: lambda *args: seen.append(len(args)))
        compiled(torch.ones(1))
    assert seen == [2, 3]


def test_keys_route_there_and_back():
    model = zoo.build("mixtral")
    stored = hf_conversion.usual_form(model, model.state_dict())
    routes = hf_conversion.route_keys(model, [*stored, "stray"])
    name = "model.layers.0.mlp.experts.gate_up_proj"
    conversion = routes.conversions[name]
    assert (routes.unused, conversion.joins()) == (["stray"], [("stack", 0), ("cat", 1)])
    assert torch.equal(conversion.run(stored)[name], model.get_parameter(name))
    assert routes.revert(model.state_dict()).keys() == stored.keys()
