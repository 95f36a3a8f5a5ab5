"""Router replay, beside plain transformers whose choices are forced a document at a time."""

import pytest
import torch
import torch.nn.functional as F

from fsdp_factory import ParallelEngine, PlanError
from sweep.replay import plain_step, with_other_routes
from ..support import scoring, zoo
from ..support.packed import packed_batches
from ..support.parity import assert_identical, assert_tensors_close, create, full_tensors, text_batches

EP, SP = {"ep_size": 2}, {"tp_size": 2, "sequence_parallel": True}
QUIET = {"output_router_logits": False}


def _one_sum(scores, batch):
    return -scores.logprobs.sum()


def _recorded(path, parallel, batches):
    engine = ParallelEngine.of(create(path, parallel))
    return [engine.token_logprobs(own, routed_experts=True).routed_experts for own in batches[engine.dp_rank]]


def _replayed(path, parallel, batches, options):
    model = create(path, parallel)
    engine = ParallelEngine.of(model)
    own = batches[engine.dp_rank]
    if options.get("hf"):
        model.gradient_checkpointing_enable()
    if options.get("plain"):  # all forward passes come before the first backward
        logits = [model(**{name: v for name, v in batch.items() if name != "labels"}).logits for batch in own]
        pairs = ((mine[:, :-1].mT, batch["labels"][:, 1:]) for mine, batch in zip(logits, own, strict=True))
        (sum(F.cross_entropy(*pair, reduction="sum") for pair in pairs) * engine.dp_size).backward()
    else:
        engine.forward_backward(own, _one_sum)
    return full_tensors(engine, grad=True)


def _forced(model, batch, recorded):
    """Other routes for a batch, and the plain gradient of its summed loss under them."""
    forced, total = torch.full_like(recorded, -1), {}
    for row, places in scoring.documents(batch):
        document = {name: batch[name][row, places][None] for name in ("input_ids", "labels")}
        if count := (document["labels"][:, 1:] != -100).sum():
            routes, gradients, _ = with_other_routes(model, document, recorded[row, places][None])
            forced[row, places] = routes[0]
            total = {name: total.get(name, 0) + own * count for name, own in gradients.items()}
    return batch | {"routed_experts": forced}, total


@pytest.mark.grid
@pytest.mark.parametrize(
    ("family", "parallel", "is_packed", "options"),
    [
        ("mixtral", EP | {"recompute": True}, True, {}),
        ("qwen3_moe", EP | SP | {"cp_size": 2, "recompute": True, "recompute_policy": "selective"}, True, {}),
        ("deepseek_v3", {"cp_size": 4, "cp_type": "ring"}, True, {"hf": True}),
        ("gpt_oss", {"cp_size": 2, "recompute": True}, False, {"plain": True}),
        ("qwen2_moe", EP | {"enable_chunk_batch": True, "chunk_mbs": 1}, False, {}),
        ("dbrx", EP | {"cp_size": 2}, True, {}),
        ("jetmoe", SP, False, {}),
    ],
    ids=str,
)
def test_routes_are_recorded_and_forced_as_in_one_process(
    ranks, checkpoint, family, parallel, is_packed, options
):
    path, share = checkpoint(family, **QUIET), parallel.get("tp_size", 1) * parallel.get("cp_size", 1)
    model, batches, expected = (
        zoo.plain(path),
        (packed_batches if is_packed else text_batches)(4 // share),
        {},
    )
    recorded = ranks(4).run(_recorded, path, parallel, batches)
    assert_identical(recorded, [own for own in recorded[::share] for _ in range(share)])
    for own, routes in zip(batches, recorded[::share], strict=True):
        for turn, batch in enumerate(own):
            assert (routes[turn][batch["attention_mask"] == 0] == -1).all()
            own[turn], gradients = _forced(model, batch, routes[turn])
            expected |= {name: expected.get(name, 0) + gradient for name, gradient in gradients.items()}
    for gradients in ranks(4).run(_replayed, path, parallel, batches, options):
        assert_tensors_close(gradients, expected)


def _compiled(path, batch):
    engine = ParallelEngine.of(create(path, {"recompute": True}, {"compile": True}))
    engine.forward_backward([{name: batch[name] for name in ("input_ids", "labels")}])
    engine.model.zero_grad()
    engine.forward_backward([batch])
    return full_tensors(engine, grad=True)


@pytest.mark.long
def test_routes_are_forced_in_a_block_that_is_compiled_already(ranks, checkpoint):
    path, ids = checkpoint("mixtral", **QUIET), text_batches(1)[0][0]["input_ids"] + 1
    batch = {"input_ids": ids % zoo.VOCAB, "labels": ids % zoo.VOCAB}
    forced, expected, _ = with_other_routes(
        zoo.plain(path), batch, ranks(1).run(_recorded, path, {}, [[batch]])[0][0]
    )
    assert_tensors_close(ranks(1).run(_compiled, path, batch | {"routed_experts": forced})[0], expected)


def _refusals(path, dense, batch):
    engine, rank = ParallelEngine.of(create(path, EP)), torch.distributed.get_rank()
    routes = engine.token_logprobs(batch, routed_experts=True).routed_experts
    faulty = [
        (r"shape \[2, 11, 2, 2\].*not torch.int32 \[2, 10, 2, 2\]", routes[:, 1:]),
        ("tensor of integers", routes.float()),
        ("2 different ones below 4", routes + 3),
        (r"the experts \[0, 0\]", routes * 0),
    ]
    for cause, own in faulty:
        given = batch | {"routed_experts": own if rank else routes}
        for call in (
            engine.token_logprobs,
            lambda own: engine.forward_backward([own]),
            lambda own: engine.model(**own),
        ):
            with pytest.raises(PlanError, match=cause):
                call(given)
    with pytest.raises(PlanError, match="cannot be recorded or replayed: it has no experts"):
        ParallelEngine.of(create(dense)).token_logprobs(batch, routed_experts=True)
    engine.forward_backward(
        [batch | {"routed_experts": routes.long() if rank else torch.full_like(routes, -1)}]
    )
    return full_tensors(engine, grad=True)


def test_routes_that_do_not_fit_are_refused_on_all_ranks(ranks, checkpoint):
    path, ids = checkpoint("mixtral", **QUIET), text_batches(2)[0][0]["input_ids"].clamp(min=3)
    batch = {"input_ids": ids, "labels": ids}
    for gradients in ranks(2).run(_refusals, path, checkpoint("qwen3"), batch):
        assert_tensors_close(gradients, plain_step(zoo.plain(path), batch)[0])
