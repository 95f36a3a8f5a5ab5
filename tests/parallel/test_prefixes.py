"""The tree of shared prefixes, its tiles, and what keeps rows apart."""

import pickle
import random
from dataclasses import replace
from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fsdp_factory import ParallelEngine, PlanError, StepMeter
from fsdp_factory._base import log
from fsdp_factory.models.initialize import construct_on_meta
from fsdp_factory.models.inputs import media_for
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.context import prefix_tree
from fsdp_factory.parallel.context.documents import Documents, cover_levels
from fsdp_factory.parallel.context.prefix_tree import PrefixTree
from fsdp_factory.parallel.context.strategies import Ring, shard_by_work
from fsdp_factory.toolkit.verify.model_under_test import build_tiny_model
from sweep.starters import starter
from ..support import zoo
from ..support.parity import assert_parity, create, finish_reference, finish_step, plain_model, watch
from ..support.prefixes import branching_batches, distinct_tokens
from ..support.tiles import coverage

SHARE = {"share_prefixes": True}
CPU = torch.device("cpu")


def with_tree(texts):
    positions = torch.cat([torch.arange(len(text)) for text in texts])[None]
    documents = Documents.of(tuple(positions.shape), None, positions)
    paths = [range(*ends) for ends in pairwise(accumulate(map(len, texts), initial=0))]
    tree = PrefixTree.of(torch.tensor([token for text in texts for token in text])[:, None], paths)
    return replace(documents, tree=tree), positions[0]


