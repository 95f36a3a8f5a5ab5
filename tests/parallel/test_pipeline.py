"""Schedules, cuts, what crosses them, and calls that run the stages in turn."""

import itertools
from collections import deque
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.tensor_peak import TensorPeak
from fsdp_factory import ParallelEngine, PlanError, StepMeter
from fsdp_factory.parallel.pipeline import executor
from fsdp_factory.parallel.pipeline.messages import Links, Pickled
from fsdp_factory.parallel.pipeline.schedule import actions_of, in_flight
from ..support import zoo
from ..support.parity import (
    assert_identical,
    assert_parity,
    assert_tensors_close,
    create,
    finish_step,
    full_tensors,
    plain_model,
    reference_step,
    text_batches,
)

PP, INTERLEAVED = {"pp_size": 2}, {"pp_size": 2, "pp_schedule": "interleaved"}


def makespan(ranks, stages, count, sends_block):
    """Plays the ranks' actions. A forward takes 1, a backward 2, and a transfer 0 once both have come."""
    queues = [deque(actions_of(rank, ranks, stages, count)) for rank in range(ranks)]
    clocks, sent, results = [0] * ranks, {}, [set() for _ in range(ranks)]
    while any(queues):
        left = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            kind, work, peer = queue[0] if queue else (None, None, None)
            if kind == "run":
                assert work.before(stages) in {None, *results[rank]}
                clocks[rank] += 1 + work.is_backward
            elif kind == "send" and (not sends_block or queues[peer][0] == ("receive", work, rank)):
                assert work in results[rank]
                sent[work] = clocks[rank]
            elif kind == "receive" and work in sent:
                clocks[rank] = max(clocks[rank], sent[work])
            else:
                continue
            results[rank].add(queue.popleft().work)
        assert sum(map(len, queues)) < left, "the ranks wait for one another"
    assert len(set().union(*results)) == 2 * stages * count
    return max(clocks)


@pytest.mark.parametrize("each", [1, 2, 3])
def test_a_schedule_is_safe_and_idles_as_its_formula_says(each):
    for ranks, count in itertools.product([2, 3, 4, 8], [*range(1, 20), 37]):
        makespan(ranks, ranks * each, count, sends_block=True)
        if count >= ranks or each == 1:
            idle = 1 - 3 * each * count / makespan(ranks, ranks * each, count, sends_block=False)
            assert idle == pytest.approx((ranks - 1) / (each * count + ranks - 1), rel=0.1)
        most = 1 + max(sum(kept) for _, kept in in_flight(0, ranks, ranks * each, count))
        assert most <= (ranks if each == 1 else 2 * ranks * each)


def _peaks(path, parallel):
    engine, peaks = ParallelEngine.of(create(path, parallel)), []
    ids = torch.arange(512).view(4, 128) % zoo.VOCAB
    for count in (6, 18):
        engine.model.zero_grad()
        with TensorPeak() as meter:
            engine.forward_backward([{"input_ids": ids, "labels": ids}] * count)
        peaks.append(meter.peak)
    return peaks


@pytest.mark.grid
@pytest.mark.parametrize("parallel", [PP, INTERLEAVED], ids=str)
def test_activations_do_not_grow_with_the_micro_batches(ranks, checkpoint, parallel):
    for few, many in ranks(2).run(_peaks, checkpoint("llama", num_hidden_layers=4), parallel):
        assert many <= 1.02 * few


def _sent(path, cut):
    engine, shapes = ParallelEngine.of(create(path, PP | {"pp_cuts": cut})), []
    send, ids = Links.send, torch.arange(3, 18).view(3, 5)

    def noting(links, value, peer):
        shapes.append(sorted(tuple(own.shape) for own in Pickled.of(value).tensors))
        send(links, value, peer)

    with mock.patch.object(Links, "send", noting):
        engine.forward_backward([{"input_ids": ids, "labels": ids}])
    return shapes[0], {name for name, own in engine.model.named_parameters() if own.to_local().numel()}


@pytest.mark.parametrize(
    ("family", "layers", "expected"),
    [
        ("llama", 4, [(3, 5, 32)]),
        ("mixtral", 4, [(3, 5, 32), *[(15, 4)] * 3]),
        ("gemma4", 2, [(3, 2, 5, 8)] * 2 + [(3, 5, 2, 4), (3, 5, 8), (3, 5, 32)]),
    ],
    ids=["a hidden state", "routers' logits", "shared keys and inputs for each layer"],
)
def test_only_what_is_read_later_is_sent_and_a_rank_holds_only_its_stage(
    ranks, checkpoint, family, layers, expected
):
    path, last = checkpoint(family, num_hidden_layers=layers), f"model.layers.{layers - 1}"
    (forward, first), (backward, second) = ranks(2).run(_sent, path, last)
    assert forward == backward == expected
    assert first & second == ({"model.embed_tokens.weight"} if family != "mixtral" else set())
    assert {
        name for name in first | second if last in name or "model.norm" in name or "head" in name
    } == second - first


