import pytest
import torch

from fsdp_factory import PackingCollator, ParallelEngine, PlanError
from ..support import zoo
from ..support.packed import reference_by_document
from ..support.parity import assert_parity, create, finish_step


def test_samples_are_laid_end_to_end():
    samples = [
        {"input_ids": [5, 6, 7], "labels": [5, -100, 7], "text": "dropped"},
        {"input_ids": torch.tensor([0, 8, 9]), "attention_mask": [0, 1, 1]},
        {"input_ids": []},
    ]
    assert {name: rows.tolist() for name, rows in PackingCollator()(samples).items()} == {
        "input_ids": [[5, 6, 7, 8, 9]],
        "labels": [[-100, -100, 7, -100, 9]],
        "position_ids": [[0, 1, 2, 0, 1]],
        "attention_mask": [[1, 1, 1, 1, 1]],
    }


def test_a_head_that_does_not_shift_keeps_first_labels():
    assert PackingCollator(causal=False)([{"input_ids": [5, 6]}] * 2)["labels"].tolist() == [[5, 6, 5, 6]]


def test_rows_are_filled_and_no_sample_is_cut():
    batch = PackingCollator(6, pad_token_id=9)([{"input_ids": [n] * n} for n in (4, 3, 2, 2)])
    assert batch["input_ids"].tolist() == [[4, 4, 4, 4, 2, 2], [3, 3, 3, 2, 2, 9]]
    assert (batch["attention_mask"][1, -1], batch["labels"][1, -1]) == (0, -100)


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (["some text"], "Tokenise the texts first"),
        ([{"input_ids": [1] * 7}], "7 tokens, and max_length=6"),
        ([{"input_ids": [1, 2], "labels": [1]}], "its labels do not have one entry for each"),
        ([{"input_ids": [1, 2], "position_ids": [3, 4]}], "start at 3"),
        ([{"input_ids": [1, 2], "weights": [1, 1]}, {"input_ids": [1]}], "only some samples have weights"),
        ([{"input_ids": []}], "nothing to pack"),
    ],
)
def test_bad_samples_are_refused(samples, cause):
    with pytest.raises(PlanError, match=cause):
        PackingCollator(6)(samples)


def _whole_pass(path, samples, parallel):
    engine = ParallelEngine.of(create(path, parallel, pack=True))
    return finish_step(engine, engine.forward_backward(list(engine.dataloader(samples, batch_size=2))))


@pytest.mark.parametrize("parallel", [{}, {"cp_size": 2}])
def test_the_loader_packs_and_counts_each_sample_once(ranks, checkpoint, parallel):
    samples = [{"input_ids": list(range(3 + n, 5 + 3 * n))} for n in range(5)]
    expected = reference_by_document(zoo.plain(checkpoint("llama")), [[PackingCollator()(samples)]])
    assert_parity(ranks(4).run(_whole_pass, checkpoint("llama"), samples, parallel), expected)


def test_rows_are_those_of_first_fit_decreasing():
    lengths = torch.randint(1, 20, (300,), generator=torch.Generator().manual_seed(0)).tolist()
    rows = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        fitting = [row for row in rows if sum(lengths[own] for own in row) + lengths[index] <= 32]
        fitting[0].append(index) if fitting else rows.append([index])
    packed = PackingCollator(32)([{"input_ids": [index + 1] * n} for index, n in enumerate(lengths)])
    assert [(row[row > 0].unique() - 1).tolist() for row in packed["input_ids"]] == sorted(map(sorted, rows))
