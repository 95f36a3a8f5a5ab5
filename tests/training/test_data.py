import itertools

import pytest
import torch
from hypothesis import given, settings, strategies as st
from transformers import DataCollatorWithFlattening

from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory.training.data.loader import PaddingSamples, ShardedDataLoader
from ..support import zoo
from ..support.parity import assert_parity, create, finish_step, reference_step


def samples(count):
    return [dict.fromkeys(("input_ids", "labels"), torch.tensor([index, index])) for index in range(count)]


def loaders(dataset, batch_size, ranks, loader_options=None, **changes):
    options = {
        "seed": 0,
        "shuffle": True,
        "drop_last": False,
        "collate_fn": None,
        "padding": PaddingSamples(classifies=True),
    }
    options |= changes | {"dp_size": ranks, "loader_options": loader_options or {}}
    return [ShardedDataLoader(dataset, batch_size, dp_rank=rank, **options) for rank in range(ranks)]


def seen(group, steps=None):
    """The labelled samples in the order of steps, then ranks."""
    passes = [list(itertools.islice(loader, steps)) for loader in group]
    batches = [batch for step in zip(*passes, strict=True) for batch in step]
    return [label for batch in batches for label in batch["labels"][..., -1].tolist() if label != -100]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 5))
def test_every_sample_comes_once_in_an_order_that_no_layout_changes(count, batch_size, ranks):
    group = loaders(samples(count), batch_size, ranks)
    order = seen(group)
    assert sorted(order) == list(range(count))
    assert order == seen(loaders(samples(count), 1, 1))
    for loader in group:
        assert [len(batch["input_ids"]) for batch in loader] == [batch_size] * len(loader)


def test_epochs_and_seeds_reshuffle():
    group = loaders(samples(20), 2, 1)
    first, second = seen(group), seen(group)
    assert first != second != seen(loaders(samples(20), 2, 1, seed=1))
    group[0].set_epoch(0)
    assert seen(group) == first
    assert seen(loaders(samples(7), 2, 2, shuffle=False, drop_last=True)) == [0, 1, 2, 3]


def test_the_cursor_resumes_on_another_layout():
    before, after = loaders(samples(23), 2, 3, {"num_workers": 1}), loaders(samples(23), 4, 2)
    start = seen(before, steps=2)
    for loader in after:
        loader.load_state_dict(before[1].state_dict())
    assert start + seen(after) == seen(loaders(samples(23), 1, 1))
    with pytest.raises(PlanError, match="samples=23"):
        loaders(samples(24), 1, 1)[0].load_state_dict(before[0].state_dict())


def test_a_collator_that_joins_rows_gets_no_padding_samples_beside_real_ones():
    dataset = [{"input_ids": [index, index]} for index in range(5)]
    group = loaders(dataset, 2, 2, collate_fn=DataCollatorWithFlattening())
    labels = torch.cat([batch["labels"].flatten() for loader in group for batch in loader])
    assert sorted(labels[labels != -100].tolist()) == list(range(5))


def test_every_kind_of_label_is_blanked():
    ((batch,),) = loaders([samples(1)[0] | {"next_sentence_label": 1}], 2, 1)
    assert batch["next_sentence_label"].tolist() == [1, -100]


@pytest.mark.parametrize("labels", [0.5, torch.tensor([1, 0, 1]), torch.zeros(4, 4, dtype=torch.long)])
def test_padding_samples_that_cannot_be_marked_are_refused_at_once(labels):
    dataset = [{"labels": labels}] * 5
    assert [[len(batch["labels"]) for batch in loader] for loader in loaders(dataset, 3, 2)] == [[3], [2]]
    with pytest.raises(PlanError, match="drop_last=True"):
        loaders(dataset, 2, 2)


def test_a_pass_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    seen(loaders(samples(5), 2, 1))
    assert torch.equal(torch.get_rng_state(), before)


def _tail_step(path, rows):
    engine = ParallelEngine.of(create(path))
    (batch,) = engine.dataloader([{"input_ids": row, "labels": row} for row in rows], batch_size=2)
    return finish_step(engine, engine.forward_backward([batch]))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_padding_samples_change_no_gradient(ranks, checkpoint, family):
    path, rows = (
        checkpoint(family),
        torch.randint(3, zoo.VOCAB, (2, 9), generator=torch.Generator().manual_seed(0)),
    )
    expected = reference_step(zoo.plain(path), [[{"input_ids": rows, "labels": rows}]])
    assert_parity(ranks(3).run(_tail_step, path, rows), expected)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.rows, self.epoch = samples(count), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        assert torch.utils.data.get_worker_info() is None
        return iter(self.rows[:: (1, -1)[self.epoch % 2]])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 5), st.integers(0, 3), st.integers(1, 3))
def test_a_stream_comes_in_its_order_and_resumes_on_other_ranks(count, batch_size, ranks, steps, others):
    group = loaders(Stream(count), batch_size, ranks)
    assert seen(group) == list(range(count))
    before, resumed = (
        seen(group, min(steps, count // (batch_size * ranks))),
        loaders(Stream(count), 2, others),
    )
    for loader in resumed:
        loader.load_state_dict(group[0].state_dict())
    assert before + seen(resumed) == list(range(count))[::-1]


def test_a_rank_collates_only_its_own_rows_of_a_stream():
    collated = []

    def collate(rows):
        collated.extend(int(row["labels"][0]) for row in rows)
        return torch.utils.data.default_collate(rows)

    loader = loaders(iter(samples(13)), 2, 2, drop_last=True, collate_fn=collate)[1]
    loader.load_state_dict(loader.state_dict() | {"cursor": 4})
    assert len(list(loader)) == 2
    assert collated == [6, 7, 10, 11]
    with pytest.raises(PlanError, match="start again in each epoch"):
        list(loader)


def test_workers_do_not_split_a_stream():
    assert seen(loaders(Stream(9), 2, 2, {"num_workers": 2})) == list(range(9))