def _flops(path, parallel):
    engine, ids = ParallelEngine.of(create(path, parallel)), torch.arange(3, 35).view(2, 16)
    with FlopCounterMode(display=False) as counter:
        engine.model(input_ids=ids, labels=ids).loss.backward()
    return counter.get_total_flops(), engine.config.pp_plan.cuts, str(engine)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"vocab_size": 700}), ("deepseek_v3", {"first_k_dense_replace": 2, "intermediate_size": 400})],
    ids=["a heavy head", "heavy first blocks"],
)
def test_the_cut_is_near_the_best(ranks, checkpoint, family, changes):
    path = checkpoint(family, num_hidden_layers=6, **changes)
    given = [PP | {"pp_cuts": f"model.layers.{index}"} for index in range(1, 6)]
    eager = {"ep_dispatcher": "eager"}
    chosen, *others = ([own[0] for own in ranks(2).run(_flops, path, each | eager)] for each in (PP, *given))
    assert max(chosen) <= 1.15 * min(map(max, others)) < max(others[2])  # and the middle is not it
    _, (cut,), summary = ranks(2).run(_flops, path, PP)[0]
    assert f"rank 1: {cut} to lm_head" in summary


def _with_dropout(path, parallel, batches):
    engine = ParallelEngine.of(
        create(path, parallel, config_overrides=dict.fromkeys(["resid_pdrop", "embd_pdrop"], 0.3))
    )
    torch.manual_seed(dist.get_rank() and 7 + len(parallel))  # only the first rank's seed counts
    return finish_step(engine, engine.forward_backward(batches[0]))


@pytest.mark.grid
@pytest.mark.parametrize("others", [{}, {"tp_size": 2, "sequence_parallel": True}], ids=["alone", "sp"])
def test_dropout_does_not_depend_on_the_cut(ranks, checkpoint, others):
    path, batches = checkpoint("gpt2", n_layer=4), text_batches(1, 3)
    cuts = [
        PP | {"pp_cuts": "transformer.h.0"},
        PP | {"pp_cuts": "transformer.h.3", "recompute": True},
        INTERLEAVED,
    ]
    first, *rest = (
        ranks(4 if others else 2).run(_with_dropout, path, own | others, batches)[0] for own in cuts
    )
    assert_parity(rest[:1], first)
    assert_parity(rest[1:], first)
    assert not first.loss.isclose(reference_step(plain_model(path), batches).loss)


def _calls(model):
    """Hidden states, inputs with gradients, parts of the model, and a cache that is used again."""
    ids = torch.arange(3, 15).view(2, 6)
    embedded = model.get_input_embeddings()(ids).detach().requires_grad_()
    output = model(inputs_embeds=embedded, output_hidden_states=True)
    loss = output.logits.sin().mean() + sum(own.square().mean() for own in output.hidden_states)
    loss = loss + model.lm_head(model.model(input_ids=ids).last_hidden_state).cos().mean()
    loss.backward(retain_graph=True)
    loss.backward()
    with torch.no_grad():
        cache = model(input_ids=ids[:, :4], use_cache=True).past_key_values
        later = model(input_ids=ids[:, 4:], past_key_values=cache).logits
    return [loss.detach(), embedded.grad, later, torch.tensor(cache.get_seq_length())]


def _calls_in_turn(path, parallel):
    model = create(path, parallel)
    return _calls(model), full_tensors(ParallelEngine.of(model), grad=True)


@pytest.mark.parametrize(("world", "parallel"), [(2, PP), (4, INTERLEAVED | {"tp_size": 2})], ids=str)
def test_calls_give_their_result_on_every_rank(ranks, checkpoint, world, parallel):
    path = checkpoint("gemma2", num_hidden_layers=4)
    expected = _calls(model := plain_model(path))
    for found, gradients in ranks(world).run(_calls_in_turn, path, parallel):
        torch.testing.assert_close(found, expected)
        assert_tensors_close(gradients, {name: own.grad for name, own in model.named_parameters()})


def _failing(path, parallel, batches, layer, in_backward):
    model = create(path, parallel)
    engine, calls, meter = ParallelEngine.of(model), itertools.count(), StepMeter(model, 1.0)

    def fail(*_):
        if next(calls) % 3 == 1:
            raise ValueError("the cause")

    block, own = model.model.layers[layer].mlp, batches[engine.dp_rank]
    with block.register_full_backward_hook(fail) if in_backward else block.register_forward_hook(fail):
        with pytest.raises((ValueError, RuntimeError), match="the cause"):
            engine.forward_backward(own)
        calls = itertools.count(1)
        with pytest.raises((ValueError, RuntimeError), match="the cause"):
            model(**own[0]).loss.backward()
    meter.read()
    loss = engine.forward_backward(own)
    return finish_step(engine, loss), meter.read().tokens