@pytest.mark.parametrize("seed", range(12))
def test_tiles_cover_each_tokens_own_path_once(seed):
    draw, texts = random.Random(seed), [[0] * 300]
    for _ in range(7):
        start = draw.choice(texts)[: draw.choice([0, 1, 150, 290, 1000])]
        texts.append(start + [draw.randrange(3) for _ in range(draw.choice([not start, 2, 280]))])
    documents, positions = with_tree(texts)
    trie = {}
    nodes = [trie.setdefault(tuple(text[: end + 1]), len(trie)) for text in texts for end in range(len(text))]
    assert torch.searchsorted(documents.computed, documents.tree.originals).tolist() == nodes

    size, number = draw.choice([5, 270]), documents.spans.start
    distance = positions[:, None] - positions
    spans, sees = [
        (documents.causal(), distance >= 0),
        (documents.causal(window=size), (distance >= 0) & (distance < size)),
        (documents.causal(chunk=size), (distance >= 0) & (positions[:, None] // size == positions // size)),
    ][seed % 3]
    expected = torch.zeros(sees.shape).index_add_(
        1, documents.tree.originals, 1.0 * sees * (number[:, None] == number)
    )
    shards = shard_by_work(documents, draw.randint(1, 3))
    for queries in shards:
        for keys in shards:
            tiles = cover_levels([own.among(queries, keys) for own in documents.levels(spans)], CPU)
            assert coverage(tiles, len(queries), len(keys)).equal(expected[queries][:, keys])


def test_answers_on_a_prompt_are_two_tiles():
    documents, _ = with_tree([[0] * 512 + [row] * 64 for row in range(1, 9)])
    (step,) = Ring(documents, Group(None), CPU).schedule(documents.causal())
    assert [(tile.queries, tile.keys) for tile in step.tiles] == [
        (slice(0, 1024),) * 2,
        (slice(576, 1024), slice(0, 512)),
    ]


def test_the_search_compares_each_token_a_few_times_at_most():
    texts = [[0] * (100 * turn) + [turn + 1] * (4000 - 100 * turn) for turn in range(40)]
    compared, find = [], prefix_tree._common_length

    class Counting:
        def __init__(self, keys):
            self.keys = keys

        def __len__(self):
            return len(self.keys)

        def __getitem__(self, step):
            compared.append(step.stop - step.start)
            return self.keys[step]

    with mock.patch.object(prefix_tree, "_common_length", lambda ours, theirs: find(Counting(ours), theirs)):
        documents, _ = with_tree(texts)
    assert int(documents.tree.is_copy.sum()) <= sum(compared) <= 2 * len(documents)


def _tokens_seen(path, batch, is_lean):
    model, seen = create(path, {}, SHARE), {}
    for name in ("model.embed_tokens", "model.layers.1.mlp"):
        watch(
            model.get_submodule(name),
            lambda _, output, name=name: seen.update({name: output.shape[:2].numel()}),
        )
    with mock.patch.object(F, "linear", wraps=F.linear) as linear:
        ParallelEngine.of(model).forward_backward([batch]) if is_lean else model(**batch)
    rows = [
        call.args[0].shape[:-1].numel() for call in linear.call_args_list if len(call.args[1]) == zoo.VOCAB
    ]
    return [*seen.values(), sum(rows)]


@pytest.mark.parametrize("is_lean", [False, True], ids=["call", "lean"])
def test_the_embedding_the_mlp_and_the_head_see_a_shared_token_once(ranks, checkpoint, is_lean):
    ids = torch.cat([torch.arange(3, 23).expand(4, -1), torch.arange(30, 50).view(4, 5)], 1)
    (seen,) = ranks(1).run(_tokens_seen, checkpoint("qwen3"), {"input_ids": ids, "labels": ids}, is_lean)
    # The prompt's last token has four targets, and the rows' last have none.
    assert seen == [40, 40, 19 + 4 + 16 if is_lean else 40]


def _step(path, batch, prepare=None, parallel=None, **model_args):
    model = create(path, parallel, SHARE, **model_args)
    engine, meter = ParallelEngine.of(model), StepMeter(model, 1.0)
    if prepare:
        prepare(model)
    with mock.patch.object(log, "warning_once") as warn:
        loss = engine.forward_backward([batch])
    return (
        finish_step(engine, loss),
        meter.read().tokens_saved,
        " ".join(call.args[0] for call in warn.call_args_list),
    )


def _steer(model):
    model.model.layers[0].mlp.register_forward_hook(
        lambda _, __, output: output + torch.arange(len(output), device=output.device)[:, None, None]
    )


def test_a_hook_may_tell_rows_apart(ranks, checkpoint):
    path, ((batch,),) = checkpoint("llama"), branching_batches(1, "right", 1)
    _steer(model := plain_model(path))
    steps, saved, warnings = zip(*ranks(2).run(_step, path, batch, _steer, {"tp_size": 2}), strict=True)
    assert_parity(steps, finish_reference(model, model(**batch).loss))
    assert saved == (0, 0)
    assert "a module has a hook" in warnings[0]


def test_a_first_token_alone_is_not_shared(ranks, checkpoint):
    ids = F.pad(torch.arange(3, 63).view(2, 30), (1, 0), value=1)
    ((_, saved, warnings),) = ranks(1).run(_step, checkpoint("llama"), {"input_ids": ids, "labels": ids})
    assert (saved, warnings) == (0, "")


def test_a_square_mask_keeps_rows_apart_and_says_so(ranks, checkpoint):
    ids, mask = torch.arange(3, 13).repeat(2, 1), torch.ones(2, 1, 10, 10, dtype=torch.bool).tril()
    batch = {"input_ids": ids, "labels": ids, "attention_mask": mask}
    ((_, saved, warnings),) = ranks(1).run(_step, checkpoint("llama"), batch)
    assert saved == 0
    assert "attention_mask is not" in warnings


def _go_on_from_a_pickled_cache(path):
    model, ids = create(path, None, SHARE).eval(), torch.arange(3, 13).repeat(2, 1)
    with torch.no_grad():
        cache = pickle.loads(pickle.dumps(model(ids))).past_key_values
        with pytest.raises(PlanError, match="pickled before it was computed"):
            model(ids[:, :1], past_key_values=cache)


def test_a_cache_that_was_pickled_unfilled_is_refused(ranks, checkpoint):
    ranks(1).run(_go_on_from_a_pickled_cache, checkpoint("llama"))


def test_dropout_is_said_to_be_shared(ranks, checkpoint):
    ((batch,),), overrides = branching_batches(1, "right", 1), {"attention_dropout": 0.1}
    ((_, saved, warnings),) = ranks(1).run(_step, checkpoint("llama"), batch, config_overrides=overrides)
    assert saved == batch["attention_mask"].sum() - distinct_tokens(batch)
    assert "share their dropout masks" in warnings


def test_a_reward_model_scores_each_row(ranks, checkpoint):
    path, ((batch,),) = checkpoint("llama_classifier"), branching_batches(1, "right", 1)
    batch["labels"], model = torch.arange(6) % 3, plain_model(path)
    ((step, saved, _),) = ranks(1).run(_step, path, batch)
    assert_parity([step], finish_reference(model, model(**batch).loss))
    assert saved


def _routed(path, batch, optimization):
    engine = ParallelEngine.of(create(path, {"ep_size": 2}, optimization))
    routes = engine.token_logprobs(batch, routed_experts=True).routed_experts
    routes[1, 4] = (routes[1, 4] + 1) % 4
    engine.tokens_per_expert()
    loss = engine.forward_backward([batch | {"routed_experts": routes}])
    return finish_step(engine, loss), routes, engine.tokens_per_expert()


def test_rows_with_other_routes_part_there_and_experts_count_each_path(ranks, checkpoint):
    ids = torch.cat([torch.arange(3, 13).expand(3, -1), torch.arange(30, 45).view(3, 5)], 1)
    batch, path = {"input_ids": ids, "labels": ids}, checkpoint("mixtral")
    (apart, *expected), (shared, *found) = (ranks(2).run(_routed, path, batch, own)[0] for own in ({}, SHARE))
    assert_parity([shared], apart)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("family", ["qwen3_vl", "llava", "gemma3"])
def test_rows_share_past_an_image_only_if_it_is_the_same(ranks, tmp_path, family):
    model = build_tiny_model(construct_on_meta(*starter(f"{family}+image-text-to-text")), 2, 1)
    model.save_pretrained(tmp_path)
    media, words = media_for(model.eval(), "pixel_values", torch.arange(10, 30))[0], torch.arange(10, 30)
    prompt, rows = words[torch.arange(6 + media.tokens) % 20], []
    for row, seed in enumerate([0, 1, 0]):
        sample = {"input_ids": torch.cat([prompt, words[row:][:3]])[None]}
        rows.append(
            media.added_to(sample, lambda *shape, s=seed: torch.randn(shape, generator=torch.manual_seed(s)))
        )
    unread = {"qwen3_vl": ["token_type_ids"], "gemma3": ["mm_token_type_ids"]}.get(
        family, ["token_type_ids", "mm_token_type_ids"]
    )
    batch = {name: torch.cat([own[name] for own in rows]) for name in rows[0] if name not in unread}
    batch["labels"] = batch["input_ids"].where(batch["input_ids"] != media.token, -100)
    ((step, saved, _),) = ranks(1).run(_step, tmp_path, batch)
    assert_parity([step], finish_reference(model, model.train()(**batch).loss))
    assert saved == 2 + len(prompt)


@pytest.mark.parametrize(
    ("family", "parallel", "cause"),
    [
        ("modernbert", {}, "it is not causal"),
        ("t5", {}, "encoder-decoder"),
        ("llama", {"enable_chunk_batch": True}, "join all rows into one"),
    ],
)
def test_what_cannot_share_is_refused(ranks, checkpoint, family, parallel, cause):
    (message,) = ranks(1).refusals(PlanError, create, checkpoint(family), parallel, SHARE)
    assert cause in message