@pytest.mark.grid
@pytest.mark.parametrize("in_backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("layer", [0, 3])
@pytest.mark.parametrize(("world", "parallel"), [(2, PP), (4, INTERLEAVED)], ids=str)
def test_an_error_in_one_stage_reaches_all_and_harms_nothing(
    ranks, checkpoint, world, parallel, layer, in_backward
):
    path, batches = checkpoint("llama", num_hidden_layers=4), text_batches(world // 2, 4)
    steps, tokens = zip(*ranks(world).run(_failing, path, parallel, batches, layer, in_backward), strict=True)
    assert_parity(steps, reference_step(plain_model(path), batches))
    assert set(tokens) == {sum(int(batch["attention_mask"].sum()) for own in batches for batch in own)}


def _alone(path):
    pipeline = create(path, PP)._fsdp_factory_parts.stepper.pipeline
    with mock.patch.object(executor, "PEERS_SECONDS", 0.2):
        return dist.get_rank() == 2 and pipeline._executor._whole_stage_fails(-1)


def test_a_rank_that_fails_alone_does_not_wait_for_its_stage(ranks, checkpoint):
    assert ranks(4).run(_alone, checkpoint("llama")) == [False] * 4


def _with_rows_by_rank(path):
    ids = torch.arange(3, 9)[None] + dist.get_rank()
    ParallelEngine.of(create(path, PP)).forward_backward([{"input_ids": ids, "labels": ids}])


def test_stages_with_other_batches_are_refused(ranks, checkpoint):
    for message in ranks(2).refusals(PlanError, _with_rows_by_rank, checkpoint("llama")):
        assert "ranks 0 and 1 are stages of one pipeline" in message


def _running_statistics(path, folder):
    engine = ParallelEngine.of(create(path, PP))
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    engine.model.get_buffer(name).fill_(dist.get_rank())
    engine.save_checkpoint(folder)
    found = engine.full_tensor(name)
    engine.load_checkpoint(folder)
    return found, engine.model.get_buffer(name)


def _with_soft_prompt(model, batches):
    prompt = torch.linspace(-1, 1, model.config.hidden_size).requires_grad_()
    embed = model.get_input_embeddings()
    return prompt, [
        {"inputs_embeds": embed(own.pop("input_ids")) + prompt, **own} for own in map(dict, batches)
    ]


def _step_from_embeddings(path, batches):
    engine = ParallelEngine.of(create(path, {"pp_size": 2, "fsdp_size": 1}))
    prompt, own = _with_soft_prompt(engine.model, batches)
    return finish_step(engine, engine.forward_backward(own)), prompt.grad


@pytest.mark.parametrize("world", [2, 4])
def test_a_step_gives_all_stages_the_gradients_of_its_inputs(ranks, checkpoint, world):
    (batches,), model = text_batches(1, 3), plain_model(path := checkpoint("llama"))
    prompt, embedded = _with_soft_prompt(model, batches)
    expected = reference_step(model, [embedded])
    steps, grads = zip(*ranks(world).run(_step_from_embeddings, path, batches), strict=True)
    assert_parity(steps, expected)
    for grad in grads:
        torch.testing.assert_close(grad, prompt.grad)


def test_a_buffer_is_that_of_its_stage(ranks, checkpoint, tmp_path):
    assert_identical(
        ranks(2).run(_running_statistics, checkpoint("deepseek_v3"), tmp_path), [(torch.ones(8),) * 2] * 2
    )


@pytest.mark.parametrize(
    ("parallel", "cause"),
    [
        ({"pp_size": 3}, "pp_size=3 does not divide the world size, 4"),
        (PP | {"tp_size": 4}, "what pp_size=2 leaves of the world size"),
        ({"pp_size": 4, "pp_schedule": "interleaved"}, "can be cut into 4 stages, and this takes 8"),
        (PP | {"pp_cuts": "model.layer.1"}, "Did you mean 'model.layers.1'"),
        (
            PP | {"pp_cuts": ["model.layers.0", "model.layers.1"]},
            "names 2 module(s), and pp_schedule='1f1b' takes 1",
        ),
        (PP | {"fsdp_modules": ["model"]}, "fsdp_modules names model, which pp_size cuts"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused(ranks, checkpoint, parallel, cause):
    for message in ranks(4).refusals(PlanError, create, checkpoint("llama"), parallel):
        assert cause in message
